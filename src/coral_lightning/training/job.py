"""One training run, from settings to a finished run directory: fit, then calibrate, then score."""

import math
import signal
import time
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Callback, Trainer

from coral_lightning.data.prepare import PreparedData, changed_data
from coral_lightning.errors import UserError, paste
from coral_lightning.inference.evaluation import predict_cached, score_predictions, score_validation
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
from coral_lightning.runs.checkpoint import pack, provenance_of, read_checkpoint, unpack, write_checkpoint
from coral_lightning.runs.directory import SPLITS, RunDirectory
from coral_lightning.settings import TrainSettings
from coral_lightning.system.progress import say
from coral_lightning.training.acceleration import Accelerate
from coral_lightning.training.budget import CLOSING_SECONDS, fastest_of, fit_to_budget, has_given_length
from coral_lightning.training.callbacks import History, KeepBest, SaveRun, StopWithSchedule
from coral_lightning.training.datamodule import OrdinalDataModule
from coral_lightning.training.module import OrdinalModule
from coral_lightning.training.optimization import learning_rates
from coral_lightning.training.pace import Deadline, Pace, Progress
from coral_lightning.training.plan import Schedule, make_schedule
from coral_lightning.training.recipes import TUNED_KEYS, complete
from coral_lightning.training.trainer import (
    Hardware,
    choose_hardware,
    configured_callbacks,
    create_trainer,
    tidy_libraries,
)

_BUDGET_AIM = 0.98


def run_job(settings: TrainSettings, run: RunDirectory, started: float, callbacks: Sequence[Callback] = ()) -> None:
    """Every process of a run calls this. It continues from last.ckpt if there is one. `started` is by `time.time`."""
    with tidy_libraries(), explaining_memory("Start again with a lower batch_size or image_size."):
        import_plugins(settings.plugins)
        _Job(settings, run, started).run_with([*configured_callbacks(settings.callbacks), *callbacks])


