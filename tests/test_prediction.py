import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import graded_folder, metrics_of, model_of, noise_image, rows_of, synthetic_root
from PIL import Image
from timm.models.vgg import VGG

from coral_lightning import UserError, load
from coral_lightning.data.images.preprocessing import Size
from coral_lightning.inference.heatmaps import contributions
from coral_lightning.model.decoder import Encoder
from coral_lightning.model.model import Model
from coral_lightning.model.network import OrdinalNetwork
from coral_lightning.model.spec import Architecture
from coral_lightning.plugins import BACKBONES


@pytest.fixture(scope="module")
def images(trained):
    root = synthetic_root(trained)
    return [root / row["path"] for row in rows_of(trained / "predictions.csv")]


def answers(rows):
    return [[str(row[key]) for key in ("prediction", "lower", "upper")] for row in rows]


def test_a_moved_checkpoint_repeats_the_runs_predictions(trained, images, tmp_path):
    predictor = load(shutil.copy(trained / "best.ckpt", tmp_path / "moved.ckpt"))
    expected = answers(rows_of(trained / "predictions.csv"))
    for inputs in (
        images,
        map(Image.open, images),
        map(Path.read_bytes, images),
        np.stack([np.asarray(Image.open(file)) for file in images]),
    ):
        assert answers(predictor.predict(inputs).to_dict("records")) == expected


