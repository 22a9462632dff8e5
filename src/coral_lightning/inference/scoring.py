"""Everything that is reported about one set of predictions."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from coral_lightning.inference.predictor import Predictor
from coral_lightning.ordinal import metrics
from coral_lightning.ordinal.costs import NAMED_COSTS, least_cost_rank, named_cost
from coral_lightning.ordinal.outputs import Outputs
from coral_lightning.ordinal.scale import Scale


@dataclass(frozen=True)
class Judged:
    """Indices on `scale`, which is the model's own, widened by any labels beyond it."""

    scale: Scale
    true: np.ndarray
    predicted: np.ndarray
    bounds: tuple[np.ndarray, np.ndarray] | None

    def basics(self, rows: Any = slice(None)) -> dict[str, Any]:
        scores = metrics.error_metrics(self.scale, self.true[rows], self.predicted[rows])
        if self.bounds is None:
            return scores | {"coverage": None, "mean_width": None}
        lower, upper = (bound[rows] for bound in self.bounds)
        return scores | metrics.interval_metrics(self.scale, self.true[rows], lower, upper)

    def broken_down(self, values: np.ndarray) -> dict[Any, dict[str, Any]]:
        order = np.argsort(values, kind="stable")
        distinct, starts = np.unique(values[order], return_index=True)
        return {
            value: self.basics(rows) for value, rows in zip(distinct.tolist(), np.split(order, starts[1:]), strict=True)
        }


def score(
    predictor: Predictor,
    outputs: Outputs,
    scale: Scale,
    true: np.ndarray,
    level: float,
    attributes: Mapping[str, np.ndarray],
) -> tuple[Judged, dict[str, Any]]:
    card = predictor.models[0].card
    widened = np.array([scale.ranks.index(rank) for rank in card.scale.ranks])
    bounds = predictor.interval(outputs, level)
    predicted = widened[outputs.predicted.numpy()]
    judged = Judged(scale, true, predicted, (widened[bounds[0]], widened[bounds[1]]) if bounds else None)

    # Converted checkpoints do not know their training labels; these labels' own median is a harder baseline.
    counts = card.training_counts
    median = widened[metrics.median_index(np.array(counts))] if counts else metrics.median_index(np.bincount(true))
    constant = np.full_like(true, median)
    baseline = metrics.error_metrics(scale, true, constant)
    by_rank = [{"rank": scale.ranks[index], **scores} for index, scores in judged.broken_down(true).items()]

    cost = named_cost(card.cost_name, scale) if card.cost_name in NAMED_COSTS else card.cost.numpy()
    cheapest = widened[least_cost_rank(outputs.distribution, card.cost).numpy()]

    def mean_cost(choice: np.ndarray) -> float | None:
        return float(cost[true, choice].mean()) if len(cost) == len(scale) else None

    result = judged.basics() | {
        "baseline_mae": baseline["mae"],
        "baseline_rmse": baseline["rmse"],
        "baseline_accuracy": baseline["accuracy"],
        "baseline_prediction": scale.ranks[median],
        "macro_mae": float(np.mean([scores["mae"] for scores in by_rank])),
        "kappa": metrics.quadratic_kappa(scale, true, predicted),
        **metrics.inconsistency_metrics(outputs.inconsistencies.numpy(), predicted == true),
        "cost": card.cost_name,
        "mean_cost": mean_cost(predicted),
        "least_cost_decoding": {
            "mae": metrics.error_metrics(scale, true, cheapest)["mae"],
            "mean_cost": mean_cost(cheapest),
        },
        "level": level,
        "outside_range": int(((true < widened[0]) | (true > widened[-1])).sum()),
        "warnings": [
            *_signs_of_a_useless_model(judged, constant),
            *filter(None, [predictor.interval_problem(level)]),
        ],
        "cumulative_score": metrics.cumulative_score(scale, true, predicted),
        "by_rank": by_rank,
        "by": {name: judged.broken_down(values) for name, values in attributes.items()},
    }
    return judged, result


def _signs_of_a_useless_model(judged: Judged, constant: np.ndarray) -> list[str]:
    values, true, predicted = judged.scale.values, judged.true, judged.predicted
    gains = np.abs(values[constant] - values[true]) - np.abs(values[predicted] - values[true])
    baseline = f"the baseline of always predicting {judged.scale.ranks[constant[0]]}"
    signs = []
    if gains.mean() <= 0:
        signs.append(f"The model is no better than {baseline}. Check the labels, or add images or epochs.")
    elif gains.mean() <= 2 * gains.std() / math.sqrt(len(gains)):
        signs.append(f"The model may be no better than {baseline}: on {len(gains)} images its gain is within noise.")
    if len(set(predicted.tolist())) == 1 < len(set(true.tolist())):
        signs.append(f"The model predicts only one rank, {judged.scale.ranks[predicted[0]]}, for every image.")
    return signs
