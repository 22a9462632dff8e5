import json
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import torch
from helpers import ROOT, metrics_of, noise_image, synthetic_root
from PIL import Image

from coral_lightning import UserError, load
from coral_lightning.shipping import onnx_export, quantise


def assert_export_matches(cli, run, folder):
    """Uses only the file and its metadata, as a deployment would."""
    assert not cli("export", f"model={run}", "output=out/m.onnx").error
    assert [file.name for file in (folder / "out").iterdir()] == ["m.onnx"]
    session = onnxruntime.InferenceSession(folder / "out/m.onnx")
    metadata = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    files = sorted(synthetic_root(run).glob("*/00000[0-6].png"))
    pixels = np.stack([Image.open(file).resize(metadata["preprocessing"]["resize"], Image.BILINEAR) for file in files])
    names = [output.name for output in session.get_outputs()]
    outputs = dict(zip(names, session.run(None, {"pixels": pixels}), strict=True))
    expected = load(run).predict(files, probabilities=True)
    assert [metadata["ranks"][rank] for rank in outputs["rank"]] == expected["prediction"].tolist()
    assert np.allclose(outputs["probabilities"], expected.filter(regex=r"^p_\d"), atol=1e-4)
    for name in ("prediction", "lower", "upper"):
        assert outputs[name].tolist() == expected[name].tolist()


def test_export(cli, trained, tmp_path):
    assert_export_matches(cli, trained, tmp_path)
    content = (tmp_path / "out/m.onnx").read_bytes()
    assert str(ROOT).encode() not in content and str(synthetic_root(trained)).encode() not in content
    assert [item.name for item in onnx.load_from_string(content).graph.input] == ["pixels"]
    assert_same_answers(trained, "out/m.onnx", tmp_path)
    assert not cli("evaluate", "model=out/m.onnx", "output=scores").error
    assert metrics_of(tmp_path / "scores")["test"]["ci"] == metrics_of(trained)["test"]["ci"]
    with pytest.raises(UserError, match="Give them to export"):
        load("out/m.onnx", flip=True)

    blocked = "import sys; sys.modules.update(dict.fromkeys(['torch', 'pandas', 'scipy', 'onnx']))\n"
    blocked += "from coral_lightning.predict import main; main()"
    rows = subprocess.check_output([sys.executable, "-c", blocked, "model=out/m.onnx", "input=noise.png"], text=True)
    assert rows.splitlines()[1].split(",")[2:6] == ["1", "10", "", "true"]


def assert_same_answers(models, file, folder, **options):
    files = [
        *sorted(synthetic_root(np.ravel(models)[0]).glob("*/0000[0-2]?.png")),
        noise_image(folder / "noise.png", 0, (64, 64)),
    ]
    for level, intervals in ((0.9, "overall"), (0.6, "overall"), (0.8, "per_rank")):
        ours, theirs = (
            load(model, intervals=intervals, **options).predict(files, level, probabilities=True)
            for model in (models, file)
        )
        pd.testing.assert_frame_equal(ours, theirs, atol=1e-4)


def test_a_file_of_format_version_2_gives_intervals_at_any_level(trained):
    files, fixtures = sorted(synthetic_root(trained).glob("*/0000[0-4]?.png")), ROOT / "tests/fixtures"
    run, file = load(fixtures / "run_v2"), load(fixtures / "model_v2.onnx")
    wide, narrow = (file.predict(files, level) for level in (0.9, 0.5))
    assert not wide.equals(narrow)
    pd.testing.assert_frame_equal(wide, run.predict(files, 0.9), atol=1e-4)
    pd.testing.assert_frame_equal(narrow, run.predict(files, 0.5), atol=1e-4)


@pytest.mark.slow
def test_an_ensemble_with_flip(cli, train, trained, tmp_path):
    other = train("dataset.count=500", "head=cross_entropy", "image_size=32")
    assert not cli("export", f"model=[{trained},{other}]", "flip=true", "output=m.onnx").error
    assert_same_answers([trained, other], "m.onnx", tmp_path, flip=True)


