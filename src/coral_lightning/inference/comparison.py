"""Scoring several models on the same images, none of which any of them has learned from."""

import time
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np

from coral_lightning.errors import UserError
from coral_lightning.inference.evaluation import has_whole_photos, predict_rows
from coral_lightning.inference.labelled import chosen_target, met_before, open_labelled, same_names_remark
from coral_lightning.inference.predictor import Predictor
from coral_lightning.model.spec import TargetSpec
from coral_lightning.ordinal.predictions import Predictions
from coral_lightning.ordinal.scale import Scale
from coral_lightning.scoring.decisions import decision_metrics
from coral_lightning.scoring.differences import judge_difference
from coral_lightning.scoring.metrics import confidence_intervals, headline_metrics
from coral_lightning.settings import DatasetSettings


@dataclass(frozen=True)
class Comparison:
    """The result of `compare_models`."""

    predictions: dict[str, Predictions]  # by model
    metrics: dict[str, Any]


def compare_models(
    predictors: dict[str, Predictor], settings: DatasetSettings, split: str, target: str | None, level: float
) -> Comparison:
    """Compare on the dataset that `settings` names, or on the first model's test split if they name none."""
    if has_whole_photos(settings):
        raise UserError("compare takes faces that are cut out already. Run align first.")
    specs = {name: chosen_target(predictor, target) for name, predictor in predictors.items()}
    (first, *_), (own, *others) = predictors.values(), specs.values()
    notes = _check_same_task(predictors, specs, has_own_labels=settings.name is not None)
    if odd := [
        spec.scale
        for spec in others
        if spec.scale != own.scale and not (spec.scale.is_numeric and own.scale.is_numeric)
    ]:
        raise UserError(f"These models have different scales: {own.scale} and {odd[0]}.")
    if len(first.scales) > 1 and settings.name and settings.label_column == "label":
        settings = replace(settings, targets=[own.name])
    dataset, split = open_labelled(first, settings, split)
    labels = next(part for part in dataset.targets if part.name == own.name)
    graded = dataset.graded("test")[labels.is_known[dataset.graded("test")]]
    met = {name: met_before(predictor, dataset) for name, predictor in predictors.items()}
    is_met = {
        name: np.isin(dataset.units[graded], dataset.units[own.learned_from | own.calibrated_on])
        for name, own in met.items()
    }
    notes += same_names_remark(np.any([own.by_name_alone[graded] for own in met.values()], 0).sum())
    if not len(rows := graded[~np.any(list(is_met.values()), 0)]):
        raise UserError(
            f"Each of the {len(graded):,} images, or its subject, was used to train or to calibrate one of the models. "
            f"Give new ones. {' '.join(notes)}"
        )

    scale = (
        Scale.of_numbers(np.unique(np.concatenate([spec.scale.values for spec in specs.values()])))
        if own.scale.is_numeric
        else labels.scale
    )
    predictions, models = {}, []
    for name, predictor in predictors.items():
        ready = replace(
            dataset,
            images=dataset.images.prepared_as(predictor.preprocessings[0]),
            targets=(replace(labels, name=specs[name].name),),
        )
        predict_rows(predictor, ready, rows[:2], level, by=[])  # warms the model up, so that the timing is fair
        started = time.perf_counter()
        (found,) = predict_rows(predictor, ready, rows, level, by=[])
        rate = len(dataset.images_of(rows)) / (time.perf_counter() - started)
        point = specs[name].operating_point
        decision = {"decision": decision_metrics(found, point)} if point else {}
        predictions[name] = found = replace(found.on_scale(scale), target="")
        models.append(
            {
                "name": name,
                **headline_metrics(found),
                "ci": confidence_intervals(found),
                "images_per_second": rate,
                "learned_from": int(is_met[name].sum()),
            }
            | decision
        )
    notes += [
        f"{name} does not record its training images, so some of these may be among them."
        for name, predictor in predictors.items()
        if not all(len(part.training_images) for part in predictor.description.provenances)
    ]
    counts = {"n": len(rows), "left_out": len(graded) - len(rows), "split": split}
    return Comparison(
        predictions,
        counts | {"models": models, "differences": _differences(predictions), "notes": [*dataset.notes, *notes]},
    )


def _check_same_task(predictors: dict[str, Predictor], specs: dict[str, TargetSpec], has_own_labels: bool) -> list[str]:
    """Refuse models that learned different things, and return notes on what is in doubt.

    Two tables may have two names for one grade, so with a dataset to score against, other names only get a note.
    """
    kinds = {bool(predictor.description.specs[0].combine): name for name, predictor in predictors.items()}
    if len(kinds) > 1:
        raise UserError(f"{kinds[True]} grades cases and {kinds[False]} single images, so they cannot be compared.")
    columns = {}
    for name, predictor in predictors.items():
        column = specs[name].name or predictor.description.provenances[0].dataset.get("label_column")
        if isinstance(column, str) and column != DatasetSettings.label_column:
            columns[column.casefold()] = f"{column!r} by {name}"
    if len(columns) < 2:
        return []
    problem = f"These models learned different columns: {', '.join(columns.values())}."
    if not has_own_labels or len({spec.name.casefold() for spec in specs.values()} - {""}) > 1:
        raise UserError(f"{problem} If those are one grade, name the labels to score against with dataset=...")
    return [f"{problem} The comparison holds only if those are one grade."]


def _differences(predictions: dict[str, Predictions]) -> list[dict[str, Any]]:
    pairs, rows = list(combinations(predictions, 2)), []
    for names in pairs:
        first, second = (predictions[name] for name in names)
        gaps = np.abs(first.errors) - np.abs(second.errors)
        interval, verdict = judge_difference(gaps, first.groups, first.scale, names, len(pairs))
        changed = int((first.predicted != second.predicted).sum())
        rows.append(
            {
                "first": names[0],
                "second": names[1],
                "mae": float(gaps.mean()),
                "ci": interval,
                "verdict": verdict,
                "changed": changed,
            }
        )
    return rows
