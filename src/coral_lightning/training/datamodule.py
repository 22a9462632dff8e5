"""The LightningDataModule, which turns a `Dataset` into batches."""

import os
from functools import cached_property
from itertools import count
from typing import Any

import pandas as pd
import torch
from pytorch_lightning import LightningDataModule

from coral_lightning.configuration.overrides import compose_training, data_overrides
from coral_lightning.configuration.stored import new_config, settings_from
from coral_lightning.data.batches import EvaluationBatches, PixelStore, Rows, Shard, TrainingBatches, batch_sizes
from coral_lightning.errors import UserError
from coral_lightning.ordinal.scale import Scale
from coral_lightning.training.plan import Machine
from coral_lightning.training.setup import Setup, set_up


class OrdinalDataModule(LightningDataModule):
    """Reads, checks, caches and splits labelled images, for use with your own Lightning `Trainer`.

    Args:
        data: A folder with one folder for each label, the file of a table, or a DataFrame with the columns `path`
            and `label`. Give None if the overrides name the dataset.
        *overrides: Keys as `coral-lightning train` takes them. An `OrdinalModule` made from this object uses them too.

    Attributes:
        scale: The ordered labels. `scale.ranks` lists them.
        data: The dataset. `data.table` is a DataFrame with each image's `path`, `label`, `split` and `group`.

    Example:
        >>> images = OrdinalDataModule(None, "experiment=smoke")
        >>> images.scale.ranks
        (1, 2, 3, 4, 5, 6, 7, 8, 9, 10)
        >>> images.data.table["split"].value_counts().to_dict()
        {'train': 216, 'test': 60, 'val': 24}
    """

    def __init__(self, data: str | os.PathLike[str] | pd.DataFrame | Setup | None = None, *overrides: str) -> None:
        super().__init__()
        if not isinstance(data, Setup):
            settings = settings_from(new_config(*compose_training(data_overrides(data, overrides))))
            data = set_up(settings, Machine(), data if isinstance(data, pd.DataFrame) else None)
            data = data.checked().surveyed("auto")
        self.start, self.plan, self.data = data, data.plan, data.dataset

    @property
    def scale(self) -> Scale:
        return self.data.target.scale

    def batch_size(self, devices: int) -> int:
        """The total over all devices."""
        return self.plan.batch_for(len(self.data.rows("train")), devices)

    def setup(self, stage: str) -> None:
        fingerprints = self.data.fingerprints
        if self.trainer and self.trainer.strategy.broadcast(fingerprints) != fingerprints:
            raise UserError("The nodes see different data. Give them all the same images and labels.")

    def train_dataloader(self) -> TrainingBatches:
        rows, shard, trainer, epochs = self._rows("train"), self._shard, self.trainer, count()
        batch_size = self.batch_size(shard.count)
        # Batch normalisation needs two images on each device.
        smallest = batch_size if self.plan.fill_last_batch else 2 * shard.count
        return TrainingBatches(
            store=self._store,
            rows=rows,
            sizes=batch_sizes(len(rows.slots), batch_size, shard.count, smallest),
            shard=shard,
            image_size=self.data.images.preprocessing.size,
            augmentation=self.plan.augmentation,
            seed=self.plan.seed,
            epoch=lambda: trainer.current_epoch if trainer else next(epochs),
        )

    def val_dataloader(self) -> Any:
        return self._evaluation("val", shuffled=True) if len(self.data.rows("val")) else []

    def test_dataloader(self) -> EvaluationBatches:
        return self._evaluation("test")

    predict_dataloader = test_dataloader

    def teardown(self, stage: str) -> None:
        vars(self).pop("_store", None)  # frees the GPU, and the next trainer may use another device

    def _evaluation(self, split: str, shuffled: bool = False) -> EvaluationBatches:
        shard, steps = self._shard, self.data.images.preprocessing
        return EvaluationBatches(self._store, self._rows(split), self.batch_size(shard.count), steps, shard, shuffled)

    @cached_property
    def _store(self) -> PixelStore:
        device = self.trainer.strategy.root_device if self.trainer else torch.device("cpu")
        return PixelStore(self.data.images.cache.pixels, device)

    @property
    def _shard(self) -> Shard:
        return Shard(self.trainer.global_rank, self.trainer.world_size) if self.trainer else Shard()

    def _rows(self, split: str) -> Rows:
        rows = self.data.rows(split)
        return Rows(*map(torch.tensor, (self.data.images.cache.slots[rows], self.data.target.ranks[rows], rows)))
