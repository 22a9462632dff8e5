"""The dataset that training, checking and evaluation all work on. Every array here has one entry for each image."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from coral_lightning.data.images.cache import ImageCache, open_cache
from coral_lightning.data.images.locators import without_box
from coral_lightning.data.images.preprocessing import Preprocessing
from coral_lightning.data.split.copies import link
from coral_lightning.data.split.subjects import Subjects
from coral_lightning.data.targets import Target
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
class Dataset:
    """Labelled images, with what is known about how they belong together."""

    images: Images
    targets: tuple[Target, ...]
    cases: np.ndarray  # the number of the first image of its case, or its own; the images of a case share their labels
    subjects: Subjects
    pictures: np.ndarray  # a number that an image shares with its copies
    given_splits: np.ndarray  # the split that the data brought, or ""
    splits: np.ndarray  # "train", "val" or "test"
    attributes: dict[str, np.ndarray] = field(default_factory=dict)  # the other columns, as text
    excluded: dict[str, int] = field(default_factory=dict)  # how many images were left out, by label
    notes: tuple[str, ...] = ()
    has_cases: bool = False

    def __len__(self) -> int:
        return len(self.splits)

    @property
    def target(self) -> Target:
        """The first target."""
        return self.targets[0]

    @property
    def scales(self) -> dict[str, Scale]:
        """The scale of each target, by its name."""
        return {target.name: target.scale for target in self.targets}

    def rows(self, split: str) -> np.ndarray:
        """The numbers of the images in a split."""
        return np.flatnonzero(self.splits == split)

    def graded(self, split: str) -> np.ndarray:
        """The numbers of a split's images that stand for what is graded: all of them, or the first of each case."""
        return np.flatnonzero((self.splits == split) & (self.cases == np.arange(len(self))))

    def images_of(self, graded: np.ndarray) -> np.ndarray:
        """The numbers of all the images of these cases. Those of one case follow each other."""
        rows = np.flatnonzero(np.isin(self.cases, graded))
        return rows[np.argsort(self.cases[rows], kind="stable")]

    def counts(self, split: str, target: int = 0) -> np.ndarray:
        """How many images or cases of each rank a split has."""
        chosen = self.targets[target]
        return np.bincount(chosen.ranks[self.graded(split)], minlength=len(chosen.scale) + 1)[:-1]

    @cached_property
    def photos(self) -> np.ndarray:
        """A number that the boxes of one photo share."""
        return pd.factorize(np.array(list(map(without_box, self.images.paths)), dtype=object))[0]

    @cached_property
    def _siblings(self) -> np.ndarray:
        """A number that the images of one case share, and so do the boxes of one photo."""
        return link(self.cases, self.photos)

    @cached_property
    def units(self) -> np.ndarray:
        """A number that images share if they must be in one split: as copies, or of one photo, case or subject."""
        return link(link(self.pictures, self._siblings), self.subjects.codes)

    @cached_property
    def groups(self) -> np.ndarray:
        """A name that may be shared for each image's subject, or else for the images that go with it, or else ""."""
        groups = self.subjects.public_names(self.images.paths)
        for kind, sets, numbers in ("together", self._siblings, self.units), ("copies", self.pictures, self.pictures):
            is_in_set = (groups == "") & (np.bincount(sets)[sets] > 1)
            groups[is_in_set] = [f"{kind}-{number}" for number in numbers[is_in_set].tolist()]
        return groups

    @cached_property
    def fingerprints(self) -> dict[str, int]:
        """One number for each aspect of the data, so that a change can be named."""
        labels = [target.fingerprint for target in self.targets] + [digest(self.cases.tobytes())] * self.has_cases
        return {
            "paths": digest(text_digests(self.images.paths).tobytes()),
            "labels": labels[0] if len(labels) == 1 else digest(repr(labels).encode()),
            "pixels": digest(self.images.digests.tobytes()),
            "split": digest("".join(self.splits).encode()),
        }

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each image, with its `path`, `label`, `split` and `group`, as in splits.csv.

        A column for each named target follows, and a number for each `case` if there are cases.
        """
        labels = {target.name or "label": target.written_labels for target in self.targets}
        labels = {"label": next(iter(labels.values()))} | labels
        columns = {"path": self.images.paths, "label": labels["label"], "split": self.splits, "group": self.groups}
        whole = {name: pd.Series(cells, dtype=object if None in cells else None) for name, cells in labels.items()}
        return pd.DataFrame(columns, dtype=object).assign(**whole, **({"case": self.cases} if self.has_cases else {}))
