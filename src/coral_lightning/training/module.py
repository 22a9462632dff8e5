"""The one LightningModule."""

import copy
import time
from typing import Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor

from coral_lightning.data.batches import derived_seed
from coral_lightning.errors import UserError
from coral_lightning.models.network import OrdinalNetwork
from coral_lightning.runs.checkpoint import Model, ModelCard, card_of, pack
from coral_lightning.settings import TrainSettings
from coral_lightning.training.acceleration import Forward, accelerate, choose_acceleration
from coral_lightning.training.optimization import create_optimizer, rate_factor, update_average
from coral_lightning.training.plan import Plan, loss_weights

_STEPS_BETWEEN_CHECKS = 25  # reading the loss makes the CPU wait for the GPU


class OrdinalModule(LightningModule):
    """Trains `model.network`, and keeps `card` true to the weights after every epoch."""

    task_weights: Tensor
    class_weights: Tensor

    def __init__(self, model: Model, settings: TrainSettings, plan: Plan, val_ranks: Tensor, val_images: Tensor):
        super().__init__()
        self.card: ModelCard = model.card
        self.settings, self.plan = settings, plan
        self.network = model.network.to(memory_format=torch.channels_last)
        self.averaged = copy.deepcopy(self.network).requires_grad_(False) if settings.optimizer.average else None
        task_weights, class_weights = loss_weights(settings, torch.tensor(self.card.training_counts))
        self.register_buffer("task_weights", task_weights)
        self.register_buffer("class_weights", class_weights)
        self._val_ranks, self._val_images = val_ranks, val_images
        self._val_batches: list[tuple[Tensor, Tensor]] = []
        self._restart_counters()

    @property
    def shipped(self) -> OrdinalNetwork:
        """The weights that are validated and saved as the model."""
        return self.network if self.averaged is None else self.averaged

    def forward(self, pixels: Tensor) -> Tensor:
        return self.shipped(pixels)

    def setup(self, stage: str) -> None:
        # Graphs must be captured before DDP wraps the module.
        trainer, size = self.trainer, self.card.preprocessing.size
        device = trainer.strategy.root_device
        method = choose_acceleration(
            self.settings.acceleration,
            device.type,
            self.plan.images_per_device,
            trainer.accumulate_grad_batches > 1,
        )
        sample = 255 * torch.rand(self.plan.batch_size // trainer.world_size, size, size, 3, device=device)
        dtype = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}.get(trainer.precision)
        forward = accelerate(self.network.to(device), method, sample, dtype)
        self._training_forward: Forward = forward.__call__  # type: ignore[operator]  # not a second submodule

    def configure_optimizers(self) -> Any:
        fused = self.device.type in ("cpu", "cuda") and not self.trainer.gradient_clip_val
        optimizer = create_optimizer(self.network, self.settings.optimizer, self.plan.lr, fused)
        factor = rate_factor(self.settings.optimizer, self.plan.steps)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def on_train_epoch_start(self) -> None:
        # Dropout then depends on the epoch alone, so resuming needs no stored random state.
        torch.manual_seed(derived_seed(self.settings.seed, self.current_epoch, self.global_rank + 1))
        if self.current_epoch + 1 == self.plan.epochs:
            self.trainer.check_val_every_n_epoch = 1  # or the last epoch could never be the best
        self._restart_counters()

    def _restart_counters(self) -> None:
        self._loss_sum = torch.zeros((), device=self.device)
        self._images, self._started, self._val_seconds = 0, time.perf_counter(), 0.0

    def training_step(self, batch: tuple[Tensor, Tensor], batch_index: int) -> Tensor:
        pixels, ranks = batch
        self.card.validation = None  # it describes weights that are about to change
        losses = self.network.head.losses(self._training_forward(pixels), ranks, self.task_weights)
        loss = (losses * self.class_weights[ranks]).mean()
        self._loss_sum += loss.detach() * len(ranks)
        self._images += len(ranks)
        if batch_index % _STEPS_BETWEEN_CHECKS == 1:
            self._require_finite(self._loss_sum)
        return loss

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        step = self.global_step
        super().optimizer_step(*args, **kwargs)
        if self.averaged is not None:
            update_average(self.averaged, self.network, self.settings.optimizer.average or 0, step)

    def on_train_batch_end(self, *_: Any) -> None:
        if self.global_step == self.plan.steps:
            self.trainer.should_stop = True  # makes Lightning validate, even in the middle of an epoch

    def on_validation_epoch_start(self) -> None:
        self._require_finite(self._loss_sum)  # also waits for the GPU, so that the clock is right
        self._val_seconds -= time.perf_counter()

    def validation_step(self, batch: tuple[Tensor, Tensor], batch_index: int) -> None:
        pixels, positions = batch
        self._val_batches.append((self.shipped(pixels), positions))

    def on_validation_epoch_end(self) -> None:
        logits, positions = (self._from_all_ranks(torch.cat(part)) for part in zip(*self._val_batches, strict=True))
        self._val_batches.clear()
        self._require_finite(logits)
        distinct, place = positions.unique(return_inverse=True)  # drops the padding's repeats
        ordered = logits.new_empty(len(distinct), logits.shape[1]).index_copy_(0, place, logits)
        self.card.validation = {
            "logits": ordered.float(),
            "ranks": self._val_ranks[distinct],
            "images": self._val_images[distinct],
        }
        self._val_seconds += time.perf_counter()

    def on_train_epoch_end(self) -> None:
        loss = self._from_all_ranks(self._loss_sum[None] / self._images).mean()
        self._require_finite(loss + sum(parameter.sum() for parameter in self.network.parameters()))
        seconds = time.perf_counter() - self._started
        record = {
            "epoch": self.current_epoch + 1,
            "train_loss": loss.item(),
            "val_mae": Model(self.card, self.shipped).validation_mae(),
            "seconds": seconds,
            "images_per_second": self._images * self.trainer.world_size / (seconds - self._val_seconds),
        }
        self.card.history.append(record)
        if self.logger:
            self.logger.log_metrics(
                {key: value for key, value in record.items() if value is not None}, self.global_step
            )
            self.logger.save()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(pack(Model(self.card, self.shipped)))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.card = card_of(checkpoint)

    def _from_all_ranks(self, tensor: Tensor) -> Tensor:
        gathered = self.trainer.strategy.all_gather(tensor.detach().to(self.device))
        return gathered.reshape(-1, *tensor.shape[1:]).cpu()

    def _require_finite(self, values: Tensor) -> None:
        if not values.isfinite().all():
            raise UserError(
                f"Training diverged in epoch {self.current_epoch + 1}: the loss or the weights are not finite. "
                f"Checkpoints of earlier epochs are kept. Start again with optimizer.lr below {self.plan.lr:g}."
            )
