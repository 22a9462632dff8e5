"""Split-conformal thresholds for the intervals, at any level. Imports no torch."""

import math
from dataclasses import dataclass

import numpy as np

from coral_lightning.errors import UserError, require_choice

DEFAULT_LEVEL = 0.9
_MISSES_PER_POOL = 5  # a rank borrows from its neighbours until its threshold rests on this many misses


def images_needed(level: float) -> int:
    """The fewest validation images that can support a level.

    >>> images_needed(0.9), images_needed(0.99)
    (9, 99)
    """
    if not 0 < level < 1:
        raise UserError(f"level={level} must lie between 0 and 1, such as level=0.9 for 90%.")
    return math.ceil(1 / (1 - level) - 1e-9) - 1


@dataclass(frozen=True)
class Calibration:
    """Each validation image's true rank, and how plausible the model found it."""

    scores: np.ndarray
    ranks: np.ndarray

    def thresholds(self, num_ranks: int, level: float, intervals: str = "overall") -> np.ndarray | None:
        """The least plausibility at which to keep each rank, or None with too few images."""
        require_choice("intervals", intervals, ["overall", "per_rank"])
        if len(self.scores) < images_needed(level):
            return None
        if intervals == "overall":
            return np.full(num_ranks, _quantile(self.scores, level), np.float32)
        pool = min(len(self.scores), _MISSES_PER_POOL * (images_needed(level) + 1) - 1)
        return np.array([self._of_rank(rank, level, pool) for rank in range(num_ranks)], np.float32)

    def _of_rank(self, rank: int, level: float, pool: int) -> float:
        distances = np.abs(self.ranks - rank)
        own = self.scores[distances == 0]
        pooled = self.scores[distances <= np.partition(distances, pool - 1)[pool - 1]]
        # Easy neighbours must not drown a hard rank that has enough images to speak for itself.
        if len(pooled) > 3 * pool and len(own) >= images_needed(level):
            return _quantile(own, level)
        return _quantile(pooled, level)


def _quantile(scores: np.ndarray, level: float) -> float:
    misses_allowed = max(1, math.floor((1 - level) * (len(scores) + 1) + 1e-9))
    return float(np.partition(scores, misses_allowed - 1)[misses_allowed - 1])
