"""Running a model over labelled images. Training scores its test split through the same code."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from coral_lightning.data.prepare import label_conflicts, load_images, with_units
from coral_lightning.data.provenance import Provenance
from coral_lightning.data.read.face_sets import FACE_SETS
from coral_lightning.data.read.labels import label_key, label_values, scale_from_ranks
from coral_lightning.data.read.names import SPLITS
from coral_lightning.data.read.readers import read_source
from coral_lightning.data.read.source import ATTRIBUTE, Source
from coral_lightning.errors import UserError, require_choice
from coral_lightning.inference.predictor import Predictor
from coral_lightning.ordinal.costs import named_cost
from coral_lightning.ordinal.outputs import Outputs
from coral_lightning.ordinal.predictions import Predictions
from coral_lightning.ordinal.scale import Scale
from coral_lightning.scoring.scores import score
from coral_lightning.settings import DatasetSettings
from coral_lightning.system.digests import text_digests
from coral_lightning.system.progress import progress_bar

_MOST_VALUES_UNASKED = 20


@dataclass(frozen=True)
class Evaluation:
    root: Path
    predictions: Predictions
    metrics: dict[str, Any]


def evaluate(
    predictor: Predictor, dataset: DatasetSettings, split: str, level: float, by: Sequence[str] | None
) -> Evaluation:
    """A dataset with no name is the model's own test split."""
    require_choice("split", split, ["auto", "all", *SPLITS])
    description, is_own = predictor.description, dataset.name is None
    origin = description.provenances[0]
    source = _own_test_split(origin, dataset, split) if is_own else read_source(dataset)
    notes = [] if is_own else list(source.notes)
    scale = predictor.scale
    if not scale.is_numeric and dataset.ranks is not None:
        scale = _wider_words(scale, dataset.ranks)
    table = source.table if is_own else _chosen_split(source.table, split, notes)
    table = table.assign(value=label_values(table, scale, allow_other_numbers=True))
    scale = scale.including(table["value"].to_numpy(), dataset.step or origin.dataset.get("step"))

    loaded = [load_images(source.root, table, steps, dataset.skip_bad) for steps in predictor.preprocessings]
    usable, cache = loaded[0]
    usable = usable.assign(rank=scale.indices(usable["value"].to_numpy()), split="test")
    settings = own_settings(origin, dataset) if is_own else dataset
    usable = with_units(usable, cache, settings, source.names_show_subjects, [])
    trained_on, validated_on = np.zeros((2, len(usable)), dtype=bool)
    for spec, provenance in zip(description.specs, description.provenances, strict=True):
        digests = loaded[description.preprocessings.index(spec.preprocessing)][0]["digest"]
        trained_on |= np.isin(digests, provenance.training_images)
        validated_on |= np.isin(digests, provenance.validation_images)

    if is_own and (changed := int((~np.isin(usable["digest"], origin.test_images)).sum())):
        notes.append(f"{changed:,} test images have changed since the model was trained.")
    if shared := int((np.isin(text_digests(usable["group"]), origin.training_groups) & ~trained_on).sum()):
        notes.append(f"Leak: {shared:,} new images belong to a group whose name also occurs in training.")
    if not origin.training_counts:
        notes.append("This checkpoint does not record its training data, so the baselines come from these labels.")
    trained_name = origin.dataset.get("name")
    if dataset.name in FACE_SETS and trained_name in FACE_SETS and dataset.name != trained_name:
        notes.append(f"{dataset.name} frames faces differently from {trained_name}, which shifts ages.")

    predictions = predict_cached(predictor, usable, scale, [(part.pixels, part.slots) for _, part in loaded], level, by)
    test = score_predictions(predictor, predictions, level)
    test |= {"trained_on": int(trained_on.sum()), "validated_on": int(validated_on.sum())}
    data = {"images": {"test": len(usable)}, "leaks": {}, "conflicts": label_conflicts(usable)}
    data |= {"skipped": cache.errors, "excluded": source.excluded, "notes": notes}
    predictions = replace(predictions, attributes=predictions.attributes | {"trained_on": trained_on.astype(str)})
    return Evaluation(source.root, predictions, {"test": test, "val": score_validation(predictor, level), "data": data})


def predict_cached(
    predictor: Predictor,
    table: pd.DataFrame,
    scale: Scale,
    caches: Sequence[tuple[np.ndarray, np.ndarray]],
    level: float,
    by: Sequence[str] | None = None,
) -> Predictions:
    """`caches` holds, for each of the predictor's preprocessings, the cached pixels and each row's slot in them."""
    attributes, thresholds, size = _attributes(table, by), predictor.thresholds(level), predictor.backend.batch_size
    batches = []
    with progress_bar("Scoring", len(table)) as progress:
        for start in range(0, len(table), size):
            pairs = zip(predictor.preprocessings, caches, strict=True)
            crops = [steps.centre(pixels[slots[start : start + size]]) for steps, (pixels, slots) in pairs]
            batches.append(predictor.infer(crops, thresholds))
            progress.update(len(crops[0]))
    outputs = Outputs.join(batches)
    return replace(
        _on_scale(predictor, outputs, table["value"].to_numpy(), scale, level),
        paths=table["path"].to_numpy(object),
        groups=table["together"].to_numpy(object),
        unfamiliar=outputs.unfamiliar if predictor.description.flags_unfamiliar else None,
        attributes=attributes,
    )


