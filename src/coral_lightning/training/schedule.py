"""The length of a run in steps, and its learning rate at each of them. Imports no torch."""

import math
from dataclasses import dataclass, field

from coral_lightning.errors import UserError, require_choice
from coral_lightning.settings import OptimizerSettings, TrainSettings


@dataclass
class Schedule:
    """The learning rate warms up, then falls in a line to zero. If a time budget moves the end, the line bends."""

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
        """The learning rate at a step, as a share of the highest."""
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
        """The learning rates up to `step` stay as they were, so that the final schedule repeats the run."""
        if step > self.warmup_steps:
            self.replans.append([step, self.steps])
        self.steps = end


def make_schedule(settings: TrainSettings, batches: int) -> Schedule:
    """The schedule of a run whose epochs have this many batches."""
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
    steps = steps or settings.estimated_steps
    if epochs is None and steps is None:
        epochs = max(1, settings.optimizer.epochs or 1, math.ceil((settings.optimizer.min_steps or 0) / per_epoch))
    total = min(value for value in (steps, epochs and epochs * per_epoch) if value)
    return Schedule.of(settings.optimizer, total, per_epoch)
