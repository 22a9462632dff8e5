"""The parts `test` and `val` of metrics.json, from a model's predictions."""

from typing import Any

import numpy as np

from coral_lightning.data.dataset import Dataset
from coral_lightning.inference.predictor import Predictor
from coral_lightning.model.calibration.intervals import with_intervals
from coral_lightning.ordinal.costs import named_cost
from coral_lightning.ordinal.predictions import Predictions
from coral_lightning.scoring.decisions import decision_metrics
from coral_lightning.scoring.metrics import confidence_intervals, headline_metrics
from coral_lightning.scoring.raters import rater_metrics
from coral_lightning.scoring.scores import score


def score_targets(
    predictor: Predictor,
    predictions: list[Predictions],
    level: float,
    dataset: Dataset,
    rows: np.ndarray,
    leaks: np.ndarray,
    prevalence: float | None = None,
) -> dict[str, Any]:
    """Score the predictions for some `rows`. If `leaks` marks some of them, the others are also scored as `unseen`."""
    found, graded = {}, np.unique(dataset.cases)
    for target, part in zip(dataset.targets, predictions, strict=True):
        scores = _score(predictor, part.labelled, level, prevalence)
        if (leaks & target.is_known[rows]).any():
            unseen = part[~leaks].labelled
            scores["unseen"] = (
                headline_metrics(unseen) | {"ci": confidence_intervals(unseen)} if len(unseen) else {"n": 0}
            )
        ratings = target.ratings and target.ratings.of_images(graded)
        if ratings and (raters := rater_metrics(ratings, dataset.groups[graded], np.searchsorted(graded, rows), part)):
            scores["raters"] = raters
        found[target.name] = scores
    return _joined(found) | {"unit": "cases" if dataset.has_cases else "images"}


def score_validation(predictor: Predictor, level: float) -> dict[str, Any]:
    """The part `val` of metrics.json. Only a checkpoint keeps its validation outputs."""
    found = {
        part.target: _score(predictor, part, level, None) for part in validation_predictions(predictor, level) if part
    }
    return _joined(found) if found else {"n": 0}


def validation_predictions(predictor: Predictor, level: float) -> list[Predictions | None]:
    """For each target, the predictions that the model has kept for its validation images."""
    found = [predictor.backend.validation_predictions(target) for target in range(len(predictor.scales))]
    return [
        part and with_intervals(part, cutoffs) for part, cutoffs in zip(found, predictor.cutoffs(level), strict=True)
    ]


def _joined(by_target: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """The first target's scores stand at the top, and named targets also have theirs under `targets`."""
    first = next(iter(by_target.values()))
    return first if "" in by_target else first | {"targets": by_target}


def _score(predictor: Predictor, predictions: Predictions, level: float, prevalence: float | None) -> dict[str, Any]:
    number = list(predictor.scales).index(predictions.target)
    spec, scale, true = predictor.description.targets[number], predictions.scale, predictions.true
    own = np.array([scale.ranks.index(rank) for rank in spec.scale.ranks])  # other labels may widen the scale
    counts, cost = np.zeros(len(scale)), np.full((len(scale), len(scale)), np.nan)
    if trained := predictor.description.provenances[0].rank_counts:
        counts[own] = trained[number]
    else:  # for a converted checkpoint; the constants of these labels are a harder baseline
        counts += np.bincount(true, minlength=len(scale))
    if isinstance(spec.cost, str):
        cost[:, own] = named_cost(spec.cost, scale)[:, own]
    else:
        cost[np.ix_(own, own)] = spec.cost
    scores = score(predictions, counts, cost, spec.cost_name, prevalence)
    if (point := spec.operating_point) and predictions.decisions is not None:
        scores["decision"] = decision_metrics(
            predictions, point._replace(at_least=int(own[point.at_least])), prevalence
        )
    return scores | {
        "level": level,
        "intervals": predictor.intervals,
        "outside_range": int(((true < own[0]) | (true > own[-1])).sum()),
        "warnings": scores["warnings"] + predictor.problems(level),
    }
