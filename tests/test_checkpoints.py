import pathlib
import resource
import shutil
import signal

import numpy as np
import pytest
import torch
import torchvision
from helpers import ROOT, blotches, metrics_of, noise_image, rows_of
from PIL import Image
from torchvision.transforms import functional

from coral_lightning import UserError, load
from coral_lightning.data.images.preprocessing import Size
from coral_lightning.data.read.readers import read_source
from coral_lightning.model.network import OrdinalNetwork, restore_network
from coral_lightning.model.spec import Architecture
from coral_lightning.runs.checkpoint import write_checkpoint
from coral_lightning.settings import DatasetSettings

FIXTURES = ROOT / "tests/fixtures"  # never regenerate these; a new format gets new ones, and a migration
VERSION_1 = FIXTURES / "run_v1"
SQUARES = [np.pad(np.full((side, side), 220, np.uint8), (64 - side) // 2, constant_values=60) for side in (10, 24, 44)]


def test_a_version_1_run_still_opens(cli):
    table = load(VERSION_1).predict(SQUARES, probabilities=True)
    assert table[["prediction", "lower", "upper"]].to_numpy().tolist() == [[1, 1, 2], [6, 6, 7], [10, 10, 10]]
    assert table["p_above_5"].tolist() == pytest.approx([0.005, 0.6844, 0.9991], abs=1e-3)
    assert table["unfamiliar"].isna().all() and "without the check" in load(VERSION_1).problems(0.9)[0]
    assert not cli("evaluate", f"model={VERSION_1}", "dataset=synthetic", "dataset.count=20", "output=scores").error
    assert "synthetic, tiny, coral" in cli("report", f"runs={VERSION_1}", "output=comparison").out


def test_a_version_1_run_still_resumes(cli, tmp_path):
    run = shutil.copytree(VERSION_1, tmp_path / "run")
    (run / "metrics.json").unlink()
    assert not cli("train", f"resume={run}").error and (run / "metrics.json").exists()


@pytest.mark.slow
def test_a_stopped_version_1_run_goes_on_as_it_would_have_on_its_own_split(cli, tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/run_v1_stopped", tmp_path / "run")
    splits = rows_of(run / "splits.csv")
    assert not cli("train", f"resume={run}").error
    losses = [epoch["train_loss"] for epoch in metrics_of(run)["training"]["history"]]
    assert len(losses) == 8 and losses[:5] == pytest.approx(
        [4.7432, 2.3995, 2.1162, 2.6646, 1.8125], rel=0.02
    )  # by version 1, unstopped
    assert rows_of(run / "splits.csv") == splits
    assert [row["path"] for row in rows_of(run / "predictions.csv")] == [
        row["path"] for row in splits if row["split"] == "test"
    ]


@pytest.fixture
def version_2_data(tmp_path):
    """The table on which the fixtures of version 2 were trained."""
    table = read_source(DatasetSettings("synthetic", str(tmp_path / "images"), count=160)).table[["path", "label"]]
    table.assign(patient=[f"P{int(path[-10:-4]) // 2}" for path in table["path"]]).to_csv(
        tmp_path / "images/labels.csv", index=False
    )
    return f"dataset.file={tmp_path / 'images/labels.csv'}"


@pytest.mark.parametrize("model", ["run_v2", "model_v2.onnx"])
def test_a_version_2_model_predicts_and_scores_as_it_did(cli, tmp_path, version_2_data, model):
    images = [*SQUARES, tmp_path / "images/3/000002.png", tmp_path / "images/8/000007.png"]
    table = load(FIXTURES / model).predict(images, probabilities=True)
    answers = table[["prediction", "lower", "upper", "unfamiliar"]].to_numpy(int).tolist()
    assert answers == [[1, 1, 2, 0], [5, 3, 7, 0], [10, 1, 10, 1], [2, 1, 4, 0], [8, 6, 9, 0]]
    assert table["p_above_5"].tolist() == pytest.approx([0.005137, 0.391717, 0.999971, 0.034565, 0.87648], abs=1e-4)
    assert not cli("evaluate", f"model={FIXTURES / model}", version_2_data, "dataset.root=images", "output=o").error
    rows = [
        [[row[key] for key in ("path", "prediction", "lower", "upper")] for row in rows_of(run / "predictions.csv")]
        for run in (tmp_path / "o", FIXTURES / "run_v2")
    ]
    assert rows[0] == rows[1]


@pytest.mark.slow
def test_a_version_2_run_is_reported_resumes_and_hands_its_subjects_to_init(cli, tmp_path, version_2_data):
    assert "table, tiny, coral" in cli("report", f"runs={FIXTURES / 'run_v2'}", "output=comparison").out
    run = shutil.copytree(FIXTURES / "run_v2_stopped", tmp_path / "run")
    splits = rows_of(run / "splits.csv")
    assert not cli("train", f"resume={run}", version_2_data).error and rows_of(run / "splits.csv") == splits
    losses = [epoch["train_loss"] for epoch in metrics_of(run)["training"]["history"]]
    assert losses == pytest.approx([3.4669, 2.0172, 1.6726, 1.5779, 1.5411], rel=0.01)  # by version 2, unstopped

    lines = [f"{blotches(tmp_path / f'{n}.png', n)},{1 + n % 10},P{n}" for n in range(80)]
    (tmp_path / "new.csv").write_text("\n".join(["path,label,patient", *lines]))
    assert not cli("check", "dataset=table", "dataset.file=new.csv", f"init={FIXTURES / 'run_v2'}", "output=new").error
    tested = {f"p{row['path'][:-4]}" for row in rows_of(tmp_path / "new/splits.csv") if row["split"] == "test"}
    assert tested and tested <= {row["group"] for row in splits if row["split"] == "test"}


@pytest.mark.parametrize("backbone", ["tiny", "resnet10t", "convnext_atto", "test_vit", "levit_128s"])
def test_a_restored_network_computes_the_stored_one(backbone):
    """LeViT has buffers that its state dict leaves out."""
    architecture, pixels = Architecture(backbone, "coral", 5, Size.of(64)), 255 * torch.rand(2, 64, 64, 3)
    stored = OrdinalNetwork(architecture, zero_init_residual=False).eval()
    assert torch.equal(restore_network(architecture, stored.state_dict()).eval()(pixels), stored(pixels))


def test_loading_draws_no_random_weights(trained):
    before = torch.get_rng_state()
    load(trained)
    assert torch.equal(before, torch.get_rng_state())


class Payload:
    def __reduce__(self):
        return pathlib.Path.touch, (pathlib.Path("ran"),)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content | {"format_version": 4}, "Upgrade"),
        (lambda content: content["weights"], "not a coral_lightning checkpoint"),
        (lambda content: content | {"extra": Payload()}, "plain weights"),
        (lambda content: content | {"weights": {}}, "incomplete"),
        (lambda content: content["spec"]["head"].update(name="os.system") or content, "not known"),
        (lambda content: content["spec"]["backbone"].update(name="hf-hub:a/resnet18") or content, "no model"),
    ],
)
def test_foreign_files_are_refused(trained, tmp_path, monkeypatch, change, message):
    monkeypatch.chdir(tmp_path)
    torch.save(change(torch.load(trained / "best.ckpt", weights_only=True)), "changed.ckpt")
    with pytest.raises(UserError, match=message):
        load("changed.ckpt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-500], lambda b: b[:300_000] + bytes(999) + b[300_999:]]
)
def test_damaged_files_are_refused(trained, tmp_path, damage):
    (tmp_path / "m.ckpt").write_bytes(damage((trained / "best.ckpt").read_bytes()))
    with pytest.raises(UserError, match="truncated, damaged"):
        load(tmp_path / "m.ckpt")


