"""The one LightningDataModule."""

from functools import cached_property

import torch
from pytorch_lightning import LightningDataModule, Trainer
from torch import Tensor

from coral_lightning.data.batches import EvaluationBatches, PixelStore, Shard, TrainingBatches, batch_sizes
from coral_lightning.data.prepare import PreparedData
from coral_lightning.errors import UserError
from coral_lightning.settings import AugmentSettings


class OrdinalDataModule(LightningDataModule):
    """`batch_size` is the total over all devices. Batches come already on their device."""

    trainer: Trainer

    def __init__(
        self,
        data: PreparedData,
        batch_size: int,
        augmentation: AugmentSettings,
        seed: int,
        fill_last_batch: bool,
    ) -> None:
        super().__init__()
        self.data, self.batch_size, self.augmentation = data, batch_size, augmentation
        self.seed, self.fill_last_batch = seed, fill_last_batch

    def setup(self, stage: str) -> None:
        if self.trainer.world_size > 1:
            fingerprints = self.data.fingerprints
            if self.trainer.strategy.broadcast(fingerprints) != fingerprints:
                raise UserError("The nodes see different data. Give them all the same images and labels.")

    def train_dataloader(self) -> TrainingBatches:
        slots, shard = self._column("train", "slot"), self._shard
        # Batch normalisation needs two images on each device.
        smallest = self.batch_size if self.fill_last_batch else 2 * shard.count
        return TrainingBatches(
            store=self._store,
            slots=slots,
            ranks=self._column("train", "rank"),
            sizes=batch_sizes(len(slots), self.batch_size, shard.count, smallest),
            shard=shard,
            image_size=self.data.preprocessing.size,
            augmentation=self.augmentation,
            seed=self.seed,
            epoch=lambda: self.trainer.current_epoch,
        )

    def val_dataloader(self) -> EvaluationBatches:
        slots = self._column("val", "slot")
        return EvaluationBatches(
            self._store, slots, self.batch_size, self.data.preprocessing, self._shard, shuffled=True
        )

    def transfer_batch_to_device(self, batch: object, device: torch.device, dataloader_idx: int) -> object:
        return batch

    @cached_property
    def _store(self) -> PixelStore:
        return PixelStore(self.data.pixels, self.trainer.strategy.root_device)

    @property
    def _shard(self) -> Shard:
        return Shard(self.trainer.global_rank, self.trainer.world_size)

    def _column(self, side: str, name: str) -> Tensor:
        return torch.tensor(self.data.side(side)[name].to_numpy(), dtype=torch.int64)
