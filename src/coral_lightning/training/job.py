"""One training run, from settings to a finished run directory."""

import time
from dataclasses import asdict

import torch

from coral_lightning.data.augment import check_augment
from coral_lightning.data.datamodule import OrdinalDataModule
from coral_lightning.data.prepare import PreparedData, prepare
from coral_lightning.errors import UserError
from coral_lightning.inference.evaluation import score_cached, score_validation
from coral_lightning.inference.predictor import Predictor
from coral_lightning.progress import say
from coral_lightning.reporting.results import publish
from coral_lightning.reporting.summary import data_remarks
from coral_lightning.runs.checkpoint import card_of, load_model, read_checkpoint
from coral_lightning.runs.directory import RunDirectory
from coral_lightning.settings import AugmentSettings, TrainSettings
from coral_lightning.training.module import OrdinalModule
from coral_lightning.training.new_model import new_model
from coral_lightning.training.optimization import check_optimizer
from coral_lightning.training.plan import make_plan
from coral_lightning.training.refit import refit_biases
from coral_lightning.training.trainer import choose_hardware, create_trainer


def run_job(settings: TrainSettings, run: RunDirectory) -> None:
    """Every rank runs this. It continues from last.ckpt if there is one."""
    started = time.perf_counter()
    check_optimizer(settings.optimizer)
    check_augment(settings.dataset.augment)
    hardware = choose_hardware(settings.trainer)
    data = prepare(settings.dataset, settings.image_size)
    _refuse_changed_data(run, data)
    plan = make_plan(settings, len(data.side("train")), hardware.world_size)
    validation = data.side("val")
    trainer = create_trainer(settings, hardware, plan, run, validates=len(validation) > 0)
    is_resumed = run.last.exists()
    model = new_model(settings, data, is_resumed)
    module = OrdinalModule(
        model, settings, plan, *(torch.tensor(validation[name].to_numpy()) for name in ("rank", "digest"))
    )
    augmentation = settings.dataset.augment if settings.augment else AugmentSettings()
    datamodule = OrdinalDataModule(data, plan.batch_size, augmentation, settings.seed, settings.fill_last_batch)

    summary = data.summary()
    if trainer.is_global_zero:
        run.write_splits(data.table.assign(label=data.scale.labels(data.table["rank"].to_numpy())))
        say("\n".join([f"Scale: {data.scale}", *data_remarks(summary)]))
        say(f"Training {settings.backbone.name} + {settings.head.name} on {hardware}, batch {plan.batch_size}")
    trainer.fit(module, datamodule, ckpt_path=run.last if is_resumed else None, weights_only=True)
    device, is_first_rank = trainer.strategy.root_device, trainer.is_global_zero
    if torch.distributed.is_initialized():
        trainer.strategy.barrier()
        torch.distributed.destroy_process_group()
    if not is_first_rank:
        return

    if settings.head.refit:
        refit_biases(run.best, data, module.class_weights.cpu(), device)
    # One process scores the saved file just as predict would, so each test image counts exactly once.
    predictor = Predictor([load_model(run.best)], device=str(device))
    predictions, test = score_cached(predictor, data.side("test"), data.scale, {data.preprocessing: data.pixels})
    training = asdict(plan) | {
        "best_epoch": predictor.models[0].card.history[-1]["epoch"],
        "refitted": bool(predictor.models[0].card.refitted),
        "hardware": str(hardware),
        "seconds": time.perf_counter() - started,
        "history": module.card.history,
    }
    metrics = {"test": test, "val": score_validation(predictor), "data": summary, "training": training}
    publish(run, predictor, predictions, metrics, settings.command, data.root if settings.embed_images else None)


def _refuse_changed_data(run: RunDirectory, data: PreparedData) -> None:
    saved = next((file for file in (run.last, run.best) if file.exists()), None)
    if saved is None:
        return
    before = card_of(read_checkpoint(saved)).fingerprints
    for aspect, fingerprint in data.fingerprints.items():
        if before[aspect] != fingerprint:
            raise UserError(
                f"The data under {data.root} has changed since this run started: the {aspect}. "
                "Restore it to resume, or start a new run."
            )