def test_a_full_disk_leaves_the_previous_file_whole(tmp_path):
    file = tmp_path / "best.ckpt"
    file.write_bytes(b"previous")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
    try:
        with pytest.raises(UserError, match="Cannot write"):
            write_checkpoint({"weights": torch.zeros(1_000_000)}, file)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert list(tmp_path.iterdir()) == [file] and file.read_bytes() == b"previous"


def test_a_folder_that_cannot_be_written_is_a_clear_error(cli, trained, tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # unlike permissions, this also stops root
    assert "Cannot write" in cli("evaluate", f"model={trained}", "output=file/scores").error
    monkeypatch.setenv("CORAL_CACHE_DIR", str(tmp_path / "file"))
    assert "CORAL_CACHE_DIR" in cli("train", "experiment=smoke", "dataset.root=images", "dataset.count=20").error


@pytest.mark.filterwarnings("ignore:No intervals")
@pytest.mark.parametrize(("head", "outputs"), [("coral", 1), ("or_cnn", 108), ("cross_entropy", 55)])
def test_the_authors_checkpoints(cli, tmp_path, head, outputs):
    torch.manual_seed(0)
    theirs = torchvision.models.resnet34(zero_init_residual=True).eval()
    theirs.fc = torch.nn.Linear(512, outputs, bias=head != "coral")
    biases = {"linear_1_bias": torch.linspace(3, -3, 54)} if head == "coral" else {}
    torch.save(theirs.state_dict() | biases, "best_model.pt", _use_new_zipfile_serialization=False)
    assert "do not fit afad" in cli("convert", "input=best_model.pt", "dataset=afad", "output=m.ckpt").error
    assert head in cli("convert", "input=best_model.pt", "dataset=morph2", "output=m.ckpt").out
    assert not cli("convert", "input=best_model.pt", "dataset=morph2", "output=m.ckpt").error

    file = noise_image(tmp_path / "face.png", 0, (200, 240))
    image = functional.center_crop(functional.resize(functional.center_crop(Image.open(file), 140), [128, 128]), 120)
    with torch.no_grad():
        logits = theirs(functional.to_tensor(image)[None])[0]
    if head == "cross_entropy":
        rank, top = logits.argmax(), logits.softmax(0)[-1]
    else:
        above = (logits + biases["linear_1_bias"]).sigmoid() if biases else logits.view(54, 2).softmax(1)[:, 1]
        rank, top = (above > 0.5).sum(), above.min()
    row = load("m.ckpt").predict(file, probabilities=True).iloc[0]
    assert row["prediction"] == 16 + rank.item() and row["p_70"] == pytest.approx(top.item(), abs=1e-6)
