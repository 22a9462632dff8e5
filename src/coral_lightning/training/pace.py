"""Following a run's speed: its progress, how long it will take, and how long it may go on under a time budget."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer

from coral_lightning.model.network import OrdinalNetwork
from coral_lightning.model.shortcuts import use_quickest_kernels
from coral_lightning.system.progress import progress_bar, say
from coral_lightning.training.callbacks import History
from coral_lightning.training.plan import Plan
from coral_lightning.training.schedule import Schedule
from coral_lightning.training.trainer import Hardware

_UNTIMED_STEPS = 2  # the first ones allocate memory and choose kernels
_SECONDS_TO_JUDGE, _STEPS_TO_JUDGE = 2.0, 20
_SECONDS_TO_REPLAN = 10.0  # a shorter rest would not repay timing the scoring again
_STEPS_PER_INFERENCE = 0.4  # an image costs this share of a training image to validate, until that is measured


class Progress(Callback):
    """Shows a progress bar, and a line for each epoch."""

    def __init__(self, schedule: Schedule, history: History, shows_steps: bool) -> None:
        self.schedule, self.history, self.shows_steps = schedule, history, shows_steps

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        title = f"Epoch {trainer.current_epoch + 1}/{self.schedule.epochs}"
        is_shown = self.shows_steps and trainer.is_global_zero
        self._bar = progress_bar(title, int(trainer.num_training_batches), "step", disable=not is_shown)

    def on_train_batch_end(self, *_: Any) -> None:
        self._bar.update()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bar.close()
        record, errors = self.history.records[-1], [record["val_mae"] for record in self.history.records]
        mae = record["val_mae"]
        is_best = mae is not None and mae <= min(error for error in errors if error is not None)
        if trainer.is_global_zero:
            say(
                f"Epoch {record['epoch']}/{self.schedule.epochs}  loss {record['train_loss']:.3f}"
                f"{'' if mae is None else f'  val MAE {mae:.3f}'}  "
                f"{record['images_per_second']:,.0f} images/s{'  (best)' * is_best}"
            )


@dataclass
class Deadline:
    """The end of a time budget."""

    at: float  # when the model must have been scored, by `time.time`
    time_finishing: Callable[[], float]  # a fresh measure of the seconds that will follow training
    on_planned: Callable[[], None]


class Pace(Callback):
    """Says early how long the run will take.

    With a deadline it sets the schedule's length as the warm-up ends, and again halfway through what is left, since a
    laptop or a shared machine changes its speed.
    """

    def __init__(
        self, schedule: Schedule, validation_steps: float, scoring_steps: float, deadline: Deadline | None
    ) -> None:
        """The images of one validation, and those scored after training, are counted in batches."""
        self.schedule, self.deadline = schedule, deadline
        self._validation_steps, self._scoring_steps = validation_steps, scoring_steps
        self._step_seconds: list[float] = []  # since the last plan
        self._pauses: list[float] = []  # between epochs
        self._finishing_times: list[float] = []
        self._last_step, self._has_spoken = 0.0, False
        self._plans_at = schedule.warmup_steps if deadline else None

    def on_train_batch_end(self, trainer: Trainer, _: LightningModule, outputs: Any, __: Any, index: int) -> None:
        step, schedule = trainer.global_step, self.schedule
        if (self._has_spoken and not self._plans_at) or (index + 1) % trainer.accumulate_grad_batches:
            return
        if step % 10 == 0:
            outputs["loss"].item()  # a GPU runs behind the host
        now = time.time()
        starts_epoch = index < trainer.accumulate_grad_batches and schedule.steps_per_epoch > 1
        if self._last_step:
            (self._pauses if starts_epoch else self._step_seconds).append(now - self._last_step)
        self._last_step = now
        if self._plans_at and step < self._plans_at:
            return
        timed = self._step_seconds[_UNTIMED_STEPS:] or self._step_seconds[-1:]
        is_enough = sum(timed) > _SECONDS_TO_JUDGE or len(timed) >= _STEPS_TO_JUDGE or step >= schedule.steps
        if not timed or not (self._plans_at or is_enough):
            return
        per_step = statistics.fmean(timed)
        pause = (
            max(0, statistics.fmean(self._pauses) - per_step)
            if self._pauses
            else per_step * _STEPS_PER_INFERENCE * self._validation_steps
        )
        per_step += pause / schedule.steps_per_epoch
        if self.deadline:
            self._plan(self.deadline, step, per_step, pause)
        if trainer.is_global_zero and not self._has_spoken:
            seconds = (schedule.steps - step + self._scoring_steps * _STEPS_PER_INFERENCE) * per_step + 1
            say(f"Expect about {_duration(seconds)} more, for {schedule.steps:,} steps in all.")
        self._has_spoken = True

    def _plan(self, deadline: Deadline, step: int, per_step: float, pause: float) -> None:
        self._finishing_times.append(deadline.time_finishing())
        seconds = deadline.at - statistics.median(self._finishing_times) - pause - time.time()
        fewest = (
            max(1, (self.schedule.steps - step) // 4) if self._has_spoken else step
        )  # to bring the learning rate down
        left = max(fewest, math.floor(seconds / per_step))
        self.schedule.move_end(step, step + left)
        deadline.on_planned()
        is_far = seconds > _SECONDS_TO_REPLAN and left > max(_STEPS_TO_JUDGE, step / 4)
        self._plans_at = step + left // 2 if is_far else None
        self._step_seconds, self._last_step = [], time.time()


def fastest_of(work: Callable[[], object]) -> float:
    """The seconds that `work` takes, after one call to warm up."""
    times = []
    for _ in range(3):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times[1:])


def seconds_per_image(plan: Plan, hardware: Hardware) -> float:
    """Time a training step of the plan's network."""
    size, device = plan.size, hardware.own_device
    network = use_quickest_kernels(OrdinalNetwork(plan.architecture(num_ranks=2)))
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    network.freeze(plan.backbone.frozen or 0, bool(plan.backbone.frozen_depthwise))
    pixels = 255 * torch.rand(16 if device.type == "cpu" else 128, *size, 3, device=device)

    def step() -> float:
        with torch.autocast(device.type, hardware.autocast_type, enabled=hardware.autocast_type is not None):
            loss = network(pixels).sum()
        loss.backward()
        return loss.item()

    return fastest_of(step) / len(pixels)


def _duration(seconds: float) -> str:
    """
    >>> _duration(42), _duration(200), _duration(9000)
    ('42 s', '3.3 min', '2.5 h')
    """
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.2g} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
