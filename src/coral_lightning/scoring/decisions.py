"""Decisions made from predictions: is it above a rank, should a person look, is the label wrong?"""

from typing import Any

import numpy as np
from scipy import stats

from coral_lightning.ordinal.predictions import Predictions, exceedance
from coral_lightning.scoring.metrics import mean_of

Curve = tuple[np.ndarray, np.ndarray]


def threshold_metrics(predictions: Predictions) -> list[dict[str, Any]]:
    """Score the answer to "is it above this rank?" for each rank. Sensitivity and specificity use the prediction."""
    assert predictions.probabilities is not None
    true, rows = predictions.true, []
    for index, chances in enumerate(exceedance(predictions.probabilities).T):
        is_above, says_above = true > index, predictions.predicted > index
        pairs = int(is_above.sum()) * int((~is_above).sum())
        wins = stats.mannwhitneyu(chances[is_above], chances[~is_above], method="asymptotic") if pairs else None
        rows.append(
            {
                "rank": predictions.scale.ranks[index],
                "n_above": int(is_above.sum()),
                "auc": float(wins.statistic) / pairs if wins else None,
                "sensitivity": mean_of(says_above[is_above]),
                "specificity": mean_of(~says_above[~is_above]),
            }
        )
    return rows


def roc_curve(chances: np.ndarray, is_above: np.ndarray) -> Curve:
    """Return the false and the true positive rates at up to 200 probability cut-offs."""
    cuts = np.unique(np.quantile(chances, np.linspace(0, 1, 200), method="lower"))
    false, true = (np.r_[1, (chances[rows, None] > cuts).mean(0)] for rows in (~is_above, is_above))
    return false, true


def reliability_curve(chances: np.ndarray, is_above: np.ndarray) -> Curve:
    """Return the mean probability and the observed frequency in five bins, except those with under five images."""
    bins = np.minimum(5 * chances, 4).astype(int)
    counts = np.bincount(bins)
    given, found = (np.bincount(bins, values)[counts >= 5] / counts[counts >= 5] for values in (chances, is_above))
    return given, found


def remaining_error(predictions: Predictions) -> Curve:
    """Return shares of the images that a person could take over, and the MAE of the images that remain.

    The person takes the unfamiliar images first, and then those with the largest expected error.
    """
    assert predictions.expected_error is not None
    flags = () if predictions.unfamiliar is None else (predictions.unfamiliar,)
    errors = np.abs(predictions.errors)[np.lexsort((predictions.expected_error, *flags))]
    shares = np.linspace(0, 0.8, 17)
    kept = np.ceil((1 - shares) * len(errors) - 1e-9).astype(int)
    return shares, errors.cumsum()[kept - 1] / kept


def label_surprise(predictions: Predictions) -> np.ndarray:
    """Return each label's ranked probability score. It is large if the model is sure of a rank far from the label."""
    assert predictions.probabilities is not None
    is_above = predictions.true[:, None] > np.arange(len(predictions.scale) - 1)
    return (exceedance(predictions.probabilities) - is_above) ** 2 @ np.diff(predictions.scale.values)
