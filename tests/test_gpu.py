import numpy as np
import pytest
import torch
from helpers import graded_folder, metrics_of, rows_of, run_process, synthetic_root, table_at

from coral_lightning import fit, load, run_command
from coral_lightning.data.batches import PixelStore
from coral_lightning.data.images.preprocessing import Size
from coral_lightning.model.network import OrdinalNetwork
from coral_lightning.model.spec import Architecture
from coral_lightning.training.acceleration import accelerate
from coral_lightning.training.loss import TrainingLoss

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("method", ["graph", "compile"])
def test_fast_paths_compute_the_plain_function(method, dtype):
    network = OrdinalNetwork(Architecture("resnet18", "coral", 40, Size.of(64), stages=3)).to(
        "cuda", memory_format=torch.channels_last
    )
    loss = TrainingLoss(network, torch.ones(39).cuda(), torch.ones(40).cuda())
    pixels, ranks = 255 * torch.rand(16, 64, 64, 3, device="cuda"), torch.arange(16).cuda()
    fast = accelerate(loss, method, (torch.rand_like(pixels) * 255, ranks.flip(0)), dtype)
    network.head.linear.weight.data.mul_(2)  # the capture must follow the weights
    for count in (16, 5):
        results = []
        for function in (fast, loss):
            loss.zero_grad()
            with torch.autocast("cuda", dtype, enabled=dtype is not None):
                value = function(pixels[:count], ranks[:count])
            value.backward()
            results.append([value.detach().clone(), *(weight.grad.clone() for weight in network.head.parameters())])
        torch.testing.assert_close(*results, atol=5e-2, rtol=2e-2)
        assert not torch.equal(results[0][1], results[0][1].bfloat16().float())  # the head stays in fp32


def test_resident_and_streamed_batches_are_equal(monkeypatch):
    pixels = np.random.default_rng(0).integers(256, size=(50, 8, 8, 3), dtype=np.uint8)
    slots = torch.randperm(50)
    for free in (2**30, 0):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _, free=free: (free, 2**30))
        batches = PixelStore(pixels, torch.device("cuda", 0)).fetch(slots, 16)
        assert np.array_equal(torch.cat(list(batches)).cpu(), pixels[slots])


@pytest.mark.parametrize(
    "keys",
    [
        "backbone=vgg16 image_size=120 trainer.deterministic=true",
        "backbone=timm backbone.name=edgenext_xx_small image_size=64",  # copies from the host, so it cannot be captured
        "backbone=timm backbone.name=test_vit image_size=64 head=regression trainer.precision=16-mixed",
        "backbone=convnext_atto image_size=64 optimizer.average=0.99",
        "backbone=convnext_atto image_size=64 trainer.precision=16-mixed acceleration=graph",
        "time_budget=8 embed_images=true",
    ],
)
def test_awkward_runs_finish(train, keys):
    length = [] if "time_budget" in keys else ["trainer.max_steps=4"]
    run = train(*keys.split(), *length, "backbone.pretrained=false", "dataset.count=100")
    assert "CPU" not in metrics_of(run)["training"]["hardware"]


@pytest.mark.parametrize("devices", [1, 2])
def test_gpu_runs_learn_repeat_and_agree_with_the_cpu(tmp_path, devices):
    if torch.cuda.device_count() < devices:
        pytest.skip(f"needs {devices} GPUs")
    for name in ("a", "b"):
        keys = ["experiment=demo", f"trainer.devices={devices}", "trainer.deterministic=true", "fill_last_batch=false"]
        result = run_process("train", *keys, f"hydra.run.dir={tmp_path / name}")
        assert (
            result.returncode == 0 and "without acceleration" not in result.stderr and "Warning" not in result.stderr
        ), result.stderr
    rows, test = rows_of(tmp_path / "a/predictions.csv"), metrics_of(tmp_path / "a")["test"]
    assert rows == rows_of(tmp_path / "b/predictions.csv") and test["mae"] < test["baseline_mae"] / 2
    root = synthetic_root(tmp_path / "a")
    on_cpu = load(tmp_path / "a", device="cpu").predict([root / row["path"] for row in rows])
    assert on_cpu["prediction"].tolist() == [int(row["prediction"]) for row in rows]


def test_running_out_of_memory_names_the_key(tmp_path):
    keys = ["backbone=resnet34", "backbone.pretrained=false", "image_size=2048", "dataset.count=400", "batch_size=280"]
    result = run_process("train", "experiment=smoke", *keys, f"hydra.run.dir={tmp_path}")
    assert result.returncode and "lower batch_size" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize(
    "keys",
    [
        "dataset.targets=[first,second] acceleration=graph",
        "dataset.raters=[first,second] acceleration=graph",
        "dataset.label_column=first dataset.case_column=exam dataset.combine=max",
        "dataset.targets=[first,second] dataset.case_column=exam experiment=instant backbone=tiny",
    ],
)
def test_targets_raters_and_cases_learn(tmp_path, keys):
    files = sorted(graded_folder(tmp_path / "photos", [0, 1, 2], 120).glob("*/*"))
    grades = [file.parent.name for file in files]
    table_at(tmp_path, path=files, first=grades, second=grades, exam=np.arange(len(files)) // 2)
    given = ["experiment=demo", "dataset.groups=none", *keys.split()]
    metrics = fit(*given, data=tmp_path / "labels.csv", output=tmp_path / "run").metrics
    assert "CPU" not in metrics["training"]["hardware"] and metrics["test"]["mae"] < 0.2


def test_the_commands_that_use_a_model_agree_with_the_cpu(trained, tmp_path):
    def scores(device):
        keys = [f"model={trained}", f"device={device}", "precision=fp32", "stress=true"]
        return run_command("evaluate", *keys, f"output={tmp_path / device}")["test"]

    assert scores("cuda")["mae"] == pytest.approx(scores("cpu")["mae"], abs=0.03)
    image = next(synthetic_root(trained).rglob("*.png"))
    run_command("predict", f"model={trained}", f"input={image}", f"heatmaps={tmp_path / 'maps'}", "device=cuda")
    assert len(list((tmp_path / "maps").rglob("*.png"))) == 1
