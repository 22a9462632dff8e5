"""Confidence intervals for a mean over images, where the images of one subject are not independent.

The method is a t interval with a jackknife over subjects. A small sample often misses the rare subjects on which a
model fails, and then looks both better and more uniform than it is. So each limit is computed as if one more subject
had been tested, with an extreme result on that side. `benchmarks/error_bars.py` measures how often the intervals cover.
"""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

FEWEST_SUBJECTS = 5


class Mean(NamedTuple):
    """A weighted mean over images.

    Attributes:
        values: One number for each image.
        extremes: A low and a high result that an untested subject could have, even if no tested one came near them.
        limits: The lowest and the highest mean that is possible.
        weights: One number for each image, or one for all.
    """

    values: np.ndarray
    extremes: tuple[float, float]
    limits: tuple[float, float] = (-math.inf, math.inf)
    weights: np.ndarray | float = 1.0

    @property
    def estimate(self) -> float:
        return float(np.average(self.values, weights=np.broadcast_to(self.weights, len(self.values))))


class Subjects:
    """The independent units among some images: each named group, and each image whose group is the empty string.

    The effective count is the number of equally large subjects that would tell as much as these do.

    >>> subjects = Subjects(np.array(["ann", "ann", "ann", ""], dtype=object))
    >>> subjects.count, subjects.effective_count
    (2, 1.6)
    """

    def __init__(self, groups: np.ndarray) -> None:
        is_alone = groups == "" if groups.dtype.kind != "i" else False
        self._indices = pd.factorize(np.where(is_alone, np.arange(len(groups)), groups))[0]
        sizes = np.bincount(self._indices)
        self.count = len(sizes)
        self.effective_count = float(sizes.sum() ** 2 / (sizes**2).sum())

    def among(self, chosen: np.ndarray) -> "Subjects":
        """The subjects of some of the images."""
        return Subjects(self._indices[chosen])

    def interval(self, mean: Mean, level: float = 0.95) -> list[float] | None:
        """Return the lower and the upper confidence limit, or None if there are too few subjects."""
        if self.effective_count < FEWEST_SUBJECTS:
            return None
        weights = np.broadcast_to(mean.weights, len(mean.values))
        sizes, totals = (np.bincount(self._indices, column) for column in (weights, weights * mean.values))
        shares, results = sizes[sizes > 0] / sizes.sum(), totals[sizes > 0] / sizes[sizes > 0]
        lower = -_upper_limit(-results, shares, -mean.extremes[0], level)
        upper = _upper_limit(results, shares, mean.extremes[1], level)
        return (np.clip([lower, upper], *mean.limits) + 0.0).tolist()  # adding zero turns -0.0 into 0.0

    def difference_interval(self, differences: np.ndarray, step: float, level: float = 0.95) -> list[float] | None:
        """Return the interval of the mean difference between two models' errors. Ranks lie `step` apart."""
        extreme = max(step, np.abs(differences).mean())  # An untested subject could favour either model by this much.
        return self.interval(Mean(differences, (-extreme, extreme)), level)


def too_few_subjects(count: int, effective_count: float) -> str:
    """Say why there is no confidence interval.

    >>> too_few_subjects(3, 2.9)
    'too few subjects (3, where 5 are needed)'
    >>> too_few_subjects(40, 2.5)
    'too few subjects (40, so unequal in size that they count as 2, where 5 are needed)'
    """
    unequal = f", so unequal in size that they count as {int(effective_count)}" if count >= FEWEST_SUBJECTS else ""
    return f"too few subjects ({count:,}{unequal}, where {FEWEST_SUBJECTS} are needed)"


def _upper_limit(results: np.ndarray, shares: np.ndarray, extreme: float, level: float) -> float:
    added_share = shares @ shares  # This is the size of the subject that an average image belongs to.
    results = np.append(results, max(extreme, results.max()))
    shares = np.append(shares, added_share) / (1 + added_share)
    mean, effective_count = shares @ results, 1 / (shares @ shares)
    changes = shares * (results - mean) / (1 - shares)  # Leaving each subject out moves the mean by this much.
    standard_error = math.sqrt((1 - shares) @ changes**2)
    if not standard_error:
        return mean
    # Rare large errors skew the mean, for which a t interval is too short. The Cornish-Fisher term allows for that.
    skewness = 2 * (((1 - shares) * changes / standard_error) ** 3).sum()
    normal, student = special.ndtri((1 + level) / 2), special.stdtrit(effective_count - 1, (1 + level) / 2)
    return mean + standard_error * max(student, normal + skewness * (normal**2 - 1) / 6)
