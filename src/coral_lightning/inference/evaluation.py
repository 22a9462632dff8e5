"""Running a model over labelled images. Training scores its test split through the same code."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from coral_lightning.data.batches import EvaluationBatches, PixelStore
from coral_lightning.data.cache import path_digests
from coral_lightning.data.images import Preprocessing
from coral_lightning.data.labels import label_key, label_values, scale_from_ranks
from coral_lightning.data.prepare import load_images
from coral_lightning.data.sources import read_source
from coral_lightning.data.sources.face_sets import FACE_SETS
from coral_lightning.data.sources.source import ATTRIBUTE, Source
from coral_lightning.data.splits import SIDES
from coral_lightning.errors import UserError, require_choice
from coral_lightning.inference.predictor import Predictor
from coral_lightning.inference.scoring import score
from coral_lightning.ordinal.intervals import DEFAULT_LEVEL
from coral_lightning.ordinal.outputs import Outputs
from coral_lightning.ordinal.scale import Scale
from coral_lightning.progress import progress_bar
from coral_lightning.runs.checkpoint import ModelCard
from coral_lightning.settings import DatasetSettings

_MOST_VALUES_UNASKED = 20


def evaluate(
    predictor: Predictor, dataset: DatasetSettings, split: str, level: float, by: Sequence[str] | None
) -> tuple[Path, pd.DataFrame, dict[str, Any]]:
    """The images' root, the predictions and the metrics. A dataset with no name is the model's own test split."""
    require_choice("split", split, ["auto", "all", *SIDES])
    card, is_own = predictor.models[0].card, dataset.name is None
    source = _own_test_split(card, dataset, split) if is_own else _chosen_split(read_source(dataset), split)
    scale = card.scale if card.scale.is_numeric or dataset.ranks is None else _wider_words(card.scale, dataset.ranks)
    values = label_values(source.table, scale, allow_other_numbers=True)
    scale = scale.including(values)
    table = source.table.assign(rank=scale.indices(values)).sort_values("path", ignore_index=True)

    pixels, digests = {}, {}
    for steps in {model.card.preprocessing for model in predictor.models}:
        usable, cache, skipped = load_images(source.root, table, steps, dataset.skip_bad)
        pixels[steps], digests[steps] = cache.pixels, usable["digest"].to_numpy()
    trained_on, validated_on = np.zeros((2, len(usable)), dtype=bool)
    for model in predictor.models:
        own = digests[model.card.preprocessing]
        trained_on |= np.isin(own, model.card.training_images.numpy())
        if model.card.validation:
            validated_on |= np.isin(own, model.card.validation["images"].numpy())

    notes = list(source.notes)
    if is_own and (changed := int((~np.isin(digests[card.preprocessing], card.test_images.numpy())).sum())):
        notes.append(f"{changed:,} test images have changed since the model was trained.")
    if not len(card.training_images):
        notes.append("This checkpoint does not record its training data: the baseline is these labels' median.")
    if dataset.name in FACE_SETS and card.dataset["name"] in FACE_SETS and dataset.name != card.dataset["name"]:
        notes.append(f"{dataset.name} frames faces differently from {card.dataset['name']}, which shifts ages.")

    predictions, test = score_cached(predictor, usable, scale, pixels, level, by)
    predictions["trained_on"] = trained_on
    test |= {"trained_on": int(trained_on.sum()), "validated_on": int(validated_on.sum())}
    data = {"images": {"test": len(usable)}, "leaks": {}, "skipped": skipped, "notes": notes}
    return source.root, predictions, {"test": test, "val": score_validation(predictor, level), "data": data}


def score_cached(
    predictor: Predictor,
    table: pd.DataFrame,
    scale: Scale,
    pixels: Mapping[Preprocessing, np.ndarray],
    level: float = DEFAULT_LEVEL,
    by: Sequence[str] | None = None,
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Predictions and metrics for rows that have a `path`, a `rank` on `scale` and a `slot` in the caches."""
    attributes = _attributes(table, by)
    slots = torch.tensor(table["slot"].to_numpy())
    loaders = [
        EvaluationBatches(
            PixelStore(pixels[steps], predictor.device, may_upload=False), slots, predictor.batch_size, steps
        )
        for steps in (model.card.preprocessing for model in predictor.models)
    ]
    batches = []
    with progress_bar("Scoring", len(table)) as progress:
        for batch in zip(*loaders, strict=True):
            batches.append(predictor.infer([crops for crops, _ in batch]))
            progress.update(len(batches[-1].predicted))
    outputs = Outputs.join(batches)
    judged, result = score(predictor, outputs, scale, table["rank"].to_numpy(copy=True), level, attributes)
    lower, upper = map(scale.labels, judged.bounds) if judged.bounds else (None, None)
    predictions = {
        "path": table["path"].tolist(),
        "label": scale.labels(judged.true),
        "prediction": scale.labels(judged.predicted),
        "lower": lower,
        "upper": upper,
        "deviation": (scale.values[judged.predicted] - scale.values[judged.true]).round(10),
    }
    frame = pd.DataFrame(predictions | {name: values for name, values in attributes.items() if name not in predictions})
    return frame, result | {"ranks": list(scale.ranks)}


