"""The optimiser, its learning rates, the weights of the loss, and the moving average of the model."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from coral_lightning.errors import UserError, require_choice
from coral_lightning.model.losses import balanced_weights, importance_weights
from coral_lightning.model.model import Model
from coral_lightning.model.network import OrdinalNetwork
from coral_lightning.settings import TrainSettings
from coral_lightning.training.plan import LARGEST_BATCH

_CAUTIOUS_LR, _HEAD_LR = 2e-4, 4e-3  # at the largest batch
_LR_PER_WEIGHT, _HIGHEST_LR = 0.07, 1e-2


def learning_rates(settings: TrainSettings, backbone: nn.Module, batch_size: int) -> tuple[float, float]:
    """The learning rate of the backbone, and that of the head's weights."""
    keys, given = settings.backbone, settings.optimizer.lr
    if given is not None and given <= 0:
        raise UserError(f"optimizer.lr={given} must be positive.")
    reference, factor = keys.scratch_lr or _CAUTIOUS_LR, 1.0
    if keys.pretrained or settings.init:
        reference = keys.lr or _lr_for_weights(backbone)
        factor = keys.head_lr_factor or (1.0 if keys.lr else max(1.0, _HEAD_LR / reference))
    lr = given or reference * math.sqrt(batch_size / LARGEST_BATCH)
    return lr, lr * factor


@torch.no_grad()
def _lr_for_weights(backbone: nn.Module) -> float:
    """Under batch normalisation a step counts only in proportion to the weights, whose size varies tenfold."""
    kernels = [part.weight for part in backbone.modules() if isinstance(part, nn.Conv2d)]
    if not kernels or sum(isinstance(part, nn.BatchNorm2d) for part in backbone.modules()) < len(kernels) / 2:
        return _CAUTIOUS_LR
    size = torch.stack([kernel.square().mean().sqrt() for kernel in kernels]).median().item()
    return float(f"{min(_HIGHEST_LR, _LR_PER_WEIGHT * size):.1g}")  # rounded, so that training hardly moves it


def create_optimizer(
    network: OrdinalNetwork, settings: TrainSettings, rates: tuple[float, float], fused: bool
) -> torch.optim.Optimizer:
    """AdamW, which with no decay is the paper's Adam."""
    (lr, head_lr), decay = rates, settings.optimizer.weight_decay
    if decay < 0:
        raise UserError("optimizer.weight_decay must not be negative.")

    def trained(module: nn.Module, matrices: bool) -> list[nn.Parameter]:
        return [part for part in module.parameters() if part.requires_grad and (part.ndim > 1) == matrices]

    heads = nn.ModuleList(network.heads)
    groups: list[dict] = [
        {"name": "backbone", "params": trained(network.backbone, matrices=True), "weight_decay": decay},
        {"name": "head", "params": trained(heads, matrices=True), "weight_decay": decay, "lr": head_lr},
        {"name": "backbone_biases", "params": trained(network.backbone, matrices=False)},
        # Adam moves a bias by about the learning rate in a step, and the biases have many logits to cover.
        {
            "name": "head_biases",
            "params": trained(heads, matrices=False),
            "lr": lr * settings.optimizer.bias_lr_factor,
        },
    ]
    return torch.optim.AdamW(groups, lr=lr, weight_decay=0.0, fused=fused or None)


class MovingAverage:
    """Averages weights. It keeps both models' tensors, which timm's and Lightning's look up again at every step."""

    def __init__(self, averaged: nn.Module, current: nn.Module, decay: float) -> None:
        if not 0 < decay < 1:
            raise UserError("optimizer.average is a decay between 0 and 1, such as 0.99.")
        pairs = list(zip(averaged.state_dict().values(), current.state_dict().values(), strict=True))
        self.decay = decay
        self._floats = list(zip(*(pair for pair in pairs if pair[0].is_floating_point()), strict=True))
        self._integers = list(zip(*(pair for pair in pairs if not pair[0].is_floating_point()), strict=True))

    def update(self, step: int) -> None:
        torch._foreach_lerp_(self._floats[0], self._floats[1], 1 - min(self.decay, step / (step + 10)))
        if self._integers:
            torch._foreach_copy_(self._integers[0], self._integers[1])


def loss_weights(settings: TrainSettings, model: Model) -> list[tuple[Tensor, Tensor]]:
    """For each target, the weights of its K-1 tasks and of its K classes."""
    if not model.network.head.has_tasks and settings.task_weights != "uniform":
        raise UserError(f"head={settings.head.name} has no tasks to weigh. Drop task_weights, or use class_weights.")
    counted = model.provenance.rank_counts or [[1] * len(scale) for scale in model.spec.scales.values()]
    return [
        (
            _weights(
                "task_weights", settings.task_weights, len(counts) - 1, "paper", partial(importance_weights, counts)
            ),
            _weights(
                "class_weights", settings.class_weights, len(counts), "balanced", partial(balanced_weights, counts)
            ),
        )
        for counts in map(torch.tensor, counted)
    ]


def _weights(key: str, value: Any, length: int, formula_name: str, formula: Callable[[], Tensor]) -> Tensor:
    if not isinstance(value, list):
        require_choice(key, value, ["uniform", formula_name, "[a list of numbers]"])
        return formula().float() if value == formula_name else torch.ones(length)
    if len(value) != length or not all(isinstance(item, int | float) and 0 < item < math.inf for item in value):
        raise UserError(f"On this scale {key} must be {length} positive numbers, but it is {value}.")
    return torch.tensor(value, dtype=torch.float32)
