"""Building Lightning's Trainer for the hardware at hand."""

import os
from dataclasses import dataclass
from typing import Any

import torch
from hydra.utils import instantiate
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.accelerators import CUDAAccelerator
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from coral_lightning.errors import UserError, require_choice, require_extra
from coral_lightning.models.precision import has_fast_bf16
from coral_lightning.runs.directory import RunDirectory
from coral_lightning.settings import TrainSettings
from coral_lightning.training.callbacks import DieOnSigterm, EpochEnd, SafeCheckpointIO, StepProgress
from coral_lightning.training.plan import Plan

_IMAGES_TO_REPAY_CUDNN_SEARCH = 500_000
# On a GPU, writing the checkpoints can take longer than an epoch.
SECONDS_BETWEEN_SAVES = {"cuda": 10.0}
_UNSUPPORTED = {
    "sync_batchnorm": "Lightning's conversion removes the activations of many timm models",
    "val_check_interval": "the model is validated and saved when an epoch ends; see trainer.check_val_every_n_epoch",
}


class _GraphSafeCuda(CUDAAccelerator):
    def setup(self, trainer: Trainer) -> None:
        # Lightning would also free cuBLAS's workspaces here, which a captured graph still points to.
        self.set_nvidia_flags(trainer.local_rank)


@dataclass(frozen=True)
class Hardware:
    accelerator: str
    devices: int | list[int]
    num_nodes: int
    precision: str

    @property
    def world_size(self) -> int:
        return self.num_nodes * (self.devices if isinstance(self.devices, int) else len(self.devices))

    def __str__(self) -> str:
        name = torch.cuda.get_device_name() if self.accelerator == "cuda" else self.accelerator.upper()
        return f"{self.world_size} x {name}, {self.precision}"


def choose_hardware(options: dict[str, Any]) -> Hardware:
    accelerator, devices, nodes = options["accelerator"], options["devices"], options["num_nodes"]
    require_choice("trainer.accelerator", accelerator, ["auto", "cpu", "gpu", "cuda", "mps"])
    gpus = torch.cuda.device_count()
    accelerator = {"auto": "cuda" if gpus else "cpu", "gpu": "cuda"}.get(accelerator, accelerator)
    if "LOCAL_WORLD_SIZE" in os.environ:  # torchrun has already decided
        devices = int(os.environ["LOCAL_WORLD_SIZE"])
        nodes = int(os.environ["WORLD_SIZE"]) // devices
    if devices in ("auto", -1):
        devices = max(1, gpus) if accelerator == "cuda" else 1
    needed = max(devices, default=-1) + 1 if isinstance(devices, list) else devices
    if not isinstance(needed, int) or needed < 1:
        raise UserError(f"trainer.devices={devices} must be a count, a list of GPU numbers, or auto.")
    if (accelerator == "cuda" or isinstance(devices, list)) and needed > gpus:
        raise UserError(
            f"trainer.devices={devices} needs {needed} GPU(s), but {gpus} can be seen. "
            "Lower trainer.devices, or use trainer.accelerator=cpu with a count."
        )
    precision = str(options["precision"])
    automatic = "bf16-mixed" if has_fast_bf16(accelerator) else "32-true"
    precision = {"auto": automatic, "32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed"}.get(precision, precision)
    # The "true" half precisions would round the head and its thresholds too.
    require_choice("trainer.precision", precision, ["auto", "32-true", "bf16-mixed", "16-mixed"])
    return Hardware(accelerator, devices, nodes, precision)


def create_trainer(
    settings: TrainSettings, hardware: Hardware, plan: Plan, run: RunDirectory, validates: bool
) -> Trainer:
    options = {key: value for key, value in settings.trainer.items() if value is not None}
    for key, reason in _UNSUPPORTED.items():
        if options.get(key):
            raise UserError(f"Drop trainer.{key}: {reason}.")
    options.pop("max_steps", None)  # the plan holds it: with Lightning's own limit, a resumed epoch is skipped
    callbacks: list[Callback] = [DieOnSigterm(), EpochEnd(run, SECONDS_BETWEEN_SAVES.get(hardware.accelerator, 0))]
    if options.pop("enable_progress_bar"):
        callbacks.append(StepProgress())
    plugins: list[Any] = [SafeCheckpointIO()]
    if "LOCAL_WORLD_SIZE" not in os.environ and os.environ.get("SLURM_NTASKS", "1") == "1":
        plugins.append(LightningEnvironment())  # no launcher has started the other ranks, so Lightning must
    if options["strategy"] == "auto" and hardware.world_size > 1:
        options["strategy"] = "ddp"
    require_choice("trainer.strategy", options["strategy"], ["auto", "ddp", "ddp_find_unused_parameters_true"])
    if not options.get("deterministic"):
        options.setdefault("benchmark", plan.images_per_device >= _IMAGES_TO_REPAY_CUDNN_SEARCH)
    if not validates:
        options["limit_val_batches"] = 0
    options |= vars(hardware) | {"max_epochs": plan.epochs}
    if hardware.accelerator == "cuda":
        options["accelerator"] = _GraphSafeCuda()
    logger = _create_logger(settings.logger, run)
    try:
        return Trainer(
            **options,
            default_root_dir=run.path,
            logger=logger,
            callbacks=callbacks,
            plugins=plugins,
            enable_progress_bar=False,
            use_distributed_sampler=False,
        )
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise UserError(f"Lightning refuses the trainer.* keys: {error}") from error


def _create_logger(settings: dict[str, Any], run: RunDirectory) -> Any:
    options = dict(settings)
    if not options:
        return False
    if extra := options.pop("extra", None):
        require_extra(extra, extra)
    return instantiate(options, save_dir=str(run.path))