def score_validation(predictor: Predictor, level: float = DEFAULT_LEVEL) -> dict[str, Any]:
    if predictor.validation is None:
        return {"n": 0}
    outputs, true = predictor.validation
    return score(predictor, outputs, predictor.scale, true.numpy(), level, {})[1]


def _own_test_split(card: ModelCard, given: DatasetSettings, split: str) -> Source:
    if not len(card.test_paths):
        raise UserError("This checkpoint has no test split of its own. Name the images with dataset=...")
    if split not in ("auto", "test"):
        raise UserError(f"split={split} needs dataset=...; without it, the model's own test split is scored.")
    defaults = asdict(DatasetSettings())
    moved = {key: value for key, value in asdict(given).items() if value != defaults[key]}
    if given.file and not given.root and card.dataset["root"] == str(Path(card.dataset["file"] or "").parent):
        moved["root"] = None  # the images lay beside the table, so they have moved with it
    source = read_source(replace(DatasetSettings(**card.dataset), **moved))
    table = source.table[np.isin(path_digests(source.table["path"].tolist()), card.test_paths.numpy())]
    if len(table) < len(card.test_paths):
        raise UserError(
            f"Only {len(table):,} of the model's {len(card.test_paths):,} test images are under {source.root}. "
            "Set dataset.root if they have moved, or name other images with dataset=..."
        )
    return Source(source.root, table)


def _chosen_split(source: Source, split: str) -> Source:
    if split == "auto":
        split = "test" if (source.table["split"] == "test").any() else "all"
    if split == "all":
        return source
    table = source.table[source.table["split"] == split]
    if table.empty:
        raise UserError(f"This dataset marks no images as {split}. Use split=all.")
    return Source(source.root, table, notes=[*source.notes, f"Scored the {split} split; split=all scores every image."])


def _wider_words(scale: Scale, ranks: list[Any]) -> Scale:
    spellings = {label_key(str(rank)): rank for rank in scale.ranks}
    wider = tuple(spellings.get(label_key(str(rank)), rank) for rank in scale_from_ranks(ranks).ranks)
    if tuple(rank for rank in wider if rank in scale.ranks) != scale.ranks:
        raise UserError(f"dataset.ranks must hold the model's ranks in their order: {scale}.")
    return Scale(wider)


def _attributes(table: pd.DataFrame, by: Sequence[str] | None) -> dict[str, np.ndarray]:
    columns = {name.removeprefix(ATTRIBUTE): table[name] for name in table if name.startswith(ATTRIBUTE)}
    if by is None:
        most = min(_MOST_VALUES_UNASKED, len(table) // 2)
        chosen = {name: column for name, column in columns.items() if 1 < column.nunique() <= most}
    else:
        known = {"group": table["group"]} | {name.casefold(): column for name, column in columns.items()}
        for name in by:
            require_choice("by", name.casefold(), list(known))
        chosen = {name: known[name.casefold()] for name in by}
    # "Male" and "male" are one value, under the spelling that comes first.
    merged = {name: column.groupby(column.str.casefold()).transform("first") for name, column in chosen.items()}
    return {name: column.replace("", "unknown").to_numpy(object) for name, column in merged.items()}
