"""What follows from the settings and the number of images: batch, length, schedule and loss weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from coral_lightning.errors import UserError, require_choice
from coral_lightning.model.losses import balanced_weights, importance_weights
from coral_lightning.settings import OptimizerSettings, TrainSettings

LARGEST_BATCH, SMALLEST_BATCH = 256, 16
_STEPS_PER_EPOCH = 32


@dataclass
class Schedule:
    """Warm up, then fall in a line to zero. If the end moves, the line bends towards the new one."""

    steps: int
    steps_per_epoch: int
    warmup_steps: int
    is_constant: bool = False
    replans: list[list[int]] = field(default_factory=list)  # each [step, the end that was planned until then]

    @staticmethod
    def of(settings: OptimizerSettings, steps: int, steps_per_epoch: int) -> "Schedule":
        require_choice("optimizer.schedule", settings.schedule, ["linear", "constant"])
        if not 0 <= settings.warmup < 1:
            raise UserError("optimizer.warmup is a share of the steps, between 0 and 1.")
        warmup_steps, replans = max(1, round(settings.warmup * steps)), list(settings.replans or [])
        if not all(isinstance(pair, list) and len(pair) == 2 and warmup_steps < pair[0] < pair[1] for pair in replans):
            raise UserError("optimizer.replans does not fit this length. Give it as a run printed it, or drop it.")
        return Schedule(steps, steps_per_epoch, warmup_steps, settings.schedule == "constant", replans)

    @property
    def epochs(self) -> int:
        return math.ceil(self.steps / self.steps_per_epoch)

    def factor(self, step: int) -> float:
        if self.is_constant:
            return 1.0
        if step < self.warmup_steps:
            return (step + 1) / self.warmup_steps
        start, height = self.warmup_steps, 1.0
        for until, end in self.replans:
            if step <= until:
                return height * (end - step) / (end - start)
            start, height = until, height * (end - until) / (end - start)
        return max(0.0, height * (self.steps - step) / max(1, self.steps - start))

    def move_end(self, step: int, end: int) -> None:
        """The rates up to `step` stay as they were, so that the final schedule repeats the run."""
        if step > self.warmup_steps:
            self.replans.append([step, self.steps])
        self.steps = end


def power_of_two_batch(wanted: float, largest: int = LARGEST_BATCH) -> int:
    return 2 ** int(math.log2(min(max(wanted, SMALLEST_BATCH), largest)))


def choose_batch_size(settings: TrainSettings, images: int, devices: int) -> int:
    """A size that the command names must suit the devices; any other is rounded up until it does."""
    given = settings.batch_size
    if given is not None and settings.is_given("batch_size") and (given % devices or given < 2 * devices):
        raise UserError(
            f"batch_size={given} is the total over {devices} device(s), "
            f"so it must be a multiple of {devices} and at least {2 * devices}."
        )
    batch = given or power_of_two_batch(images / _STEPS_PER_EPOCH)
    return devices * max(2, math.ceil(min(batch, images) / devices))


def make_schedule(settings: TrainSettings, batches: int) -> Schedule:
    keys = ("max_epochs", "max_steps", "accumulate_grad_batches", "limit_train_batches")
    epochs, steps, accumulated, limit = (settings.trainer.get(key) for key in keys)
    epochs, steps = (None if value == -1 else value for value in (epochs, steps))  # Lightning's "no limit"
    for key, value in zip(keys, (epochs, steps, accumulated), strict=False):
        if value is not None and not (isinstance(value, int) and value > 0):
            raise UserError(f"trainer.{key}={value} must be a whole number, at least 1.")
    if limit is not None:
        if not isinstance(limit, int | float) or limit <= 0:
            raise UserError(f"trainer.limit_train_batches={limit} must be a positive count or share.")
        batches = min(batches, limit) if isinstance(limit, int) else max(1, int(batches * limit))
    per_epoch = math.ceil(batches / (accumulated or 1))
    if epochs is None and steps is None:
        epochs = max(1, settings.optimizer.epochs or 1, math.ceil((settings.optimizer.min_steps or 0) / per_epoch))
    total = min(value for value in (steps, epochs and epochs * per_epoch) if value)
    return Schedule.of(settings.optimizer, total, per_epoch)


def loss_weights(settings: TrainSettings, counts: Tensor, has_tasks: bool) -> tuple[Tensor, Tensor]:
    """The weights of the K-1 tasks and of the K classes."""
    if not has_tasks and settings.task_weights != "uniform":
        raise UserError(f"head={settings.head.name} has no tasks to weigh. Drop task_weights, or use class_weights.")
    return (
        _weights("task_weights", settings.task_weights, len(counts) - 1, "paper", lambda: importance_weights(counts)),
        _weights("class_weights", settings.class_weights, len(counts), "balanced", lambda: balanced_weights(counts)),
    )


def _weights(key: str, value: Any, length: int, formula_name: str, formula: Callable[[], Tensor]) -> Tensor:
    if not isinstance(value, list):
        require_choice(key, value, ["uniform", formula_name, "[a list of numbers]"])
        return formula().float() if value == formula_name else torch.ones(length)
    if len(value) != length or not all(isinstance(item, int | float) and 0 < item < math.inf for item in value):
        raise UserError(f"On this scale {key} must be {length} positive numbers, but it is {value}.")
    return torch.tensor(value, dtype=torch.float32)
