"""The dataset that training, checking and evaluation all work on. Every array here has one entry for each image."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from coral_lightning.data.images.cache import ImageCache, open_cache
from coral_lightning.data.images.preprocessing import Preprocessing
from coral_lightning.data.split.copies import link
from coral_lightning.data.split.subjects import Subjects
from coral_lightning.errors import UserError, listing
from coral_lightning.ordinal.scale import Scale
from coral_lightning.system.digests import digest, text_digests


@dataclass(frozen=True)
class Images:
    """Where each image lies, and its preprocessed pixels."""

    root: Path
    paths: np.ndarray  # relative to `root`, in sorted order
    preprocessing: Preprocessing
    cache: ImageCache

    @property
    def digests(self) -> np.ndarray:
        """A number for each image's pixels, which is equal for identical images."""
        return self.cache.records["digest"]

    @property
    def signatures(self) -> np.ndarray:
        """A short description of each image, by which its copies are recognised."""
        return self.cache.records["signature"]

    def prepared_as(self, steps: Preprocessing) -> "Images":
        """The same images under another preprocessing, as a member of an ensemble may need them."""
        if steps == self.preprocessing:
            return self
        cache = open_cache(self.root, self.paths.tolist(), steps)
        if cache.errors:
            raise UserError(
                f"Not every model can use these images:\n{listing(list(map(': '.join, cache.errors.items())))}"
            )
        return Images(self.root, self.paths, steps, cache)

    def crops(self, rows: np.ndarray) -> np.ndarray:
        """These images as the network sees them in prediction."""
        return self.preprocessing.centre(self.cache.pixels[self.cache.slots[rows]])


@dataclass(frozen=True)
class Target:
    """One thing to predict. A label is a distribution over the ranks, so that one rating and many votes are alike."""

    scale: Scale
    distribution: csr_array  # (images, ranks); each row adds up to 1
    values: np.ndarray  # the label that is scored against, in the scale's units; `dataset.step` leaves it unrounded

    @cached_property
    def ranks(self) -> np.ndarray:
        """The index of the rank nearest to each value."""
        return self.scale.indices(self.values)


@dataclass(frozen=True)
class Dataset:
    """Labelled images, with what is known about how they belong together."""

    images: Images
    targets: tuple[Target, ...]
    cases: np.ndarray  # the number of the item that is graded; its images share their labels
    subjects: Subjects
    pictures: np.ndarray  # a number that an image shares with its copies
    given_splits: np.ndarray  # the split that the data brought, or ""
    splits: np.ndarray  # "train", "val" or "test"
    attributes: dict[str, np.ndarray] = field(default_factory=dict)  # the other columns, as text
    excluded: dict[str, int] = field(default_factory=dict)  # how many images were left out, by label
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.splits)

    @property
    def target(self) -> Target:
        """The first target."""
        return self.targets[0]

    def rows(self, split: str) -> np.ndarray:
        """The numbers of the images in a split."""
        return np.flatnonzero(self.splits == split)

    def counts(self, split: str) -> np.ndarray:
        """How many images of each rank a split has."""
        return np.bincount(self.target.ranks[self.rows(split)], minlength=len(self.target.scale))

    @cached_property
    def units(self) -> np.ndarray:
        """A number that images share if they must be in one split: as copies, as one case or as one subject."""
        return link(link(self.pictures, self.cases), self.subjects.codes)

    @cached_property
    def groups(self) -> np.ndarray:
        """A name that may be shared for each image's subject, or else for its set of copies, or else ""."""
        groups = self.subjects.public_names(self.images.paths)
        is_copy = (groups == "") & (np.bincount(self.pictures)[self.pictures] > 1)
        groups[is_copy] = [f"copies-{picture}" for picture in self.pictures[is_copy].tolist()]
        return groups

    @cached_property
    def fingerprints(self) -> dict[str, int]:
        """One number for each aspect of the data, so that a change can be named."""
        return {
            "paths": digest(text_digests(self.images.paths).tobytes()),
            "labels": digest(repr(self.target.scale.ranks).encode() + self.target.ranks.astype(np.int64).tobytes()),
            "pixels": digest(self.images.digests.tobytes()),
            "split": digest("".join(self.splits).encode()),
        }

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each image, with its `path`, `label`, `split` and `group`, as in splits.csv."""
        labels = self.target.scale.labels_at(self.target.values)
        columns = {"path": self.images.paths, "label": labels, "split": self.splits, "group": self.groups}
        return pd.DataFrame(columns, dtype=object).assign(label=labels)
