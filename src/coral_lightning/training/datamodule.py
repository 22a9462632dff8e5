"""The LightningDataModule, which turns a `Dataset` into batches."""

import os
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np
import pandas as pd
import torch
from pytorch_lightning import LightningDataModule
from torch import Tensor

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
        return self.plan.batch_for(len(self.data.graded("train")), devices)

    @cached_property
    def training_labels(self) -> tuple[Tensor, ...]:
        """The ranks that each training image was given for each target, and their shares. Empty for plain labels."""
        rows, targets = self.data.rows("train"), self.data.targets
        follows_consensus = [self.plan.train_on == "consensus" or not target.has_shares for target in targets]
        if len(targets) == 1 and follows_consensus[0] and not self.data.has_cases:
            return ()
        tables = [target.distribution[rows] for target in targets]
        width = max(
            1 if plain else np.diff(table.indptr).max() for table, plain in zip(tables, follows_consensus, strict=True)
        )
        ranks, shares = (
            np.zeros((len(rows), len(targets), width), np.int64),
            np.zeros((len(rows), len(targets), width), np.float32),
        )
        for number, (target, table, plain) in enumerate(zip(targets, tables, follows_consensus, strict=True)):
            ranks[:, number] = (target.ranks * target.is_known)[rows, None]  # also pads, with a share of zero
            if plain:
                shares[:, number, 0] = target.is_known[rows]
            else:
                images = np.arange(len(rows)).repeat(np.diff(table.indptr))
                places = images, number, np.arange(table.nnz) - table.indptr[images]
                ranks[places], shares[places] = table.indices, table.data
        return torch.tensor(ranks), torch.tensor(shares)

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
            sizes=batch_sizes(len(self.data.graded("train")), batch_size, shard.count, smallest),
            shard=shard,
            image_size=self.data.images.preprocessing.size,
            augmentation=self.plan.augmentation,
            seed=self.plan.seed,
            epoch=lambda: trainer.current_epoch if trainer else next(epochs),
            labels=self.training_labels,
            cases=self._cases(),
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

    def _cases(self) -> tuple[Tensor, ...] | None:
        cases = self.data.cases[self.data.rows("train")]
        sizes = np.unique(cases, return_counts=True)[1].tolist()
        return torch.tensor(np.argsort(cases, kind="stable")).split(sizes) if self.data.has_cases else None

    def _rows(self, split: str) -> Rows:
        rows = self.data.rows(split)
        return Rows(*map(torch.tensor, (self.data.images.cache.slots[rows], self.data.target.ranks[rows], rows)))
