"""One training run, from settings to a finished run directory: fit, then calibrate, then score."""

import math
import signal
import time
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer

from coral_lightning.configuration.stored import settings_from
from coral_lightning.data.findings import leaking_test_images, summarise
from coral_lightning.data.prepare import changed_data
from coral_lightning.errors import paste
from coral_lightning.inference.evaluation import predict_rows, score_predictions, score_validation
from coral_lightning.inference.predictor import Predictor
from coral_lightning.inference.torch_backend import TorchBackend
from coral_lightning.model.calibration.fitting import MOST_TRAINING_IMAGES, calibrate
from coral_lightning.model.calibration.intervals import DEFAULT_LEVEL
from coral_lightning.model.devices import explaining_memory
from coral_lightning.model.model import Model
from coral_lightning.model.spec import ModelSpec
from coral_lightning.ordinal.costs import rows_not_v_shaped
from coral_lightning.plugins import import_plugins
from coral_lightning.reporting.gallery import describe_model, worst_errors
from coral_lightning.reporting.results import publish
from coral_lightning.reporting.summary import data_remarks, likely_cause, small_test_advice
from coral_lightning.runs.checkpoint import pack, read_checkpoint, unpack, write_checkpoint
from coral_lightning.runs.directory import RunDirectory
from coral_lightning.settings import TrainSettings
from coral_lightning.system.progress import say
from coral_lightning.training.acceleration import Accelerate
from coral_lightning.training.budget import FINISHING_SECONDS
from coral_lightning.training.callbacks import History, KeepBest, SaveRun, StopWithSchedule
from coral_lightning.training.datamodule import OrdinalDataModule
from coral_lightning.training.module import OrdinalModule
from coral_lightning.training.new_model import has_same_head
from coral_lightning.training.optimization import learning_rates
from coral_lightning.training.pace import Deadline, Pace, Progress, fastest_of, seconds_per_image
from coral_lightning.training.plan import Machine, Plan
from coral_lightning.training.schedule import make_schedule
from coral_lightning.training.setup import Setup, set_up, set_up_again
from coral_lightning.training.trainer import choose_hardware, configured_callbacks, create_trainer, tidy_libraries

_BUDGET_AIM = 0.98


def run_job(
    config: dict[str, Any], is_planned: bool, run: RunDirectory, started: float, callbacks: Sequence[Callback] = ()
) -> None:
    """Train in `run`, continuing from its last.ckpt if it has one. Every process of a run calls this.

    Args:
        config: The keys of the run, as plain values.
        is_planned: Whether `config` is the stored plan of a run that has already split its data.
        run: The run directory.
        started: The `time.time()` from which a time budget counts.
        callbacks: Lightning callbacks to add.
    """
    settings = Plan(**vars(settings_from(config))) if is_planned else settings_from(config)
    with tidy_libraries(), explaining_memory("Start again with a lower batch_size or image_size."):
        import_plugins(settings.plugins)
        _Job(settings, run, started).run_with([*configured_callbacks(settings.callbacks), *callbacks])


