"""Scores of predictions, in the scale's units.

Each headline metric is a function of sums over images, so one formula serves the estimate and its bootstrap.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse, stats

from coral_lightning.ordinal.predictions import Predictions

_MOST_TOLERANCES = 21
_RESAMPLES = 2000
_SHARES = ("accuracy", "coverage")


def headline_metrics(predictions: Predictions) -> dict[str, Any]:
    """None marks one that is undefined, such as kappa on a single rank."""
    names, terms = _terms(predictions)
    scores = _from_sums(names, np.asarray(terms.sum(0)).reshape(1, -1))
    found = {name: float(value[0]) if np.isfinite(value[0]) else None for name, value in scores.items()}
    return {"n": len(predictions), "coverage": None, "mean_width": None} | found


def confidence_intervals(predictions: Predictions) -> dict[str, list[float] | None]:
    """95% for each headline metric, resampling whole groups."""
    names, terms = _terms(predictions)
    scores = headline_metrics(predictions)
    found = bootstrap(terms, predictions.groups, lambda sums: _from_sums(names, sums))
    for name in set(_SHARES) & set(found):  # a bootstrap of twenty hits in twenty would claim certainty
        if interval := found[name]:
            hits = round(scores[name] * len(predictions))
            wilson = stats.binomtest(hits, len(predictions)).proportion_ci(method="wilson")
            found[name] = [min(interval[0], float(wilson.low)), max(interval[1], float(wilson.high))]
    return found


def bootstrap(
    terms: Any, groups: np.ndarray, statistics: Callable[[np.ndarray], dict[str, np.ndarray]], level: float = 0.95
) -> dict[str, list[float] | None]:
    """Percentile intervals of functions of the column sums of `terms`. Rows of one group are drawn together."""
    codes = pd.factorize(np.where(groups == "", np.arange(len(groups)), groups))[0]
    count = codes.max() + 1
    sums = sparse.csr_array((np.ones(len(codes)), (codes, np.arange(len(codes))))) @ sparse.csr_array(terms)
    names = list(statistics(np.asarray(sums.sum(0)).reshape(1, -1)))
    if count < 2:
        return dict.fromkeys(names)

    def of_draws(drawn: np.ndarray, axis: int) -> np.ndarray:
        times = np.stack([np.bincount(row, minlength=count) for row in np.atleast_2d(drawn)])
        return np.stack(list(statistics(times @ sums).values()))

    # A metric may be undefined in some resamples, of which SciPy warns. They are left out below.
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore", category=stats.DegenerateDataWarning):
        samples = stats.bootstrap(
            (np.arange(count),),
            of_draws,
            n_resamples=_RESAMPLES,
            batch=max(2, 4_000_000 // count),
            method="percentile",
            rng=np.random.default_rng(0),
        ).bootstrap_distribution
    # Plain percentiles are too narrow for few groups; this is Hesterberg's (2015) expansion.
    tail = stats.norm.cdf(math.sqrt(count / (count - 1)) * stats.t.ppf((1 - level) / 2, count - 1))
    return {
        name: np.quantile(finite, [tail, 1 - tail]).tolist() if len(finite := row[np.isfinite(row)]) else None
        for name, row in zip(names, samples, strict=True)
    }


def _terms(predictions: Predictions) -> tuple[list[str], sparse.csr_array]:
    """One row per image: the named columns, then each rank's count, then each rank's absolute error."""
    true, predicted, errors = predictions.true, predictions.predicted, predictions.errors
    columns = {
        "n": np.ones(len(true)),
        "mae": np.abs(errors),
        "mse": errors**2,
        "bias": errors,
        "accuracy": true == predicted,
        "true": true,
        "predicted": predicted,
        "squares": true**2 + predicted**2,
        "disagreement": (true - predicted) ** 2,
    }
    if predictions.bounds is not None:
        lower, upper = predictions.bounds.T
        values = predictions.scale.values
        columns |= {"coverage": (lower <= true) & (true <= upper), "mean_width": values[upper] - values[lower]}
    places = (np.arange(len(true)), pd.factorize(true)[0])
    by_rank = [sparse.csr_array((columns[name], places)) for name in ("n", "mae")]
    named = sparse.csr_array(np.column_stack(list(columns.values())))
    return list(columns), sparse.hstack([named, *by_rank], format="csr")


def _from_sums(names: list[str], sums: np.ndarray) -> dict[str, np.ndarray]:
    mean = dict(zip(names, (sums[:, : len(names)] / sums[:, :1]).T, strict=True))
    counts, errors = np.split(sums[:, len(names) :], 2, axis=1)
    with np.errstate(all="ignore"):
        # Quadratic kappa, over all the scale's steps, so that an absent rank still counts as distance.
        kappa = 1 - mean["disagreement"] / (mean["squares"] - 2 * mean["true"] * mean["predicted"])
    return {name: mean[name] for name in ("mae", "bias", "accuracy", "coverage", "mean_width") if name in mean} | {
        "rmse": np.sqrt(mean["mse"]),
        "kappa": kappa,
        "macro_mae": (errors / counts.clip(min=1)).sum(1) / (counts > 0).sum(1),
    }


def breakdown(predictions: Predictions, keys: np.ndarray) -> dict[Any, dict[str, Any]]:
    """The metrics that are plain means, for each value of `keys`."""
    names, terms = _terms(predictions)
    means = pd.DataFrame(terms[:, : len(names)].toarray(), columns=names).groupby(keys).agg("mean")
    means = means.assign(n=pd.Series(keys).value_counts(), rmse=means["mse"] ** 0.5)
    shown = ["n", "mae", "rmse", "bias", "accuracy", "coverage", "mean_width"]
    return {key: {name: row.get(name) for name in shown} for key, row in means.to_dict("index").items()}


def confusion(predictions: Predictions) -> np.ndarray:
    size = len(predictions.scale)
    return np.bincount(size * predictions.true + predictions.predicted, minlength=size**2).reshape(size, size)


def cumulative_score(predictions: Predictions) -> dict[str, list[float]]:
    """The share of images whose error is at most each tolerance."""
    errors, step = np.abs(predictions.errors), np.median(np.diff(predictions.scale.values))
    tolerances = step * np.arange(min(len(predictions.scale), _MOST_TOLERANCES))
    shares = [float((errors <= tolerance + step * 1e-6).mean()) for tolerance in tolerances]
    return {"tolerance": tolerances.tolist(), "share": shares}


def mean_of(values: np.ndarray) -> float | None:
    return float(values.mean()) if len(values) else None
