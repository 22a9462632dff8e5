"""The work of `calibrate`: adapt a model to a new site, and give it an operating point. An ONNX file needs no torch."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from coral_lightning.data.dataset import Dataset
from coral_lightning.data.read.labels import label_key, values_by_label
from coral_lightning.errors import UserError
from coral_lightning.inference.backend import Description
from coral_lightning.inference.evaluation import has_whole_photos, predict_rows
from coral_lightning.inference.labelled import chosen_target, met_before, open_labelled, same_names_remark
from coral_lightning.inference.own_data import own_training_set
from coral_lightning.inference.predictor import Predictor
from coral_lightning.model.calibration import site
from coral_lightning.model.calibration.intervals import subjects_needed
from coral_lightning.ordinal.adjustment import Adjustment
from coral_lightning.ordinal.predictions import Predictions, with_decisions
from coral_lightning.scoring.confidence import Subjects
from coral_lightning.scoring.decisions import decision_metrics
from coral_lightning.scoring.metrics import confidence_intervals, headline_metrics, mean_of
from coral_lightning.scoring.operating_points import choose_operating_point
from coral_lightning.settings import DatasetSettings

_MUCH_WORSE = 1.2  # times the validation MAE


class Promise(NamedTuple):
    """The operating point that the user asks for."""

    at_least: Any
    sensitivity: float | None
    specificity: float | None
    target: str | None


@dataclass(frozen=True)
class Recalibrated:
    """The model's new description, and what `calibrate` has found."""

    description: Description
    adapted: list[int]  # the targets that were fitted to a new site
    results: dict[str, dict[str, Any]]  # by target: `before`, `after` and `decision`, where they apply
    notes: list[str]


def recalibrate(
    predictor: Predictor, settings: DatasetSettings, split: str, promise: Promise, level: float
) -> Recalibrated:
    """Adapt to the images that `settings` name, if any.

    A promise is kept on those, or else on the validation images.
    """
    description, asked = predictor.description, _checked(promise, predictor)
    targets, intervals, maes = list(description.targets), list(description.intervals), list(description.validation_maes)
    limit = float(np.mean([spec.unfamiliar_limit for spec in description.specs]))
    results: dict[str, dict[str, Any]] = {}
    adapted, held_out, notes = [], {}, list[str]()
    if settings.name is None and asked is None:
        raise UserError("Give a new site's labelled images with dataset=..., or an operating point with at_least=...")
    all_found, provenances, is_known_site = list[Predictions](), description.provenances, False
    if settings.name:
        dataset, rows, is_known_site = _site_images(predictor, settings, split, level, notes)
        all_found = predict_rows(predictor, dataset, rows, level)
        provenances = [provenances[0].calibrated_on(dataset, dataset.images_of(rows)), *provenances[1:]]
    if all_found and (distances := all_found[0].distance) is not None:
        limit = site.unfamiliar_limit(distances, limit)
    for found in (part.labelled for part in all_found):
        adapted.append(number := list(predictor.scales).index(found.target))
        spec, flagged = (
            targets[number],
            replace(found, unfamiliar=None if found.distance is None else found.distance > limit),
        )
        after, intervals[number] = site.cross_validate(flagged, spec, intervals[number], level, predictor.intervals)
        adjustment = site.fit_adjustment(found)
        held_out[number] = site.adjust(flagged, adjustment, spec)
        whole = (spec.adjustment or Adjustment.none(len(spec.scale))).then(adjustment)
        targets[number], results[spec.name] = (
            replace(spec, adjustment=whole),
            {"before": _scores(found), "after": _scores(after)},
        )
        notes += [f"For {spec.name}: " * bool(spec.name) + note for note in _advice(after, maes[number])]
    for number, spec in enumerate(targets if settings.name else ()):
        owner = f"For {spec.name}: " * bool(spec.name)
        if number not in adapted and not is_known_site:
            notes.append(f"{owner}The dataset has no such labels, so its grades and intervals may not hold here.")
        if spec.operating_point and (number in adapted or not is_known_site) and not (asked and asked[0] == number):
            targets[number] = replace(spec, operating_point=None)
            notes.append(f"{owner}The operating point was dropped, because its promise does not hold at another site.")
    if asked:
        number, rank = asked
        found = held_out.get(number) or _validation_predictions(predictor, number, settings, level)
        point = choose_operating_point(found, rank, promise.sensitivity, promise.specificity)
        targets[number] = replace(targets[number], operating_point=point)
        results.setdefault(found.target, {})["decision"] = decision_metrics(with_decisions(found, point), point)
    specs = [replace(spec, unfamiliar_limit=limit) for spec in description.specs]
    specs[0] = replace(specs[0], targets=(*targets,))
    description = replace(description, specs=specs, intervals=intervals, provenances=provenances)
    return Recalibrated(description, adapted, results, notes)


def save(predictor: Predictor, result: Recalibrated, file: Path, level: float) -> None:
    """Write the model with its new calibration, as the same kind of file."""
    backend: Any = predictor.backend
    if hasattr(backend, "file"):
        import onnx

        from coral_lightning.shipping.onnx_file import calibrated_file

        backend.description = result.description
        file.write_bytes(
            calibrated_file(onnx.load(backend.file), Predictor(backend, predictor.intervals), level, backend.flip)
        )
        return
    from coral_lightning.model.model import TargetCalibration
    from coral_lightning.runs.checkpoint import pack, write_checkpoint

    (model,), description = backend.models, result.description
    targets = tuple(
        TargetCalibration(None, bool(model.calibration.of(number).refitted), intervals)
        if number in result.adapted
        else model.calibration.of(number)
        for number, intervals in enumerate(description.intervals)
    )
    model.network.cpu()
    calibration = replace(model.calibration, targets=targets)
    model = replace(model, spec=description.specs[0], provenance=description.provenances[0], calibration=calibration)
    write_checkpoint(pack(model), file)