class _Job:
    def __init__(self, settings: TrainSettings, run: RunDirectory, started: float) -> None:
        self.run, self.started = run, started
        self.hardware: Hardware = choose_hardware(settings.trainer)
        last, best = (read_checkpoint(file) if file.exists() else None for file in (run.last, run.best))
        self.is_resumed, self.is_trained = last is not None, bool(last and last.get("finished"))
        self.is_paced = settings.time_budget is not None and not has_given_length(settings)
        self.datamodule = self._open_data(settings, last, last or best)
        self.settings, self.data = self.datamodule.settings, self.datamodule.data
        self.module = OrdinalModule(unpack(last, run.last) if last else self.datamodule, settings=self.settings)
        self.batch_size = self.datamodule.batch_size(self.hardware.world_size)
        batches = math.ceil(len(self.data.split("train")) / self.batch_size)
        self.schedule: Schedule = make_schedule(self.settings, batches)
        self.module.schedule = self.schedule
        # A kill may have left best.ckpt ahead of last.ckpt.
        self.history, self.best = History(last["history"] if last else []), KeepBest(best)

    def run_with(self, callbacks: list[Callback]) -> None:
        trainer, summary = self._create_trainer(callbacks), self._summary()
        if trainer.is_global_zero:
            self.run.write_config(asdict(self.settings))
            if not (self.run.path / SPLITS).exists():
                self.run.write_splits(_splits_table(self.data, self.settings))
            model = f"{self.settings.backbone.name} + {self.settings.head.name} at {self.settings.image_size} px"
            say("\n".join([f"Scale: {self.data.scale}", *data_remarks(summary)]))
            say(f"Training {model} on {self.hardware}, batch {self.batch_size}")
        if not self.is_trained:
            self._fit(trainer)
        if torch.distributed.is_initialized() and trainer.world_size > 1:
            trainer.strategy.barrier()
            torch.distributed.destroy_process_group()
        if trainer.is_global_zero:  # one process scores, so each test image counts exactly once
            device = str(trainer.strategy.root_device)
            self._score(self._calibrated_best(device), device, summary, trainer)

    def _open_data(self, settings: TrainSettings, last: Any, saved: Any) -> OrdinalDataModule:
        choose: Any = complete
        has_splits = (self.run.path / SPLITS).exists()
        if settings.time_budget is not None:
            if not settings.time_budget > 0:
                raise UserError(f"time_budget={settings.time_budget} must be a number of seconds.")
            if not has_splits:
                choose = partial(fit_to_budget, hardware=self.hardware, deadline=self.started + settings.time_budget)
        datamodule = OrdinalDataModule(
            settings=settings,
            choose=choose,
            spec=ModelSpec.from_dict(last["spec"]) if last else None,
            splits=self.run.read_splits() if has_splits else None,
        )
        for aspect, before in provenance_of(saved).fingerprints.items() if saved else ():
            if datamodule.data.fingerprints[aspect] != before:
                raise changed_data(datamodule.data.root, aspect)
        return datamodule

    def _summary(self) -> dict[str, Any]:
        summary, spec, ancestor = self.data.summary(), self.module.model.spec, self.datamodule.ancestor
        if rows := spec.scale.labels(rows_not_v_shaped(spec.cost_matrix())):
            summary["notes"].append(
                f"The cost matrix is not V-shaped in the rows {rows}: a farther miss costs less there."
            )
        if ancestor:
            keeps_head = (ancestor.spec.scale, ancestor.spec.architecture) == (spec.scale, spec.architecture)
            promise = "No image or group that it learned from is tested on."
            if not len(ancestor.provenance.training_images):
                promise = "It does not record its images, so the test images may include some."
            elif not len(ancestor.provenance.sketches):
                promise = (
                    "It records no groups: its subjects and copies are known only where its own images are here too."
                )
            summary["notes"].append(f"Started from init, with {'its' if keeps_head else 'a new'} head. {promise}")
        elif self.settings.init:
            summary["notes"].append("Started from init, and resumed on the split that was drawn then.")
        return summary

    def _create_trainer(self, users_callbacks: list[Callback]) -> Trainer:
        settings, schedule, data = self.settings, self.schedule, self.data
        train, val, test = (len(data.split(name)) for name in ("train", "val", "test"))
        closing_images = test + (val + min(train, MOST_TRAINING_IMAGES) if val else 0)
        deadline = self._deadline(closing_images) if self.is_paced else None
        images = schedule.steps * self.batch_size // self.hardware.world_size
        callbacks = [
            Accelerate(settings.acceleration, images, self.batch_size, self.hardware.autocast_type),
            Pace(schedule, val / self.batch_size, closing_images / self.batch_size, deadline),
            StopWithSchedule(schedule),
            self.history,
            Progress(schedule, self.history, settings.trainer["enable_progress_bar"]),
            *users_callbacks,
            self.best,
            SaveRun(self.run, self.best, settings.seconds_between_saves),
        ]
        trainer = create_trainer(settings, self.hardware, schedule, self.batch_size, self.run, callbacks, val > 0)
        if deadline:
            trainer.fit_loop.max_epochs = -1  # the schedule, whose length is still open, ends the run
        return trainer

    def _deadline(self, closing_images: int) -> Deadline:
        def store_length() -> None:
            self.settings.trainer["max_steps"] = self.schedule.steps
            self.settings.optimizer.warmup = round(self.schedule.warmup_steps / self.schedule.steps, 9)
            self.settings.optimizer.replans = list(self.schedule.replans) or None
            self.run.write_config(asdict(self.settings))

        def time_closing() -> float:
            return CLOSING_SECONDS + closing_images * fastest_of(lambda: backend.encode(0, crops)) / len(crops)

        backend = TorchBackend([deepcopy(self.module.model)], str(self.hardware.first_device))
        crops = self.data.preprocessing.centre(self.data.pixels[self.data.table["slot"][: backend.batch_size]])
        assert self.settings.time_budget
        return Deadline(self.started + _BUDGET_AIM * self.settings.time_budget, time_closing, store_length)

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
        if model.refitted is None:
            backend, data = TorchBackend([model], device), self.data

            def encode(slots: np.ndarray) -> list[torch.Tensor]:
                return backend.encode(0, data.preprocessing.centre(data.pixels[slots]))

            weights = self.module.class_weights.cpu() if self.settings.head.refit else None
            model = calibrate(model, encode, backend.batch_size, data.split("train"), data.split("val"), weights)
            write_checkpoint(pack(model), self.run.best)
        return model

    def _score(self, model: Model, device: str, summary: dict[str, Any], trainer: Trainer) -> None:
        settings, data, rows = self.settings, self.data, self.data.split("test")
        predictor = Predictor(TorchBackend([model], device))
        predictions = predict_cached(
            predictor, rows, data.scale, [(data.pixels, rows["slot"].to_numpy())], DEFAULT_LEVEL
        )
        test, val = score_predictions(predictor, predictions, DEFAULT_LEVEL), score_validation(predictor, DEFAULT_LEVEL)
        training = {
            "backbone": settings.backbone.name,
            "image_size": settings.image_size,
            "batch_size": self.batch_size,
            "epochs": self.schedule.epochs,
            "steps": self.schedule.steps,
            "lr": learning_rates(settings, model.network.backbone, self.batch_size)[0],
            "images_per_device": self.schedule.epochs * len(data.split("train")) // self.hardware.world_size,
            "best_epoch": model.epoch,
            "refitted": bool(model.refitted),
            "hardware": str(self.hardware),
            "seconds": time.time() - self.started,
            "history": self.history.records,
        }
        if settings.time_budget is not None:
            training["repeat"] = _keys_to_repeat(settings)
        test["warnings"][1:1] = likely_cause(test, training, bool(settings.backbone.pretrained or settings.init))
        test["warnings"] += small_test_advice(test, is_fold=settings.dataset.fold is not None)
        for logger in trainer.loggers:
            names = ("mae", "rmse", "accuracy", "kappa", "coverage")
            logger.log_metrics(
                {f"test_{name}": test[name] for name in names if test[name] is not None}, trainer.global_step
            )
            logger.finalize("success")
        metrics = {"test": test, "val": val, "data": summary, "model": describe_model(predictor), "training": training}
        pictures = worst_errors(predictor, predictions, data.root) if settings.embed_images else []
        publish(self.run, predictions, metrics, settings.command, pictures)


def _splits_table(data: PreparedData, settings: TrainSettings) -> Any:
    table = data.table
    labels = table["value"] if settings.dataset.step else data.scale.labels(table["rank"].to_numpy())
    return table.assign(label=labels, group=table["together"])


def _keys_to_repeat(settings: TrainSettings) -> str:
    """In place of time_budget, they give the same run on any machine."""
    backbone = {f"backbone.{key}": getattr(settings.backbone, key) for key in ("name", "stages", *TUNED_KEYS)}
    keys = backbone | {
        "image_size": settings.image_size,
        "batch_size": settings.batch_size,
        "augment": settings.augment,
        "trainer.max_steps": settings.trainer.get("max_steps"),
        "optimizer.warmup": settings.optimizer.warmup,
        "optimizer.replans": settings.optimizer.replans,
        "optimizer.average": settings.optimizer.average,
    }
    return " ".join(paste(key, value) for key, value in keys.items() if value is not None)
