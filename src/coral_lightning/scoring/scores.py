"""Collects everything that metrics.json says about one set of predictions."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from coral_lightning.ordinal.predictions import Predictions
from coral_lightning.scoring import metrics
from coral_lightning.scoring.confidence import Subjects
from coral_lightning.scoring.decisions import threshold_metrics
from coral_lightning.scoring.metrics import mean_of

NO_BETTER = "no better than the baseline"


def score(
    predictions: Predictions,
    training_counts: np.ndarray,
    cost: np.ndarray,
    cost_name: str,
    prevalence: float | None = None,
) -> dict[str, Any]:
    """`training_counts` and `cost` are on the predictions' scale. A cost that is not known there is NaN."""
    scale, true = predictions.scale, predictions.true
    constants = best_constants(scale.values, training_counts)
    baselines = {name: replace(predictions, predicted=np.full_like(true, rank)) for name, rank in constants.items()}
    cheapest = predictions.decoded_by(np.where(np.isnan(cost).all(0), 1e300, np.nan_to_num(cost)))

    def mean_cost(decoded: Predictions) -> float | None:
        mean = float(cost[true, decoded.predicted].mean())
        return None if math.isnan(mean) else mean

    counts, is_right = predictions.inconsistencies, predictions.predicted == true
    assert counts is not None
    subjects = Subjects(predictions.groups)
    return metrics.headline_metrics(predictions) | {
        "subjects": subjects.count,
        "effective_subjects": subjects.effective_count,
        "ci": metrics.confidence_intervals(predictions),
        **{f"baseline_{name}": metrics.headline_metrics(baseline)[name] for name, baseline in baselines.items()},
        "baseline_prediction": scale.ranks[constants["mae"]],
        "baseline_predictions": {name: scale.ranks[rank] for name, rank in constants.items()},
        "inconsistencies": mean_of(counts),
        "inconsistencies_right": mean_of(counts[is_right]),
        "inconsistencies_wrong": mean_of(counts[~is_right]),
        "unfamiliar": None if predictions.unfamiliar is None else mean_of(predictions.unfamiliar),
        "cost": cost_name,
        "mean_cost": mean_cost(predictions),
        "least_cost_decoding": {"mae": mean_of(np.abs(cheapest.errors)), "mean_cost": mean_cost(cheapest)},
        "warnings": _signs_of_a_useless_model(predictions, baselines["mae"], subjects),
        "ranks": list(scale.ranks),
        "cumulative_score": metrics.cumulative_score(predictions),
        "thresholds": threshold_metrics(predictions, prevalence),
        "prevalence": prevalence,
        "by_rank": [
            {"rank": scale.ranks[index], **scores}
            | {"recall": scores["accuracy"], "precision": mean_of(is_right[predictions.predicted == index])}
            for index, scores in metrics.breakdown(predictions, true).items()
        ],
        "by": {name: metrics.subgroup_metrics(predictions, keys) for name, keys in predictions.attributes.items()},
    }


def best_constants(values: np.ndarray, counts: np.ndarray) -> dict[str, int]:
    """Return, for each metric, the single rank that scores best on the training labels: their median, mean or mode.

    >>> best_constants(np.arange(5), np.array([4, 2, 0, 1, 3]))
    {'mae': 1, 'rmse': 2, 'accuracy': 0}
    """
    return {
        "mae": int(np.searchsorted(counts.cumsum(), counts.sum() / 2)),
        "rmse": int(np.abs(values - np.average(values, weights=counts)).argmin()),
        "accuracy": int(counts.argmax()),
    }


def _signs_of_a_useless_model(predictions: Predictions, baseline: Predictions, subjects: Subjects) -> list[str]:
    """A model escapes the warning only if the whole confidence interval of its gain lies above zero."""
    ranks, predicted = predictions.scale.ranks, predictions.predicted
    gains = np.abs(baseline.errors) - np.abs(predictions.errors)
    interval = subjects.difference_interval(gains, metrics.usual_step(predictions.scale))
    no_better = f"{NO_BETTER} of always predicting {ranks[baseline.predicted[0]]}"
    signs = []
    if gains.mean() <= 0:
        signs.append(f"The model is {no_better}.")
    elif interval is None:
        signs.append(f"The model may be {no_better}: there are too few subjects to tell.")
    elif interval[0] <= 0:
        tested = f"{len(gains):,} images" + (f" of {subjects.count:,} subjects" if subjects.count < len(gains) else "")
        signs.append(f"The model may be {no_better}: on {tested} its gain is within noise.")
    if len(set(predicted.tolist())) == 1 < len(set(predictions.true.tolist())):
        signs.append(f"The model predicts only one rank, {ranks[predicted[0]]}, for every image.")
    return signs
