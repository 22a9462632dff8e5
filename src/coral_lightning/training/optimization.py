"""The optimiser, its rates, and the moving average of the weights."""

import math

import torch
from torch import nn

from coral_lightning.errors import UserError
from coral_lightning.model.network import OrdinalNetwork
from coral_lightning.settings import TrainSettings
from coral_lightning.training.plan import LARGEST_BATCH

_CAUTIOUS_LR, _HEAD_LR = 2e-4, 4e-3  # at the largest batch
_LR_PER_WEIGHT, _HIGHEST_LR = 0.07, 1e-2


def learning_rates(settings: TrainSettings, backbone: nn.Module, batch_size: int) -> tuple[float, float]:
    """The backbone's rate, and that of the head's weights."""
    keys, given = settings.backbone, settings.optimizer.lr
    if given is not None and given <= 0:
        raise UserError(f"optimizer.lr={given} must be positive.")
    reference, factor = keys.scratch_lr or _CAUTIOUS_LR, 1.0
    if keys.pretrained or settings.init:
        reference = keys.lr or _rate_for_weights(backbone)
        factor = keys.head_lr_factor or (1.0 if keys.lr else max(1.0, _HEAD_LR / reference))
    lr = given or reference * math.sqrt(batch_size / LARGEST_BATCH)
    return lr, lr * factor


@torch.no_grad()
def _rate_for_weights(backbone: nn.Module) -> float:
    """Under batch normalisation only a step's size against the weights' matters, and theirs vary tenfold by recipe."""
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

    groups: list[dict] = [
        {"name": "backbone", "params": trained(network.backbone, matrices=True), "weight_decay": decay},
        {"name": "head", "params": trained(network.head, matrices=True), "weight_decay": decay, "lr": head_lr},
        {"name": "backbone_biases", "params": trained(network.backbone, matrices=False)},
        # Adam moves a bias by about the rate per step, and the thresholds have many logits to cover.
        {
            "name": "head_biases",
            "params": trained(network.head, matrices=False),
            "lr": lr * settings.optimizer.bias_lr_factor,
        },
    ]
    return torch.optim.AdamW(groups, lr=lr, weight_decay=0.0, fused=fused or None)


class MovingAverage:
    """Holds on to both models' tensors. timm's and Lightning's averaging look them all up again at every step."""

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
