"""Fitting a model's borders between ranks, and its flag, to a few labelled images from a new site. Imports no torch."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import optimize, special

from coral_lightning.model.calibration.intervals import Intervals, with_intervals
from coral_lightning.model.spec import TargetSpec
from coral_lightning.ordinal.adjustment import Adjustment, adjusted, logits_above
from coral_lightning.ordinal.predictions import Predictions

_FOLDS = 10
# How far a new site is expected to move things, as standard deviations.
_SHIFT = 0.5  # all the borders together, in units of the spread of the logits
_STRETCH = 0.2  # their distances from the middle, as a share
_EACH = 0.2  # each border by itself, in units of the gap between two
_LOG_SLOPE = 0.3
_CHANCE_GAIN = 2.0  # twice the gain in log-likelihood that fitting the borders brings where nothing has moved
_LIKENESS = 0.5  # the assumed correlation between the errors of one subject's images
_DEVIATIONS = 3.0


def fit_adjustment(found: Predictions) -> Adjustment:
    """The most probable adjustment, given that sites seldom differ much.

    Weak evidence moves the borders little or not.
    """
    logits = logits_above(np.asarray(found.probabilities, np.float64))
    is_above, borders = found.true[:, None] > np.arange(logits.shape[1]), logits.mean(0)
    gap = np.ptp(borders) / max(1, len(borders) - 1)
    moves = np.vstack(
        [
            np.full(len(borders), _SHIFT * logits.std()),
            _STRETCH * (borders - borders.mean()),
            _EACH * gap * np.eye(len(borders)),
        ]
    )
    # The answers at the borders near an image say much the same, and so do the images of one subject.
    subjects, chances = _subject_numbers(found), special.expit(logits)
    repeats = max(1, (chances * (1 - chances)).sum(1).mean() * 3) * (
        1 + _LIKENESS * (np.bincount(subjects)[subjects] - 1)
    )

    def cost(sizes: np.ndarray) -> tuple[float, np.ndarray]:
        slope = np.exp(_LOG_SLOPE * sizes[0])
        new = slope * (logits + sizes[1:] @ moves)
        errors = (special.expit(new) - is_above) / repeats[:, None]
        gradient = np.r_[_LOG_SLOPE * (errors * new).sum(), slope * moves @ errors.sum(0)] + sizes
        return ((np.logaddexp(0, new) - is_above * new).sum(1) / repeats).sum() + sizes @ sizes / 2, gradient

    start = np.zeros(1 + len(moves))
    unmoved, moved = (
        optimize.minimize(cost, start, jac=True, bounds=[(-6, 6)] + [(-most, most)] * len(moves)) for most in (0, 20)
    )
    sizes = moved.x + (unmoved.x - moved.x) * min(1, _CHANCE_GAIN / max(1e-9, 2 * (unmoved.fun - moved.fun)))
    slope = float(np.exp(_LOG_SLOPE * sizes[0]))
    return Adjustment(slope, tuple((slope * sizes[1:] @ moves).tolist()))


def adjust(found: Predictions, adjustment: Adjustment, spec: TargetSpec) -> Predictions:
    """The predictions as the adjusted model will give them."""
    probabilities = adjusted(found.probabilities, adjustment.slope, np.array(adjustment.shifts)).astype(np.float32)
    moved = replace(found, probabilities=probabilities, predicted=(probabilities.cumsum(1)[:, :-1] < 0.5).sum(1))
    return moved.decoded_by(spec.cost_matrix()) if spec.decoding == "least_cost" else moved


def cross_validate(
    found: Predictions, spec: TargetSpec, old: Intervals | None, level: float, kind: str
) -> tuple[Predictions, Intervals]:
    """Each subject's predictions after a fit without it, and the intervals that those predictions calibrate."""
    subjects = _subject_numbers(found)
    folds = np.random.default_rng(0).permutation(subjects.max() + 1)[subjects] % _FOLDS
    held = [folds == fold for fold in np.unique(folds)]
    found = replace(found, groups=subjects.astype(str).astype(object))
    parts = [adjust(found[rows], fit_adjustment(found[~rows]), spec) for rows in held]

    def intervals_from(chosen: Predictions) -> Intervals:
        """The old scores steady the new ones, but only if the old intervals still hold."""
        new = Intervals.fit(chosen)
        cutoffs = old.cutoffs(len(found.scale), level) if old else None
        if old is None or cutoffs is None or (new.scores >= cutoffs[0]).mean() < level:
            return new
        return Intervals(
            np.r_[old.scores, new.scores],
            np.r_[old.ranks, new.ranks],
            np.r_[old.subjects, new.subjects + old.subjects.max() + 1],
        )

    others = [Predictions.join([other for other in parts if other is not part]) for part in parts]
    cutoffs = [intervals_from(rest).cutoffs(len(found.scale), level, kind) for rest in others]
    return Predictions.join(list(map(with_intervals, parts, cutoffs))), intervals_from(Predictions.join(parts))


def unfamiliar_limit(distances: np.ndarray, old: float) -> float:
    """A limit under which the site's usual images are familiar. A few odd ones among them do not raise it."""
    middle, high = np.quantile(distances, [0.5, special.ndtr(1)])
    return max(old, float(middle + _DEVIATIONS * (high - middle)))


def _subject_numbers(found: Predictions) -> np.ndarray:
    return pd.factorize(np.where(found.groups == "", np.arange(len(found)), found.groups))[0]
