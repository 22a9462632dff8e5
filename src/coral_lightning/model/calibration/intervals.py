"""Split-conformal prediction intervals at any level. Imports no torch.

The images of one subject tend to be hit or missed together, so the guarantee rests on the number of subjects. With one
image for each subject this is ordinary split-conformal prediction, and with subjects of equal size it is the
hierarchical form of it.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from coral_lightning.errors import UserError, require_choice
from coral_lightning.ordinal.predictions import Predictions

DEFAULT_LEVEL = 0.9
_MISSES_PER_POOL = 5  # a rank borrows images from its neighbours until its cutoff rests on this many misses


def subjects_needed(level: float) -> int:
    """The fewest validation subjects that can support a level.

    >>> subjects_needed(0.9), subjects_needed(0.99)
    (9, 99)
    """
    if not 0 < level < 1:
        raise UserError(f"level={level} must lie between 0 and 1, such as level=0.9 for 90%.")
    return math.ceil(1 / (1 - level) - 1e-9) - 1


def plausibility(probabilities: Any, predicted: Any, library: Any = np) -> Any:
    """A score for each rank, which falls with its distance from the distribution's mean, in standard deviations.

    The distance is counted away from the prediction, so the ranks above any cutoff are contiguous and include it.
    Scores made of the probabilities themselves depend on the outermost biases, which are the worst fitted, and they
    gave no narrower intervals. `library` is NumPy, or torch when this is exported into an ONNX file.
    """
    ranks = library.arange(probabilities.shape[1], dtype=library.float32)
    deviations = ranks - (probabilities * ranks).sum(1)[:, None]
    spread = library.sqrt((probabilities * deviations**2).sum(1)[:, None].clip(min=1e-6))
    outward = library.where(ranks > predicted[:, None], deviations, -deviations) * (ranks != predicted[:, None])
    return 1 / (1 + (outward / spread).clip(min=0))


def interval_bounds(probabilities: Any, predicted: Any, unfamiliar: Any, cutoffs: Any, library: Any = np) -> Any:
    """The lowest and the highest rank whose plausibility reaches its cutoff, as (images, 2).

    The calibration does not hold for an unfamiliar image, so for such an image every rank stays possible.
    """
    is_inside = (plausibility(probabilities, predicted, library) >= cutoffs) | unfamiliar[:, None]
    kept = library.where(is_inside, library.arange(probabilities.shape[1]), predicted[:, None])
    return library.stack([library.amin(kept, 1), library.amax(kept, 1)], 1)


def with_intervals(found: Predictions, cutoffs: np.ndarray | None) -> Predictions:
    """The predictions with their bounds, if there are cutoffs."""
    flags = np.zeros(len(found), dtype=bool) if found.unfamiliar is None else found.unfamiliar
    bounds = None if cutoffs is None else interval_bounds(found.probabilities, found.predicted, flags, cutoffs)
    return replace(found, bounds=bounds)


@dataclass(frozen=True)
class Intervals:
    """For each validation image: how plausible the model found its true rank, that rank, and its subject."""

    scores: np.ndarray
    ranks: np.ndarray
    subjects: np.ndarray

    @staticmethod
    def fit(validation: Predictions) -> "Intervals":
        """From the predictions of a model or an ensemble for its validation images."""
        scores = plausibility(validation.probabilities, validation.predicted)[range(len(validation)), validation.true]
        return Intervals(scores, validation.true, np.unique(validation.groups, return_inverse=True)[1])

    def problem(self, level: float) -> str | None:
        """Why there is no interval at this level, or None if there is."""
        needed, count, subjects = subjects_needed(level), len(self.scores), len(np.unique(self.subjects))
        if self._misses_allowed(np.ones(count, dtype=bool), level) >= 0:
            return None
        start, remedy = f"No {100 * level:g}% intervals: they need {needed} validation", "Lower level, or train again"
        if subjects == count:
            return f"{start} images, and there are {count}. {remedy} with more images or a larger dataset.val_share."
        uneven = ", of very different sizes" * (subjects >= needed)
        return (
            f"{start} subjects of similar size, and there are too few subjects ({subjects}{uneven}). "
            f"{remedy} with more subjects or a larger dataset.val_share."
        )

    def cutoffs(self, num_ranks: int, level: float, kind: str = "overall") -> np.ndarray | None:
        """The least plausibility at which each rank is inside an interval, or None if there are too few subjects."""
        require_choice("intervals", kind, ["overall", "per_rank"])
        if self.problem(level):
            return None
        if kind == "overall":
            return np.full(num_ranks, self._cutoff(np.ones(len(self.scores), dtype=bool), level), np.float32)
        return np.array([self._cutoff(self._pool(rank, level), level) for rank in range(num_ranks)], np.float32)

    def _pool(self, rank: int, level: float) -> np.ndarray:
        """The images that set one rank's cutoff."""
        distances = np.abs(self.ranks - rank)
        wanted = min(len(self.scores), _MISSES_PER_POOL * (subjects_needed(level) + 1) - 1)
        pools = (distances <= radius for radius in np.unique(distances))
        pool = next(pool for pool in pools if pool.sum() >= wanted and self._misses_allowed(pool, level) >= 0)
        # Easy neighbours must not drown a hard rank that has enough images of its own.
        return distances == 0 if pool.sum() > 3 * wanted and self._misses_allowed(distances == 0, level) >= 0 else pool

    def _misses_allowed(self, rows: np.ndarray, level: float) -> int:
        """The level must hold even if every image of one more subject is missed."""
        sizes = np.unique(self.subjects[rows], return_counts=True)[1]
        one_more = (sizes**2).sum() / sizes.sum() if len(sizes) else 1  # the size of a typical image's subject
        return math.floor((1 - level) * (sizes.sum() + one_more) - one_more + 1e-9)

    def _cutoff(self, rows: np.ndarray, level: float) -> float:
        return float(np.sort(self.scores[rows])[self._misses_allowed(rows, level)])
