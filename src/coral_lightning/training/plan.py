"""Settings that follow from the size of the data: batch, epochs, learning rate and loss weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from coral_lightning.errors import UserError, require_choice
from coral_lightning.ordinal.losses import balanced_weights, importance_weights
from coral_lightning.settings import TrainSettings

_REFERENCE_BATCH = 256
_SMALLEST_BATCH = 16
_STEPS_PER_EPOCH = 32


@dataclass(frozen=True)
class Plan:
    batch_size: int
    epochs: int
    steps: int
    lr: float
    images_per_device: int  # over the whole run


def make_plan(settings: TrainSettings, images: int, devices: int) -> Plan:
    batch = settings.batch_size
    if batch is None:
        batch = 2 ** int(math.log2(min(max(images / _STEPS_PER_EPOCH, _SMALLEST_BATCH), _REFERENCE_BATCH)))
    elif batch % devices or batch < 2 * devices:
        raise UserError(
            f"batch_size={batch} is the total over {devices} device(s), "
            f"so it must be a multiple of {devices} and at least {2 * devices}."
        )
    batch = devices * max(2, math.ceil(min(batch, images) / devices))

    epochs, steps = _length(settings, math.ceil(images / batch))
    lr = settings.optimizer.lr
    if lr is None:
        reference = settings.backbone.lr if settings.backbone.pretrained else settings.backbone.scratch_lr
        lr = reference * math.sqrt(batch / _REFERENCE_BATCH)
    elif lr <= 0:
        raise UserError(f"optimizer.lr={lr} must be positive.")
    return Plan(batch, epochs, steps, lr, epochs * images // devices)


def _length(settings: TrainSettings, batches: int) -> tuple[int, int]:
    """The epochs and the optimiser steps of the whole run."""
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
        epochs = max(1, settings.optimizer.epochs, math.ceil(settings.optimizer.min_steps / per_epoch))
    total = min(value for value in (steps, epochs and epochs * per_epoch) if value)
    return math.ceil(total / per_epoch), total


def loss_weights(settings: TrainSettings, counts: Tensor) -> tuple[Tensor, Tensor]:
    """The weights of the K-1 tasks and of the K classes."""
    if settings.head.name == "cross_entropy" and settings.task_weights != "uniform":
        raise UserError("head=cross_entropy has no tasks to weigh. Drop task_weights, or use class_weights.")
    return (
        _weights(
            "task_weights",
            settings.task_weights,
            len(counts) - 1,
            "paper",
            lambda: importance_weights(counts),
        ),
        _weights("class_weights", settings.class_weights, len(counts), "balanced", lambda: balanced_weights(counts)),
    )


def _weights(key: str, value: Any, length: int, formula_name: str, formula: Callable[[], Tensor]) -> Tensor:
    if not isinstance(value, list):
        require_choice(key, value, ["uniform", formula_name, "[a list of numbers]"])
        return formula().float() if value == formula_name else torch.ones(length)
    if len(value) != length or not all(isinstance(item, int | float) and 0 < item < math.inf for item in value):
        raise UserError(f"On this scale {key} must be {length} positive numbers, but it is {value}.")
    return torch.tensor(value, dtype=torch.float32)
