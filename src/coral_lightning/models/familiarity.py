"""Whether an image is like the training images: the Mahalanobis distance of each middle stage's mean activations.

The last stage is left out. It has learned to ignore what does not bear on the label, such as blur.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from coral_lightning.models.backbones import stage_names

_FLAGGED_SHARE = 0.01
_LEAST_DEVIATIONS = 3.0  # with few validation images, their own 99th percentile would flag many more


@dataclass(frozen=True)
class Familiarity:
    """Each list has one entry per stage. `limit` is in standard deviations of the logarithm of the distance."""

    stages: list[str]
    means: list[Tensor]
    whiteners: list[Tensor]
    centre: Tensor
    spread: Tensor
    limit: float

    def strangeness(self, activations: Tensor) -> Tensor:
        """Above 1 for an unfamiliar image. `activations` holds the stages side by side."""
        distances = _log_distances(activations, self.means, self.whiteners)
        return ((distances - self.centre) / self.spread).amax(1) / self.limit

    @staticmethod
    def fit(stages: list[str], widths: Sequence[int], training: Tensor, validation: Tensor) -> "Familiarity":
        parts = training.double().split(list(widths), dim=1)
        means, whiteners = [part.mean(0).float() for part in parts], [_whitener(part).float() for part in parts]
        distances = _log_distances(validation, means, whiteners)
        centre, spread = distances.mean(0), distances.std(0, correction=0).clamp(min=0.1)
        scores = ((distances - centre) / spread).amax(1)
        limit = max(_LEAST_DEVIATIONS, scores.quantile(1 - _FLAGGED_SHARE, interpolation="higher").item())
        return Familiarity(stages, means, whiteners, centre, spread, limit)


def watched_stages(backbone: nn.Module) -> list[str]:
    """Up to three, at a quarter, a half and three quarters of the depth."""
    names = stage_names(backbone) or [""]
    if len(names) <= 3:
        return names
    return [names[round(len(names) * quarter / 4) - 1] for quarter in (1, 2, 3)]


def _log_distances(activations: Tensor, means: list[Tensor], whiteners: list[Tensor]) -> Tensor:
    parts = zip(activations.split([len(mean) for mean in means], dim=1), means, whiteners, strict=True)
    return torch.stack(
        [(((part - mean) @ whitener).square().mean(1) + 1e-9).log() for part, mean, whitener in parts], 1
    )


def _whitener(activations: Tensor) -> Tensor:
    count, width = activations.shape
    deviations = activations - activations.mean(0)
    scale = deviations.square().mean(0).sqrt()
    scale = scale + 0.05 * scale.mean() + 1e-9  # a channel that is all but dead must not dominate
    standard = deviations / scale
    variances, directions = torch.linalg.eigh(standard.T @ standard / count)
    shrinkage = 0.02 * max(0.25, width / count)
    return directions / (variances.clamp(min=0) + shrinkage).sqrt() / scale[:, None]
