"""Split-conformal intervals around a prediction.

A rank's plausibility is the probability of that rank or any rank farther from the prediction on its side.
It falls on both sides, so the ranks above a threshold are contiguous and contain the prediction.
"""

import math

import torch
from torch import Tensor

from coral_lightning.errors import UserError

DEFAULT_LEVEL = 0.9


def plausibility(distribution: Tensor, predicted: Tensor) -> Tensor:
    ranks = torch.arange(distribution.shape[1], device=distribution.device)
    at_most = distribution.cumsum(1)
    at_least = distribution.flip(1).cumsum(1).flip(1)
    tails = torch.where(ranks < predicted[:, None], at_most, at_least).clamp(max=1.0)
    return torch.where(ranks == predicted[:, None], 1.0, tails)


def calibration_scores(distribution: Tensor, predicted: Tensor, true: Tensor) -> Tensor:
    """The plausibility of each validation image's true rank, ascending."""
    return plausibility(distribution, predicted).gather(1, true[:, None])[:, 0].sort().values


def images_needed(level: float) -> int:
    """The fewest validation images that can support a level.

    >>> images_needed(0.9), images_needed(0.99)
    (9, 99)
    """
    if not 0 < level < 1:
        raise UserError(f"level={level} must lie between 0 and 1, such as level=0.9 for 90%.")
    return math.ceil(1 / (1 - level) - 1e-9) - 1


def conformal_threshold(scores: Tensor, level: float) -> float | None:
    """The least plausibility to keep, or None with too few scores."""
    if len(scores) < images_needed(level):
        return None
    misses_allowed = max(1, math.floor((1 - level) * (len(scores) + 1) + 1e-9))
    return float(scores[misses_allowed - 1])


def interval(distribution: Tensor, predicted: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
    """The lowest and the highest rank index of each image's interval."""
    ranks = torch.arange(distribution.shape[1], device=distribution.device)
    kept = plausibility(distribution, predicted) >= threshold
    below = (kept & (ranks < predicted[:, None])).sum(1)
    above = (kept & (ranks > predicted[:, None])).sum(1)
    return predicted - below, predicted + above
