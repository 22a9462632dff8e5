"""Checking the outcome of a split, whatever made it, and summing up what is known about a dataset."""

from typing import Any

import numpy as np

from coral_lightning.data.dataset import Dataset
from coral_lightning.data.images.locators import Locator
from coral_lightning.data.read.names import SPLITS
from coral_lightning.data.split.assignment import VAL_SHARE
from coral_lightning.data.split.subjects import HOW_TO_NAME, Basis
from coral_lightning.errors import UserError
from coral_lightning.settings import DatasetSettings

_NEGLIGIBLE = 0.02  # share of the images; ranks that are together rarer than this may miss a split
_LEAST_TRAINING, _LEAST_TEST, _MOST_TEST = 0.65, 0.5, 1.75  # of the share that was asked for


def split_problems(dataset: Dataset, settings: DatasetSettings, has_parent: bool, may_stop: bool) -> list[str]:
    """Sentences on what is amiss with the split. Raises UserError if it is not fit to train on.

    A split that the user brought or asked for is kept with its flaws. One that follows from a guess is not,
    unless `may_stop` is false because a run has already begun on it.
    """
    problems = []
    for number, target in enumerate(dataset.targets):
        start = f"For the target {target.name!r}: " * bool(target.name)
        try:
            problems += [start + text for text in _problems_of(dataset, number, settings, has_parent, may_stop)]
        except UserError as error:
            raise UserError(f"{start}{error}") from None
    return problems


def _problems_of(
    dataset: Dataset, target: int, settings: DatasetSettings, has_parent: bool, may_stop: bool
) -> list[str]:
    scale, counts = dataset.targets[target].scale, {split: dataset.counts(split, target) for split in SPLITS}
    totals, draws_test = np.sum(list(counts.values()), axis=0), not (dataset.given_splits == "test").any()
    is_plain_draw = draws_test and not has_parent
    # A rank can be tested if it has enough images for its share, or if a fold need not have it.
    can_be_tested = (totals * settings.test_share >= 1) & (settings.fold is None)
    lacks = {"train": (counts["train"] == 0) & (totals > 0), "test": (counts["test"] == 0) & can_be_tested}

    def named(ranks: np.ndarray) -> str:
        labels = list(map(str, scale.labels(np.flatnonzero(ranks))))
        return ", ".join(labels[:10]) + (f" and {len(labels) - 10} more" if len(labels) > 10 else "")

    problems = [f"No training image has these ranks: {named(counts['train'] == 0)}."] * (not counts["train"].all())
    problems += [f"No test image has these ranks: {named(lacks['test'])}."] * bool(lacks["test"].any())
    asked = settings.test_share if settings.fold is None else 1 / settings.folds
    asked_training = (1 - asked) * (1 - (VAL_SHARE if settings.val_share is None else settings.val_share))
    training, test = (len(dataset.rows(split)) / len(dataset) for split in ("train", "test"))
    is_skewed = training < _LEAST_TRAINING * asked_training or not _LEAST_TEST <= test / asked <= _MOST_TEST
    if is_skewed and is_plain_draw and not target:
        problems.append(
            f"Training got {training:.0%} of the images and testing {test:.0%}, "
            f"where about {asked_training:.0%} and {asked:.0%} were asked for."
        )

    # Of a split that the user brought, only the ranks that the drawn validation set took from training count.
    is_lost = lacks["train"] | lacks["test"] if is_plain_draw else lacks["train"] & (counts["val"] > 0)
    is_drawn = is_plain_draw or not (has_parent or (dataset.given_splits == "val").any())
    is_crippled = (is_skewed and is_plain_draw) or totals[is_lost & (totals > 2)].sum() > _NEGLIGIBLE * totals.sum()
    if may_stop and is_drawn and is_crippled and dataset.subjects.basis in (Basis.NAMED, Basis.IMAGES):
        raise UserError(
            f"The subjects seem to be {dataset.subjects.key.description}, but they are too few or too uneven for a "
            f"fair split. {' '.join(problems)}\nIf they are the subjects, {HOW_TO_NAME}, and the split is kept as it "
            "is. If they are not, set dataset.groups=none."
        )
    if not counts["train"].any():
        raise UserError(
            "There are too few distinct images or subjects to fill training, validation and test. "
            "Add images, or check dataset.group_column."
        )
    if np.count_nonzero(counts["train"]) < 2:
        raise UserError(f"Every training image has the label {named(counts['train'])}, but two ranks are needed.")
    if not counts["test"].any():
        raise UserError("No test image has a label. Label more images, or leave this target out.")
    return problems


def leaking_test_images(dataset: Dataset) -> np.ndarray:
    """For each test image or case, whether a picture of it or its subject is also in training or validation."""
    is_test = dataset.splits == "test"
    leaks = np.any([found for found in _overlaps(dataset, is_test, ~is_test).values() if found is not None], axis=0)
    return np.isin(dataset.graded("test"), dataset.cases[is_test][leaks])


def count_leaks(dataset: Dataset) -> dict[str, dict[str, int | None]]:
    """The held-out images that also occur in an earlier split. A count is None where it could not be checked."""
    train, val, test = (dataset.splits == split for split in SPLITS)
    drawn = val & (dataset.given_splits == "train")  # to the test images, these are the user's training images

    def count(held_out: np.ndarray, earlier: np.ndarray, suffix: str = "") -> dict[str, int | None]:
        overlaps = _overlaps(dataset, held_out, earlier).items()
        return {kind + suffix: None if found is None else int(found.sum()) for kind, found in overlaps}

    return {"val": count(val, train), "test": count(test, train | drawn) | count(test, val & ~drawn, "_val")}


def summarise(dataset: Dataset) -> dict[str, Any]:
    """The section `data` of metrics.json."""
    splits = [split for split in SPLITS if split == "test" or (dataset.splits != "test").any()]
    return {
        "images": {split: len(dataset.rows(split)) for split in splits},
        "subjects": dataset.subjects.summary(),
        "leaks": count_leaks(dataset) if len(splits) > 1 else {},
        "conflicts": _label_conflicts(dataset),
        "skipped": dataset.images.cache.errors,
        "excluded": dataset.excluded,
        "notes": list(dataset.notes),
        "fingerprints": {name: f"{value:x}" for name, value in dataset.fingerprints.items()},
        "target_fingerprints": {target.name: f"{target.fingerprint:x}" for target in dataset.targets},
    }


def _overlaps(dataset: Dataset, held_out: np.ndarray, earlier: np.ndarray) -> dict[str, np.ndarray | None]:
    # The boxes of one photo show one subject, even if no other is known.
    has_boxes = bool(Locator.of(dataset.images.paths[0]).box) and not dataset.subjects.are_known
    codes = dataset.photos if has_boxes else dataset.subjects.codes
    identical, copy, subject = (
        np.isin(values[held_out], values[earlier]) for values in (dataset.images.digests, dataset.pictures, codes)
    )
    subject &= codes[held_out] >= 0
    return {
        "identical": identical,
        "copy": copy & ~identical,
        "same_group": subject if dataset.subjects.are_known or (has_boxes and subject.any()) else None,
    }


def _label_conflicts(dataset: Dataset) -> list[dict[str, str]]:
    """The labels, by path, of each set of identical images that disagree."""
    table = dataset.table.assign(digest=dataset.images.digests)
    repeated = table[table["digest"].duplicated(keep=False)]
    clashing = repeated[repeated.groupby("digest")["label"].transform("nunique") > 1]
    sets = clashing.groupby("digest", sort=False)
    return [dict(zip(rows["path"], map(str, rows["label"]), strict=True)) for _, rows in sets]
