"""From the rows that a reader lists to a `Dataset`: read the labels, decode the images, find subjects, and split."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from coral_lightning.data.dataset import Dataset, Images, Target
from coral_lightning.data.images.cache import ImageCache, open_cache, open_training_cache
from coral_lightning.data.images.decoding import MISSING
from coral_lightning.data.images.preprocessing import Preprocessing
from coral_lightning.data.provenance import Provenance
from coral_lightning.data.read.labels import label_key, label_values, scale_from_labels, scale_from_ranks
from coral_lightning.data.read.source import ATTRIBUTE, VOTES, Source
from coral_lightning.data.split.assignment import Rows, assign_splits
from coral_lightning.data.split.copies import find_copies
from coral_lightning.data.split.keys import Key, column_keys, key_of, path_keys
from coral_lightning.data.split.subjects import Basis, Subjects, find_subjects
from coral_lightning.errors import UserError, listing, require_choice
from coral_lightning.ordinal.scale import Scale
from coral_lightning.settings import DatasetSettings
from coral_lightning.system.digests import text_digests
from coral_lightning.system.files import as_written


def load_dataset(
    source: Source,
    settings: DatasetSettings,
    preprocessing: Preprocessing,
    scale: Scale | None = None,
    for_training: bool = True,
) -> Dataset:
    """Decode and check the images of a source, and find its copies and subjects. It keeps the source's own split.

    Args:
        source: The rows that a reader has listed.
        settings: The keys of the dataset.
        preprocessing: How to prepare each image.
        scale: The ranks of an existing model. Without it they come from the settings or from the labels.
        for_training: If true, the images set the white level, and every label must be on the scale.
    """
    ranks = source.ranks if settings.ranks is None else settings.ranks
    follows_labels = scale is None and ranks is None
    if scale is None:
        scale = scale_from_labels(source.table, settings.step) if ranks is None else scale_from_ranks(ranks)
    table = source.table.assign(value=label_values(source.table, scale, settings.step is not None or not for_training))
    table = table.sort_values("path")
    paths, notes = table["path"].tolist(), list(source.notes)
    if for_training:
        cache, preprocessing, found = open_training_cache(source.root, paths, preprocessing)
        notes += found
    else:
        cache = open_cache(source.root, paths, preprocessing)
    _refuse_bad_images(source, cache, settings.skip_bad)
    table = table[[path not in cache.errors for path in paths]]
    if cache.errors and follows_labels:  # a label that only skipped rows carry is no rank
        scale = scale_from_labels(table, settings.step)

    images, target = Images(source.root, table["path"].to_numpy(object), preprocessing, cache), _target(table, scale)
    columns = [name for name in table if name.startswith(ATTRIBUTE)]
    attributes = {name.removeprefix(ATTRIBUTE): table[name].astype(str).to_numpy(object) for name in columns}
    pictures = find_copies(images.digests, images.signatures, target.ranks)
    require_choice("dataset.groups", settings.groups, ["auto", "none"])
    if table["group"].any():
        subjects = Subjects(key_of(source.group_key, table["group"].to_numpy(object)), Basis.GIVEN)
    elif settings.groups == "none":
        subjects = Subjects.none(len(table), Basis.INDEPENDENT)
    else:
        keys = list(_keys(images, target, attributes, settings, source))
        subjects = find_subjects(keys, target.ranks, pictures, cache.records["thumbnail"])
    notes += subjects.notes()
    if (sizes := np.bincount(pictures)).max() > 1:
        notes.append(
            f"{sizes[sizes > 1].sum():,} images are copies or near twins of {(sizes > 1).sum():,} pictures: "
            "identical, saved again, resized, mirrored or turned."
        )
    splits, cases = table["split"].to_numpy(object), np.arange(len(table))
    return Dataset(images, (target,), cases, subjects, pictures, splits, splits, attributes, source.excluded, (*notes,))


def draw_split(dataset: Dataset, source: Source, settings: DatasetSettings, parent: Provenance | None) -> Dataset:
    """Complete the dataset's split. Nothing that a `parent` model learned from is put in the test set."""
    seen, notes = np.full(len(dataset), ""), []
    if parent:
        # A subject that the parent knew may have a single image here, so that no search could find its key.
        is_open = settings.groups == "auto" and dataset.subjects.basis != Basis.GIVEN
        keys = _keys(dataset.images, dataset.target, dataset.attributes, settings, source) if is_open else ()
        seen, notes = parent.seen_in(dataset, keys), [parent.promise()]
    # A subject's name, unlike its paths, stays the same when it gains an image.
    names = np.where(dataset.subjects.codes < 0, dataset.images.paths, dataset.subjects.names)
    given, rows = dataset.given_splits, Rows(dataset.target.ranks, dataset.units, text_digests(names))
    dataset = replace(dataset, splits=assign_splits(rows, given, seen, settings))
    if given.any() and not (given == "test").any():
        notes.append("The given split has no test images, so they were drawn from its training images.")
    if moved := ((given == "test") & (dataset.splits != "test")).sum():
        notes.append(f"{moved:,} of the given test images are trained on, because the parent model has seen them.")
    return replace(dataset, notes=(*dataset.notes, *notes))


