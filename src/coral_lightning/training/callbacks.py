"""Saving and progress. Lightning's own checkpointing is not atomic and forgets the last epoch."""

import copy
import signal
import time
from pathlib import Path
from typing import Any, cast

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.plugins.io import TorchCheckpointIO

from coral_lightning.errors import UserError
from coral_lightning.progress import progress_bar, say
from coral_lightning.runs.checkpoint import Model, card_of, pack, read_checkpoint, write_checkpoint
from coral_lightning.runs.directory import RunDirectory
from coral_lightning.training.module import OrdinalModule


class SafeCheckpointIO(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        write_checkpoint(checkpoint, Path(path))

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return read_checkpoint(Path(path))


class EpochEnd(Checkpoint):
    """Saves the best and the last epoch, and prints a line. Until something is validated, the last is the best."""

    def __init__(self, run: RunDirectory, seconds_between_saves: float) -> None:
        self.run, self.seconds_between_saves = run, seconds_between_saves
        self.best_mae: float | None = None
        self._unsaved_best: dict[str, Any] | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_at = time.monotonic()
        # Read from the file itself, which a kill may have left ahead of last.ckpt.
        if trainer.is_global_zero and self.run.best.exists():
            self.best_mae = card_of(read_checkpoint(self.run.best)).history[-1]["val_mae"]

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = cast(OrdinalModule, pl_module)
        record = module.card.history[-1]
        mae = record["val_mae"]
        is_best = self.best_mae is None or (mae is not None and mae <= self.best_mae)
        if is_best and trainer.is_global_zero:
            self._unsaved_best = copy.deepcopy(pack(Model(module.card, module.shipped)))
            self.best_mae = mae
        is_final = trainer.should_stop or record["epoch"] == trainer.max_epochs
        is_due = time.monotonic() - self._saved_at >= self.seconds_between_saves
        if trainer.strategy.broadcast(is_final or is_due):  # each rank has its own clock
            self._save_best()
            trainer.save_checkpoint(self.run.last, weights_only=False)
            self._saved_at = time.monotonic()
        if trainer.is_global_zero:
            validation = "" if mae is None else f"  val MAE {mae:.3f}"
            say(
                f"Epoch {record['epoch']}/{trainer.max_epochs}  loss {record['train_loss']:.3f}{validation}  "
                f"{record['images_per_second']:,.0f} images/s{'  (best)' if is_best and validation else ''}"
            )

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, UserError):  # a run that diverged still leaves its best epoch
            self._save_best()

    def _save_best(self) -> None:
        content, self._unsaved_best = self._unsaved_best, None
        if content:
            write_checkpoint(content, self.run.best)


class StepProgress(Callback):
    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        title = f"Epoch {trainer.current_epoch + 1}/{trainer.max_epochs}"
        self.bar = progress_bar(title, int(trainer.num_training_batches), "step", disable=not trainer.is_global_zero)

    def on_train_batch_end(self, *_: Any) -> None:
        self.bar.update()

    def on_train_epoch_end(self, *_: Any) -> None:
        self.bar.close()


class DieOnSigterm(Callback):
    """Lightning's handler exits with status 0, or hangs under DDP. Every write is atomic, so dying is safe."""

    def on_train_start(self, *_: Any) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
