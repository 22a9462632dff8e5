"""The optimiser, its schedule, and the moving average of the weights."""

from collections.abc import Callable

import torch
from torch import nn

from coral_lightning.errors import UserError, require_choice
from coral_lightning.models.network import OrdinalNetwork
from coral_lightning.settings import OptimizerSettings


def check_optimizer(settings: OptimizerSettings) -> None:
    require_choice("optimizer.schedule", settings.schedule, ["linear", "constant"])
    if not (0 <= settings.warmup < 1 and 0 <= (settings.average or 0) < 1 and settings.weight_decay >= 0):
        raise UserError("optimizer.warmup and .average lie between 0 and 1, and .weight_decay is not negative.")


def create_optimizer(
    network: OrdinalNetwork, settings: OptimizerSettings, lr: float, fused: bool
) -> torch.optim.Optimizer:
    """AdamW, which with no decay is the paper's Adam."""

    def of_rank(module: nn.Module, is_matrix: bool) -> list[nn.Parameter]:
        return [parameter for parameter in module.parameters() if (parameter.ndim > 1) == is_matrix]

    groups: list[dict] = [
        {"params": of_rank(network, is_matrix=True), "weight_decay": settings.weight_decay},
        {"params": of_rank(network.backbone, is_matrix=False)},
        # Adam moves a bias by about the rate per step, and the thresholds have many logits to cover.
        {"params": of_rank(network.head, is_matrix=False), "lr": lr * settings.bias_lr_factor},
    ]
    return torch.optim.AdamW(groups, lr=lr, weight_decay=0.0, fused=fused or None)


def rate_factor(settings: OptimizerSettings, total_steps: int) -> Callable[[int], float]:
    """Warm up, then fall in a line to zero; or stay constant."""
    warmup = max(1, round(settings.warmup * total_steps))

    def factor(step: int) -> float:
        if settings.schedule == "constant":
            return 1.0
        return max(0.0, min((step + 1) / warmup, (total_steps - step) / max(1, total_steps - warmup)))

    return factor


@torch.no_grad()
def update_average(averaged: nn.Module, current: nn.Module, decay: float, step: int) -> None:
    """Lightning's own averaging corrupts integer buffers and has no warm-up."""
    pairs = list(zip(averaged.state_dict().values(), current.state_dict().values(), strict=True))
    means, values = zip(*(pair for pair in pairs if pair[0].is_floating_point()), strict=True)
    torch._foreach_lerp_(means, values, 1 - min(decay, step / (step + 10)))
    for mean, value in pairs:
        if not mean.is_floating_point():
            mean.copy_(value)
