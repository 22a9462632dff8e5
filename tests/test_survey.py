import numpy as np
import pytest
import torch
from helpers import config_of, metrics_of, model_of, noise_image, rows_of
from PIL import Image, ImageDraw

from coral_lightning import OrdinalDataModule, load
from coral_lightning.data.batches import Batch
from coral_lightning.data.images.preprocessing import Size
from coral_lightning.data.images.shape import usual_aspect
from coral_lightning.model import shortcuts
from coral_lightning.model.network import OrdinalNetwork
from coral_lightning.model.spec import Architecture


def disc(draw, grade, random):
    x, y, radius = *random.uniform(24, 40, 2), 6 + 4 * grade
    draw.ellipse([x - radius, y - radius, x + radius, y + radius], "white")


def dial(draw, grade, random):
    """The needle leans from left to right as the grade rises."""
    x, lean = random.uniform(28, 36), 14 * (grade - 1.5)
    draw.line([x - lean, 56, x + lean, 8], "white", 5)


def fine_stripes(draw, grade, random):
    """Stripes of one pixel, whose contrast is the grade. They vanish in a smaller image."""
    draw.rectangle([0, 0, 64, 64], (128 - 30 * grade,) * 3)
    for x in range(0, 64, 2):
        draw.line([x, 0, x, 64], (128 + 30 * grade,) * 3)
    draw.rectangle([0, 0, 64, 64], outline="black", width=2)
    x, y = random.uniform(0, 50, 2)
    draw.ellipse([x, y, x + 14, y + 14], tuple(random.integers(256, size=3)))


def nothing(draw, grade, random):
    disc(draw, random.integers(4), random)


@pytest.fixture
def keys_for(tmp_path):
    """Draws a dataset. Random filters stand in for pretrained ones."""
    torch.manual_seed(0)
    torch.save(OrdinalNetwork(Architecture("tiny", "coral", 2, Size.of(32))).backbone.state_dict(), tmp_path / "w.pt")

    def keys(paint):
        random = np.random.default_rng(0)
        for number in range(160):
            image = Image.fromarray(random.integers(60, size=(64, 64, 3), dtype=np.uint8))
            paint(ImageDraw.Draw(image), number % 4, random)
            (tmp_path / f"photos/{number % 4}").mkdir(parents=True, exist_ok=True)
            image.save(tmp_path / f"photos/{number % 4}/{number}.png")
        backbone = ["backbone=tiny", f"backbone.pretrained={tmp_path / 'w.pt'}", "backbone.image_size=32"]
        return ["dataset=folder", f"dataset.root={tmp_path / 'photos'}", "dataset.groups=none", *backbone]

    return keys


@pytest.mark.parametrize(("paint", "is_safe"), [(disc, True), (dial, False), (nothing, False)])
def test_mirrors_are_on_only_where_the_images_show_them_to_be_safe(keys_for, paint, is_safe):
    plan = OrdinalDataModule(None, *keys_for(paint)).plan
    assert (plan.dataset.augment.flip, plan.dataset.augment.flip_vertical) == (is_safe, is_safe)
    assert ("nothing shows" in plan.reasons["dataset.augment.flip"]) == (paint is nothing)


def test_a_given_mirror_is_not_questioned(keys_for):
    plan = OrdinalDataModule(None, *keys_for(dial), "dataset.augment.flip=true").plan
    assert plan.dataset.augment.flip and list(plan.reasons) == ["dataset.augment.flip_vertical"]


@pytest.mark.parametrize(("paint", "size"), [(dial, 32), (fine_stripes, 64)])
def test_images_are_enlarged_only_for_fine_detail(train, keys_for, paint, size):
    run = train(*keys_for(paint), "backbone.detailed_size=64", "trainer.max_steps=1")
    assert config_of(run)["image_size"] == size and model_of(run).spec.preprocessing.size == (size, size)
    assert any(f"image_size={size}" in note for note in metrics_of(run)["data"]["notes"])


@pytest.mark.parametrize(("sizes", "aspect"), [([(60, 30)], 2), ([(20, 60)], 1 / 3), ([(60, 30), (30, 60)], 1)])
def test_the_usual_shape(tmp_path, sizes, aspect):
    names = [noise_image(tmp_path / f"{number}.png", number, sizes[number % len(sizes)]).name for number in range(12)]
    assert usual_aspect(tmp_path, [*names, "missing.png"]) == pytest.approx(aspect)


def test_oblong_images_train_predict_and_give_heat_maps(train, cli, keys_for, tmp_path):
    run = train(*keys_for(disc), "image_size=[24,48]", "dataset.augment.rotation=10", "dataset.margin=true")
    rows = rows_of(run / "predictions.csv")
    again = load(run).predict([tmp_path / "photos" / row["path"] for row in rows])
    assert again["prediction"].tolist() == [int(row["prediction"]) for row in rows]
    assert not cli("predict", f"model={run}", "input=photos/0/0.png", "heatmaps=maps").error
    assert Image.open(tmp_path / "maps/0.png").size == (256, 128)


def test_kept_outputs_of_frozen_stages_change_no_result():
    network = OrdinalNetwork(Architecture("test_convnext", "coral", 3, Size(32, 64)))
    network.freeze(1)
    kept, pixels, seen = shortcuts.FrozenOutputs(network, 1), 255 * torch.rand(6, 32, 64, 3), []
    for views in map(torch.tensor, ([0, 1, 2], [2, 3, 0], [3, 1, 1])):
        with kept.reusing(Batch(pixels[views], views, views, views)) as new:
            logits = network(new)
        seen.append(len(new))
        torch.testing.assert_close(logits, network(pixels[views]))
    assert seen == [3, 1, 1]  # the backbone always runs on one image at least


@pytest.mark.parametrize(("backbone", "has_amx"), [("convnext_atto", True), ("test_convnext", False)])
def test_the_quickest_kernels_compute_the_same(monkeypatch, backbone, has_amx):
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: has_amx)
    network, pixels = OrdinalNetwork(Architecture(backbone, "coral", 3, Size.of(32))), 255 * torch.rand(2, 32, 32, 3)
    for name, parameter in network.named_parameters():
        parameter.data.fill_(1) if name.endswith("gamma") else None  # or the blocks would add almost nothing
    kinds, expected = set(map(type, network.modules())), network.features(pixels)
    with torch.autocast("cpu", torch.bfloat16):
        found = shortcuts.use_quickest_kernels(network).features(pixels)
    assert set(map(type, network.modules())) - kinds
    torch.testing.assert_close(found.float(), expected, atol=0.1, rtol=0.05)