class _Job:
    def __init__(self, settings: TrainSettings, run: RunDirectory, started: float) -> None:
        self.run, self.started, self.hardware = run, started, choose_hardware(settings.trainer)
        last, best = (read_checkpoint(file) if file.exists() else None for file in (run.last, run.best))
        self.is_resumed, self.is_trained = last is not None, bool(last and last.get("finished"))
        # A kill may have left best.ckpt ahead of last.ckpt.
        self.history, self.best = History(last["history"] if last else []), KeepBest(best)
        self.setup = self._set_up(settings, last, last or best)
        self.plan, self.dataset, self.datamodule = self.setup.plan, self.setup.dataset, OrdinalDataModule(self.setup)
        self.module = OrdinalModule(unpack(last, run.last) if last else self.datamodule, settings=self.plan)
        self.batch_size = self.datamodule.batch_size(self.hardware.world_size)
        batches = math.ceil(len(self.dataset.rows("train")) / self.batch_size)
        self.schedule = self.module.schedule = make_schedule(self.plan, batches)

    def run_with(self, callbacks: list[Callback]) -> None:
        plan, trainer, summary = self.plan, self._create_trainer(callbacks), self._summary()
        if trainer.is_global_zero:
            self.run.write_config(asdict(plan))
            if not self.run.has_split:
                self.run.write_splits(self.dataset.table)
            model = f"{plan.backbone.name} + {plan.head.name} at {plan.image_size} px"
            say("\n".join([f"Scale: {self.dataset.target.scale}", *data_remarks(summary)]))
            say(f"Training {model} on {self.hardware}, batch {self.batch_size}")
        if not self.is_trained:
            self._fit(trainer)
        if torch.distributed.is_initialized() and trainer.world_size > 1:
            trainer.strategy.barrier()
            torch.distributed.destroy_process_group()
        if trainer.is_global_zero:  # one process scores, so each test image counts exactly once
            device = str(trainer.strategy.root_device)
            self._score(self._calibrated_best(device), device, summary, trainer)

    def _set_up(self, settings: TrainSettings, last: Any, saved: Any) -> Setup:
        if not isinstance(settings, Plan):
            deadline = self.started + (settings.time_budget or math.inf)
            measure = partial(seconds_per_image, hardware=self.hardware)
            machine = Machine(self.hardware.world_size, lambda: deadline - time.time(), measure)
            return set_up(settings, machine).checked()
        setup = set_up_again(settings, ModelSpec.from_dict(last["spec"]) if last else None, self.run.read_splits())
        for aspect, before in saved["provenance"]["fingerprints"].items() if saved else ():
            if setup.dataset.fingerprints[aspect] != before:
                raise changed_data(setup.dataset, aspect)
        return setup.checked(may_stop=False)

    def _summary(self) -> dict[str, Any]:
        summary, spec, parent = summarise(self.dataset), self.module.model.spec, self.setup.parent
        if rows := spec.scale.labels(rows_not_v_shaped(spec.cost_matrix())):
            summary["notes"].append(
                f"The cost matrix is not V-shaped in the rows {rows}: a farther miss costs less there."
            )
        if parent:
            summary["notes"].append(
                f"Started from init, with {'its' if has_same_head(parent.spec, spec) else 'a new'} head."
            )
        elif self.plan.init:
            summary["notes"].append("Started from init, and resumed on the split that was drawn then.")
        return summary

    def _create_trainer(self, users_callbacks: list[Callback]) -> Trainer:
        plan, schedule = self.plan, self.schedule
        train, val, test = (len(self.dataset.rows(name)) for name in ("train", "val", "test"))
        scored_images = test + (val + min(train, MOST_TRAINING_IMAGES) if val else 0)
        deadline = self._deadline(scored_images) if plan.estimated_steps else None
        images = schedule.steps * self.batch_size // self.hardware.world_size
        callbacks = [
            Accelerate(plan.acceleration, images, self.batch_size, self.hardware.autocast_type),
            Pace(schedule, val / self.batch_size, scored_images / self.batch_size, deadline),
            StopWithSchedule(schedule),
            self.history,
            Progress(schedule, self.history, plan.trainer["enable_progress_bar"]),
            *users_callbacks,
            self.best,
            SaveRun(self.run, self.best, plan.seconds_between_saves),
        ]
        trainer = create_trainer(plan, self.hardware, schedule, self.batch_size, self.run, callbacks, val > 0)
        if deadline:
            trainer.fit_loop.max_epochs = -1  # the schedule, whose length is still open, ends the run
        return trainer

    def _deadline(self, scored_images: int) -> Deadline:
        def store_length() -> None:
            self.run.write_config(asdict(self.plan.with_length(self.schedule)))

        def time_finishing() -> float:
            return FINISHING_SECONDS + scored_images * fastest_of(lambda: backend.encode(0, crops)) / len(crops)

        backend = TorchBackend([deepcopy(self.module.model)], str(self.hardware.first_device))
        crops = self.dataset.images.crops(self.dataset.rows("train")[: backend.batch_size])
        # A run that was stopped before it had set its length goes on with what is left of its budget.
        seconds = _BUDGET_AIM * (self.plan.time_budget or 0) - sum(epoch["seconds"] for epoch in self.history.records)
        return Deadline(self.started + seconds, time_finishing, store_length)

    def _fit(self, trainer: Trainer) -> None:
        on_interrupt = signal.getsignal(signal.SIGINT)
        try:
            last = self.run.last if self.is_resumed else None
            trainer.fit(self.module, self.datamodule, ckpt_path=last, weights_only=True)
        except SystemExit as stop:
            if not isinstance(stop.__context__, KeyboardInterrupt):
                raise
            signal.signal(signal.SIGINT, on_interrupt)  # Lightning takes Ctrl-C for the end of the process
            raise KeyboardInterrupt from None

    def _calibrated_best(self, device: str) -> Model:
        assert self.best.content
        model = unpack(self.best.content, self.run.best)
        model.network.cpu()
        if model.calibration.refitted is None:
            backend, crops = TorchBackend([model], device), self.dataset.images.crops
            weights = self.module.class_weights.cpu() if self.plan.head.refit else None
            model = calibrate(
                model, self.dataset, lambda rows: backend.encode(0, crops(rows)), backend.batch_size, weights
            )
            write_checkpoint(pack(model), self.run.best)
        return model

    def _score(self, model: Model, device: str, summary: dict[str, Any], trainer: Trainer) -> None:
        plan, dataset, predictor = self.plan, self.dataset, Predictor(TorchBackend([model], device))
        predictions = predict_rows(predictor, dataset, dataset.rows("test"), DEFAULT_LEVEL)
        test = score_predictions(predictor, predictions, DEFAULT_LEVEL, leaking_test_images(dataset))
        val = score_validation(predictor, DEFAULT_LEVEL)
        training = {
            "backbone": plan.backbone.name,
            "image_size": plan.image_size,
            "batch_size": self.batch_size,
            "epochs": self.schedule.epochs,
            "steps": self.schedule.steps,
            "lr": learning_rates(plan, model.network.backbone, self.batch_size)[0],
            "images_per_device": self.schedule.epochs * len(dataset.rows("train")) // self.hardware.world_size,
            "best_epoch": model.epoch,
            "refitted": bool(model.calibration.refitted),
            "hardware": str(self.hardware),
            "seconds": time.time() - self.started,
            "history": self.history.records,
        }
        if plan.time_budget is not None:
            training["repeat"] = _keys_to_repeat(plan.with_length(self.schedule))
        test["warnings"][1:1] = likely_cause(test, training, bool(plan.backbone.pretrained or plan.init))
        test["warnings"] += small_test_advice(test, plan.dataset.fold is not None, bool(dataset.given_splits.any()))
        for logger in trainer.loggers:
            names = ("mae", "rmse", "accuracy", "kappa", "coverage")
            logger.log_metrics(
                {f"test_{name}": test[name] for name in names if test[name] is not None}, trainer.global_step
            )
            logger.finalize("success")
        metrics = {"test": test, "val": val, "data": summary, "model": describe_model(predictor), "training": training}
        pictures = worst_errors(predictor, predictions, dataset.images.root) if plan.embed_images else []
        publish(self.run, predictions, metrics, plan.command, pictures)


def _keys_to_repeat(plan: Plan) -> str:
    """In place of time_budget, these keys give the same run on any machine."""
    backbone = ("name", "stages", "frozen", "frozen_depthwise", "lr", "head_lr_factor")
    keys = {f"backbone.{key}": getattr(plan.backbone, key) for key in backbone}
    keys |= {key: getattr(plan, key) for key in ("image_size", "batch_size", "augment")}
    keys["trainer.max_steps"] = plan.trainer["max_steps"]
    keys |= {f"optimizer.{key}": getattr(plan.optimizer, key) for key in ("warmup", "replans", "average")}
    return " ".join(paste(key, value) for key, value in keys.items() if value is not None)