@pytest.mark.slow
def test_predicting_does_not_import_lightning(trained, images):
    code = (
        f"import sys, coral_lightning; coral_lightning.load({str(trained)!r}).predict({str(images[0])!r});"
        "print({'pytorch_lightning', 'hydra', 'torchmetrics'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_input_is_consumed_lazily(trained, images):
    endless = (images[number % 10] for number in range(10**12))
    assert next(load(trained).stream(endless))[0] == str(images[0])


def test_a_camera_that_reuses_its_buffer_gets_each_frames_own_row_before_the_next_is_taken(trained, images):
    frames, taken = [np.asarray(Image.open(file).resize((56, 56))) for file in images[::4]], []

    def camera():
        buffer = np.zeros_like(frames[0])
        for frame in frames:
            buffer[:] = frame
            taken.append(1)
            yield buffer

    predictor = load(trained)
    expected = predictor.predict(frames)["prediction"].tolist()
    rows = [(len(taken), row.prediction, row["prediction"], row[1]) for row in predictor.stream(camera())]
    assert rows == [(count, label, label, label) for count, label in enumerate(expected, 1)] and len(set(expected)) > 5
    assert predictor.predict(camera())["prediction"].tolist() == expected


def test_evaluate_stops_at_a_code_that_would_count_as_a_grade(cli, trained, images, tmp_path):
    (tmp_path / "new.csv").write_text(f"path,label\n{images[0]},-1\n{images[1]},1\n")
    keys = [f"model={trained}", "dataset=table", "dataset.file=new.csv", "output=o"]
    assert (
        "dataset.exclude=[-1]" in cli("evaluate", *keys).error
        and not cli("evaluate", *keys, "dataset.exclude=[-1]").error
    )


def test_probabilities_and_levels(trained, images):
    predictor = load(trained)
    table = predictor.predict(images, probabilities=True, level=0.5)
    each, above = table.filter(regex=r"^p_\d").to_numpy(), table.filter(like="p_above").to_numpy()
    assert np.allclose(1 - each.cumsum(1)[:, :-1], above, atol=1e-5) and np.allclose(each.sum(1), 1, atol=1e-5)
    assert (table["prediction"] == 1 + (above > 0.5).sum(1)).all()
    distances = np.abs(np.arange(1, 11) - table[["prediction"]].to_numpy())
    assert np.allclose(table["expected_error"], (each * distances).sum(1), atol=1e-4)
    wide = predictor.predict(images, level=0.97)
    assert (wide["lower"] <= table["lower"]).all() and wide["upper"].sum() > table["upper"].sum()
    with pytest.warns(UserWarning, match="need 999 validation images"):
        assert predictor.predict(images[:2], level=0.999)["lower"].isna().all()
    with pytest.raises(UserError, match="between 0 and 1"):
        predictor.predict(images, level=90)


def test_flip_and_bf16(trained, images):
    image = np.asarray(Image.open(images[0]))
    both = load(trained, flip=True).predict([image, image[:, ::-1]], probabilities=True).filter(like="p_")
    assert np.allclose(both.iloc[0], both.iloc[1], atol=1e-5)
    exact, rounded = (load(trained, precision=name).predict(image, probabilities=True) for name in ("fp32", "bf16"))
    assert 0 < (exact.filter(like="p_") - rounded.filter(like="p_")).abs().max(axis=None) < 0.1


def test_an_ambiguous_array_gets_an_error_not_a_guess(trained):
    table = load(trained).predict([np.zeros((8, 8, 3)), np.zeros((3, 8, 8), np.uint8), np.zeros((8, 8), np.uint8)])
    assert ["give uint8" in error for error in table["error"]] == [True, True, False]


def test_bad_images_get_a_row_and_names_stay_text(cli, trained, tmp_path):
    noise_image(tmp_path / "=1+1.png", 0)
    noise_image(tmp_path / "März (2)/b.png", 1)
    (tmp_path / "broken.png").write_text("not an image")
    outcome = cli("predict", f"model={trained}", "input=.", "output=out.csv")
    rows = rows_of(tmp_path / "out.csv")
    assert "1 images could not be labelled" in outcome.error and "only output 1 to 10" in outcome.err
    assert list(rows[0]) == ["path", "prediction", "lower", "upper", "error", "unfamiliar", "expected_error"]
    assert [(row["path"], bool(row["prediction"]), bool(row["error"])) for row in rows] == [
        ("./=1+1.png", True, False),
        ("März (2)/b.png", True, False),
        ("broken.png", False, True),
    ]
    assert cli("predict", f"model={trained}", "input=März (2)/*.png").out.splitlines()[1].startswith("März (2)/b.png,")


@pytest.mark.slow
def test_ensembles(cli, train, trained, images, tmp_path):
    other = train("dataset.count=500", "head=corn", "image_size=32", name="other")
    tables = [load(model).predict(images, probabilities=True) for model in (trained, other, [trained, other])]
    first, second, both = (table.filter(like="p_").to_numpy() for table in tables)
    assert np.allclose((first + second) / 2, both, atol=1e-5) and tables[2]["lower"].notna().all()
    assert not cli("evaluate", f"model=[{trained},{other}]", "output=scores").error
    assert answers(rows_of(tmp_path / "scores/predictions.csv")) == answers(tables[2].to_dict("records"))

    assert "share no validation" in load([trained, train("trainer.max_steps=1", name="split")]).problems(0.9)[0]
    words = train("dataset=folder", f"dataset.root={graded_folder(tmp_path / 'two', [1, 2])}", name="scale")
    with pytest.raises(UserError, match="one scale"):
        load([trained, words])


def test_evaluate_repeats_the_runs_scores_after_a_move(cli, trained, tmp_path):
    shutil.copy(trained / "best.ckpt", "moved.ckpt")
    shutil.copytree(synthetic_root(trained), "images")
    assert not cli("evaluate", "model=moved.ckpt", "dataset.root=images", "output=scores").error
    scores = metrics_of(tmp_path / "scores")["test"]
    never_met = dict.fromkeys(["trained_on", "validated_on", "calibrated_on"], 0)
    assert scores == metrics_of(trained)["test"] | {"split": "test"} | never_met


def test_evaluate_on_other_data(cli, trained, images, tmp_path):
    root = synthetic_root(trained)
    seen = next(row for row in rows_of(trained / "splits.csv") if row["split"] == "train")
    shutil.copy(root / seen["path"], "renamed.png")
    lines = ["path,label,Site", f"{images[0]},50,north", f"{images[1]},1,NORTH", f"{images[2]},1,south", "renamed,1,"]
    (tmp_path / "new.csv").write_text("\n".join(lines))
    outcome = cli("evaluate", f"model={trained}", "dataset=table", "dataset.file=new.csv", "by=site", "output=scores")
    test, rows = metrics_of(tmp_path / "scores")["test"], rows_of(tmp_path / "scores/predictions.csv")
    assert test["mae"] == pytest.approx(np.mean([abs(int(row["label"]) - int(row["prediction"])) for row in rows]))
    assert test["mae"] >= 10 and (test["outside_range"], test["trained_on"]) == (1, 1)
    assert {value: scores["n"] for value, scores in test["by"]["site"].items()} == {
        "north": 2,
        "south": 1,
        "unknown": 1,
    }
    assert "1 of 4 images were trained on" in outcome.out


def test_a_table_lists_the_images_to_label(cli, trained, tmp_path):
    for name in ("a", "b", "unlisted"):
        noise_image(tmp_path / f"test/{name}.png", 0)
    (tmp_path / "todo.csv").write_text("id_code;note\nb;x\ngone;y\na;z\n")
    assert "1 images could not" in cli("predict", f"model={trained}", "input=todo.csv", "output=out.csv").error
    rows = [(row["path"], row["error"]) for row in rows_of(tmp_path / "out.csv")]
    assert rows == [("test/b.png", ""), ("gone", "missing"), ("test/a.png", "")]


def test_an_unfamiliar_image_keeps_its_guess_and_gets_the_whole_scale(cli, trained, images, tmp_path):
    random = np.random.default_rng(0)
    flat = [np.full((64, 64, 3), colour, np.uint8) for colour in (0, 255, (255, 0, 0))]
    foreign = load(trained).predict([*flat, random.integers(256, size=(64, 64, 3), dtype=np.uint8)])
    assert foreign["unfamiliar"].all() and foreign["prediction"].notna().all()
    assert set(zip(foreign["lower"], foreign["upper"], strict=True)) == {(1, 10)}
    assert load(trained).predict(images)["unfamiliar"].mean() == metrics_of(trained)["test"]["unfamiliar"] <= 0.04
    for number in range(4):
        noise_image(tmp_path / f"noise/{1 + number % 2}/{number}.png", number, (64, 64))
    assert (
        "100% of the images are unlike"
        in cli("evaluate", f"model={trained}", "dataset=folder", "dataset.root=noise", "output=o").out
    )
    assert cli("predict", f"model={trained}", "input=noise").out.splitlines()[1].split(",")[5] == "true"


@pytest.mark.parametrize("backbone", ["test_resnet", "test_convnext", "test_vit", "swin_tiny_patch4_window7_224"])
def test_any_backbone_gives_activations_and_heat_maps(backbone):
    architecture, pixels = Architecture(backbone, "corn", 3, Size.of(64)), 255 * torch.rand(2, 64, 64, 3)
    network = OrdinalNetwork(architecture, zero_init_residual=False).eval()
    _, *stages = Encoder(Model(None, network))(pixels)
    assert len(stages) == 4 and all(stage.ndim == 2 and stage.shape[1] >= 16 for stage in stages[:3])
    shares = contributions(network, pixels)
    assert shares.shape[1] == shares.shape[2] > 1 and shares.std((1, 2)).all()


def test_the_shares_of_a_heat_map_add_up_to_corals_score(trained, images):
    network = model_of(trained).network
    pixels = torch.tensor(np.stack([Image.open(file).resize((56, 56)) for file in images[:3]]))
    score = network.head.linear(network.features(pixels))[:, 0]
    torch.testing.assert_close(contributions(network, pixels).sum((1, 2)), score, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "keys",
    [
        "image_size=64",
        pytest.param("backbone=timm backbone.name=test_vit image_size=64 optimizer.lr=1e-3", marks=pytest.mark.slow),
        pytest.param("backbone=small_vgg image_size=64", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_heat_maps_point_at_the_cause(cli, train, tmp_path, monkeypatch, keys):
    """The grade is the redness of a spot in one of the corners."""
    layers = [8, "M", 16, "M", 32, "M"]
    monkeypatch.setitem(
        BACKBONES, "small_vgg", lambda *_: VGG(layers, 0, mlp_ratio=1 / 64, norm_layer=torch.nn.BatchNorm2d)
    )
    random, corners = np.random.default_rng(0), {}
    for number in range(150):
        pixels, corner = random.integers(60, 120, (64, 64, 3), dtype=np.uint8), random.integers(2, size=2)
        top, left = 8 + 32 * corner
        pixels[top : top + 16, left : left + 16, 0] += np.uint8(60 * (number % 3))
        (tmp_path / f"spots/{number % 3}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / f"spots/{number % 3}/{number}.png")
        corners[f"{number}.png"] = tuple(corner)
    run = train(
        *keys.split(), "trainer.max_epochs=10", "backbone.pretrained=false", "seconds_between_saves=999", data="spots"
    )
    assert not any(cli("predict", f"model={run}", "input=spots/2", "heatmaps=maps").error for _ in range(2))
    hits = []
    for file in (tmp_path / "maps").iterdir():
        colours = np.asarray(Image.open(file), float)
        redness = (colours[..., 0] - colours[..., 2]).reshape(2, 128, 2, 128).mean((1, 3))
        hits.append(np.unravel_index(redness.argmax(), (2, 2)) == corners[file.name])
    assert len(hits) == 50 and np.mean(hits) >= 0.8
