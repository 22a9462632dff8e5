"""The one LightningDataModule."""

import os
from collections.abc import Callable
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from pytorch_lightning import LightningDataModule

from coral_lightning.configuration.overrides import compose_training, data_overrides
from coral_lightning.configuration.stored import new_config, settings_from
from coral_lightning.data.augment import chosen_augmentation
from coral_lightning.data.batches import EvaluationBatches, PixelStore, Rows, Shard, TrainingBatches, batch_sizes
from coral_lightning.data.prepare import prepare, preprocessing_for
from coral_lightning.data.read.labels import label_key
from coral_lightning.data.read.readers import read_source
from coral_lightning.data.read.source import Source
from coral_lightning.errors import UserError
from coral_lightning.model.spec import ModelSpec
from coral_lightning.ordinal.scale import Scale
from coral_lightning.plugins import import_plugins
from coral_lightning.runs.checkpoint import load_model
from coral_lightning.settings import TrainSettings, as_list
from coral_lightning.training.plan import choose_batch_size
from coral_lightning.training.recipes import complete


class OrdinalDataModule(LightningDataModule):
    """Reads, checks, caches and splits a folder, a table or a DataFrame, under the overrides that `train` takes.

    `batch_size` is the total over all devices. The other keywords serve `fit`: it brings its `settings` whole, may
    `choose` the open ones itself, and resumes with the `spec` and the `splits` that the run has stored.
    """

    def __init__(
        self,
        data: str | os.PathLike[str] | pd.DataFrame | None = None,
        *overrides: str,
        settings: TrainSettings | None = None,
        choose: Callable[[TrainSettings, int, ModelSpec | None], TrainSettings] = complete,
        spec: ModelSpec | None = None,
        splits: list[dict[str, str]] | None = None,
    ) -> None:
        super().__init__()
        settings = settings or settings_from(new_config(*compose_training(data_overrides(data, overrides))))
        import_plugins(settings.plugins)
        dataset = settings.dataset
        try:
            source = read_source(dataset, data if isinstance(data, pd.DataFrame) else None)
        except UserError:
            if not splits:
                raise
            # A layout that the run's release accepted may be refused by now, but its labels are settled.
            root = dataset.root or Path(as_list(dataset.file)[0]).parent
            source = Source(Path(root), pd.DataFrame(splits, dtype=object))
        self.ancestor = load_model(Path(settings.init)) if settings.init and not spec else None
        before, scale = self.ancestor.spec if self.ancestor else None, spec.scale if spec else None
        if before and dataset.ranks is None and _suits(before.scale, source.table["label"]):
            scale = before.scale
        share = (1 - dataset.test_share) * (1 - dataset.val_share)
        self.settings = choose(settings, max(1, round(share * len(source.table))), before)
        self.augmentation = chosen_augmentation(dataset.augment, self.settings.augment)
        assert self.settings.image_size
        known = spec or before
        steps = known.preprocessing if known else preprocessing_for(dataset, self.settings.image_size)
        stored = {row["path"]: row["split"] for row in splits} if splits else None
        origin = self.ancestor.provenance if self.ancestor else None
        self.data = prepare(dataset, steps.with_white_level(dataset.white_level), source, scale, stored, origin)

    @property
    def scale(self) -> Scale:
        return self.data.scale

    def batch_size(self, devices: int) -> int:
        return choose_batch_size(self.settings, len(self.data.split("train")), devices)

    def setup(self, stage: str) -> None:
        fingerprints = self.data.fingerprints
        if self.trainer and self.trainer.strategy.broadcast(fingerprints) != fingerprints:
            raise UserError("The nodes see different data. Give them all the same images and labels.")

    def train_dataloader(self) -> TrainingBatches:
        rows, shard, trainer, epochs = self._rows("train"), self._shard, self.trainer, count()
        batch_size = self.batch_size(shard.count)
        # Batch normalisation needs two images on each device.
        smallest = batch_size if self.settings.fill_last_batch else 2 * shard.count
        return TrainingBatches(
            store=self._store,
            rows=rows,
            sizes=batch_sizes(len(rows.slots), batch_size, shard.count, smallest),
            shard=shard,
            image_size=self.data.preprocessing.size,
            augmentation=self.augmentation,
            seed=self.settings.seed,
            epoch=lambda: trainer.current_epoch if trainer else next(epochs),
        )

    def val_dataloader(self) -> Any:
        return self._evaluation("val", shuffled=True) if len(self.data.split("val")) else []

    def test_dataloader(self) -> EvaluationBatches:
        return self._evaluation("test")

    def predict_dataloader(self) -> EvaluationBatches:
        return self._evaluation("test")

    def teardown(self, stage: str) -> None:
        vars(self).pop("_store", None)  # frees the GPU, and the next trainer may use another device

    def _evaluation(self, split: str, shuffled: bool = False) -> EvaluationBatches:
        shard, steps = self._shard, self.data.preprocessing
        return EvaluationBatches(self._store, self._rows(split), self.batch_size(shard.count), steps, shard, shuffled)

    @cached_property
    def _store(self) -> PixelStore:
        return PixelStore(self.data.pixels, self.trainer.strategy.root_device if self.trainer else torch.device("cpu"))

    @property
    def _shard(self) -> Shard:
        return Shard(self.trainer.global_rank, self.trainer.world_size) if self.trainer else Shard()

    def _rows(self, split: str) -> Rows:
        table = self.data.split(split)
        return Rows(*(torch.tensor(column.to_numpy()) for column in (table["slot"], table["rank"], table.index)))


def _suits(scale: Scale, labels: pd.Series) -> bool:
    """New images may lack some of an earlier model's ranks; a few small numbers, though, are rather a new scale."""
    keys, known = set(map(label_key, labels.unique())), {label_key(str(rank)) for rank in scale.ranks}
    return keys <= known and (not scale.is_numeric or 2 * len(keys) > len(known))
