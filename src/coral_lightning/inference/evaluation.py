"""Running a model over labelled images. Training scores its test split through the same code."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from coral_lightning.data.dataset import Dataset
from coral_lightning.data.findings import summarise
from coral_lightning.data.prepare import load_dataset
from coral_lightning.data.read.labels import label_key, refuse_codes, scale_from_ranks
from coral_lightning.data.read.names import SPLITS
from coral_lightning.data.read.readers import read_source
from coral_lightning.data.read.source import Source
from coral_lightning.data.split.keys import is_id_column
from coral_lightning.errors import UserError, listing, require_choice
from coral_lightning.inference.own_data import own_test_set
from coral_lightning.inference.predictor import Predictor
from coral_lightning.model.calibration.intervals import with_intervals
from coral_lightning.ordinal.costs import named_cost
from coral_lightning.ordinal.predictions import Predictions
from coral_lightning.ordinal.scale import Scale
from coral_lightning.scoring.metrics import confidence_intervals, headline_metrics
from coral_lightning.scoring.scores import score
from coral_lightning.settings import FACE_SET_NAMES, DatasetSettings
from coral_lightning.system.parallel import chunks
from coral_lightning.system.progress import progress_bar

_MOST_VALUES_UNASKED = 20  # a column with more values breaks the metrics down only if `by` names it


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`. The paths of the predictions start from `root`."""

    root: Path
    predictions: Predictions
    metrics: dict[str, Any]


def evaluate(
    predictor: Predictor, settings: DatasetSettings, split: str, level: float, by: Sequence[str] | None
) -> Evaluation:
    """Score a model on the dataset that `settings` names, or on its own test split if they name none."""
    require_choice("split", split, ["auto", "all", *SPLITS])
    origin, scale = predictor.description.provenances[0], predictor.scale
    if not scale.is_numeric and settings.ranks is not None:
        scale = _wider_words(scale, settings.ranks)
    if settings.name is None:
        if split not in ("auto", "test"):
            raise UserError(f"split={split} needs dataset=... Without it, the model's own test split is scored.")
        dataset = own_test_set(origin, settings, predictor.preprocessings[0], scale)
    else:
        source = _chosen_split(read_source(settings), split)
        if scale.is_numeric and settings.ranks is None:
            refuse_codes(source.table, settings.step, known=scale.values)
        dataset = load_dataset(source, settings, predictor.preprocessings[0], scale, for_training=False)
    dataset = replace(dataset, splits=np.full(len(dataset), "test", dtype=object))
    data = summarise(dataset)

    rows, found = np.arange(len(dataset)), None
    if settings.faces and settings.name not in FACE_SET_NAMES:  # the face sets come cropped
        rows, found, skipped = _predict_faces(predictor, dataset, level, settings.skip_bad)
        data |= {"skipped": data["skipped"] | skipped, "images": {"test": len(rows)}}
    predictions = predict_rows(predictor, dataset, rows, level, by, found)
    predictions = predictions.on_scale(scale.including(predictions.values, settings.step or origin.dataset.get("step")))

    trained_on, validated_on, known_subject = (part[rows] for part in _met_before(predictor, dataset))
    test = score_predictions(predictor, predictions, level, trained_on | validated_on | known_subject)
    test |= {"trained_on": int(trained_on.sum()), "validated_on": int(validated_on.sum())}
    notes, trained_name = data["notes"], origin.dataset.get("name")
    if shared := (known_subject & ~trained_on & ~validated_on).sum():
        notes.append(f"Leak: {shared:,} images show a subject whose name also occurs in training or validation.")
    if not origin.training_counts:
        notes.append("This checkpoint does not record its training data, so the baselines come from these labels.")
    if settings.name in FACE_SET_NAMES and trained_name in FACE_SET_NAMES and settings.name != trained_name:
        notes.append(f"{settings.name} frames faces differently from {trained_name}, which shifts ages.")
    predictions = replace(predictions, attributes=predictions.attributes | {"trained_on": trained_on.astype(str)})
    metrics = {"test": test, "val": score_validation(predictor, level), "data": data}
    return Evaluation(dataset.images.root, predictions, metrics)


def predict_rows(
    predictor: Predictor,
    dataset: Dataset,
    rows: np.ndarray,
    level: float,
    by: Sequence[str] | None = None,
    found: Predictions | None = None,
) -> Predictions:
    """Predictions for some rows of a dataset, with their labels. The model runs unless its results are `found`."""
    attributes = _attributes(dataset, rows, by)
    if found is None:
        images, batches = [dataset.images.prepared_as(steps) for steps in predictor.preprocessings], []
        cutoffs = predictor.cutoffs(level)
        with progress_bar("Scoring", len(rows)) as progress:
            for batch in map(np.array, chunks(rows, predictor.backend.batch_size)):
                batches.append(predictor.infer([part.crops(batch) for part in images], cutoffs))
                progress.update(len(batch))
        found = Predictions.join(batches)
    paths, values, groups = (part[rows] for part in (dataset.images.paths, dataset.target.values, dataset.groups))
    return replace(found, paths=paths, values=values, groups=groups, attributes=attributes)


