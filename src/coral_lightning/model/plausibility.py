"""Intervals around a prediction. `calibration` chooses their thresholds.

A rank's plausibility falls with its distance from the distribution's mean, in standard deviations, counted away
from the prediction. So the ranks above a threshold are contiguous and contain the prediction. Scores made of the
probabilities themselves lean on the outermost biases, which are the worst fitted, and give no narrower intervals.
"""

import torch
from torch import Tensor


def plausibility(distribution: Tensor, predicted: Tensor) -> Tensor:
    ranks = torch.arange(distribution.shape[1], device=distribution.device)
    deviations = ranks - (distribution * ranks).sum(1, keepdim=True)
    spread = (distribution * deviations**2).sum(1, keepdim=True).clamp(min=1e-6).sqrt()
    outward = deviations * (ranks - predicted[:, None]).float().sign() / spread
    return 1 / (1 + outward.clamp(min=0))


def interval(distribution: Tensor, predicted: Tensor, thresholds: Tensor) -> tuple[Tensor, Tensor]:
    """The lowest and the highest rank index that reach their own threshold of plausibility, or the prediction."""
    ranks = torch.arange(distribution.shape[1], device=distribution.device)
    kept = torch.where(plausibility(distribution, predicted) >= thresholds, ranks, predicted[:, None])
    return kept.amin(1), kept.amax(1)