def _checked(promise: Promise, predictor: Predictor) -> tuple[int, int] | None:
    """The number of the promise's target, and the index of its lowest positive rank."""
    shares = {name: share for name in ("sensitivity", "specificity") if (share := getattr(promise, name)) is not None}
    if promise.at_least is None and not shares:
        return None
    if promise.at_least is None or not shares:
        raise UserError("An operating point needs at_least=RANK, and sensitivity=..., specificity=... or both.")
    for name, share in shares.items():
        if not 0 < share < 1:
            raise UserError(f"{name}={share} must be a share between 0 and 1, such as 0.9 for 90%.")
    spec = chosen_target(predictor, promise.target)
    values = values_by_label(spec.scale)
    if (value := values.get(label_key(str(promise.at_least)))) is None or value == spec.scale.values[0]:
        raise UserError(f"at_least={promise.at_least} must be a rank above the lowest of the scale {spec.scale}.")
    rank = int(spec.scale.indices(np.array(value)))
    first_part, whole = next(key for key, own in values.items() if own == value), str(spec.scale.ranks[rank])
    if label_key(str(promise.at_least)) not in (first_part, label_key(whole)):
        raise UserError(f"at_least={promise.at_least} would cut the merged rank {whole!r} in two.")
    return predictor.description.targets.index(spec), rank


def _site_images(
    predictor: Predictor, settings: DatasetSettings, split: str, level: float, notes: list[str]
) -> tuple[Dataset, np.ndarray, bool]:
    """The dataset, its rows that can be used, and whether the model has been calibrated on most of them before."""
    if has_whole_photos(settings):
        raise UserError("calibrate takes faces that are cut out already. Run align first.")
    dataset, _ = open_labelled(predictor, settings, split)
    graded, met = dataset.graded("test"), met_before(predictor, dataset)
    rows = graded[~np.isin(dataset.units[graded], dataset.units[met.learned_from])]
    remarks = same_names_remark(met.by_name_alone[graded].sum())
    notes += dataset.notes
    if left_out := len(graded) - len(rows):
        notes += [f"Left out {left_out:,} images or cases that the model has learned from.", *remarks]
    for target in dataset.targets:
        own = rows[target.is_known[rows]]
        if (count := Subjects(dataset.groups[own]).count if len(own) else 0) < (needed := subjects_needed(level) + 1):
            raise UserError(
                f"Calibrating takes labelled images of at least {needed} subjects that the model has not learned "
                "from, and "
                f"there are {count}{f' for {target.name}' * bool(target.name)}. About 100 images give a good result. "
                + "".join(remarks)
            )
        scale, values = predictor.scales[target.name], target.values[own]
        margin = np.diff(scale.values).max() / 2
        if target.scale != scale or values.min() < scale.values[0] - margin or values.max() > scale.values[-1] + margin:
            raise UserError(f"Some labels lie outside the model's scale, {scale}. Train with init to widen it.")
    is_known = np.isin(dataset.images.digests[rows], predictor.description.provenances[0].calibration_images)
    return dataset, rows, bool(is_known.mean() > 0.5)


def _validation_predictions(predictor: Predictor, target: int, moved: DatasetSettings, level: float) -> Predictions:
    """An ONNX file does not keep its validation outputs, so it runs on those images again."""
    spec, provenance = predictor.description.targets[target], predictor.description.provenances[0]
    if moved.name is not None:
        raise UserError(f"The dataset has no labels for {spec.name}.")
    if found := predictor.backend.validation_predictions(target):
        return found
    if hasattr(predictor.backend, "file") and not spec.adjustment and len(predictor.description.specs) == 1:
        dataset = own_training_set(provenance, moved, predictor.preprocessings[0], predictor.scales)
        if len(rows := dataset.graded("val")):
            return predict_rows(predictor, dataset, rows, level)[target].labelled
    raise UserError("This model has no validation images that fit it. Give labelled images with dataset=...")


def _scores(found: Predictions) -> dict[str, Any]:
    flagged = None if found.unfamiliar is None else mean_of(found.unfamiliar)
    return headline_metrics(found) | {"ci": confidence_intervals(found), "unfamiliar": flagged}


def _advice(after: Predictions, validation_mae: float | None) -> list[str]:
    """Moving the borders cannot help if the network no longer puts the images in order."""
    mae, interval = np.abs(after.errors).mean(), confidence_intervals(after)["mae"]
    constant = np.abs(after.values - np.median(after.values)).mean()
    remedy = "The network itself must adapt: label more images, and train with init=MODEL."
    if mae >= 0.9 * constant > 0:
        return [
            f"Even calibrated, the model is hardly better than a constant guess, whose MAE is {constant:.3f}. {remedy}"
        ]
    if validation_mae and interval and interval[0] > validation_mae and mae > _MUCH_WORSE * validation_mae:
        return [
            f"Even calibrated, the MAE is well above the {validation_mae:.3f} of the model's validation images. "
            f"{remedy}"
        ]
    return []
