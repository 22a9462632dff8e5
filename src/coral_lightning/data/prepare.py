"""From the rows that a reader lists to a `Dataset`: read the labels, decode the images, find subjects, and split."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from coral_lightning.data.dataset import Dataset, Images
from coral_lightning.data.images.cache import ImageCache, open_cache, open_training_cache
from coral_lightning.data.images.decoding import MISSING
from coral_lightning.data.images.locators import without_box
from coral_lightning.data.images.preprocessing import Preprocessing
from coral_lightning.data.provenance import Provenance
from coral_lightning.data.read.labels import label_key
from coral_lightning.data.read.source import ATTRIBUTE, Source
from coral_lightning.data.split.assignment import Rows, assign_splits
from coral_lightning.data.split.copies import find_copies
from coral_lightning.data.split.keys import Key, column_keys, key_of, path_keys
from coral_lightning.data.split.subjects import Basis, Subjects, find_subjects
from coral_lightning.data.targets import Target, read_targets
from coral_lightning.errors import UserError, listing, require_choice
from coral_lightning.ordinal.scale import Scale
from coral_lightning.settings import LARGEST_CASE, DatasetSettings
from coral_lightning.system.digests import text_digests
from coral_lightning.system.files import as_written


def load_dataset(
    source: Source,
    settings: DatasetSettings,
    preprocessing: Preprocessing,
    scales: dict[str, Scale],
    for_training: bool = True,
) -> Dataset:
    """Decode and check the images of a source, and find its copies and subjects. It keeps the source's own split.

    Args:
        source: The rows that a reader has listed.
        settings: The keys of the dataset.
        preprocessing: How to prepare each image.
        scales: The ranks of an existing model, by target. The others come from the settings or from the labels.
        for_training: If true, the images set the white level, and every label must be on the scale.
    """
    source = replace(source, table=source.table.sort_values("path"))
    targets = read_targets(source, settings, scales, for_training)  # before the decoding, which takes longer
    paths, notes = source.table["path"].tolist(), list(source.notes)
    if for_training:
        cache, preprocessing, found = open_training_cache(source.root, paths, preprocessing)
        notes += found
    else:
        cache = open_cache(source.root, paths, preprocessing)
    _refuse_bad_images(source, cache, settings.skip_bad)
    if cache.errors:  # a label that only skipped rows carry is no rank
        source = replace(source, table=source.table[[path not in cache.errors for path in paths]])
        targets = read_targets(source, settings, scales, for_training)

    table, target = source.table, targets[0]
    images, cases = Images(source.root, table["path"].to_numpy(object), preprocessing, cache), _cases(table, targets)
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
    if "case" in table:
        sizes = np.unique(cases, return_counts=True)[1]
        span = " to ".join(f"{size:,}" for size in sorted({sizes.min(), sizes.max()}))
        notes.append(f"The images form {len(sizes):,} cases of {span} images.")
    for rated in (target for target in targets if target.ratings):
        notes.append(f"The label{f' of {rated.name}' * bool(rated.name)} is the {settings.consensus} of the ratings.")
    splits, facts = table["split"].to_numpy(object), (attributes, source.excluded, (*notes,), "case" in table)
    return Dataset(images, (*targets,), cases, subjects, pictures, splits, splits, *facts)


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
    labels = (as_written("" if label is None else label, "label") for label in dataset.table["label"])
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
        table = source.table
        rows = dict(zip(table["path"], table["row"].map(" (row {})".format), strict=True)) if "row" in table else {}
        causes = [f"{path}: {reason}{rows.get(path, '')}" for path, reason in bad.items()]
        lines = listing(causes, most=10 if is_all else 50)
        raise UserError(f"{len(bad):,} of {count:,} images under {source.root} cannot be used:\n{lines}\n{remedy}")


def _cases(table: pd.DataFrame, targets: Sequence[Target]) -> np.ndarray:
    """For each image, the number of the first image of its case."""
    if "case" not in table:
        return np.arange(len(table))
    _, firsts, codes, sizes = np.unique(table["case"].to_numpy(str), True, True, True)
    cases, rows = firsts[codes], table["row"].to_numpy()
    if sizes.max() > LARGEST_CASE:
        raise UserError(
            f"The case in row {rows[firsts[sizes.argmax()]]} has {sizes.max():,} images, and the limit is "
            f"{LARGEST_CASE:,}. Check dataset.case_column."
        )
    shared = [("labels", np.nan_to_num(target.values, nan=np.inf)) for target in targets]
    for kind, values in [*shared, ("splits", table["split"].to_numpy()), ("groups", table["group"].to_numpy())]:
        if len(odd := np.flatnonzero(values != values[cases])):
            pairs = listing([f"rows {rows[cases[image]]} and {rows[image]}" for image in odd], most=5)
            raise UserError(
                f"Images of one case have different {kind}:\n{pairs}\nMend them. If it takes several columns to name "
                "a case, give a template, such as 'dataset.case_column={patient}-{visit}'."
            )
    return cases


def _keys(
    images: Images, target: Target, attributes: dict[str, np.ndarray], settings: DatasetSettings, source: Source
) -> Iterator[Key]:
    yield from column_keys({} if settings.group_column is None else attributes, images.cache.records["patient"])
    if source.names_show_subjects:
        yield from path_keys(np.array(list(map(without_box, images.paths)), dtype=object), target.ranks)
