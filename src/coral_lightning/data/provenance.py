"""What a model was trained and judged on. It holds digests of images and groups, never their names or pixels."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from coral_lightning.data.split.copies import resemble
from coral_lightning.system.digests import text_digests

if TYPE_CHECKING:
    import pandas as pd


def _no_digests() -> np.ndarray:
    return np.zeros(0, dtype=np.int64)


@dataclass(frozen=True)
class Provenance:
    """The training and validation digests include those of the models that this one was started from."""

    dataset: dict[str, Any] = field(default_factory=dict)  # the DatasetSettings
    training_counts: list[int] | None = None  # images of each rank
    fingerprints: dict[str, int] = field(default_factory=dict)
    training_images: np.ndarray = field(default_factory=_no_digests)
    validation_images: np.ndarray = field(default_factory=_no_digests)
    training_groups: np.ndarray = field(default_factory=_no_digests)
    validation_groups: np.ndarray = field(default_factory=_no_digests)
    test_images: np.ndarray = field(default_factory=_no_digests)
    test_paths: np.ndarray = field(default_factory=_no_digests)
    sketches: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint8))  # of the images learned from

    def seen_in(self, table: "pd.DataFrame", groups: Sequence["pd.Series"]) -> np.ndarray:
        """For each row, the split in which the model met its image, a copy of it or any of its `groups`; or ""."""
        images, names = table["digest"].to_numpy(), [text_digests(values.tolist()) for values in groups]
        met = [
            np.isin(images, self.training_images) | np.isin(names, self.training_groups).any(0),
            np.isin(images, self.validation_images) | np.isin(names, self.validation_groups).any(0),
            np.isin(images, self.test_images),
        ]
        seen = np.select(met, ["train", "val", "test"], "")
        new = np.flatnonzero(seen == "")
        seen[new[resemble(_sketches(table.iloc[new]), self.sketches)]] = "train"
        return seen

    @staticmethod
    def of(
        table: "pd.DataFrame",
        dataset: dict[str, Any],
        training_counts: list[int],
        fingerprints: dict[str, int],
        ancestor: "Provenance | None",
    ) -> "Provenance":
        before = ancestor or Provenance()
        train, val, test = (table[table["split"] == name] for name in ("train", "val", "test"))
        return Provenance(
            dataset,
            training_counts,
            fingerprints,
            training_images=np.union1d(train["digest"], before.training_images),
            validation_images=np.union1d(val["digest"], before.validation_images),
            training_groups=np.union1d(text_digests(set(train["group"]) - {""}), before.training_groups),
            validation_groups=np.union1d(text_digests(set(val["group"]) - {""}), before.validation_groups),
            test_images=test["digest"].to_numpy(),
            test_paths=text_digests(test["path"].tolist()),
            sketches=np.unique(
                np.r_[_sketches(train), _sketches(val), before.sketches].reshape(-1, 16), axis=0
            ).ravel(),
        )


def _sketches(table: "pd.DataFrame") -> np.ndarray:
    return np.frombuffer(b"".join(table["sketch"]), np.uint8)
