"""The parts of a report that need the model itself, and not only its predictions."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from coral_lightning.data.images.decoding import decode
from coral_lightning.data.images.encoding import image_uri
from coral_lightning.errors import UserError
from coral_lightning.inference.predictor import Predictor
from coral_lightning.ordinal.predictions import Predictions

_WORST_SHOWN = 12


class Picture(NamedTuple):
    path: str
    label: Any
    prediction: Any
    uris: list[str]  # the image, then its heat map if the model gives one


def describe_model(predictor: Predictor) -> dict[str, Any]:
    heads = [model.network.head for model in getattr(predictor.backend, "models", [])]
    return {
        "name": ", ".join(
            f"{spec.architecture.backbone} + {spec.architecture.head}" for spec in predictor.description.specs
        ),
        "ranks": list(predictor.scale.ranks),
        "targets": [{"name": name, "ranks": list(scale.ranks)} for name, scale in predictor.scales.items()],
        "thresholds": [cuts.tolist() for head in heads if (cuts := head.thresholds()) is not None],
    }


def worst_errors(predictor: Predictor, predictions: Predictions, root: Path) -> list[Picture]:
    """The images with the largest errors on one target.

    A case is shown by the image that set its grade, or its first.
    """
    predictions = predictions.labelled
    errors = np.abs(predictions.errors)
    worst = predictions[np.argsort(-errors, kind="stable")[: min(_WORST_SHOWN, np.count_nonzero(errors))]]
    worst = worst if worst.deciding is None else replace(worst, paths=worst.deciding)
    target = list(predictor.scales).index(predictions.target)
    files, steps = [root / path for path in worst.paths], predictor.preprocessings
    images = [[decode(file, steps[0]).image] for file in files]
    if files and hasattr(predictor.backend, "models"):
        from coral_lightning.inference.heatmaps import draw_heatmaps

        crops = [np.stack([part.centre(part.load(file)) for file in files]) for part in steps]
        with suppress(UserError):  # a backbone that keeps no places
            images = [
                [*own, heatmap] for own, heatmap in zip(images, draw_heatmaps(predictor, crops, target), strict=True)
            ]
    labels = map(worst.scale.labels, (worst.true, worst.predicted))
    return [Picture(*row, list(map(image_uri, own))) for *row, own in zip(worst.paths, *labels, images, strict=True)]  # type: ignore[call-arg]
