"""Dealing images to train, val and test: by rank, with groups and identical images kept together."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from coral_lightning.data.cache import path_digests
from coral_lightning.errors import UserError
from coral_lightning.settings import DatasetSettings

SIDES = ("train", "val", "test")


def assign_splits(table: pd.DataFrame, settings: DatasetSettings) -> np.ndarray:
    """The side of each row, from its `path`, `rank`, `group`, `digest` and any `split` already given.

    Neither the order of the rows nor the training seed plays a part.
    """
    _check_shares(settings)
    sides = table["split"].to_numpy(object, copy=True)
    if (sides == "").all():
        sides[:] = "train"
    elif settings.fold is not None:
        raise UserError("dataset.fold makes its own split, but this dataset already has one. Use one of the two.")
    elif not (sides == "train").any():
        raise UserError("The given split has no training images. Mark some as train.")
    if not settings.val_share:
        sides[sides == "val"] = "train"

    rows = pd.DataFrame(
        {"unit": _units(table), "rank": table["rank"].to_numpy(), "lot": path_digests(table["path"].tolist())}
    )
    if settings.fold is not None:
        sides[_deal(rows, [1 / settings.folds] * settings.folds) == settings.fold] = "test"
    for side, share in (("test", settings.test_share), ("val", settings.val_share)):
        if share and not (sides == side).any():
            training = np.flatnonzero(sides == "train")
            sides[training[_deal(rows.iloc[training], [1 - share, share], keep_rare=True) == 1]] = side
    return sides


def count_leaks(table: pd.DataFrame) -> dict[str, Any]:
    """Held-out images whose pixels or group also occur on an earlier side.

    For the test images, a validation split that was drawn from the given training list counts as training.
    """
    train, val, test = (table["split"] == side for side in SIDES)
    drawn = val & (table["given_split"] == "train")

    def overlap(held: pd.Series, seen: pd.Series, suffix: str = "") -> dict[str, int]:
        digests, groups = table["digest"], table["group"]
        return {
            f"identical{suffix}": int(digests[held].isin(digests[seen]).sum()),
            f"same_group{suffix}": int(groups[held & (groups != "")].isin(groups[seen]).sum()),
        }

    return {"val": overlap(val, train), "test": overlap(test, train | drawn) | overlap(test, val & ~drawn, "_val")}


def _check_shares(settings: DatasetSettings) -> None:
    if not (0 < settings.test_share < 1 and 0 <= settings.val_share < 1):
        raise UserError("dataset.test_share and dataset.val_share are shares below 1; only val_share may be 0.")
    if settings.fold is not None and not (settings.folds >= 2 and 0 <= settings.fold < settings.folds):
        raise UserError(f"dataset.fold runs from 0 to dataset.folds - 1, with at least 2 folds ({settings.folds}).")


def _units(table: pd.DataFrame) -> np.ndarray:
    """One number for all rows that are linked, however indirectly, by a group or by identical pixels."""
    images, distinct_images = pd.factorize(table["digest"])
    grouped = (table["group"] != "").to_numpy()
    groups, distinct_groups = pd.factorize(table["group"][grouped])
    nodes = len(distinct_images) + len(distinct_groups)
    links = coo_array((np.ones(len(groups)), (images[grouped], groups + len(distinct_images))), (nodes, nodes))
    return connected_components(links, directed=False)[1][images]


def _deal(rows: pd.DataFrame, shares: list[float], keep_rare: bool = False) -> np.ndarray:
    """Walk the units from the lowest rank up, giving each to the part that is farthest behind its share."""
    rows = rows.assign(alone=rows.groupby("rank")["unit"].transform("nunique") == 1)
    units = rows.groupby("unit").agg(
        images=("rank", "size"), rank=("rank", "mean"), lot=("lot", "min"), alone=("alone", "any")
    )
    if len(units) < len(shares):
        raise UserError(
            "There are too few distinct images or groups to fill training, validation and test. "
            "Add images, or check dataset.group_column."
        )
    units = units.assign(rank=units["rank"].round()).sort_values(["rank", "lot"])
    sizes = units["images"].to_numpy()
    # The only example of a rank belongs in training, unless such examples are common enough to skew the split.
    reserved = units["alone"].to_numpy() & (keep_rare and sizes[units["alone"]].sum() <= 0.2 * len(rows))

    behind = [0.0] * len(shares)
    dealt = []
    for size, is_reserved in zip(sizes.tolist(), reserved.tolist(), strict=True):
        behind = [owed + share * size for owed, share in zip(behind, shares, strict=True)]
        part = 0 if is_reserved else behind.index(max(behind))
        behind[part] -= size
        dealt.append(part)

    parts = np.array(dealt)
    for empty in sorted(set(range(len(shares))) - set(dealt)):
        spare = np.flatnonzero(parts == np.bincount(parts).argmax())
        parts[spare[np.lexsort((sizes[spare], reserved[spare]))[0]]] = empty
    return pd.Series(parts, units.index).reindex(rows["unit"]).to_numpy()