@pytest.mark.slow
def test_int8_is_smaller_calibrated_anew_and_as_good(cli, trained, tmp_path):
    assert "in INT8" in cli("export", f"model={trained}", "precision=int8", "output=m.onnx").out
    assert (tmp_path / "m.onnx").stat().st_size < (trained / "best.ckpt").stat().st_size / 2
    ours, theirs = (load(model).description.intervals[0].scores for model in (trained, "m.onnx"))
    assert not np.array_equal(ours, theirs) and np.corrcoef(ours, theirs)[0, 1] > 0.9
    assert not cli("evaluate", "model=m.onnx", "output=scores").error
    test = metrics_of(tmp_path / "scores")["test"]
    assert test["mae"] == pytest.approx(metrics_of(trained)["test"]["mae"], abs=0.06) and test["unfamiliar"] < 0.06


@pytest.mark.slow
def test_int8_of_the_default_backbone_quantises_only_its_pointwise_convolutions(cli, train):
    keys = ["backbone=convnext_atto", "backbone.pretrained=false", "image_size=32", "trainer.max_steps=1"]
    result = cli("export", f"model={train(*keys, 'dataset.count=100')}", "precision=int8", "output=m.onnx")
    assert not result.error and "convnext_atto.d2_in1k, their licence applies: apache-2.0" in result.out
    weights = onnx.load("m.onnx").graph.initializer
    kernels = [weight.dims[2:] for weight in weights if weight.data_type == weight.INT8 and len(weight.dims) == 4]
    assert kernels == [[1, 1]] * 24


@pytest.mark.parametrize(
    ("shape", "stride", "after", "expected"),
    [
        ((8, 8, 3, 3), 2, "Relu", []),
        ((8, 8, 1, 1), 2, "Relu", []),
        ((8, 8, 1, 1), 1, "Abs", ["add"]),
        ((8, 1, 7, 7), 1, "Relu", ["conv"]),
        ((8, 3, 4, 4), 4, "Relu", ["conv"]),
    ],
)
def test_which_nodes_stay_in_fp32(shape, stride, after, expected):
    nodes = [
        onnx.helper.make_node("Conv", ["x", "weight"], ["y"], "conv", strides=[stride, stride]),
        onnx.helper.make_node("Add", ["x", "y"], ["sum"], "add"),
        onnx.helper.make_node(after, ["sum"], ["z"]),
    ]
    weight = onnx.numpy_helper.from_array(np.zeros(shape, np.float32), "weight")
    assert quantise._sensitive_nodes(onnx.helper.make_graph(nodes, "block", [], [], [weight])) == expected


@pytest.mark.slow
def test_an_int8_file_that_is_clearly_worse_is_not_kept(cli, trained, tmp_path):
    """One channel that is huge but unused takes up the whole range, and the rest round to nothing."""
    content = torch.load(trained / "best.ckpt", weights_only=True)
    content["weights"]["backbone.1.bias"][0], content["weights"]["backbone.3.weight"][:, 0] = 1e5, 0
    torch.save(content, "spiky.ckpt")
    assert "no file was written" in cli("export", "model=spiky.ckpt", "precision=int8", "output=m.onnx").error
    assert not (tmp_path / "m.onnx").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        "head=or_cnn",
        "head=corn",
        "head=regression",
        "backbone=timm backbone.name=test_vit image_size=32",
        "head=cross_entropy",
        "head=cross_entropy decoding=least_cost",
        "backbone=resnet34 image_size=32",
        "backbone=vgg16 image_size=32",
        "backbone=inception_v3 image_size=75",
    ],
)
def test_every_head_and_paper_backbone_exports(cli, train, tmp_path, keys):
    quick = ["backbone.pretrained=false", "dataset.count=40", "dataset.val_share=0.3", "trainer.max_steps=1"]
    run = train(*keys.split(), *quick, "batch_size=4")
    (run / "last.ckpt").unlink()
    assert_export_matches(cli, run, tmp_path)


@pytest.mark.slow
def test_a_file_that_disagrees_is_not_kept(cli, trained, tmp_path, monkeypatch):
    (tmp_path / "m.onnx").write_text("previous")
    monkeypatch.setattr(onnx_export, "TOLERANCE", -1)
    assert "not kept" in cli("export", f"model={trained}", "output=m.onnx", "overwrite=true").error
    assert [file.read_text() for file in tmp_path.iterdir()] == ["previous"]
