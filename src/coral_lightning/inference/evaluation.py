"""Running a model over labelled images. Training scores its test split through the same code."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from coral_lightning.data.dataset import Dataset
from coral_lightning.data.findings import summarise
from coral_lightning.errors import UserError, listing
from coral_lightning.inference.inputs import Inputs
from coral_lightning.inference.labelled import Met, met_before, open_labelled, same_names_remark
from coral_lightning.inference.predictor import Predictor
from coral_lightning.inference.scoring import score_targets, score_validation, validation_predictions
from coral_lightning.inference.subgroups import subgroups
from coral_lightning.ordinal.predictions import Predictions, frame_of
from coral_lightning.settings import FACE_SET_NAMES, DatasetSettings
from coral_lightning.system.parallel import whole_chunks
from coral_lightning.system.progress import progress_bar


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate_on`."""

    dataset: Dataset
    predictions: list[Predictions]  # for each of the dataset's targets
    metrics: dict[str, Any]


def evaluate_on(
    predictor: Predictor,
    settings: DatasetSettings,
    split: str,
    level: float,
    by: Sequence[str] | None = None,
    prevalence: float | None = None,
) -> Evaluation:
    """Score a model on the dataset that `settings` names, or on its own test split if they name none."""
    if prevalence is not None and not 0 < prevalence < 1:
        raise UserError(f"prevalence={prevalence} must be a share between 0 and 1, such as 0.05.")
    (dataset, split), origin = open_labelled(predictor, settings, split), predictor.description.provenances[0]
    data, rows, found = summarise(dataset), dataset.graded("test"), None
    if has_whole_photos(settings):
        rows, found, skipped = _predict_faces(predictor, dataset, level, settings.skip_bad)
        data |= {"skipped": data["skipped"] | skipped, "images": {"test": len(rows)}}
    step = settings.step or origin.dataset.get("step")
    are_means = "mean" in (settings.consensus, origin.dataset.get("consensus"))  # which lie between the ranks
    predictions = [
        part.on_scale(target.scale if are_means else target.scale.including(part.values, step))
        for target, part in zip(dataset.targets, predict_rows(predictor, dataset, rows, level, by, found), strict=True)
    ]

    met = Met(*(flags[rows] for flags in met_before(predictor, dataset)))
    test = score_targets(predictor, predictions, level, dataset, rows, met.learned_from | met.calibrated_on, prevalence)
    test["split"] = split
    test |= {name: int(getattr(met, name).sum()) for name in ("trained_on", "validated_on", "calibrated_on")}
    notes, trained_name = data["notes"], origin.dataset.get("name")
    notes += [f"Leak: {remark}" for remark in same_names_remark(met.by_name_alone.sum())]
    if not origin.rank_counts:
        notes.append("This checkpoint does not record its training data, so the baselines come from these labels.")
    if settings.name in FACE_SET_NAMES and trained_name in FACE_SET_NAMES and settings.name != trained_name:
        notes.append(f"{settings.name} frames faces differently from {trained_name}, which shifts ages.")
    if predictor.description.specs[0].combine and not dataset.has_cases:
        notes.append("This model grades cases, but none are named, so each image is scored as a case of its own.")
    predictions = [
        replace(part, attributes=part.attributes | {"trained_on": met.trained_on.astype(str)}) for part in predictions
    ]
    return Evaluation(dataset, predictions, {"test": test, "val": score_validation(predictor, level), "data": data})


def has_whole_photos(settings: DatasetSettings) -> bool:
    """Whether faces must first be found. The face sets come cropped."""
    return settings.faces and settings.name not in FACE_SET_NAMES


def predict_rows(
    predictor: Predictor,
    dataset: Dataset,
    rows: np.ndarray,
    level: float,
    by: Sequence[str] | None = None,
    found: list[Predictions] | None = None,
    change: Callable[[np.ndarray], np.ndarray] = lambda crops: crops,
) -> list[Predictions]:
    """For each of a dataset's targets, the predictions and labels of some of its `graded` rows.

    The model runs on the pixels as `change` leaves them, unless its results are `found` already.
    """
    attributes = subgroups(dataset, rows, by)
    if found is None:
        images, batches = [dataset.images.prepared_as(steps) for steps in predictor.preprocessings], []
        cutoffs, members = predictor.cutoffs(level), dataset.images_of(rows)
        with progress_bar("Scoring", len(members)) as progress:
            for batch in map(np.array, whole_chunks(members, predictor.backend.batch_size, dataset.cases.__getitem__)):
                crops = [change(part.crops(batch)) for part in images]
                batches.append(predictor.infer(crops, cutoffs, dataset.images.paths[batch], dataset.cases[batch]))
                progress.update(len(batch))
        found = [Predictions.join(parts) for parts in zip(*batches, strict=True)]
    by_name, shared = (
        {part.target: part for part in found},
        {"paths": dataset.images.paths[rows], "groups": dataset.groups[rows]},
    )
    return [
        replace(by_name[target.name], **shared, values=target.values[rows], attributes=attributes)
        for target in dataset.targets
    ]


def validation_table(predictor: Predictor, dataset: Dataset, split: str, level: float) -> pd.DataFrame | None:
    """The predictions that a new model has kept for a split. A target has none where its label is blank."""
    graded, frames = dataset.graded(split), []
    for target, kept in zip(dataset.targets, validation_predictions(predictor, level), strict=True):
        if kept and len(kept) == len(rows := graded[target.is_known[graded]]):
            found = predict_rows(predictor, replace(dataset, targets=(target,)), rows, level, found=[kept])
            frames.append(frame_of(found).astype(object).set_axis(rows))
    if not frames:
        return None
    columns = dict.fromkeys(name for frame in frames for name in frame)
    joined = pd.concat(frames).groupby(level=0).first()[list(columns)]
    return joined.where(joined.notna(), None)


def _predict_faces(
    predictor: Predictor, dataset: Dataset, level: float, skip_bad: bool
) -> tuple[np.ndarray, list[Predictions], dict[str, str]]:
    """The rows whose photo shows exactly one face, the predictions for them, and why each other photo is left out."""
    if dataset.has_cases:
        raise UserError("dataset.faces=true cannot be used with cases. Cut the faces out first, with align.")
    files = [str(dataset.images.root / path) for path in dataset.images.paths]
    batches = [
        batch.predictions for batch in predictor.batches(Inputs(files), level, predictor.framer()) if batch.predictions
    ]
    counts = Counter(file for first, *_ in batches for file in first.paths)
    faces = np.array([counts[file] for file in files])
    skipped = {dataset.images.paths[row]: f"{faces[row]} faces found" for row in np.flatnonzero(faces != 1)}
    if skipped and (not skip_bad or len(skipped) == len(files)):
        raise UserError(
            f"With dataset.faces=true each photo must show one face, but {len(skipped):,} do not:\n"
            f"{listing([': '.join(item) for item in skipped.items()])}\nLeave them out with dataset.skip_bad=true."
        )
    found, rows = [Predictions.join(parts) for parts in zip(*batches, strict=True)], np.flatnonzero(faces == 1)
    return rows, [part[np.searchsorted(part.paths, np.array(files, dtype=object)[rows])] for part in found], skipped