def restore_split(dataset: Dataset, stored: Sequence[dict[str, str]]) -> Dataset:
    """Give the dataset the split in the rows of a run's splits.csv, if its images and labels are still the same."""
    rows, paths = {row["path"]: row for row in stored}, list(map(as_written, dataset.images.paths))
    if set(paths) != set(rows):
        raise changed_data(dataset, "paths")
    labels = (as_written(label, "label") for label in dataset.table["label"])
    if any(label_key(rows[path]["label"]) != label_key(label) for path, label in zip(paths, labels, strict=True)):
        raise changed_data(dataset, "labels")
    return replace(dataset, splits=np.array([rows[path]["split"] for path in paths], dtype=object))


def changed_data(dataset: Dataset, aspect: str) -> UserError:
    """The error for a resumed run whose data differs in one of the aspects of `Dataset.fingerprints`."""
    wording = {"paths": "list of images", "pixels": "content of the images"}.get(aspect, aspect)
    return UserError(
        f"The data under {dataset.images.root} has changed since this run started: the {wording}. "
        "Restore it to resume, or start a new run."
    )


def _refuse_bad_images(source: Source, cache: ImageCache, skip_bad: bool) -> None:
    bad, count = cache.errors, len(source.table)
    is_all = len(bad) == count
    if is_all or (bad and not skip_bad):
        remedy = "Mend them." if is_all else "Mend them, or leave them out with dataset.skip_bad=true."
        if is_all and set(bad.values()) == {MISSING}:
            remedy = "Set dataset.root to a folder that has these images somewhere below it."
        lines = listing([f"{path}: {reason}" for path, reason in bad.items()], most=10 if is_all else 50)
        raise UserError(f"{len(bad):,} of {count:,} images under {source.root} cannot be used:\n{lines}\n{remedy}")


def _target(table: pd.DataFrame, scale: Scale) -> Target:
    values, images = table["value"].to_numpy(), np.arange(len(table))
    columns = {label_key(name.removeprefix(VOTES)): name for name in table if name.startswith(VOTES)}
    if not columns:
        shape = (len(table), len(scale))
        return Target(scale, csr_array((np.ones(len(table)), (images, scale.indices(values))), shape), values)
    names = [columns.get(label_key(str(rank)), "") for rank in scale.ranks]
    votes = table.reindex(columns=names, fill_value=0).to_numpy(float)
    return Target(scale, csr_array(votes / votes.sum(1, keepdims=True)), values)


def _keys(
    images: Images, target: Target, attributes: dict[str, np.ndarray], settings: DatasetSettings, source: Source
) -> Iterator[Key]:
    yield from column_keys({} if settings.group_column is None else attributes, images.cache.records["patient"])
    if source.names_show_subjects:
        yield from path_keys(images.paths, target.ranks)
