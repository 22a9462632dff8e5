"""Decisions made from predictions: is it above a rank, should a person look, is the label wrong?"""

from typing import Any

import numpy as np
from scipy import stats

from coral_lightning.ordinal.operating_point import DECISIONS, OperatingPoint
from coral_lightning.ordinal.predictions import Predictions, exceedance
from coral_lightning.scoring.confidence import FEWEST_SUBJECTS, Mean, Subjects
from coral_lightning.scoring.metrics import mean_of

Curve = tuple[np.ndarray, np.ndarray]


def threshold_metrics(predictions: Predictions, prevalence: float | None = None) -> list[dict[str, Any]]:
    """Score the answer to "is it above this rank?" for each rank. All but the AUC use the predicted rank."""
    assert predictions.probabilities is not None
    true, subjects, rows = predictions.true, Subjects(predictions.groups), []
    for index, chances in enumerate(exceedance(predictions.probabilities).T):
        is_above, says_above = true > index, predictions.predicted > index
        scores, (auc, interval) = (
            _binary_metrics(is_above, says_above, ~says_above, subjects, prevalence),
            _auc(chances, is_above, subjects),
        )
        scores["ci"]["auc"] = interval
        rows.append({"rank": predictions.scale.ranks[index], "n_above": int(is_above.sum()), "auc": auc} | scores)
    return rows


def decision_metrics(
    predictions: Predictions, point: OperatingPoint, prevalence: float | None = None
) -> dict[str, Any]:
    """Score an operating point. A referred image goes to a person, so it counts as neither missed nor a false alarm."""
    assert predictions.decisions is not None
    is_positive, subjects = predictions.true >= point.at_least, Subjects(predictions.groups)
    is_no, is_yes, is_referred = (predictions.decisions == index for index in range(len(DECISIONS)))
    scores = _binary_metrics(is_positive, is_yes, is_no, subjects, prevalence)
    scores["ci"]["referred"] = subjects.interval(Mean(1.0 * is_referred, (0, 1), (0, 1)))
    return scores | {
        "at_least": predictions.scale.ranks[point.at_least],
        "promised": {"sensitivity": point.sensitivity, "specificity": point.specificity},
        "positives": int(is_positive.sum()),
        "negatives": int((~is_positive).sum()),
        "referred": mean_of(is_referred),
    }


def _binary_metrics(
    is_positive: np.ndarray, is_yes: np.ndarray, is_no: np.ndarray, subjects: Subjects, prevalence: float | None
) -> dict[str, Any]:
    """With a `prevalence`, also the predictive values in a population with that share of positives."""
    shares = {  # each among some images
        "sensitivity": (~is_no, is_positive),
        "specificity": (~is_yes, ~is_positive),
        "ppv": (is_positive, is_yes),
        "npv": (~is_positive, is_no),
    }
    means = {name: (Mean(1.0 * hits[among], (0, 1), (0, 1)), among) for name, (hits, among) in shares.items()}
    if prevalence is not None and is_positive.any() and not is_positive.all():
        weights = np.where(is_positive, prevalence / is_positive.mean(), (1 - prevalence) / (~is_positive).mean())
        means |= {
            f"{name}_at_prevalence": (means[name][0]._replace(weights=weights[means[name][1]]), means[name][1])
            for name in ("ppv", "npv")
        }
    scores: dict[str, Any] = {name: mean.estimate if among.any() else None for name, (mean, among) in means.items()}
    ci = {name: subjects.among(among).interval(mean) if among.any() else None for name, (mean, among) in means.items()}
    for name in set(means) - set(shares):  # a rare class weighs so much that only the limits of its own rate are safe
        ci[name] = _at_prevalence(
            name, is_positive, is_yes if name.startswith("ppv") else is_no, subjects, prevalence or 0
        )
    return scores | {"ci": ci}


def _at_prevalence(
    name: str, is_positive: np.ndarray, says: np.ndarray, subjects: Subjects, prevalence: float
) -> list[float] | None:
    """The limits of a predictive value, from those of how often positives and negatives get that answer."""
    is_right, share = (is_positive, prevalence) if name.startswith("ppv") else (~is_positive, 1 - prevalence)
    right, wrong = (
        subjects.among(among).interval(Mean(1.0 * says[among], (0, 1), (0, 1))) for among in (is_right, ~is_right)
    )
    if not (right and wrong):
        return None
    return [
        share * hits / (share * hits + (1 - share) * misses or 1)
        for hits, misses in zip(right, wrong[::-1], strict=True)
    ]


def _auc(chances: np.ndarray, is_above: np.ndarray, subjects: Subjects) -> tuple[float | None, list[float] | None]:
    """The interval rests on DeLong's placements: the share of the other class that each image outranks."""
    if is_above.all() or not is_above.any():
        return None, None
    places, values, sides = stats.rankdata(chances), np.zeros(len(chances)), (is_above, ~is_above)
    passed = [(places[side] - stats.rankdata(chances[side])) / (~side).sum() for side in sides]
    auc = float(passed[0].mean())
    for side, placements in zip(sides, (passed[0], 1 - passed[1]), strict=True):
        values[side] = auc + (placements - auc) / side.mean()
    if min(subjects.among(side).effective_count for side in sides) < FEWEST_SUBJECTS:
        return auc, None
    rarer = min(side.mean() for side in sides)
    return auc, subjects.interval(Mean(values, (auc - auc / rarer, auc + (1 - auc) / rarer), (0, 1)))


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
