"""Training a backbone and its head in Lightning's loop, and calibrating the best epoch."""

import math
import signal
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import asdict
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer

from coral_lightning.errors import paste
from coral_lightning.inference.torch_backend import TorchBackend
from coral_lightning.model.calibration.fitting import MOST_TRAINING_IMAGES, calibrate
from coral_lightning.model.model import Model
from coral_lightning.runs.checkpoint import pack, unpack, write_checkpoint
from coral_lightning.runs.directory import RunDirectory
from coral_lightning.settings import MIRRORS
from coral_lightning.system.progress import say
from coral_lightning.training.acceleration import Accelerate
from coral_lightning.training.budget import FINISHING_SECONDS
from coral_lightning.training.callbacks import History, KeepBest, SaveRun, StopWithSchedule
from coral_lightning.training.datamodule import OrdinalDataModule
from coral_lightning.training.module import OrdinalModule
from coral_lightning.training.new_model import Trained
from coral_lightning.training.optimization import learning_rates
from coral_lightning.training.pace import Deadline, Pace, Progress, fastest_of
from coral_lightning.training.plan import Plan
from coral_lightning.training.schedule import make_schedule
from coral_lightning.training.setup import Setup
from coral_lightning.training.trainer import Hardware, create_trainer

_BUDGET_AIM = 0.98


class FineTuning:
    """A run that is ready to train. `last` and `best` are the contents of its checkpoints, if it has any yet."""

    def __init__(
        self,
        setup: Setup,
        hardware: Hardware,
        run: RunDirectory,
        started: float,
        last: dict[str, Any] | None,
        best: dict[str, Any] | None,
        callbacks: Sequence[Callback],
    ) -> None:
        self.run, self.started, self.hardware = run, started, hardware
        self.is_resumed, self.is_trained = last is not None, bool(last and last.get("finished"))
        # A kill may have left best.ckpt ahead of last.ckpt.
        self.history, self.best = History(last["history"] if last else []), KeepBest(best)
        self.plan, self.dataset, self.datamodule = setup.plan, setup.dataset, OrdinalDataModule(setup)
        self.module = OrdinalModule(unpack(last, run.last) if last else self.datamodule, settings=self.plan)
        self.batch_size = self.datamodule.batch_size(hardware.world_size)
        batches = math.ceil(len(self.dataset.graded("train")) / self.batch_size)
        self.schedule = self.module.schedule = make_schedule(self.plan, batches)
        self.trainer = self._create_trainer(callbacks)
        self.spec, self.is_first_process = self.module.model.spec, self.trainer.is_global_zero

    def fit(self) -> Trained | None:
        """Train to the end. Only the first process gets the result."""
        plan, trainer, schedule = self.plan, self.trainer, self.schedule
        if self.is_first_process:
            name = f"{plan.backbone.name} + {plan.head.name} at {plan.size} px"
            say(f"Training {name} on {self.hardware}, batch {self.batch_size}")
        if not self.is_trained:
            self._fit(trainer)
        if torch.distributed.is_initialized() and trainer.world_size > 1:
            trainer.strategy.barrier()
            torch.distributed.destroy_process_group()
        if not self.is_first_process:
            return None
        model = self._calibrated_best(device := str(trainer.strategy.root_device))
        facts = {
            "batch_size": self.batch_size,
            "epochs": schedule.epochs,
            "steps": schedule.steps,
            "lr": learning_rates(plan, model.network.backbone, self.batch_size)[0],
            "images_per_device": schedule.epochs * len(self.dataset.rows("train")) // self.hardware.world_size,
            "hardware": str(self.hardware),
            "history": self.history.records,
        }
        if plan.time_budget is not None:
            facts["repeat"] = _keys_to_repeat(plan.with_length(schedule))
        return Trained(model, device, facts, trainer.loggers)

    def _create_trainer(self, users_callbacks: Sequence[Callback]) -> Trainer:
        plan, schedule = self.plan, self.schedule
        train, val, test = (len(self.dataset.rows(name)) for name in ("train", "val", "test"))
        scored_images = test + (val + min(train, MOST_TRAINING_IMAGES) if val else 0)
        deadline = self._deadline(scored_images) if plan.estimated_steps else None
        images = schedule.steps * self.batch_size // self.hardware.world_size
        per_step = self.batch_size * train / len(self.dataset.graded("train"))
        callbacks = [
            Accelerate(
                plan.acceleration, images, self.batch_size, self.hardware.autocast_type, self.datamodule.training_labels
            ),
            Pace(schedule, val / per_step, scored_images / per_step, deadline),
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

        backend = TorchBackend([deepcopy(self.module.model)], str(self.hardware.own_device))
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
        if model.calibration.of(0).refitted is None:
            backend, crops = TorchBackend([model], device), self.dataset.images.crops
            weights = [classes.cpu() if self.plan.head.refit else None for _, classes in self.module.weights_by_target]
            model = calibrate(
                model, self.dataset, lambda rows: backend.encode(0, crops(rows)), backend.batch_size, weights
            )
            write_checkpoint(pack(model), self.run.best)
        return model


def _keys_to_repeat(plan: Plan) -> str:
    """In place of time_budget, these keys give the same run on any machine."""
    backbone = ("name", "stages", "frozen", "frozen_depthwise", "lr", "head_lr_factor")
    keys = {f"backbone.{key}": getattr(plan.backbone, key) for key in backbone}
    keys |= {key: getattr(plan, key) for key in ("image_size", "batch_size", "augment")}
    keys |= {f"dataset.augment.{key}": getattr(plan.dataset.augment, key) for key in MIRRORS}
    keys["trainer.max_steps"] = plan.trainer["max_steps"]
    keys |= {f"optimizer.{key}": getattr(plan.optimizer, key) for key in ("warmup", "replans", "average")}
    return " ".join(paste(key, value) for key, value in keys.items() if value is not None)
