"""Scores of predictions. Arguments are rank indices; results are in the scale's units."""

from typing import Any

import numpy as np
import torch
from torchmetrics.functional import mean_absolute_error, mean_squared_error
from torchmetrics.functional.classification import multiclass_cohen_kappa, multiclass_confusion_matrix

from coral_lightning.ordinal.scale import Scale

_MOST_TOLERANCES = 21


def error_metrics(scale: Scale, true: np.ndarray, predicted: np.ndarray) -> dict[str, Any]:
    true_values, predicted_values = torch.tensor(scale.values[true]), torch.tensor(scale.values[predicted])
    errors = scale.values[predicted] - scale.values[true]
    return {
        "n": len(true),
        "mae": mean_absolute_error(predicted_values, true_values).item(),
        "rmse": mean_squared_error(predicted_values, true_values, squared=False).item(),
        "bias": float(errors.mean()),
        "accuracy": float((true == predicted).mean()),
    }


def quadratic_kappa(scale: Scale, true: np.ndarray, predicted: np.ndarray) -> float | None:
    """Over all the scale's steps, so that an absent rank still counts as distance. None if undefined."""
    kappa = multiclass_cohen_kappa(torch.tensor(predicted), torch.tensor(true), len(scale), "quadratic")
    return kappa.item() if kappa.isfinite() else None


def confusion(scale: Scale, true: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    return multiclass_confusion_matrix(torch.tensor(predicted), torch.tensor(true), len(scale)).numpy()


def cumulative_score(scale: Scale, true: np.ndarray, predicted: np.ndarray) -> dict[str, list[float]]:
    """The share of images whose error is at most each tolerance."""
    errors = np.abs(scale.values[predicted] - scale.values[true])
    step = np.median(np.diff(scale.values))
    tolerances = step * np.arange(min(len(scale), _MOST_TOLERANCES))
    shares = [float((errors <= tolerance + step * 1e-6).mean()) for tolerance in tolerances]
    return {"tolerance": tolerances.tolist(), "share": shares}


def inconsistency_metrics(counts: np.ndarray, is_right: np.ndarray) -> dict[str, float | None]:
    return {
        "inconsistencies": float(counts.mean()),
        "inconsistencies_right": float(counts[is_right].mean()) if is_right.any() else None,
        "inconsistencies_wrong": None if is_right.all() else float(counts[~is_right].mean()),
    }


def interval_metrics(scale: Scale, true: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> dict[str, float]:
    return {
        "coverage": float(((lower <= true) & (true <= upper)).mean()),
        "mean_width": float((scale.values[upper] - scale.values[lower]).mean()),
    }


def median_index(counts: np.ndarray) -> int:
    """The rank that the baseline always predicts: the lower median of the training labels."""
    return int(np.searchsorted(counts.cumsum(), counts.sum() / 2))
