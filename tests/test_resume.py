import shutil

import pytest
import torch
from helpers import graded_folder, metrics_of, noise_image, same_weights

from coral_lightning import load
from coral_lightning.runs.checkpoint import Model
from coral_lightning.training import callbacks, trainer


class Killed(BaseException):
    pass


@pytest.fixture
def interrupted(train, monkeypatch, tmp_path):
    """A run that dies just before its n-th checkpoint write."""

    def call(writes, *overrides):
        remaining, write = iter(range(writes)), callbacks.write_checkpoint

        def dying(*arguments):
            if next(remaining, None) is None:
                raise Killed
            write(*arguments)

        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(trainer, "SECONDS_BETWEEN_SAVES", {})
            patch.setattr(callbacks, "write_checkpoint", dying)
            train(*overrides)
        return tmp_path / "run"

    return call


@pytest.mark.parametrize(("writes", "limit"), [(0, "epochs=3"), (1, "epochs=3"), (2, "steps=12"), (3, "epochs=3")])
def test_resume_is_exact(train, cli, interrupted, writes, limit):
    keys = [f"trainer.max_{limit}", "optimizer.average=0.9", "dataset.count=100"]
    whole, run = train(*keys, name="whole"), interrupted(writes, *keys)
    assert not cli("train", f"resume={run}").error
    assert same_weights(whole, run)
    assert (whole / "predictions.csv").read_text() == (run / "predictions.csv").read_text()
    assert [epoch["epoch"] for epoch in metrics_of(run)["training"]["history"]] == [1, 2, 3]


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["graph", "compile"])
def test_resume_is_exact_on_the_gpus_fast_paths(train, cli, interrupted, method):
    keys = [f"acceleration={method}", "trainer.max_epochs=3", "trainer.deterministic=true", "fill_last_batch=false"]
    whole, run = train(*keys, name="whole"), interrupted(2, *keys)
    resumed = cli("train", f"resume={run}")
    assert not resumed.error and "without acceleration" not in resumed.err
    assert same_weights(whole, run)


@pytest.mark.parametrize("limit", ["trainer.max_epochs=2", "trainer.max_steps=3"])
def test_resume_after_the_last_epoch_only_scores_and_then_does_nothing(train, cli, limit):
    run = train(limit, "dataset.count=100")
    expected, saved = (run / "predictions.csv").read_text(), (run / "last.ckpt").stat().st_mtime_ns
    (run / "metrics.json").unlink()
    assert not cli("train", f"resume={run}").error
    assert (run / "predictions.csv").read_text() == expected and (run / "last.ckpt").stat().st_mtime_ns == saved
    assert "already finished" in cli("train", f"resume={run}").out


def test_resume_follows_moved_data_but_refuses_changes(cli, interrupted, tmp_path):
    run = interrupted(2, "dataset=folder", f"dataset.root={graded_folder(tmp_path / 'old', [1, 2])}")
    assert "cannot apply" in cli("train", f"resume={run}", "seed=5").error
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    noise_image(tmp_path / "old/1/0_0.png", 1)
    assert "content of the images" in cli("train", f"resume={run}").error
    assert not cli("train", f"resume={run}", "dataset.root=new").error


@pytest.fixture
def rare_saves(monkeypatch):
    monkeypatch.setattr(trainer, "SECONDS_BETWEEN_SAVES", {"cpu": 1e9, "cuda": 1e9})


@pytest.mark.parametrize("limit", ["trainer.max_epochs=4", "trainer.max_steps=18"])
def test_saving_rarely_leaves_the_same_files(train, monkeypatch, request, limit):
    monkeypatch.setattr(Model, "validation_mae", lambda model: [3, 1, 2, 2][len(model.card.history) % 4])
    keys, written = [limit, "dataset.count=100", "head.refit=false"], []
    often = train(*keys, name="often")
    request.getfixturevalue("rare_saves")
    write = callbacks.write_checkpoint
    monkeypatch.setattr(
        callbacks, "write_checkpoint", lambda content, file: written.append(file) or write(content, file)
    )
    rarely = train(*keys)
    assert [file.name for file in written] == ["best.ckpt", "last.ckpt"]
    assert metrics_of(rarely)["training"]["best_epoch"] == 2
    assert same_weights(often, rarely) and same_weights(often, rarely, "best.ckpt")


def test_a_time_limit_saves_before_it_stops(train, rare_saves):
    run = train("trainer.max_time=00:00:00:03", "trainer.max_epochs=5000")
    assert len(load(run / "last.ckpt").models[0].card.history) == len(metrics_of(run)["training"]["history"]) < 5000


def test_divergence_stops_the_run_and_keeps_the_best_checkpoint(cli, monkeypatch, tmp_path, rare_saves):
    def spoil(_, __, module):
        if module.current_epoch == 1:
            module.network.head.linear.weight.data.fill_(torch.nan)

    monkeypatch.setattr(callbacks.EpochEnd, "on_train_epoch_start", spoil)
    assert "diverged in epoch 2" in cli("train", "experiment=smoke", "hydra.run.dir=run").error
    (model,) = load(tmp_path / "run").models
    assert len(model.card.history) == 1 and model.network.head.linear.weight.isfinite().all()
    assert not (tmp_path / "run/metrics.json").exists()
