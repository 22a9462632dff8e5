"""Choosing the thresholds of a decision, so that a promised sensitivity or specificity holds with 95% confidence.

The bound is exact: a threshold is an order statistic of the positives' or the negatives' scores. Each subject counts
once, with its worst image.
"""

import math

import numpy as np
import pandas as pd
from scipy import special

from coral_lightning.errors import UserError
from coral_lightning.ordinal.operating_point import OperatingPoint
from coral_lightning.ordinal.predictions import Predictions

_RISK = 0.05
_ROUNDING = 1e-5  # the same image may score this differently on another machine, and a tie must stay on the safe side


def subjects_to_promise(share: float) -> int:
    """The fewest subjects that can support a promise, if none of them is wrong.

    >>> [subjects_to_promise(share) for share in (0.9, 0.95, 0.99)]
    [29, 59, 299]
    """
    return math.ceil(math.log(_RISK) / math.log(share))


def choose_operating_point(
    found: Predictions, at_least: int, sensitivity: float | None, specificity: float | None
) -> OperatingPoint:
    """Choose on labelled images that the model has not trained on.

    `at_least` is the index of the lowest positive rank.
    """
    assert found.probabilities is not None
    chances, is_positive = found.probabilities[:, at_least:].sum(1, dtype=np.float64), found.true >= at_least
    subjects = np.where(found.groups == "", np.arange(len(found)), found.groups)

    def safe_limit(name: str, share: float, scores: np.ndarray, among: np.ndarray, kind: str) -> float:
        """A score that at least this share of new subjects reach with all their images."""
        worst = np.sort(pd.Series(scores[among]).groupby(pd.factorize(subjects[among])[0]).min())
        if len(worst) < (needed := subjects_to_promise(share)):
            counted = f"{len(worst):,}" + f", in {among.sum():,} images" * bool(len(worst) < among.sum())
            raise UserError(
                f"To promise a {name} of {100 * share:g}% with 95% confidence takes {needed:,} subjects {kind}, and "
                f"there are {counted}. Promise less, or give more labelled images with dataset=..."
            )
        misses = (special.bdtr(np.arange(len(worst)), len(worst), 1 - share) <= _RISK).sum() - 1
        return float(worst[misses] - _ROUNDING * min(1, abs(worst[misses]) + 0.01))

    rank, limits = found.scale.ranks[at_least], []
    if sensitivity:
        limits.append(safe_limit("sensitivity", sensitivity, chances, is_positive, f"graded {rank} or higher"))
    if specificity:
        limits.append(-safe_limit("specificity", specificity, -chances, ~is_positive, f"graded below {rank}"))
    no_below, yes_from = limits[0], limits[-1]
    if no_below > yes_from:  # any one threshold between them keeps both promises
        no_below = yes_from = float(np.clip(0.5, yes_from, no_below))
    return OperatingPoint(at_least, no_below, yes_from, sensitivity, specificity)
