"""Whether an image is like the training images: the Mahalanobis distance of each middle stage's mean activations.

The last stage is left out. It has learned to ignore what does not bear on the label, such as blur.
Activations are compared by their ratios, since lost detail shows as channels that fall from small to almost zero.
A plain border hardly moves those means, and yet it shifts grades, so it is looked for in the pixels.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from coral_lightning.model.backbones import stage_names

_FLAGGED_SHARE = 0.01
_ENOUGH_IMAGES = 500  # the 99th percentile of fewer validation images would flag many more
_LEAST_DEVIATIONS, _LEAST_DEVIATIONS_IF_FEW = 2.0, 3.0
_FAINT = 0.02  # of a stage's mean activation; below it, differences count rather than ratios
_SHRINKAGE = 0.5
_PLAIN_RANGE, _PLAIN_MARGIN = 6, 0.08  # grey levels within a line; and a share of the lines


@dataclass(frozen=True)
class UnfamiliarCheck:
    """The statistics of the training images' activations.

    `units` has one entry for each channel, and each list has one for each stage.
    `limit` is in standard deviations of the logarithm of the distance.
    """

    stages: list[str]
    units: Tensor
    means: list[Tensor]
    whiteners: list[Tensor]
    centre: Tensor
    spread: Tensor
    limit: float
    most_plain: Tensor | None = None  # the largest familiar shares of plain rows and of plain columns

    def distance(self, activations: Tensor) -> Tensor:
        """The distance from the training images, scaled so that an image above 1 is unfamiliar.

        `activations` holds the mean activations of the stages side by side, and then `plain_lines`.
        """
        distances = _log_distances((activations[:, :-2] / self.units).asinh(), self.means, self.whiteners)
        distance = ((distances - self.centre) / self.spread).amax(1) / self.limit
        return (
            distance if self.most_plain is None else distance.maximum((activations[:, -2:] / self.most_plain).amax(1))
        )

    @staticmethod
    def fit(
        stages: list[str], widths: Sequence[int], training: Tensor, validation: Tensor, cases: Tensor
    ) -> "UnfamiliarCheck":
        """A case is unfamiliar if any of its images is, so the limit follows from the validation `cases`."""
        most_plain = torch.cat([training, validation])[:, -2:].quantile(
            1 - _FLAGGED_SHARE / 4, 0, interpolation="higher"
        )
        widths, training, validation = widths[:-1], training[:, :-2], validation[:, :-2]
        sizes = [part.abs().mean().expand(part.shape[1]) for part in training.split(list(widths), dim=1)]
        units = _FAINT * torch.cat(sizes) + 1e-9
        parts = (training / units).asinh().double().split(list(widths), dim=1)
        means, whiteners = [part.mean(0).float() for part in parts], [_whitener(part).float() for part in parts]
        distances = _log_distances((validation / units).asinh(), means, whiteners)
        centre, spread = distances.mean(0), distances.std(0, correction=0).clamp(min=0.1)
        scores = ((distances - centre) / spread).amax(1)
        scores = torch.zeros(int(cases.max()) + 1).scatter_reduce(0, cases, scores, "amax", include_self=False)[
            cases.unique()
        ]
        least = _LEAST_DEVIATIONS_IF_FEW if len(scores) < _ENOUGH_IMAGES else _LEAST_DEVIATIONS
        limit = max(least, scores.quantile(1 - _FLAGGED_SHARE, interpolation="higher").item())
        return UnfamiliarCheck(stages, units, means, whiteners, centre, spread, limit, most_plain + _PLAIN_MARGIN)


def plain_lines(pixels: Tensor) -> Tensor:
    """For each image, the shares of its rows and of its columns that have a single colour."""
    images = pixels.float()
    ranges = ((images.amax(axis) - images.amin(axis)).amax(2) for axis in (2, 1))
    return torch.stack([(lines <= _PLAIN_RANGE).float().mean(1) for lines in ranges], 1)


def watched_stages(backbone: nn.Module) -> list[str]:
    """The names of up to three stages, at a quarter, a half and three quarters of the depth."""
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
    deviations = activations - activations.mean(0)
    scale = deviations.square().mean(0).sqrt()
    scale = scale + 0.05 * scale.mean() + 1e-9  # a channel that is all but dead must not dominate
    standard = deviations / scale
    variances, directions = torch.linalg.eigh(standard.T @ standard / len(standard))
    return directions / (variances.clamp(min=0) + _SHRINKAGE).sqrt() / scale[:, None]
