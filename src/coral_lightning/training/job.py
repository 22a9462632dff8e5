"""One training run, from settings to a finished run directory: set up, fit, calibrate, then score."""

import math
import time
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from pytorch_lightning import Callback

from coral_lightning.configuration.stored import settings_from
from coral_lightning.data.findings import leaking_test_images, summarise
from coral_lightning.data.prepare import changed_data
from coral_lightning.inference.evaluation import predict_rows, validation_table
from coral_lightning.inference.predictor import Predictor
from coral_lightning.inference.scoring import score_targets, score_validation
from coral_lightning.inference.torch_backend import TorchBackend
from coral_lightning.model.backbones import weights_licence
from coral_lightning.model.calibration.intervals import DEFAULT_LEVEL
from coral_lightning.model.devices import explaining_memory
from coral_lightning.model.spec import ModelSpec
from coral_lightning.ordinal.costs import rows_not_v_shaped
from coral_lightning.ordinal.scale import describe_scales
from coral_lightning.plugins import import_plugins
from coral_lightning.reporting.gallery import describe_model, worst_errors
from coral_lightning.reporting.model_card import model_card
from coral_lightning.reporting.results import publish
from coral_lightning.reporting.summary import data_remarks, likely_cause, small_test_advice
from coral_lightning.runs.checkpoint import read_checkpoint
from coral_lightning.runs.directory import MODEL_CARD, VAL_PREDICTIONS, RunDirectory, sections
from coral_lightning.settings import TrainSettings
from coral_lightning.system.files import write_frame_as_csv, write_text
from coral_lightning.system.progress import say
from coral_lightning.training.fine_tuning import FineTuning
from coral_lightning.training.instant import InstantFit
from coral_lightning.training.new_model import Trained, inherited_heads
from coral_lightning.training.pace import seconds_per_image
from coral_lightning.training.plan import Machine, Plan
from coral_lightning.training.setup import Setup, set_up, set_up_again
from coral_lightning.training.trainer import Hardware, choose_hardware, configured_callbacks, tidy_libraries


def run_job(
    config: dict[str, Any], is_planned: bool, run: RunDirectory, started: float, callbacks: Sequence[Callback] = ()
) -> None:
    """Train in `run`, continuing from its last.ckpt if it has one. Every process of a run calls this.

    Args:
        config: The keys of the run, as plain values.
        is_planned: Whether `config` is the stored plan of a run that has already split its data.
        run: The run directory.
        started: The `time.time()` from which a time budget counts.
        callbacks: Lightning callbacks to add.
    """
    settings = Plan(**vars(settings_from(config))) if is_planned else settings_from(config)
    with tidy_libraries(), explaining_memory("Start again with a lower batch_size or image_size."):
        import_plugins(settings.plugins)
        callbacks = [*configured_callbacks(settings.callbacks), *callbacks]
        hardware = choose_hardware(settings.trainer)
        last, best = (read_checkpoint(file) if file.exists() else None for file in (run.last, run.best))
        setup = _set_up(settings, hardware, run, started, last, last or best)
        fitting: InstantFit | FineTuning = (
            InstantFit(setup, hardware, run)
            if setup.plan.head.closed_form
            else FineTuning(setup, hardware, run, started, last, best, callbacks)
        )
        summary = _summary(setup, fitting.spec)
        if fitting.is_first_process:
            run.write_config(asdict(setup.plan))
            if not run.has_split:
                run.write_splits(setup.dataset.table)
            say("\n".join([f"Scale: {describe_scales(setup.dataset.scales)}", *data_remarks(summary)]))
        if trained := fitting.fit():  # one process scores, so each test image counts exactly once
            _score(setup, trained, summary, run, started)


def _set_up(
    settings: TrainSettings, hardware: Hardware, run: RunDirectory, started: float, last: Any, saved: Any
) -> Setup:
    if not isinstance(settings, Plan):
        deadline = started + (settings.time_budget or math.inf)
        measure = partial(seconds_per_image, hardware=hardware)
        machine = Machine(hardware.world_size, lambda: deadline - time.time(), measure)
        return set_up(settings, machine).checked().surveyed(str(hardware.own_device))
    setup = set_up_again(settings, ModelSpec.from_dict(last["spec"]) if last else None, run.read_splits())
    for aspect, before in saved["provenance"]["fingerprints"].items() if saved else ():
        if setup.dataset.fingerprints[aspect] != before:
            raise changed_data(setup.dataset, aspect)
    return setup.checked(may_stop=False)


def _summary(setup: Setup, spec: ModelSpec) -> dict[str, Any]:
    summary, parent = summarise(setup.dataset), setup.parent
    notes = summary["notes"]
    notes += dict.fromkeys(setup.plan.reasons.values())
    if rows := spec.scale.labels(rows_not_v_shaped(spec.targets[0].cost_matrix())):
        notes.append(f"The cost matrix is not V-shaped in the rows {rows}: a farther miss costs less there.")
    if parent:
        notes.append(f"Started from init, with {'its' if inherited_heads(parent.spec, spec) else 'a new'} head.")
    elif setup.plan.init:
        notes.append("Started from init, and resumed on the split that was drawn then.")
    return summary


def _score(setup: Setup, trained: Trained, summary: dict[str, Any], run: RunDirectory, started: float) -> None:
    plan, dataset, model = setup.plan, setup.dataset, trained.model
    predictor = Predictor(TorchBackend([model], trained.device))
    predictions = predict_rows(predictor, dataset, dataset.graded("test"), DEFAULT_LEVEL)
    test = score_targets(
        predictor, predictions, DEFAULT_LEVEL, dataset, dataset.graded("test"), leaking_test_images(dataset)
    )
    val = score_validation(predictor, DEFAULT_LEVEL)
    training = trained.facts | {
        "backbone": plan.backbone.name,
        "image_size": plan.image_size,
        "best_epoch": model.epoch,
        "refitted": any(part.refitted for part in model.calibration.targets),
        "left_out": model.calibration.left_out,
        "seconds": time.time() - started,
    }
    test["warnings"][1:1] = likely_cause(test, training, bool(plan.backbone.pretrained or plan.init))
    for scores in sections(test).values():
        scores["warnings"].extend(
            small_test_advice(test, plan.dataset.fold is not None, bool(dataset.given_splits.any()))
        )
    for logger in trained.loggers:
        names = ("mae", "rmse", "accuracy", "kappa", "coverage")
        logger.log_metrics({f"test_{name}": test[name] for name in names if test[name] is not None}, training["steps"])
        logger.finalize("success")
    metrics = {"test": test, "val": val, "data": summary, "model": describe_model(predictor), "training": training}
    pictures = worst_errors(predictor, predictions[0], dataset.images.root) if plan.embed_images else []
    validated = validation_table(predictor, dataset, "train" if model.calibration.left_out else "val", DEFAULT_LEVEL)
    if validated is not None:
        write_frame_as_csv(run.path / VAL_PREDICTIONS, validated)
    write_text(run.path / MODEL_CARD, model_card(metrics, plan, weights_licence(model.network.backbone)))
    publish(run, predictions, metrics, plan.command, pictures)
