import json

import numpy as np
import onnxruntime
import pytest
from helpers import ROOT, synthetic_root
from PIL import Image

from coral_lightning import load
from coral_lightning.inference import onnx_export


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
    assert str(ROOT).encode() not in (tmp_path / "out/m.onnx").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        "head=or_cnn",
        "head=corn",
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


def test_a_file_that_disagrees_is_not_kept(cli, trained, tmp_path, monkeypatch):
    (tmp_path / "m.onnx").write_text("previous")
    monkeypatch.setattr(onnx_export, "_TOLERANCE", -1)
    assert "not kept" in cli("export", f"model={trained}", "output=m.onnx").error
    assert [file.read_text() for file in tmp_path.iterdir()] == ["previous"]
