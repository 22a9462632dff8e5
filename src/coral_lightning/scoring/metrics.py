"""The metrics of predictions, in the scale's units.

Each headline metric comes from a weighted mean over the images, so one method gives all their confidence intervals.
"""

import math
import re
from typing import Any

import numpy as np
import pandas as pd

from coral_lightning.ordinal.predictions import Predictions
from coral_lightning.ordinal.scale import Scale
from coral_lightning.scoring.confidence import Mean, Subjects

_MOST_TOLERANCES = 21
_FROM_MEAN = {"rmse": math.sqrt, "kappa": lambda disagreement: 1 - disagreement}


def headline_metrics(predictions: Predictions) -> dict[str, Any]:
    """A metric is None where it is undefined, as kappa is on a single rank."""
    found = {name: _FROM_MEAN.get(name, float)(mean.estimate) for name, mean in _means(predictions).items()}
    return {"n": len(predictions), "coverage": None, "mean_width": None, "kappa": None} | found


def confidence_intervals(predictions: Predictions) -> dict[str, list[float] | None]:
    """Return the 95% interval of each headline metric. All are None if there are too few subjects."""
    subjects = Subjects(predictions.groups)
    intervals: dict[str, list[float] | None] = {"kappa": None}
    for name, mean in _means(predictions).items():
        limits = subjects.interval(mean)
        intervals[name] = sorted(map(_FROM_MEAN.get(name, float), limits)) if limits else None
    return intervals


def mean_absolute_error(errors: np.ndarray, scale: Scale) -> Mean:
    return Mean(np.abs(errors), (0, _errors_of_guessing(scale).mean()), (0, math.inf))


def _errors_of_guessing(scale: Scale) -> np.ndarray:
    """Return the distances between all pairs of ranks. They stand for the errors on a subject where a model fails."""
    return np.abs(scale.values[:, None] - scale.values)[np.triu_indices(len(scale), 1)]


def _means(predictions: Predictions) -> dict[str, Mean]:
    true, predicted, errors = predictions.true, predictions.predicted, predictions.errors
    ranks, distances = predictions.scale.values, _errors_of_guessing(predictions.scale)
    absolute = mean_absolute_error(errors, predictions.scale)
    means = {
        "mae": absolute,
        # Rare large errors decide the RMSE, so its extreme gives more weight to the long distances.
        "rmse": Mean(errors**2, (0, np.average(distances**2, weights=distances)), (0, math.inf)),
        "bias": Mean(errors, (-distances.mean(), distances.mean())),
        "accuracy": Mean(1.0 * (true == predicted), (0, 1), (0, 1)),
        "macro_mae": absolute._replace(weights=1 / np.bincount(true)[true]),
    }
    if min(true.min(), predicted.min()) < max(true.max(), predicted.max()):
        means["kappa"] = _kappa_disagreement(true, predicted)
    if predictions.bounds is not None:
        lower, upper = predictions.bounds.T
        means["coverage"] = Mean(1.0 * ((lower <= true) & (true <= upper)), (0, 1), (0, 1))
        means["mean_width"] = Mean(ranks[upper] - ranks[lower], (0, np.ptp(ranks)), (0, np.ptp(ranks)))
    return means


def _kappa_disagreement(true: np.ndarray, predicted: np.ndarray) -> Mean:
    """Return one minus quadratic kappa. It counts steps on the whole scale, so an absent rank still adds distance."""
    by_chance = true.var() + predicted.var() + (true.mean() - predicted.mean()) ** 2
    spreads = ((true - predicted.mean()) ** 2 + (predicted - true.mean()) ** 2) / by_chance
    return relative_disagreement((true - predicted) ** 2 / by_chance, spreads)


def relative_disagreement(disagreements: np.ndarray, spreads: np.ndarray) -> Mean:
    """Return one minus kappa, from each image's disagreement and its distance from the middle, relative to chance."""
    # Each image also moves the disagreement expected by chance. The second term carries that effect and sums to zero.
    values = disagreements - disagreements.mean() * (spreads - spreads.mean())
    # A subject of a rare, outlying rank moves kappa the most, whether the model gets it right or wrong.
    leverage = np.average(spreads, weights=spreads)
    return Mean(values, (disagreements.mean() * (1 - leverage), leverage), (0, 2))


def breakdown(predictions: Predictions, keys: np.ndarray) -> dict[Any, dict[str, Any]]:
    """Return the metrics that are unweighted means, for each value of `keys`."""
    means = pd.DataFrame({name: mean.values for name, mean in _means(predictions).items()}).groupby(keys).agg("mean")
    means = means.assign(n=pd.Series(keys).value_counts(), rmse=means["rmse"] ** 0.5)
    shown = ["n", "mae", "rmse", "bias", "accuracy", "coverage", "mean_width"]
    return {key: {name: row.get(name) for name in shown} for key, row in means.to_dict("index").items()}


def subgroup_metrics(predictions: Predictions, keys: np.ndarray) -> dict[Any, dict[str, Any]]:
    """Return the `breakdown` with confidence intervals. Ranges of numbers come in their order."""
    found, places = breakdown(predictions, keys), pd.Series(keys).groupby(keys).indices
    order = sorted(
        found, key=lambda key: float(first[0]) if (first := re.match(r"-?\d+(\.\d+)?", str(key))) else math.inf
    )
    intervals = {key: confidence_intervals(predictions[places[key]]) for key in found}
    return {
        key: found[key] | {"ci": {name: intervals[key].get(name) for name in ("mae", "bias", "accuracy", "coverage")}}
        for key in order
    }


def usual_step(scale: Scale) -> float:
    """Return the median distance between neighbouring ranks."""
    return float(np.median(np.diff(scale.values)))


def confusion(predictions: Predictions) -> np.ndarray:
    size = len(predictions.scale)
    return np.bincount(size * predictions.true + predictions.predicted, minlength=size**2).reshape(size, size)


def cumulative_score(predictions: Predictions) -> dict[str, list[float]]:
    """Return the share of images whose error is at most each tolerance."""
    errors, step = np.abs(predictions.errors), usual_step(predictions.scale)
    tolerances = step * np.arange(min(len(predictions.scale), _MOST_TOLERANCES))
    shares = [float((errors <= tolerance + step * 1e-6).mean()) for tolerance in tolerances]
    return {"tolerance": tolerances.tolist(), "share": shares}


def mean_of(values: np.ndarray) -> float | None:
    return float(values.mean()) if len(values) else None
