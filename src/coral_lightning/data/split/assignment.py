"""Assigning images to train, val and test: by rank, with subjects and copies kept together.

Each unit of linked images has a fixed place in its rank's order, and the splits are stretches of that order. So a new
image moves only the few at the borders.
"""

from typing import Any

import numpy as np
import pandas as pd

from coral_lightning.data.read.names import SPLITS
from coral_lightning.errors import UserError
from coral_lightning.settings import DatasetSettings
from coral_lightning.system.digests import text_digests

_GOLDEN_RATIO = 0.618033988749895


def assign_splits(table: pd.DataFrame, settings: DatasetSettings) -> np.ndarray:
    """The split of each row, from its `path`, `rank`, `group`, `unit` and any `split` already given.

    Neither the order of the rows nor the training seed plays a part. An optional column `seen` holds the split in
    which an earlier model saw an image. Such images keep their split, and are never tested on.
    """
    _check_shares(settings)
    splits = table["split"].to_numpy(object, copy=True)
    if np.isin(splits, ["", "train"]).all():
        splits[:] = "train"
    elif settings.fold is not None:
        raise UserError("dataset.fold makes its own split, but this dataset already has one. Use one of the two.")
    elif not (splits == "train").any():
        raise UserError("The given split has no training images. Mark some as train.")
    draws_test, draws_val = not (splits == "test").any(), not (splits == "val").any()
    if not settings.val_share:
        splits[splits == "val"] = "train"
    seen = table.get("seen", pd.Series("", table.index))
    trained, validated, tested = (table["unit"].isin(table["unit"][seen == name]).to_numpy() for name in SPLITS)
    is_known = trained | validated
    splits[is_known & (splits == "test")] = "train"

    # A group's name, unlike its paths, stays the same when it gains an image.
    names = table["group"].where(table["group"] != "", table["path"])
    rows = pd.DataFrame(
        {"unit": table["unit"].to_numpy(), "rank": table["rank"].to_numpy(), "order": text_digests(names.tolist())}
    )

    def draw(split: str, among: np.ndarray, low: float, high: float, keep_rare: bool = True) -> None:
        if among.any():
            splits[np.flatnonzero(among)[_stretch(rows[among], low, high, keep_rare, (splits == split).any())]] = split

    if settings.fold is not None:
        draw("test", ~is_known, settings.fold / settings.folds, (settings.fold + 1) / settings.folds, keep_rare=False)
    elif draws_test:
        splits[tested & ~is_known & (splits == "train")] = "test"
        draw("test", (splits == "train") & ~is_known, 0, settings.test_share)
    if not (splits == "test").any():
        raise UserError(
            "The earlier model has seen every image or its group, so none is left to test on. Add new ones."
        )
    if settings.val_share and draws_val:
        splits[validated & ~trained & (splits == "train")] = "val"
        # Each fold validates on other images, next to its test images, so that their luck averages out too.
        end = 1 if settings.fold is None else max(settings.val_share, settings.fold / (settings.folds - 1))
        draw("val", (splits == "train") & ~is_known, end - settings.val_share, end)
    if not (splits == "train").any():
        raise UserError(
            "There are too few distinct images or groups to fill training, validation and test. "
            "Add images, or check dataset.group_column."
        )
    return splits


def count_leaks(table: pd.DataFrame) -> dict[str, Any]:
    """Held-out images that also occur in an earlier split: identical, as a re-saved copy, or through their group.

    For the test images, a validation split that was drawn from the given training list counts as training.
    """
    train, val, test = (table["split"] == split for split in SPLITS)
    drawn = val & (table["given_split"] == "train")

    def overlap(held: pd.Series, seen: pd.Series, suffix: str = "") -> dict[str, int]:
        identical, copy, group = (table[name][held].isin(table[name][seen]) for name in ("digest", "picture", "group"))
        return {
            f"identical{suffix}": int(identical.sum()),
            f"copy{suffix}": int((copy & ~identical).sum()),
            f"same_group{suffix}": int((group & (table["group"][held] != "")).sum()),
        }

    return {"val": overlap(val, train), "test": overlap(test, train | drawn) | overlap(test, val & ~drawn, "_val")}


def _check_shares(settings: DatasetSettings) -> None:
    if not (0 < settings.test_share < 1 and 0 <= settings.val_share < 1):
        raise UserError("dataset.test_share and dataset.val_share are shares below 1; only val_share may be 0.")
    if settings.fold is not None and not (settings.folds >= 2 and 0 <= settings.fold < settings.folds):
        raise UserError(f"dataset.fold runs from 0 to dataset.folds - 1, with at least 2 folds ({settings.folds}).")


def _stretch(rows: pd.DataFrame, low: float, high: float, keep_rare: bool, may_be_empty: bool) -> np.ndarray:
    """Whether each row's unit lies between the shares `low` and `high` of its rank's order."""
    rows = rows.assign(alone=rows.groupby("rank")["unit"].transform("nunique") == 1)
    units = rows.groupby("unit").agg(
        images=("rank", "size"), rank=("rank", "median"), order=("order", "min"), alone=("alone", "any")
    )
    units = units.assign(rank=units["rank"].round()).sort_values(["rank", "order"])
    sizes, by_rank = units["images"], units.groupby("rank")["images"]
    # Each rank rounds at another point, so that ranks with few images do not all round one way.
    rounding = (0.5 + units["rank"] * _GOLDEN_RATIO) % 1
    place = (by_rank.cumsum() - rounding * sizes) / by_rank.transform("sum")
    # The only example of a rank belongs in training, unless such examples are common enough to skew the split.
    reserved = units["alone"] & (keep_rare and sizes[units["alone"]].sum() <= 0.2 * len(rows))
    chosen = (low <= place) & (place < high) & ~reserved
    if not (chosen.any() or may_be_empty):
        chosen.loc[((place - (low + high) / 2).abs() + reserved).idxmin()] = True
    return chosen.reindex(rows["unit"]).to_numpy()