def score_predictions(predictor: Predictor, predictions: Predictions, level: float) -> dict[str, Any]:
    spec, scale, true = predictor.description.specs[0], predictions.scale, predictions.true
    own = _own_ranks(predictor, scale)
    counts, cost = np.zeros(len(scale)), np.full((len(scale), len(scale)), np.nan)
    if trained := predictor.description.provenances[0].training_counts:
        counts[own] = trained
    else:  # a converted checkpoint; these labels' own constants are a harder baseline
        counts += np.bincount(true, minlength=len(scale))
    if isinstance(spec.cost, str):
        cost[:, own] = named_cost(spec.cost, scale)[:, own]
    else:
        cost[np.ix_(own, own)] = spec.cost
    scores = score(predictions, counts, cost, spec.cost_name)
    return scores | {
        "level": level,
        "intervals": predictor.intervals,
        "outside_range": int(((true < own[0]) | (true > own[-1])).sum()),
        "warnings": scores["warnings"] + predictor.problems(level),
    }


def score_validation(predictor: Predictor, level: float) -> dict[str, Any]:
    """Only a checkpoint keeps its validation outputs."""
    thresholds = predictor.thresholds(level)
    stored = getattr(predictor.backend, "validation", lambda _: None)(thresholds)
    if stored is None:
        return {"n": 0}
    outputs, values = stored
    return score_predictions(predictor, _on_scale(predictor, outputs, values, predictor.scale, level), level)


def own_settings(provenance: Provenance, given: DatasetSettings) -> DatasetSettings:
    """The dataset that a model was trained on, with the keys that the user has changed, such as a new root."""
    defaults, stored = asdict(DatasetSettings()), DatasetSettings(**provenance.dataset)
    changed = {key: value for key, value in asdict(given).items() if value != defaults[key]}
    if given.file and not given.root and stored.root == str(Path(str(stored.file)).parent):
        changed["root"] = None  # the images lay beside the table, so they have moved with it
    return replace(stored, **changed)


def read_own_source(provenance: Provenance, given: DatasetSettings) -> Source:
    if not len(provenance.test_paths):
        raise UserError("This model does not record its data. Name the images with dataset=...")
    settings = own_settings(provenance, given)
    if not (settings.root or settings.file or settings.name == "synthetic"):
        key = "dataset.file=FILE" if settings.name == "table" else "dataset.root=FOLDER"
        raise UserError(
            f"This model does not record where its data lies. Add {key}, or name other images with dataset=..."
        )
    return read_source(settings)


def _own_ranks(predictor: Predictor, scale: Scale) -> np.ndarray:
    """Where the model's ranks lie on a scale that other labels have widened."""
    return np.array([scale.ranks.index(rank) for rank in predictor.scale.ranks])


def _on_scale(predictor: Predictor, outputs: Outputs, values: np.ndarray, scale: Scale, level: float) -> Predictions:
    own, nameless = _own_ranks(predictor, scale), np.full(len(values), "", dtype=object)
    probabilities = np.zeros((len(values), len(scale)), np.float32)
    probabilities[:, own] = outputs.probabilities
    return Predictions(
        scale,
        nameless,
        values,
        own[outputs.rank],
        nameless,
        bounds=None if predictor.interval_problem(level) else own[outputs.bounds],
        probabilities=probabilities,
        expected_error=outputs.expected_error,
        inconsistencies=outputs.inconsistencies,
    )


def _own_test_split(provenance: Provenance, given: DatasetSettings, split: str) -> Source:
    if split not in ("auto", "test"):
        raise UserError(f"split={split} needs dataset=...; without it, the model's own test split is scored.")
    source, wanted = read_own_source(provenance, given), provenance.test_paths
    table = source.table[np.isin(text_digests(source.table["path"].tolist()), wanted)]
    if len(table) < len(wanted):
        raise UserError(
            f"Only {len(table):,} of the model's {len(wanted):,} test images are under {source.root}. "
            "Set dataset.root if they have moved, or name other images with dataset=..."
        )
    return replace(source, table=table)


def _chosen_split(table: pd.DataFrame, split: str, notes: list[str]) -> pd.DataFrame:
    if split == "auto":
        split = "test" if (table["split"] == "test").any() else "all"
    if split == "all":
        return table
    if not (table["split"] == split).any():
        raise UserError(f"This dataset marks no images as {split}. Use split=all.")
    notes.append(f"Scored the {split} split; split=all scores every image.")
    return table[table["split"] == split]


def _wider_words(scale: Scale, ranks: list[Any]) -> Scale:
    spellings = {label_key(str(rank)): rank for rank in scale.ranks}
    wider = tuple(spellings.get(label_key(str(rank)), rank) for rank in scale_from_ranks(ranks).ranks)
    if tuple(rank for rank in wider if rank in scale.ranks) != scale.ranks:
        raise UserError(f"dataset.ranks must hold the model's ranks in their order: {scale}.")
    return Scale(wider)


def _attributes(table: pd.DataFrame, by: Sequence[str] | None) -> dict[str, np.ndarray]:
    columns = {name.removeprefix(ATTRIBUTE): table[name].astype(str) for name in table if name.startswith(ATTRIBUTE)}
    if by is None:
        columns.pop("split", None)  # one that the run was told to ignore; beside the run's own it would mislead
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
