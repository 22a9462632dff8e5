import numpy as np
import pytest
import torch
from helpers import metrics_of, rows_of, run_process, synthetic_root

from coral_lightning import load
from coral_lightning.data.batches import PixelStore
from coral_lightning.models.network import Architecture, OrdinalNetwork
from coral_lightning.training.acceleration import accelerate

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("method", ["graph", "compile"])
def test_fast_paths_compute_the_plain_function(method):
    network = OrdinalNetwork(Architecture("resnet34", "coral", 40, 120)).cuda()
    pixels = 255 * torch.rand(16, 120, 120, 3, device="cuda")
    fast = accelerate(network, method, torch.rand_like(pixels) * 255, None)
    assert fast is not network
    network.head.linear.weight.data.mul_(2)  # the capture must follow the weights
    for batch in (pixels, pixels[:5]):
        torch.testing.assert_close(fast(batch).clone(), network(batch), atol=2e-2, rtol=1e-2)


def test_resident_and_streamed_batches_are_equal():
    pixels = np.random.default_rng(0).integers(256, size=(50, 8, 8, 3), dtype=np.uint8)
    slots = torch.randperm(50)
    for may_upload in (True, False):
        batches = PixelStore(pixels, torch.device("cuda", 0), may_upload).fetch(slots, 16)
        assert np.array_equal(torch.cat(list(batches)).cpu(), pixels[slots])


@pytest.mark.parametrize("devices", [1, 2])
def test_gpu_runs_learn_repeat_and_agree_with_the_cpu(tmp_path, devices):
    if torch.cuda.device_count() < devices:
        pytest.skip(f"needs {devices} GPUs")
    for name in ("a", "b"):
        keys = ["experiment=demo", f"trainer.devices={devices}", "trainer.deterministic=true", "fill_last_batch=false"]
        result = run_process("train", *keys, f"hydra.run.dir={tmp_path / name}")
        assert result.returncode == 0 and "without acceleration" not in result.stderr, result.stderr
    rows, test = rows_of(tmp_path / "a/predictions.csv"), metrics_of(tmp_path / "a")["test"]
    assert rows == rows_of(tmp_path / "b/predictions.csv") and test["mae"] < test["baseline_mae"] / 2
    root = synthetic_root(tmp_path / "a")
    on_cpu = load(tmp_path / "a", device="cpu").predict([root / row["path"] for row in rows])
    assert on_cpu["prediction"].tolist() == [int(row["prediction"]) for row in rows]


def test_running_out_of_memory_names_the_key(tmp_path):
    keys = ["backbone=resnet34", "backbone.pretrained=false", "image_size=2048", "dataset.count=400", "batch_size=288"]
    result = run_process("train", "experiment=smoke", *keys, f"hydra.run.dir={tmp_path}")
    assert result.returncode and "lower batch_size" in result.stderr and "Traceback" not in result.stderr
