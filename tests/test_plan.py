import shlex
from dataclasses import FrozenInstanceError, replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import (
    config_of,
    metrics_of,
    rows_of,
    same_weights,
)
from hypothesis import given
from hypothesis import strategies as st
from pytorch_lightning.callbacks import LambdaCallback

from coral_lightning.configuration.overrides import compose_training
from coral_lightning.configuration.stored import new_config, settings_from
from coral_lightning.data.images.preprocessing import Size, preprocessing_for
from coral_lightning.model.network import OrdinalNetwork
from coral_lightning.model.spec import Architecture
from coral_lightning.settings import DatasetSettings
from coral_lightning.training import pace
from coral_lightning.training.optimization import learning_rates
from coral_lightning.training.plan import Machine, Outline, Survey, decide_plan
from coral_lightning.training.schedule import Schedule, make_schedule


def completed(images, *overrides, machine=None):
    settings = settings_from(new_config(*compose_training(overrides)))
    return decide_plan(settings, Outline(images), None, machine or Machine()).after(Survey())


def test_the_recipe_follows_the_data():
    own, faces = completed(1200, "dataset=folder"), completed(11_832, "dataset=utkface")
    assert (own.backbone.name, own.optimizer.epochs, own.batch_size) == ("convnext_atto.d2_in1k", 4, 16)
    assert own.augment is True
    plain = (completed(1200, "dataset=folder", key) for key in ("optimizer.average=0", "experiment=fast"))
    assert own.optimizer.average and not any(each.optimizer.average for each in (faces, *plain))
    assert completed(10**6, "dataset=folder").batch_size == 64 and not own.dataset.augment.flip
    assert (faces.backbone.name, faces.backbone.stages, faces.image_size) == ("resnet34.tv_in1k", None, 120)
    assert completed(1200, "dataset=folder", "backbone.lr=0.5").backbone.lr == 0.5
    paper = completed(1200, "dataset=folder", "experiment=paper")
    assert (paper.backbone.name, paper.batch_size, paper.optimizer.epochs) == ("resnet34.tv_in1k", 256, 200)
    assert [completed(images, "backbone=resnet34").batch_size for images in (108, 11_832)] == [16, 128]
    assert make_schedule(completed(100, "backbone=resnet34"), batches=7).steps == 301
    assert preprocessing_for(DatasetSettings(margin=True), Size.of(299)).stored == (320, 320)
    with pytest.raises(FrozenInstanceError):
        own.optimizer.epochs = 1


@pytest.mark.parametrize("experiment", ["fast", "accurate", "smoke", "paper", "scratch"])
def test_giving_a_key_the_value_that_it_would_get_changes_nothing_else(experiment):
    keys = [f"experiment={experiment}", "dataset=folder"]
    plan = completed(20_000, *keys)
    chosen = {"augment": plan.augment, "image_size": plan.image_size, "backbone.name": plan.backbone.name}
    chosen |= {f"optimizer.{key}": getattr(plan.optimizer, key) for key in ("epochs", "min_steps", "average")}
    given = [f"{key}={value}" for key, value in chosen.items()]
    for overrides in (*([key] for key in given), given):
        assert replace(completed(20_000, *keys, *overrides), command=plan.command) == plan


@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("head.name=corn", "head: {name: corn}"),
        ("image_size=32", "image_size: 32"),
        ("backbone.lr=0.5", "backbone: {lr: 0.5}"),
    ],
)
@pytest.mark.slow
def test_with_init_a_key_acts_the_same_from_a_yaml_file(cli, trained, tmp_path, key, text):
    (tmp_path / "mine/experiment").mkdir(parents=True)
    (tmp_path / "mine/experiment/mine.yaml").write_text(f"# @package _global_\n{text}\n")
    keys = ["dataset=synthetic", "dataset.count=600", f"init={trained}", "trainer.max_steps=1"]
    typed = cli("train", *keys, key, "hydra.run.dir=typed")
    assert cli("train", "--config-dir", "mine", "experiment=mine", *keys, "hydra.run.dir=filed").error == typed.error
    assert config_of(tmp_path / "typed") | {"command": ""} == config_of(tmp_path / "filed") | {"command": ""}
    assert "drop image_size" in typed.error if "size" in key else same_weights(tmp_path / "typed", tmp_path / "filed")


def test_a_timm_backbones_rate_follows_the_size_of_its_weights():
    settings = completed(1000, "dataset=folder", "backbone=timm", "backbone.name=test_resnet")
    resnet, vit = (
        OrdinalNetwork(Architecture(name, "coral", 3, Size.of(32))).backbone for name in ("test_resnet", "test_vit")
    )
    rates = []
    for size in (0.015, 0.12):
        for kernel in (parameter for parameter in resnet.parameters() if parameter.ndim == 4):
            kernel.data.normal_(0, size)
        rates.append(learning_rates(settings, resnet, 256)[0])
    assert rates[1] == pytest.approx(8 * rates[0], rel=0.2) and learning_rates(settings, vit, 256)[0] < rates[0]


