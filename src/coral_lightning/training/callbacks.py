"""What a run adds to Lightning's loop: its end, its history, its best epoch, and its files."""

import copy
import time
from pathlib import Path
from typing import Any, cast

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.plugins.io import TorchCheckpointIO

from coral_lightning.errors import UserError
from coral_lightning.runs.checkpoint import pack, read_checkpoint, write_checkpoint
from coral_lightning.runs.directory import RunDirectory
from coral_lightning.training.module import OrdinalModule
from coral_lightning.training.schedule import Schedule

_QUICK_SAVE, _TRAINING_PER_SAVING = 0.25, 20  # seconds; and how much longer than a slow save to train between two


class SafeCheckpointIO(TorchCheckpointIO):
    """Writes atomically, and reads plain values only."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        write_checkpoint(checkpoint, Path(path))

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return read_checkpoint(Path(path))


class StopWithSchedule(Callback):
    """Makes Lightning validate the last weights, even in mid-epoch. Its own `max_steps` skips a resumed epoch."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step >= self.schedule.steps:
            trainer.should_stop, trainer.check_val_every_n_epoch = True, 1


class History(Callback):
    """One record for each epoch. They are kept in the checkpoint, so a resumed run has them all."""

    def __init__(self, records: list[dict[str, Any]]) -> None:
        self.records = records

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._images, self._started = 0, time.perf_counter()
        self._trained: float | None = None

    def on_train_batch_end(self, trainer: Trainer, _: LightningModule, outputs: Any, batch: Any, __: int) -> None:
        self._images += len(batch.target) * trainer.world_size
        self._last_loss = outputs["loss"]

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._last_loss.item()  # waits for the GPU, so that the clock is right
            self._trained = time.perf_counter() - self._started

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loss, seconds = trainer.callback_metrics["train_loss"].item(), time.perf_counter() - self._started
        self.records.append(
            {
                "epoch": trainer.current_epoch + 1,
                "train_loss": loss,
                "val_mae": cast(OrdinalModule, pl_module).val_mae,
                "seconds": seconds,
                "images_per_second": self._images / (self._trained or seconds),
            }
        )

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["history"] = self.records


class KeepBest(Checkpoint):
    """A copy of the epoch with the lowest validation MAE. Until something is validated, the last is the best.

    As a `Checkpoint` it runs after the module has checked the epoch's weights.
    """

    def __init__(self, content: dict[str, Any] | None) -> None:
        self.content = content  # as in best.ckpt

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        model = cast(OrdinalModule, pl_module).model
        best_mae = self.content["selection"]["val_mae"] if self.content else None
        if best_mae is None or (model.val_mae is not None and model.val_mae <= best_mae):
            self.content = copy.deepcopy(pack(model))


class SaveRun(Checkpoint):
    """Writes best.ckpt and last.ckpt. Lightning's own checkpointing ties the last epoch to the best."""

    def __init__(self, run: RunDirectory, best: KeepBest, seconds_between_saves: float | None) -> None:
        self.run, self.best, self.seconds_between_saves = run, best, seconds_between_saves
        self._saved_best, self._is_finished = best.content, False
        self._due = time.monotonic() + (seconds_between_saves or 0)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        has_epochs = trainer.current_epoch + 1 >= (trainer.min_epochs or 0)
        self._is_finished = trainer.should_stop and has_epochs and trainer.global_step >= (trainer.min_steps or 0)
        started = time.monotonic()
        if trainer.strategy.broadcast(self._is_finished or started >= self._due):  # each process has its own clock
            self._save_best(trainer)
            trainer.save_checkpoint(self.run.last, weights_only=False)
            taken, pause = time.monotonic() - started, self.seconds_between_saves
            automatic = _TRAINING_PER_SAVING * taken if taken > _QUICK_SAVE or pl_module.on_gpu else 0
            self._due = time.monotonic() + (automatic if pause is None else pause)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint["finished"] = self._is_finished  # a run that stopped early must not train on when resumed

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, UserError):  # a run that diverged still leaves its best epoch
            self._save_best(trainer)

    def _save_best(self, trainer: Trainer) -> None:
        if trainer.is_global_zero and self.best.content and self.best.content is not self._saved_best:
            self._saved_best = self.best.content
            write_checkpoint(self.best.content, self.run.best)
