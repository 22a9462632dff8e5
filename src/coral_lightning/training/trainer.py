"""Chooses the devices and the precision, and builds Lightning's Trainer for them."""

import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.accelerators import CUDAAccelerator
from pytorch_lightning.callbacks import LearningRateMonitor
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from coral_lightning.errors import UserError, require_choice, require_extra
from coral_lightning.model.devices import choose_device, has_fast_bf16, has_fast_fp16
from coral_lightning.runs.directory import RunDirectory
from coral_lightning.settings import TrainSettings
from coral_lightning.training.callbacks import SafeCheckpointIO
from coral_lightning.training.schedule import Schedule

_IMAGES_TO_REPAY_CUDNN_SEARCH = 500_000
_UNSUPPORTED = {
    "sync_batchnorm": "Lightning's conversion removes the activations of many timm models",
    "val_check_interval": "the model is validated and saved when an epoch ends; see trainer.check_val_every_n_epoch",
    "fast_dev_run": "it would leave no model; experiment=smoke is the quick check",
}
# The warnings that a run causes on purpose, or that concern only the libraries themselves.
_EXPECTED_WARNINGS = (
    "Found .* module.s. in eval mode",
    "GPU available but not used",
    "The `srun` command is available",
    "The AccumulateGrad node's stream",
    "Synchronization debug mode is a prototype",
    ".*LeafSpec",
    "Detected call of `lr_scheduler.step",  # loss scaling skips the first steps while it looks for its scale
    "You're resuming from a checkpoint that ended before the epoch ended",
    "Be aware that when using `ckpt_path`",
    "Experiment logs directory .* exists",
    ".*unauthenticated requests",
)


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

    @property
    def own_device(self) -> torch.device:
        """The device of this process."""
        local = int(os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", 0)))
        number = self.devices[local % len(self.devices)] if isinstance(self.devices, list) else local % self.devices
        return torch.device("cuda", number) if self.accelerator == "cuda" else torch.device("cpu")

    @property
    def autocast_type(self) -> torch.dtype | None:
        return {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}.get(self.precision)

    def __str__(self) -> str:
        name = torch.cuda.get_device_name(self.own_device) if self.accelerator == "cuda" else "CPU"
        return f"{self.world_size} x {name}, {self.precision}"


def choose_hardware(options: dict[str, Any]) -> Hardware:
    accelerator, devices, nodes = options["accelerator"], options["devices"], options["num_nodes"]
    if accelerator == "mps":
        raise UserError(
            "PyTorch's MPS kernels have given wrong gradients for these networks. Use trainer.accelerator=cpu."
        )
    require_choice("trainer.accelerator", accelerator, ["auto", "cpu", "gpu", "cuda"])
    gpus = torch.cuda.device_count()
    accelerator = {"auto": "cuda" if gpus else "cpu", "gpu": "cuda"}.get(accelerator, accelerator)
    if accelerator == "cuda" and gpus:
        local = int(os.environ.get("LOCAL_RANK", 0))
        number = devices[local % len(devices)] if isinstance(devices, list) and devices else local
        is_plain = options["accelerator"] == "auto" and devices == 1 and not number
        accelerator = choose_device("auto" if is_plain else f"cuda:{min(number, gpus - 1)}").type
    if accelerator == "cpu" and gpus:
        # Lightning makes torch trust the count of GPUs, and the optimiser would then call on one that does not work.
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "0"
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
    automatic = _fastest_precision(accelerator, devices, nodes)
    precision = {"auto": automatic, "32": "32-true", "16": "16-mixed", "bf16": "bf16-mixed"}.get(precision, precision)
    # The "true" half precisions would round the head and its thresholds too.
    require_choice("trainer.precision", precision, ["auto", "32-true", "bf16-mixed", "16-mixed"])
    return Hardware(accelerator, devices, nodes, precision)


def _fastest_precision(accelerator: str, devices: int | list[int], nodes: int) -> str:
    """Choose a precision that is fast on every device in use.

    Processes average their gradients, so either all of them scale the loss for fp16 or none does. The cards of other
    machines cannot be seen from here, so fp16 is chosen only on a single machine.
    """
    used = [torch.device(accelerator, number) for number in (range(devices) if isinstance(devices, int) else devices)]
    if all(map(has_fast_bf16, used)):
        return "bf16-mixed"
    return "16-mixed" if nodes == 1 and all(map(has_fast_fp16, used)) else "32-true"


def create_trainer(
    settings: TrainSettings,
    hardware: Hardware,
    schedule: Schedule,
    batch_size: int,
    run: RunDirectory,
    callbacks: Sequence[Callback],
    validates: bool,
) -> Trainer:
    options = {key: value for key, value in settings.trainer.items() if value is not None}
    for key, reason in _UNSUPPORTED.items():
        if options.get(key):
            raise UserError(f"Drop trainer.{key}: {reason}.")
    options.pop("max_steps", None)  # the schedule holds it
    plugins: list[Any] = [SafeCheckpointIO()]
    if "LOCAL_WORLD_SIZE" not in os.environ and os.environ.get("SLURM_NTASKS", "1") == "1":
        plugins.append(LightningEnvironment())  # no launcher has started the other processes, so Lightning must
    if options["strategy"] == "auto" and hardware.world_size > 1:
        options["strategy"] = "ddp"
    require_choice("trainer.strategy", options["strategy"], ["auto", "ddp", "ddp_find_unused_parameters_true"])
    if not options.get("deterministic"):
        images = schedule.steps * batch_size / hardware.world_size
        options.setdefault("benchmark", images >= _IMAGES_TO_REPAY_CUDNN_SEARCH)
    if not validates:
        options["limit_val_batches"] = 0
    options.setdefault("log_every_n_steps", min(50, schedule.steps_per_epoch, schedule.steps))
    options |= vars(hardware) | {"max_epochs": schedule.epochs, "enable_progress_bar": False}
    if hardware.accelerator == "cuda":
        options["accelerator"] = _GraphSafeCuda()
    logger = create_logger(settings.logger, run)
    if logger and not any(isinstance(callback, LearningRateMonitor) for callback in callbacks):
        callbacks = [*callbacks, LearningRateMonitor("step")]
    try:
        return Trainer(
            **options,
            default_root_dir=run.path,
            logger=logger,
            callbacks=list(callbacks),
            plugins=plugins,
            use_distributed_sampler=False,
        )
    except (MisconfigurationException, TypeError, ValueError) as error:
        raise UserError(f"Lightning refuses the trainer.* keys: {error}") from error


def configured_callbacks(settings: dict[str, Any]) -> list[Callback]:
    """Create the callbacks. `settings` holds one callback's keys, or several callbacks under names."""
    entries = {"": settings} if "_target_" in settings else settings
    try:
        callbacks = [instantiate(entry, _convert_="all") for entry in entries.values() if entry is not None]
    except InstantiationException as error:
        raise UserError(f"A callback cannot be made: {' '.join(str(error).split())}") from error
    if not all(isinstance(callback, Callback) for callback in callbacks):
        raise UserError("Each entry of callbacks needs a _target_ that is a pytorch_lightning Callback.")
    return callbacks


@contextmanager
def tidy_libraries() -> Iterator[None]:
    """Hides the libraries' greetings and the expected warnings, and restores the switches that Lightning sets."""
    loggers = {logging.getLogger(name): logging.WARNING for name in ("pytorch_lightning", "lightning_fabric")}
    loggers |= {logging.getLogger(name): logging.ERROR for name in ("huggingface_hub", "timm")}
    levels = {logger: logger.level for logger in loggers}
    is_deterministic, benchmark = torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark
    try:
        for logger, level in loggers.items():
            logger.setLevel(level)
        with warnings.catch_warnings():
            for message in _EXPECTED_WARNINGS:
                warnings.filterwarnings("ignore", message)
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
        if torch.are_deterministic_algorithms_enabled() != is_deterministic:
            torch.use_deterministic_algorithms(is_deterministic)
        torch.backends.cudnn.benchmark = benchmark


def create_logger(settings: dict[str, Any], run: RunDirectory) -> Any:
    options = dict(settings)
    if not options:
        return False
    if extra := options.pop("extra", None):
        require_extra(extra, extra)
    return instantiate(options, save_dir=str(run.path))
