"""The steps that all datasets share: read labels, decode and check images, split."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from coral_lightning.data.cache import ImageCache, digest, open_cache, path_digests
from coral_lightning.data.images import BY_DEPTH, Preprocessing, shared_white_level
from coral_lightning.data.labels import label_values, scale_from_labels, scale_from_ranks
from coral_lightning.data.sources import read_source
from coral_lightning.data.splits import SIDES, assign_splits, count_leaks
from coral_lightning.errors import UserError, listing
from coral_lightning.ordinal.scale import Scale
from coral_lightning.settings import DatasetSettings

MAX_IMAGE_SIZE = 2048


@dataclass(frozen=True)
class PreparedData:
    """`table` has one row per usable image, with `value`, `rank`, `digest`, `split` and its cache `slot`."""

    root: Path
    table: pd.DataFrame
    scale: Scale
    preprocessing: Preprocessing
    pixels: np.ndarray
    skipped: dict[str, str]
    notes: list[str]

    def side(self, name: str) -> pd.DataFrame:
        return self.table[self.table["split"] == name]

    def training_counts(self) -> np.ndarray:
        return np.bincount(self.side("train")["rank"], minlength=len(self.scale))

    @cached_property
    def fingerprints(self) -> dict[str, int]:
        """One number per aspect of the data, so that a change can be named."""
        return {
            "list of images": digest(path_digests(self.table["path"].tolist()).tobytes()),
            "labels": digest(repr(self.scale.ranks).encode() + self.table["rank"].to_numpy(np.int64).tobytes()),
            "content of the images": digest(self.table["digest"].to_numpy().tobytes()),
            "split": digest("".join(self.table["split"].tolist()).encode()),
        }

    def summary(self) -> dict[str, Any]:
        return {
            "images": {side: len(self.side(side)) for side in SIDES},
            "leaks": count_leaks(self.table),
            "skipped": self.skipped,
            "notes": self.notes,
            "fingerprints": {name: f"{value:x}" for name, value in self.fingerprints.items()},
        }


def preprocessing_for(settings: DatasetSettings, image_size: int) -> Preprocessing:
    if not 16 <= image_size <= MAX_IMAGE_SIZE:
        raise UserError(f"image_size={image_size} must lie between 16 and {MAX_IMAGE_SIZE}.")
    window = tuple(settings.window) if settings.window else None
    if window and not (len(window) == 2 and all(0 < share <= 1 for share in window)):
        raise UserError("dataset.window is two shares, of the width and of the height, such as [0.7,0.6].")
    stored = Preprocessing.side_with_margin(image_size) if settings.margin else image_size
    return Preprocessing(image_size, stored, window, settings.white_level, bool(settings.white_level))


def prepare(settings: DatasetSettings, image_size: int) -> PreparedData:
    preprocessing = preprocessing_for(settings, image_size)
    source = read_source(settings)
    ranks = source.ranks if settings.ranks is None else settings.ranks
    scale = scale_from_labels(source.table) if ranks is None else scale_from_ranks(ranks)
    table = source.table.assign(value=label_values(source.table, scale)).sort_values("path", ignore_index=True)

    usable, cache, skipped = load_images(source.root, table, preprocessing, settings.skip_bad)
    if preprocessing.white_level is None and (white := shared_white_level(cache.peaks)):
        preprocessing = replace(preprocessing, white_level=white)
        dim = int((cache.peaks < white / 8).sum())
        source.notes.append(
            f"Deep greyscale is scaled so that {white:g} is white (dataset.white_level)."
            + (f" {dim:,} images stay below an eighth of that." if dim else "")
        )
        if any(BY_DEPTH.for_peak(peak) != white for peak in cache.peaks[~np.isnan(cache.peaks)]):
            usable, cache, skipped = load_images(source.root, table, preprocessing, settings.skip_bad)

    if skipped and ranks is None:  # a label that only skipped rows carry is no rank
        scale = scale_from_labels(usable)
    usable = usable.assign(rank=scale.indices(usable["value"].to_numpy()), given_split=usable["split"])
    usable["split"] = assign_splits(usable, settings)
    data = PreparedData(source.root, usable, scale, preprocessing, cache.pixels, skipped, source.notes)
    counts = data.training_counts()
    if np.count_nonzero(counts) < 2:
        raise UserError(f"Every training image has the label {scale.ranks[counts.argmax()]}; two ranks are needed.")
    if absent := scale.labels(np.flatnonzero(counts == 0)):
        data.notes.append(f"No training image has these ranks: {', '.join(map(str, absent))}.")
    if (usable["given_split"] != "").any() and not (usable["given_split"] == "test").any():
        data.notes.append("The given split has no test images, so they were drawn from its training images.")
    return data


def load_images(
    root: Path, table: pd.DataFrame, preprocessing: Preprocessing, skip_bad: bool
) -> tuple[pd.DataFrame, ImageCache, dict[str, str]]:
    """The rows whose image can be used, their cache, and the reason for each row left out."""
    paths = table["path"].tolist()
    if not paths:
        raise UserError(f"No image under {root} is selected. Check the dataset's keys.")
    cache = open_cache(root, paths, preprocessing)
    bad = {paths[slot]: reason for slot, reason in cache.errors.items()}
    nothing_left = len(cache.errors) == len(paths)
    if nothing_left or (bad and not skip_bad):
        remedy = "Check dataset.root." if nothing_left else "Mend them, or leave them out with dataset.skip_bad=true."
        lines = listing([f"{path}: {reason}" for path, reason in bad.items()], most=10 if nothing_left else 250)
        raise UserError(f"{len(bad):,} of {len(paths):,} images under {root} cannot be used:\n{lines}\n{remedy}")
    table = table.assign(slot=np.arange(len(paths)), digest=cache.digests)
    return table[~table["slot"].isin(list(cache.errors))].reset_index(drop=True), cache, bad
