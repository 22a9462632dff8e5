"""Ridge regression in closed form, with the exact prediction that each subject would get if it were left out."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_PENALTIES = 10 ** np.arange(-2.5, 1.6, 0.5)  # in units of the number of features
_MOST_JUDGED = 2000  # images whose left-out errors choose the penalty
_RANK_TOLERANCE = 1e-9


class LinearScore(NamedTuple):
    """A score that is `features @ weights + bias`."""

    weights: Tensor
    bias: Tensor


@dataclass(frozen=True)
class Ridge:
    """A fit on standardised features. The penalty is the one with the least left-out error.

    Example:
        >>> features = torch.randn(50, 3, generator=torch.Generator().manual_seed(0))
        >>> ridge = Ridge.fit(features, features[:, 0], units=np.arange(50))
        >>> bool((ridge.left_out(features) - features[:, 0]).abs().max() < 0.01)
        True
    """

    score: LinearScore
    _projection: Tensor  # from features with a 1 appended to coordinates in which the hat matrix is a plain product
    _coordinates: Tensor  # of the training images
    _residuals: Tensor  # each training image's error when its unit is left out
    _units: np.ndarray

    @staticmethod
    def fit(features: Tensor, targets: Tensor, units: np.ndarray) -> "Ridge":
        """`units` has one number for each image. Images with the same number are left out together."""
        features, targets = features.double(), targets.double()
        mean, spread = features.mean(0), features.std(0)
        spread = spread + 1e-3 * spread.mean() + 1e-12  # a feature that hardly varies must not be blown up
        standard = (features - mean) / spread
        count, width = standard.shape
        variances, vectors = torch.linalg.eigh(standard.T @ standard if count > width else standard @ standard.T)
        del features
        is_kept = variances > _RANK_TOLERANCE * variances[-1]
        variances, vectors = variances[is_kept], vectors[:, is_kept]
        directions = vectors if count > width else standard.T @ vectors / variances.sqrt()
        components = standard @ directions

        products = components.T @ targets

        def solve(penalty: float, rows: np.ndarray) -> tuple[Tensor, Tensor, Tensor, Tensor]:
            scale = (variances + penalty * width).rsqrt()
            # The last coordinate is the intercept, which has no penalty.
            coordinates = torch.nn.functional.pad(components[rows] * scale, (0, 1), value=count**-0.5)
            solution = torch.cat([products * scale, targets.sum()[None] * count**-0.5])
            errors = _left_out_errors(coordinates, targets[rows] - coordinates @ solution, units[rows])
            return scale, coordinates, solution, errors

        names, sizes = np.random.default_rng(0).permutation(np.unique(units, return_counts=True), axis=1)
        judged = np.flatnonzero(np.isin(units, names[sizes.cumsum() - sizes < _MOST_JUDGED]))
        best = min(_PENALTIES, key=lambda penalty: solve(penalty, judged)[-1].abs().mean().item())
        scale, coordinates, solution, residuals = solve(best, np.arange(count))
        linear = directions * scale / spread[:, None]
        projection = torch.nn.functional.pad(torch.cat([linear, -mean[None] @ linear]), (0, 1))
        projection[-1, -1] = count**-0.5
        weights = projection @ solution
        return Ridge(LinearScore(weights[:-1], weights[-1]), projection, coordinates, residuals, units)

    def left_out(self, features: Tensor, units: np.ndarray | None = None) -> Tensor:
        """Score each row by the fit without its unit. By default there is one row for each training image."""
        features = features.double()
        coordinates = torch.nn.functional.pad(features, (0, 1), value=1.0) @ self._projection
        names, codes = np.unique(np.r_[self._units, self._units if units is None else units], return_inverse=True)
        trained, asked = torch.tensor(codes).split([len(self._units), len(features)])
        pulls = self._coordinates * self._residuals[:, None]
        pull_of_unit = torch.zeros(len(names), pulls.shape[1], dtype=pulls.dtype).index_add_(0, trained, pulls)
        return features @ self.score.weights + self.score.bias - (coordinates * pull_of_unit[asked]).sum(1)


def _left_out_errors(coordinates: Tensor, errors: Tensor, units: np.ndarray) -> Tensor:
    """Solve (1 - H) r = e within each unit, where H is the hat matrix. Units of one size are solved together."""
    order, result = np.argsort(units, kind="stable"), torch.empty_like(errors)
    sizes = np.unique(units, return_counts=True)[1]
    for size in np.unique(sizes).tolist():
        rows = torch.tensor(order[sizes.repeat(sizes) == size].reshape(-1, size))
        blocks, own = coordinates[rows], errors[rows][..., None]
        identity = (1 + _RANK_TOLERANCE) * torch.eye(min(blocks.shape[1:]), dtype=blocks.dtype)
        if size <= blocks.shape[2]:
            result[rows] = torch.linalg.solve(identity - blocks @ blocks.mT, own)[..., 0]
        else:  # by Woodbury's identity, so that the work does not grow with the cube of a unit's size
            result[rows] = (own + blocks @ torch.linalg.solve(identity - blocks.mT @ blocks, blocks.mT @ own))[..., 0]
    return result
