"""Saving and progress. Lightning's own checkpointing is not atomic and forgets the last epoch."""

import signal
from pathlib import Path
from typing import Any, cast

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.plugins.io import TorchCheckpointIO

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

    def __init__(self, run: RunDirectory) -> None:
        self.run = run
        self.best_mae: float | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Read from the file itself, which a kill may have left one epoch ahead of last.ckpt.
        if trainer.is_global_zero and self.run.best.exists():
            self.best_mae = card_of(read_checkpoint(self.run.best)).history[-1]["val_mae"]

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = cast(OrdinalModule, pl_module)
        record = module.card.history[-1]
        mae = record["val_mae"]
        is_best = self.best_mae is None or (mae is not None and mae <= self.best_mae)
        if is_best and trainer.is_global_zero:
            write_checkpoint(pack(Model(module.card, module.shipped)), self.run.best)
            self.best_mae = mae
        trainer.save_checkpoint(self.run.last, weights_only=False)
        if trainer.is_global_zero:
            validation = "" if mae is None else f"  val MAE {mae:.3f}"
            say(
                f"Epoch {record['epoch']}/{trainer.max_epochs}  loss {record['train_loss']:.3f}{validation}  "
                f"{record['images_per_second']:,.0f} images/s{'  (best)' if is_best and validation else ''}"
            )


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
