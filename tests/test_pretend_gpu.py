"""The CUDA branches, run on a CPU that pretends."""

import pytest
import torch
from helpers import graded_folder, metrics_of, rows_of, same_weights, synthetic_root
from pretend_gpu import pretend_gpu
from pytorch_lightning.callbacks import LambdaCallback

from coral_lightning import UserError, fit, load
from coral_lightning.model import devices, losses
from coral_lightning.training.trainer import choose_hardware

QUICK = ["dataset.count=100", "image_size=24", "trainer.precision=32-true", "seconds_between_saves=0"]
CHECKS = 3  # replays of a new graph before training starts


def stop_in_epoch_two(trainer, _):
    if trainer.current_epoch:
        raise KeyboardInterrupt


@pytest.mark.slow
def test_resident_streamed_and_resumed_runs_all_equal_the_cpus(train, tmp_path):
    keys = [*QUICK, "optimizer.average=0.9"]
    expected = train(*keys, name="cpu")
    with pretend_gpu(free_bytes=0) as streamed_counts:
        streamed = train(*keys, name="streamed")
    with pretend_gpu() as resumed_counts:
        with pytest.raises(KeyboardInterrupt):
            train(*keys, callbacks=[LambdaCallback(on_train_epoch_start=stop_in_epoch_two)])
        resumed_counts.clear()
        resumed = fit(f"resume={tmp_path / 'run'}").path
    steps = metrics_of(expected)["training"]["steps"]
    assert (streamed_counts["replays"], resumed_counts["replays"]) == (CHECKS + steps, CHECKS + steps // 2)
    for run in (streamed, resumed):
        assert "Pretend GPU" in metrics_of(run)["training"]["hardware"] and same_weights(expected, run)
        assert rows_of(run / "predictions.csv") == rows_of(expected / "predictions.csv")


@pytest.mark.slow
def test_init_and_a_time_budget(train, trained, tmp_path):
    root = graded_folder(tmp_path / "photos", range(1, 11), 8, seed=5)
    with pretend_gpu() as counts:
        run = train(f"init={trained}", "time_budget=1", "embed_images=true", data=root)
    metrics = metrics_of(run)
    assert counts["replays"] == CHECKS + metrics["training"]["steps"] and not same_weights(trained, run)
    assert metrics["test"]["mae"] < metrics["test"]["baseline_mae"]


@pytest.mark.parametrize(
    ("cards", "nodes", "expected"),
    [
        ([0], 1, "bf16-mixed"),
        ([1], 1, "16-mixed"),
        ([2], 1, "32-true"),
        (2, 1, "16-mixed"),
        (3, 1, "32-true"),
        ([1], 2, "32-true"),
    ],
)
def test_the_precision_suits_every_card_in_use(cards, nodes, expected):
    with pretend_gpu(capabilities=[(8, 6), (7, 5), (6, 1)]):
        hardware = choose_hardware({"accelerator": "auto", "devices": cards, "num_nodes": nodes, "precision": "auto"})
    assert hardware.precision == expected


@pytest.mark.parametrize("keys", [[], ["+trainer.gradient_clip_val=1000"]], ids=["fused", "clipped"])
@pytest.mark.slow
def test_loss_scaling_skips_an_overflow_and_resumes_with_its_scale(train, tmp_path, keys):
    """The pretend GPU computes in fp32, so scaling by a power of two must change no weight."""

    def overflow_in_the_second_step(trainer, module):
        if trainer.global_step == 1:
            module.network.head.linear.weight.grad.fill_(torch.inf)

    def skip_the_second_step(trainer, module):
        if trainer.global_step == 1:
            module.zero_grad()

    expected = train(*QUICK, *keys, name="cpu", callbacks=[LambdaCallback(on_after_backward=skip_the_second_step)])
    events = LambdaCallback(on_after_backward=overflow_in_the_second_step, on_train_epoch_start=stop_in_epoch_two)
    with pretend_gpu() as counts:
        with pytest.raises(KeyboardInterrupt):
            train(*[key for key in QUICK if "precision" not in key], *keys, callbacks=[events])
        run = fit(f"resume={tmp_path / 'run'}").path
    training = metrics_of(run)["training"]
    assert training["hardware"] == "1 x Pretend GPU, 16-mixed" and counts["replays"] == 2 * CHECKS + training["steps"]
    assert torch.load(run / "last.ckpt")["MixedPrecision"]["scale"] == 2**15 and same_weights(expected, run)


def test_a_loss_that_overflows_in_fp16_stops_the_run_with_a_remedy(train):
    spoil = LambdaCallback(on_train_start=lambda _, module: module.network.head.linear.weight.data.fill_(torch.inf))
    with pretend_gpu(), pytest.raises(UserError, match=r"diverged in epoch 1.*trainer\.precision=32"):
        train("dataset.count=100", "image_size=24", callbacks=[spoil])


def test_predictions_flags_and_heat_maps(cli, trained, tmp_path):
    images = synthetic_root(trained) / "3/00000*.png"
    expected = load(trained, flip=True).predict(images, probabilities=True)
    with pretend_gpu() as counts:
        assert load(trained, flip=True).predict(images, probabilities=True).equals(expected) and counts["transfers"]
        assert not cli("predict", f"model={trained}", f"input={images}", "heatmaps=maps").error
    assert len(list((tmp_path / "maps").iterdir())) == len(expected)


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_a_step_moves_nothing_and_hardly_ever_waits(train, precision):
    totals = []
    with pretend_gpu() as counts:
        watch = LambdaCallback(on_train_batch_end=lambda *_: totals.append(counts.copy()))
        keys = ["batch_size=2", "trainer.max_steps=35", "optimizer.average=0.9", f"trainer.precision={precision}"]
        train(*QUICK, *keys, callbacks=[watch])
    steady = totals[-2] - totals[-12]  # the last step also logs
    assert steady["waits"] <= 2
    # Fused AdamW moves the loss scale to the device that C++ reports for the weights, which here is the real CPU.
    assert steady["transfers"] == (0 if precision == "32-true" else 10 * 4 * 2)  # steps, groups, and scalars


def test_a_planted_device_mistake_is_caught(train, monkeypatch):
    monkeypatch.setattr(losses, "levels", lambda ranks, count: ranks[:, None] > torch.arange(count))
    with pretend_gpu(), pytest.raises(RuntimeError, match="same device"):
        train(*QUICK, "acceleration=none")


def test_a_failed_capture_falls_back_unless_it_was_asked_for(train, capsys):
    with pretend_gpu(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "make_graphed_callables", lambda *_: 1 / 0)
        train(*QUICK, "trainer.max_steps=2")
        with pytest.raises(UserError, match="acceleration=graph does not work"):
            train(*QUICK, "acceleration=graph", name="named")
    assert "Training without acceleration=graph: division by zero" in capsys.readouterr().err


def test_too_little_memory_is_a_short_message(train):
    def exhaust(*_):
        raise torch.OutOfMemoryError

    with pytest.raises(UserError, match="lower batch_size"):
        train(*QUICK, callbacks=[LambdaCallback(on_train_start=exhaust)])


def test_a_gpu_that_is_visible_but_unusable(train, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert "CPU" in metrics_of(train(*QUICK, "trainer.max_steps=1"))["training"]["hardware"]
    assert "Using the CPU, since the GPU does not work" in capsys.readouterr().err
    with pytest.raises(UserError, match="not available here"):
        train(*QUICK, "trainer.accelerator=gpu", name="named")


def test_a_card_that_is_too_old_for_torch_gets_a_remedy(monkeypatch, capsys):
    def fail(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nSearch for ...")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", fail)
    assert devices.choose_device("auto").type == "cpu" and "older CUDA version" in capsys.readouterr().err
    with pytest.raises(UserError, match="older CUDA version"):
        devices.choose_device("cuda:0")
