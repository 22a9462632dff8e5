"""The steps that all datasets share: read labels, decode and check images, find subjects and copies, split."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from coral_lightning.data.images.cache import ImageCache, open_cache
from coral_lightning.data.images.decoding import MISSING
from coral_lightning.data.images.depth import PROVISIONAL_WHITE, white_level_for
from coral_lightning.data.images.preprocessing import Preprocessing
from coral_lightning.data.provenance import Provenance
from coral_lightning.data.read.labels import label_values, scale_from_labels, scale_from_ranks
from coral_lightning.data.read.names import SPLITS
from coral_lightning.data.read.readers import read_source
from coral_lightning.data.read.source import Source
from coral_lightning.data.split.assignment import assign_splits, count_leaks
from coral_lightning.data.split.copies import sketches
from coral_lightning.data.split.subjects import find_copies, find_subjects, link, possible_groups
from coral_lightning.errors import UserError, listing, require_choice
from coral_lightning.ordinal.scale import Scale
from coral_lightning.settings import DatasetSettings
from coral_lightning.system.digests import digest, text_digests
from coral_lightning.system.files import as_written

MAX_IMAGE_SIZE = 2048


@dataclass(frozen=True)
class PreparedData:
    """`table` has a row for each usable image: its `value`, `rank`, `group`, `split`, `digest` and cache `slot`."""

    root: Path
    table: pd.DataFrame
    scale: Scale
    preprocessing: Preprocessing
    pixels: np.ndarray
    skipped: dict[str, str]
    excluded: dict[str, int]
    notes: tuple[str, ...]

    def split(self, name: str) -> pd.DataFrame:
        return self.table[self.table["split"] == name]

    def training_counts(self) -> np.ndarray:
        return np.bincount(self.split("train")["rank"], minlength=len(self.scale))

    @cached_property
    def fingerprints(self) -> dict[str, int]:
        """One number per aspect of the data, so that a change can be named."""
        return {
            "paths": digest(text_digests(self.table["path"].tolist()).tobytes()),
            "labels": digest(repr(self.scale.ranks).encode() + self.table["rank"].to_numpy(np.int64).tobytes()),
            "pixels": digest(self.table["digest"].to_numpy().tobytes()),
            "split": digest("".join(self.table["split"].tolist()).encode()),
        }

    def summary(self) -> dict[str, Any]:
        return {
            "images": {name: len(self.split(name)) for name in SPLITS},
            "leaks": count_leaks(self.table),
            "conflicts": label_conflicts(self.table),
            "skipped": self.skipped,
            "excluded": self.excluded,
            "notes": list(self.notes),
            "fingerprints": {name: f"{value:x}" for name, value in self.fingerprints.items()},
        }


def preprocessing_for(settings: DatasetSettings, image_size: int) -> Preprocessing:
    if not 16 <= image_size <= MAX_IMAGE_SIZE:
        raise UserError(f"image_size={image_size} must lie between 16 and {MAX_IMAGE_SIZE}.")
    window = tuple(settings.window) if settings.window else None
    if window and not (len(window) == 2 and all(0 < share <= 1 for share in window)):
        raise UserError("dataset.window is two shares, of the width and of the height, such as [0.7,0.6].")
    stored = Preprocessing.size_with_margin(image_size) if settings.margin else image_size
    return Preprocessing(image_size, stored, window).with_white_level(settings.white_level)


def prepare(
    settings: DatasetSettings,
    preprocessing: Preprocessing,
    source: Source | None = None,
    scale: Scale | None = None,
    stored_splits: dict[str, str] | None = None,
    ancestor: Provenance | None = None,
) -> PreparedData:
    """A resumed run brings its `scale` and `stored_splits`. What an `ancestor` learned from is never tested on."""
    source = source or read_source(settings)
    notes = list(source.notes)
    ranks = source.ranks if settings.ranks is None else settings.ranks
    follows_labels = scale is None and ranks is None
    if scale is None:
        scale = scale_from_labels(source.table, settings.step) if ranks is None else scale_from_ranks(ranks)
    table = source.table.assign(value=label_values(source.table, scale, settings.step is not None))

    steps = replace(preprocessing, white_level=preprocessing.white_level or PROVISIONAL_WHITE)
    usable, cache = load_images(source.root, table, steps, settings.skip_bad)
    peaks = cache.records["peak"][~np.isnan(cache.records["peak"])]
    if len(peaks) and preprocessing.white_level is None:
        white = white_level_for(peaks.max())
        preprocessing = replace(preprocessing, white_level=white)
        usable, cache = load_images(source.root, table, preprocessing, settings.skip_bad)
        dim = int((peaks < white / 8).sum())
        notes.append(
            f"Deep images are scaled so that {white:.0f} is white (dataset.white_level)."
            + (f" {dim:,} images stay below an eighth of that." if dim else "")
        )

    if cache.errors and follows_labels:  # a label that only skipped rows carry is no rank
        scale = scale_from_labels(usable, settings.step)
    usable = usable.assign(rank=scale.indices(usable["value"].to_numpy()), given_split=usable["split"])
    if stored_splits is not None:
        usable["split"] = _stored_splits(usable, stored_splits, source.root)
    usable = with_units(usable, cache, settings, source.names_show_subjects, notes)
    if stored_splits is None:
        seen: Any = ""
        if ancestor:
            others = possible_groups(usable, source.names_show_subjects) if settings.groups == "auto" else []
            seen = ancestor.seen_in(usable, [usable["group"], *others])
        usable["split"] = assign_splits(usable.assign(seen=seen), settings)
    notes += _split_notes(usable, scale)
    return PreparedData(
        source.root, usable, scale, preprocessing, cache.pixels, cache.errors, source.excluded, (*notes,)
    )


def load_images(
    root: Path, table: pd.DataFrame, preprocessing: Preprocessing, skip_bad: bool
) -> tuple[pd.DataFrame, ImageCache]:
    """The rows whose image can be used, in the order of their paths, and their cache."""
    table = table.sort_values("path")
    paths = table["path"].tolist()
    if not paths:
        raise UserError(f"No image under {root} is selected. Check the dataset's keys.")
    cache = open_cache(root, paths, preprocessing)
    bad, is_all = cache.errors, len(cache.errors) == len(paths)
    if is_all or (bad and not skip_bad):
        remedy = "Mend them." if is_all else "Mend them, or leave them out with dataset.skip_bad=true."
        if is_all and set(bad.values()) == {MISSING}:
            remedy = "Set dataset.root to a folder that has these images somewhere below it."
        lines = listing([f"{path}: {reason}" for path, reason in bad.items()], most=10 if is_all else 50)
        raise UserError(f"{len(bad):,} of {len(paths):,} images under {root} cannot be used:\n{lines}\n{remedy}")
    usable = table[[path not in bad for path in paths]].reset_index(drop=True)
    facts: dict[str, Any] = {name: cache.records[name] for name in ("digest", "patient")}
    facts["sketch"] = list(map(bytes, sketches(cache.records["signature"])))
    return usable.assign(slot=cache.slots, **facts), cache


def with_units(
    table: pd.DataFrame, cache: ImageCache, settings: DatasetSettings, use_paths: bool, notes: list[str]
) -> pd.DataFrame:
    """Fills in `group`, and numbers each `picture` with its copies and each `unit` of images that share a split.

    `together` is the group or, for an image with none, a name for it and its copies.
    """
    require_choice("dataset.groups", settings.groups, ["auto", "none"])
    pictures = find_copies(cache.records["digest"], cache.records["signature"])
    groups, keys = table["group"], ["the given groups"]
    if not groups.any():
        keys = []
        if settings.groups == "auto":
            columns = (
                table if settings.group_column is not None else table[["path", "label", "rank", "split", "patient"]]
            )
            groups, keys = find_subjects(columns, pd.Series(pictures), use_paths)
            hint = "If a subject has several images, name it with dataset.group_column or dataset.pattern"
            if not keys:
                notes.append(
                    f"Subjects were not checked, as nothing shows them. {hint}; if none has, dataset.groups=none."
                )
            elif (groups.duplicated(keep=False) & (groups != "")).mean() < 0.1:
                notes.append(f"Few images seem to share a subject. {hint}.")
    if keys:
        count = groups[groups != ""].nunique()
        alone = f", and {lone:,} images in none" if (lone := (groups == "").sum()) else ""
        undo = "" if table["group"].any() else " If these are not the subjects, name them or set dataset.groups=none."
        notes.append(f"Kept together by {' and '.join(keys)}: {count:,} groups{alone}.{undo}")
    sizes = np.bincount(pictures)
    if copies := int((sizes > 1).sum()):
        notes.append(
            f"{sizes[sizes > 1].sum():,} images are identical, re-saved or resized copies of {copies:,} pictures."
        )
    of_copies = [f"copies-{picture}" if sizes[picture] > 1 else "" for picture in pictures.tolist()]
    together = groups.where(groups != "", pd.Series(of_copies, dtype=object))
    return table.assign(group=groups, picture=pictures, unit=link(pictures, groups), together=together)


def label_conflicts(table: pd.DataFrame) -> list[dict[str, str]]:
    """The labels, by path, of each set of identical images that disagree."""
    repeated = table[table["digest"].duplicated(keep=False)]
    clashing = repeated[repeated.groupby("digest")["value"].transform("nunique") > 1]
    return [dict(zip(rows["path"], rows["label"], strict=True)) for _, rows in clashing.groupby("digest", sort=False)]


def changed_data(root: Path, aspect: str) -> UserError:
    wording = {"paths": "list of images", "pixels": "content of the images"}.get(aspect, aspect)
    return UserError(
        f"The data under {root} has changed since this run started: the {wording}. "
        "Restore it to resume, or start a new run."
    )


def _stored_splits(table: pd.DataFrame, stored: dict[str, str], root: Path) -> list[str]:
    paths = list(map(as_written, table["path"]))
    if set(paths) != set(stored):
        raise changed_data(root, "paths")
    return [stored[path] for path in paths]


def _split_notes(table: pd.DataFrame, scale: Scale) -> list[str]:
    notes = []
    counts = np.bincount(table["rank"][table["split"] == "train"], minlength=len(scale))
    if np.count_nonzero(counts) < 2:
        raise UserError(f"Every training image has the label {scale.ranks[counts.argmax()]}; two ranks are needed.")
    if absent := scale.labels(np.flatnonzero(counts == 0)):
        more = f" and {len(absent) - 10} more" if len(absent) > 10 else ""
        notes.append(f"No training image has these ranks: {', '.join(map(str, absent[:10]))}{more}.")
    given = table["given_split"]
    if given.any() and not (given == "test").any():
        notes.append("The given split has no test images, so they were drawn from its training images.")
    if moved := int(((given == "test") & (table["split"] != "test")).sum()):
        notes.append(f"{moved:,} of the given test images are trained on, since the earlier model has seen them.")
    return notes
