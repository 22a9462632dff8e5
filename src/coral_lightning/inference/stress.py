"""How a model's grades change when its images do, in ways that happen outside a study."""

import io
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from coral_lightning.data.dataset import Dataset
from coral_lightning.inference.evaluation import predict_rows
from coral_lightning.inference.predictor import Predictor
from coral_lightning.ordinal.predictions import Predictions
from coral_lightning.scoring.metrics import headline_metrics, mean_of

_MOST_IMAGES = 500
_NOTABLE_RISE, _MOSTLY = 0.05, 0.5  # shares of the MAE, and of the images


class Change(NamedTuple):
    apply: Callable[[Image.Image], Image.Image]
    key: str = ""  # under `dataset.augment`; it trains the model on such images


def _enhanced(kind: Any, factor: float) -> Callable[[Image.Image], Image.Image]:
    return lambda image: kind(image).enhance(factor)


def _with_values(compute: Callable[[np.ndarray], np.ndarray]) -> Callable[[Image.Image], Image.Image]:
    return lambda image: Image.fromarray(compute(np.asarray(image, np.float32)).clip(0, 255).round().astype(np.uint8))


def _noisy(pixels: np.ndarray) -> np.ndarray:
    return pixels + np.random.default_rng(int(pixels.sum())).normal(0, 8, pixels.shape)


def _compressed(image: Image.Image) -> Image.Image:
    image.save(buffer := io.BytesIO(), "JPEG", quality=50)
    return Image.open(buffer)


def _turned(image: Image.Image) -> Image.Image:
    """The corners are filled by reflection, so that this is a turn and not a border too."""
    margin = max(image.size) // 8
    padded = Image.fromarray(np.pad(np.asarray(image), [(margin, margin), (margin, margin), (0, 0)], "symmetric"))
    return ImageOps.crop(padded.rotate(7, Image.Resampling.BICUBIC), margin)


def _cropped(image: Image.Image) -> Image.Image:
    return image.resize(
        image.size,
        Image.Resampling.BICUBIC,
        (0.05 * image.width, 0.05 * image.height, 0.95 * image.width, 0.95 * image.height),
    )


def _padded(image: Image.Image, across: float, down: float, colour: str) -> Image.Image:
    border = round(across * image.width), round(down * image.height)
    return ImageOps.expand(image, border * 2, colour).resize(image.size, Image.Resampling.BILINEAR)


CHANGES = {
    "none": Change(lambda image: image),
    "brightness, 30% darker": Change(_enhanced(ImageEnhance.Brightness, 0.7), "colour=0.3"),
    "brightness, 30% lighter": Change(_enhanced(ImageEnhance.Brightness, 1.3), "colour=0.3"),
    "contrast, 30% lower": Change(_enhanced(ImageEnhance.Contrast, 0.7), "colour=0.3"),
    "colour cast, 10% warmer": Change(_with_values(lambda pixels: pixels * [1.1, 1, 0.9]), "tint=0.1"),
    "blur, 1 pixel": Change(lambda image: image.filter(ImageFilter.GaussianBlur(1)), "blur=0.5"),
    "noise, 8 grey levels": Change(_with_values(_noisy), "noise=0.04"),
    "JPEG, quality 50": Change(_compressed, "blur=0.5"),
    "turn, 7 degrees": Change(_turned, "rotation=10"),
    "crop, to 90%": Change(_cropped, "min_scale=0.85"),
    "padding, black at the sides": Change(partial(_padded, across=7 / 18, down=0, colour="black")),  # a square to 16:9
    "padding, a white border": Change(partial(_padded, across=0.1, down=0.1, colour="white")),
    "mirror, left to right": Change(ImageOps.mirror, "flip=true"),
    "mirror, top to bottom": Change(ImageOps.flip, "flip_vertical=true"),
}


def stress_test(predictor: Predictor, dataset: Dataset, level: float) -> dict[str, list[dict[str, Any]]]:
    """For each target, a row for each change. All are made to the same sample of the images or cases."""
    graded = np.random.default_rng(0).permutation(dataset.graded("test"))
    sizes = np.bincount(dataset.cases)[graded]
    rows, results = np.sort(graded[sizes.cumsum() - sizes < _MOST_IMAGES]), {}
    for name, change in CHANGES.items():
        found = predict_rows(predictor, dataset, rows, level, by=[], change=partial(_to_each, change.apply))
        results[name] = [part.labelled for part in found]
    return {
        plain.target: [_row(name, found[number], plain) for name, found in results.items()]
        for number, plain in enumerate(results["none"])
        if len(plain)
    }


def _to_each(apply: Callable[[Image.Image], Image.Image], crops: np.ndarray) -> np.ndarray:
    return np.stack([np.asarray(apply(Image.fromarray(crop))) for crop in crops])


def _row(name: str, found: Predictions, plain: Predictions) -> dict[str, Any]:
    scores, rises = headline_metrics(found), np.abs(found.errors) - np.abs(plain.errors)
    flagged = None if found.unfamiliar is None else mean_of(found.unfamiliar)
    noise = 2 * rises.std() / np.sqrt(len(rises))
    is_harmful = rises.mean() > max(noise, _NOTABLE_RISE * np.abs(plain.errors).mean()) and (flagged or 0) < _MOSTLY
    advice = f"dataset.augment.{key}" if (key := CHANGES[name].key) else "cutting the border off"
    return {
        "change": name,
        "n": len(found),
        "mae": scores["mae"],
        "changed": mean_of(found.predicted != plain.predicted),
    } | {
        "unfamiliar": flagged,
        "coverage": scores["coverage"],
        "advice": advice if is_harmful else "",
    }
