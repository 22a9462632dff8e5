import shutil
import signal

import pytest
import torch
from helpers import config_of, graded_folder, metrics_of, model_of, noise_image, same_weights
from pytorch_lightning.callbacks import LambdaCallback

from coral_lightning import UserError, fit
from coral_lightning.training import callbacks, job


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
            patch.setattr(callbacks, "write_checkpoint", dying)
            train(*overrides, "seconds_between_saves=0")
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
def test_resume_is_exact_on_the_gpus_fast_paths(train, interrupted, method):
    keys = [f"acceleration={method}", "trainer.max_epochs=3", "trainer.deterministic=true", "fill_last_batch=false"]
    whole, run = train(*keys, name="whole"), interrupted(2, *keys)
    is_fast = []
    watch = LambdaCallback(on_train_start=lambda _, module: is_fast.append(module.fast_loss is not None))
    fit(f"resume={run}", callbacks=[watch])
    assert is_fast == [True]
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


@pytest.mark.parametrize("writes", [0, 2])
def test_resume_never_finishes_on_labels_that_it_cannot_read_again(cli, interrupted, tmp_path, writes):
    rows = [f"{file},{file.parent.name}" for file in sorted(graded_folder(tmp_path / "photos", [1, 2]).glob("*/*"))]
    table, text = tmp_path / "labels.csv", "\n".join(["path,label", *rows])
    table.write_text(text)
    run = interrupted(writes, "dataset=table", "dataset.file=labels.csv")
    for changed, message in [
        (text.replace("png,1", "png,2", 1), "the labels"),
        (text + "\nx,", "empty"),
        ("", "header"),
    ]:
        table.write_text(changed)
        assert message in cli("train", f"resume={run}").error
    table.unlink()
    assert "no file" in cli("train", f"resume={run}").error and not (run / "metrics.json").exists()


def test_resume_takes_the_key_that_a_refusal_of_the_layout_offers(cli, interrupted, tmp_path):
    run = interrupted(2, "dataset=folder", f"dataset.root={graded_folder(tmp_path / 'photos', [1, 2])}")
    noise_image(tmp_path / "photos/1/masks/0.png", 0)
    assert "dataset.ignore=[masks]" in cli("train", f"resume={run}").error
    assert not cli("train", f"resume={run}", "dataset.ignore=[masks]").error


def test_a_budget_that_was_stopped_in_its_warm_up_still_sets_its_own_length(train, tmp_path, monkeypatch):
    def stop(trainer, _):
        if trainer.current_epoch:
            raise Killed

    monkeypatch.setattr(job, "seconds_per_image", lambda *_, **__: 1e-6)  # a first guess that is far too long
    keys = ["time_budget=4", "dataset.count=100", "image_size=16", "optimizer.warmup=0.0001", "seconds_between_saves=0"]
    with pytest.raises(Killed):
        train(*keys, callbacks=[LambdaCallback(on_train_epoch_start=stop)])
    guess = config_of(tmp_path / "run")["estimated_steps"]
    assert guess > 50_000 and fit(f"resume={tmp_path / 'run'}").metrics["training"]["steps"] < guess / 10


RARELY = "seconds_between_saves=1e9"


@pytest.mark.parametrize("limit", ["trainer.max_epochs=4", "trainer.max_steps=18"])
@pytest.mark.slow
def test_saving_rarely_leaves_the_same_files(train, tmp_path, limit):
    def score(trainer, module):
        module.val_mae = [3, 1, 2, 2][trainer.current_epoch]
        files.append(len(list(tmp_path.glob("run/*.ckpt"))))

    keys, files = [limit, "dataset.count=100", "head.refit=false"], []
    often = train(*keys, name="often", callbacks=[LambdaCallback(on_validation_end=score)])
    rarely = train(*keys, RARELY, callbacks=[LambdaCallback(on_validation_end=score)])
    assert not any(files) and metrics_of(rarely)["training"]["best_epoch"] == 2
    assert same_weights(often, rarely) and same_weights(often, rarely, "best.ckpt")


def test_a_time_limit_saves_before_it_stops(train):
    run = train("trainer.max_time=00:00:00:02", "trainer.max_epochs=5000", RARELY)
    assert model_of(run / "last.ckpt").epoch == len(metrics_of(run)["training"]["history"]) < 5000


def test_divergence_stops_the_run_and_keeps_the_best_checkpoint(train, tmp_path):
    def spoil(_, module):
        if module.current_epoch == 1:
            module.network.head.linear.weight.data.fill_(torch.nan)

    with pytest.raises(UserError, match="diverged in epoch 2"):
        train(RARELY, callbacks=[LambdaCallback(on_train_epoch_start=spoil)])
    model = model_of(tmp_path / "run")
    assert model.epoch == 1 and model.network.head.linear.weight.isfinite().all()
    assert not (tmp_path / "run/metrics.json").exists()


@pytest.mark.slow
def test_a_run_that_stops_early_is_scored_and_resumes_exactly(train, interrupted):
    keys = ["callbacks=early_stopping", "callbacks.early_stopping.patience=2", "+callbacks.early_stopping.min_delta=9"]
    keys += ["trainer.max_epochs=9", "dataset.count=100"]
    whole, run = train(*keys, name="whole"), interrupted(2, *keys)
    for _ in range(2):  # the second time, it has stopped already
        assert len(fit(f"resume={run}").metrics["training"]["history"]) == 3 and same_weights(whole, run)
        (run / "metrics.json").unlink()


def test_ctrl_c_interrupts_fit_and_leaves_the_process_alive(train, tmp_path):
    def press(trainer, _):
        if trainer.current_epoch:
            raise KeyboardInterrupt

    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        train("dataset.count=100", callbacks=[LambdaCallback(on_train_epoch_start=press)])
    assert signal.getsignal(signal.SIGINT) is handler and fit(f"resume={tmp_path / 'run'}").metrics["test"]["n"] == 20
