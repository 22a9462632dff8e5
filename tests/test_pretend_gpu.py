"""The CUDA branches, run on a CPU that pretends."""

import pytest
import torch
from helpers import graded_folder, metrics_of, rows_of, same_weights, synthetic_root
from pretend_gpu import pretend_gpu
from pytorch_lightning.callbacks import LambdaCallback

from coral_lightning import UserError, fit, load
from coral_lightning.model import losses

QUICK = ["dataset.count=100", "image_size=24", "trainer.precision=32-true", "seconds_between_saves=0"]


def stop_in_epoch_two(trainer, _):
    if trainer.current_epoch:
        raise KeyboardInterrupt


def test_resident_streamed_and_resumed_runs_all_equal_the_cpus(train, tmp_path, capsys):
    keys = [*QUICK, "optimizer.average=0.9"]
    expected = train(*keys, name="cpu")
    with pretend_gpu(free_bytes=0):
        streamed = train(*keys, name="streamed")
    with pretend_gpu():
        with pytest.raises(KeyboardInterrupt):
            train(*keys, callbacks=[LambdaCallback(on_train_epoch_start=stop_in_epoch_two)])
        resumed = fit(f"resume={tmp_path / 'run'}").path
    assert "without acceleration" not in capsys.readouterr().err
    for run in (streamed, resumed):
        assert "Pretend GPU" in metrics_of(run)["training"]["hardware"] and same_weights(expected, run)
        assert rows_of(run / "predictions.csv") == rows_of(expected / "predictions.csv")


def test_init_and_a_time_budget(train, trained, tmp_path):
    root = graded_folder(tmp_path / "photos", range(1, 11), 8, seed=5)
    with pretend_gpu():
        run = train(f"init={trained}", "time_budget=1", "embed_images=true", data=root)
    assert metrics_of(run)["test"]["mae"] < metrics_of(run)["test"]["baseline_mae"]


def test_predictions_flags_and_heat_maps(cli, trained, tmp_path):
    images = synthetic_root(trained) / "3/00000*.png"
    expected = load(trained, flip=True).predict(images, probabilities=True)
    with pretend_gpu() as counts:
        assert load(trained, flip=True).predict(images, probabilities=True).equals(expected) and counts["transfers"]
        assert not cli("predict", f"model={trained}", f"input={images}", "heatmaps=maps").error
    assert len(list((tmp_path / "maps").iterdir())) == len(expected)


def test_a_step_moves_nothing_and_hardly_ever_waits(train):
    totals = []
    with pretend_gpu() as counts:
        watch = LambdaCallback(on_train_batch_end=lambda *_: totals.append(counts.copy()))
        train(*QUICK, "batch_size=2", "trainer.max_steps=35", "optimizer.average=0.9", callbacks=[watch])
    steady = totals[-2] - totals[-12]  # the last step also logs
    assert steady["transfers"] == 0 and steady["waits"] <= 2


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
