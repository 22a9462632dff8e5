"""Split-conformal intervals around a prediction.

A rank's plausibility falls with its distance from the distribution's mean, in standard deviations, counted away
from the prediction. So the ranks above a threshold are contiguous and contain the prediction. Tail probabilities
would do too, but they lean on the outermost thresholds, which are the worst fitted, and give wider intervals.
"""

import math

import torch
from torch import Tensor

from coral_lightning.errors import UserError

DEFAULT_LEVEL = 0.9


def plausibility(distribution: Tensor, predicted: Tensor) -> Tensor:
    ranks = torch.arange(distribution.shape[1], device=distribution.device)
    deviations = ranks - (distribution * ranks).sum(1, keepdim=True)
    spread = (distribution * deviations**2).sum(1, keepdim=True).clamp(min=1e-6).sqrt()
    outward = deviations * (ranks - predicted[:, None]).float().sign() / spread
    return 1 / (1 + outward.clamp(min=0))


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