def score_predictions(
    predictor: Predictor, predictions: Predictions, level: float, leaks: np.ndarray | None = None
) -> dict[str, Any]:
    """One section of metrics.json. If `leaks` marks some images, the others are also scored apart, as `unseen`."""
    spec, scale, true = predictor.description.specs[0], predictions.scale, predictions.true
    own = np.array([scale.ranks.index(rank) for rank in predictor.scale.ranks])  # other labels may widen the scale
    counts, cost = np.zeros(len(scale)), np.full((len(scale), len(scale)), np.nan)
    if trained := predictor.description.provenances[0].training_counts:
        counts[own] = trained
    else:  # for a converted checkpoint; the constants of these labels are a harder baseline
        counts += np.bincount(true, minlength=len(scale))
    if isinstance(spec.cost, str):
        cost[:, own] = named_cost(spec.cost, scale)[:, own]
    else:
        cost[np.ix_(own, own)] = spec.cost
    scores = score(predictions, counts, cost, spec.cost_name)
    if leaks is not None and leaks.any():
        unseen = predictions[~leaks]
        scores["unseen"] = headline_metrics(unseen) | {"ci": confidence_intervals(unseen)} if len(unseen) else {"n": 0}
    return scores | {
        "level": level,
        "intervals": predictor.intervals,
        "outside_range": int(((true < own[0]) | (true > own[-1])).sum()),
        "warnings": scores["warnings"] + predictor.problems(level),
    }


def score_validation(predictor: Predictor, level: float) -> dict[str, Any]:
    """The section `val` of metrics.json. Only a checkpoint keeps its validation outputs."""
    if (found := predictor.backend.validation_predictions()) is None:
        return {"n": 0}
    return score_predictions(predictor, with_intervals(found, predictor.cutoffs(level)), level)


def _predict_faces(
    predictor: Predictor, dataset: Dataset, level: float, skip_bad: bool
) -> tuple[np.ndarray, Predictions, dict[str, str]]:
    """The rows whose photo shows exactly one face, the predictions for them, and why each other photo is left out."""
    files = [str(dataset.images.root / path) for path in dataset.images.paths]
    parts = [part for _, part in predictor.batches(files, level, predictor.framer()) if part]
    counts = Counter(file for part in parts for file in part.paths)
    faces = np.array([counts[file] for file in files])
    skipped = {dataset.images.paths[row]: f"{faces[row]} faces found" for row in np.flatnonzero(faces != 1)}
    if skipped and (not skip_bad or len(skipped) == len(files)):
        raise UserError(
            f"With dataset.faces=true each photo must show one face, but {len(skipped):,} do not:\n"
            f"{listing([': '.join(item) for item in skipped.items()])}\nLeave them out with dataset.skip_bad=true."
        )
    found, rows = Predictions.join(parts), np.flatnonzero(faces == 1)
    return rows, found[np.searchsorted(found.paths, np.array(files, dtype=object)[rows])], skipped


def _met_before(predictor: Predictor, dataset: Dataset) -> np.ndarray:
    """Three rows of flags: whether any member trained on each image, validated on it, or met its subject."""
    met, description = np.zeros((3, len(dataset)), dtype=bool), predictor.description
    for spec, provenance in zip(description.specs, description.provenances, strict=True):
        steps = predictor.preprocessings[description.preprocessings.index(spec.preprocessing)]
        digests = dataset.images.prepared_as(steps).digests
        met[0] |= np.isin(digests, provenance.training_images)
        met[1] |= np.isin(digests, provenance.validation_images)
        met[2] |= (provenance.subjects_seen(dataset.subjects.key) != "") & dataset.subjects.are_known
    return met


def _chosen_split(source: Source, split: str) -> Source:
    splits = source.table["split"]
    if split == "all" or (split == "auto" and not (splits == "test").any()):
        return source
    split = "test" if split == "auto" else split
    if not (splits == split).any():
        raise UserError(f"This dataset marks no images as {split}. Use split=all.")
    note = f"Scored the {split} split; split=all scores every image."
    return replace(source, table=source.table[splits == split], notes=[*source.notes, note])


def _wider_words(scale: Scale, ranks: list[Any]) -> Scale:
    spellings = {label_key(str(rank)): rank for rank in scale.ranks}
    wider = tuple(spellings.get(label_key(str(rank)), rank) for rank in scale_from_ranks(ranks).ranks)
    if tuple(rank for rank in wider if rank in scale.ranks) != scale.ranks:
        raise UserError(f"dataset.ranks must hold the model's ranks in their order: {scale}.")
    return Scale(wider)


def _attributes(dataset: Dataset, rows: np.ndarray, by: Sequence[str] | None) -> dict[str, np.ndarray]:
    """The columns by which the metrics are broken down."""
    columns = {name: pd.Series(column[rows], dtype=object) for name, column in dataset.attributes.items()}
    if by is None:
        most = min(_MOST_VALUES_UNASKED, len(rows) // 2)
        # Ids must not reach a report unasked, and a split column that the run ignored would mislead beside its own.
        hidden = [name for name in columns if is_id_column(name) or repr(name) in dataset.subjects.key.description]
        chosen = {name: cells for name, cells in columns.items() if 1 < cells.nunique() <= most}
        chosen = {name: cells for name, cells in chosen.items() if name not in [*hidden, "split"]}
    else:
        known = {"group": pd.Series(dataset.groups[rows])} | {name.casefold(): cells for name, cells in columns.items()}
        for name in by:
            require_choice("by", name.casefold(), list(known))
        chosen = {name: known[name.casefold()] for name in by}
    # "Male" and "male" are one value, under the spelling that comes first.
    merged = {name: cells.groupby(cells.str.casefold()).transform("first") for name, cells in chosen.items()}
    return {name: cells.replace("", "unknown").to_numpy(object) for name, cells in merged.items()}
