"""What a model was trained and judged on. It holds digests of images and subjects, and never their names or pixels."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from coral_lightning.data.split.copies import SKETCH_BYTES, resemble, sketches
from coral_lightning.system.digests import secret_digests, secret_id, text_digests

if TYPE_CHECKING:
    from coral_lightning.data.dataset import Dataset
    from coral_lightning.data.split.keys import Key

LOCATION_KEYS = ("root", "file", "splits")  # the keys of a dataset that are paths on the user's machine


def _no_digests() -> np.ndarray:
    return np.zeros(0, dtype=np.int64)


@dataclass(frozen=True)
class Provenance:
    """The record of a model's data. What it learned from includes what its parent models learned from.

    Names can be guessed, so the digests of subjects and paths are made with the user's secret.
    """

    dataset: dict[str, Any] = field(default_factory=dict)  # the DatasetSettings
    rank_counts: list[list[int]] = field(default_factory=list)  # for each target, its training labels of each rank
    fingerprints: dict[str, int] = field(default_factory=dict)
    training_images: np.ndarray = field(default_factory=_no_digests)
    validation_images: np.ndarray = field(default_factory=_no_digests)
    test_images: np.ndarray = field(default_factory=_no_digests)
    test_subjects: np.ndarray = field(default_factory=_no_digests)  # a number for each one's subject, or -1
    sketches: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint8))  # of the images learned from
    training_groups: np.ndarray = field(default_factory=_no_digests)
    validation_groups: np.ndarray = field(default_factory=_no_digests)
    test_paths: np.ndarray = field(default_factory=_no_digests)
    key_id: int = 0  # tells which secret made the last three, without revealing it
    calibration_images: np.ndarray = field(default_factory=_no_digests)  # those given to `calibrate`
    calibration_groups: np.ndarray = field(default_factory=_no_digests)

    @staticmethod
    def of(dataset: "Dataset", settings: dict[str, Any], parent: "Provenance | None") -> "Provenance":
        """Describe a dataset that has been split."""
        before, images = parent or Provenance(), dataset.images
        train, val, test = map(dataset.rows, ("train", "val", "test"))
        learned = np.r_[sketches(images.signatures[np.r_[train, val]]).ravel(), before.sketches]

        return Provenance(
            settings | {"root": str(images.root)},
            [dataset.counts("train", target).tolist() for target in range(len(dataset.targets))],
            dataset.fingerprints,
            training_images=np.union1d(images.digests[train], before.training_images),
            validation_images=np.union1d(images.digests[val], before.validation_images),
            test_images=images.digests[test],
            test_subjects=dataset.subjects.codes[test],
            sketches=np.unique(learned.reshape(-1, SKETCH_BYTES), axis=0).ravel(),
            training_groups=np.union1d(_subject_digests(dataset, train), before.training_groups),
            validation_groups=np.union1d(_subject_digests(dataset, val), before.validation_groups),
            test_paths=_name_digests(images.paths[test]),
            key_id=secret_id(),
        )

    @property
    def knows_names(self) -> bool:
        """Whether this user has the secret with which the names of subjects and paths were recorded."""
        return self.key_id == secret_id()

    def without_locations(self) -> "Provenance":
        """As it may be shared: without the paths of the user's machine."""
        return replace(self, dataset=self.dataset | {key: None for key in LOCATION_KEYS if key in self.dataset})

    def calibrated_on(self, dataset: "Dataset", rows: np.ndarray) -> "Provenance":
        """The record after `calibrate` has used these images."""
        return replace(
            self,
            calibration_images=np.union1d(self.calibration_images, dataset.images.digests[rows]),
            calibration_groups=np.union1d(self.calibration_groups, _subject_digests(dataset, rows)),
        )

    def was_calibrated_on(self, digests: np.ndarray, key: "Key") -> np.ndarray:
        """Whether `calibrate` has used each image, or the subject that its value of `key` names."""
        subjects = np.isin(_name_digests(key.values), self.calibration_groups)[key.codes]
        return np.isin(digests, self.calibration_images) | subjects

    def was_tested(self, paths: Iterable[str]) -> np.ndarray:
        """Whether each path is one of the model's test images."""
        return np.isin(_name_digests(paths), self.test_paths)

    def subjects_seen(self, key: "Key") -> np.ndarray:
        """For each image, the split in which the model met a subject named by its value of `key`, or ""."""
        digests = _name_digests(key.values)
        met = [np.isin(digests, known) for known in (self.training_groups, self.validation_groups)]
        return np.select(met, ["train", "val"], "")[key.codes]

    def seen_in(self, dataset: "Dataset", other_keys: Iterable["Key"]) -> np.ndarray:
        """For each image, the split in which the model met it, a copy of it or its subject, or "".

        Of `other_keys`, the one that holds the most names that the model knows counts as the subject too.
        """
        by_key = [self.subjects_seen(dataset.subjects.key)]
        if len(self.training_groups):
            tried = ((key, self.subjects_seen(key)) for key in other_keys if key.certainty or not key.is_category)
            known = ((len(np.unique(key.codes[seen != ""])), seen) for key, seen in tried if not key.is_doubtful)
            count, best = max(known, key=lambda pair: pair[0], default=(0, by_key[0]))
            if count > len(np.unique(dataset.subjects.codes[by_key[0] != ""])):
                by_key.append(best)
        images = {"train": self.training_images, "val": self.validation_images, "test": self.test_images}
        met = [
            np.isin(dataset.images.digests, known) | (np.array(by_key) == name).any(0) for name, known in images.items()
        ]
        seen = np.select(met, list(images), "")
        new = np.flatnonzero(seen == "")
        seen[new[resemble(dataset.images.signatures[new], self.sketches)]] = "train"
        return seen

    def promise(self) -> str:
        """How far `seen_in` can keep what this model learned from out of the test set of a model started from it."""
        if not len(self.training_images):
            return "The parent model does not record its images, so the test images may include some of them."
        if not len(self.training_groups):
            return "No image that the parent model learned from is tested on. It records no subjects."
        if not self.knows_names:
            return (
                "No image that the parent model learned from is tested on. Its subjects were recorded with another "
                "user's secret, so they were recognised only where their earlier images are in this dataset too."
            )
        return "No image or subject that the parent model learned from is tested on."


def _subject_digests(dataset: "Dataset", rows: np.ndarray) -> np.ndarray:
    return _name_digests(set(dataset.subjects.names[rows]) - {""})


def _name_digests(names: Iterable[str]) -> np.ndarray:
    return secret_digests(text_digests(names))