def test_the_rate_warms_up_then_falls_to_zero_and_the_logger_gets_the_values(train):
    rates, losses = [], []
    watch = LambdaCallback(
        on_train_batch_start=lambda trainer, *_: rates.append(trainer.optimizers[0].param_groups[0]["lr"]),
        on_train_batch_end=lambda _, __, outputs, *___: losses.append(outputs["loss"].item()),
    )
    keys = ["dataset.count=100", "optimizer.lr=0.01", "optimizer.warmup=0.2", "trainer.log_every_n_steps=1"]
    run = train(*keys, callbacks=[watch])
    assert rates == pytest.approx([0.005, 0.01, *(0.01 * np.arange(8, 0, -1) / 8)])
    rows, metrics = rows_of(run / "logs/version_0/metrics.csv"), metrics_of(run)

    def logged(name):
        return [float(row[name]) for row in rows if row[name]]

    assert logged("lr-AdamW/backbone") == pytest.approx(rates)
    assert logged("train_loss") == pytest.approx([np.mean(losses[:5]), np.mean(losses[5:])])
    assert logged("val_mae") == pytest.approx([epoch["val_mae"] for epoch in metrics["training"]["history"]])
    assert logged("test_mae") == [metrics["test"]["mae"]] and len(logged("val_loss")) == 2
    assert "warmup: 0.2" in (run / "logs/version_0/hparams.yaml").read_text()


@pytest.mark.parametrize(("images_per_second", "size"), [(1, 64), (100, 160), (5000, 192)])
def test_a_faster_machine_gets_a_larger_model_from_a_budget(images_per_second, size):
    machine = Machine(1, lambda: 70, lambda plan: (plan.image_size / 160) ** 2 / images_per_second)
    chosen = completed(1000, "dataset=folder", "time_budget=70", machine=machine)
    assert chosen.image_size == size and ("tiny" in chosen.backbone.name) == (size == 192)
    fast = completed(1000, "dataset=folder", "experiment=fast", "time_budget=70", machine=machine)
    assert fast.image_size == 96 and fast.estimated_steps


@given(st.lists(st.tuples(st.floats(0.1, 0.9), st.integers(2, 200)), max_size=4))
def test_moving_a_schedules_end_keeps_its_past_and_still_brings_the_rate_to_zero(moves):
    schedule, step = Schedule(100, 10, warmup_steps=15), 15
    for share, left in moves:
        step += int(share * (schedule.steps - step))
        past = list(map(schedule.factor, range(step + 1)))
        schedule.move_end(step, step + left)
        assert list(map(schedule.factor, range(step + 1))) == past
    rates = list(map(schedule.factor, range(15, schedule.steps + 1)))
    assert (np.diff(rates) < 0).all() and rates[-1] == 0


@pytest.mark.parametrize("later_seconds", [0.5, 1, 1.6])
def test_a_budget_holds_when_the_machine_changes_its_speed(monkeypatch, later_seconds):
    trainer = SimpleNamespace(global_step=0, accumulate_grad_batches=1, is_global_zero=False, now=1.0)
    monkeypatch.setattr(pace, "time", SimpleNamespace(time=lambda: trainer.now))
    schedule = Schedule(1000, 10**6, warmup_steps=150)
    callback = pace.Pace(schedule, 0, 0, pace.Deadline(1000, lambda: 100, lambda: None))
    while trainer.global_step < schedule.steps:
        trainer.global_step += 1
        trainer.now += 1 if trainer.global_step < 200 else later_seconds
        callback.on_train_batch_end(trainer, None, {"loss": torch.zeros(())}, None, trainer.global_step)
    assert trainer.now == pytest.approx(900, abs=10)


@pytest.mark.slow
def test_a_time_budget_finishes_its_schedule_and_can_be_repeated(train, monkeypatch):
    monkeypatch.setattr(pace, "_SECONDS_TO_REPLAN", 0)
    run = train("time_budget=5", "dataset.count=100", "image_size=16", "seconds_between_saves=99")
    training, last = metrics_of(run)["training"], torch.load(run / "last.ckpt", weights_only=True)
    assert last["global_step"] == training["steps"] == config_of(run)["trainer"]["max_steps"]
    assert last["optimizer_states"][0]["param_groups"][0]["lr"] == 0
    assert same_weights(
        run, train(*shlex.split(training["repeat"]), "dataset.count=100", "seconds_between_saves=99", name="again")
    )
    assert metrics_of(train("time_budget=99", "trainer.max_steps=2", name="given"))["training"]["steps"] == 2
