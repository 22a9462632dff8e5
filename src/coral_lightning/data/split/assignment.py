"""Assigning images to training, validation and test, rank by rank, with subjects and copies kept together.

Images that must stay together form a unit. Each unit has a fixed position in its rank's order, and a split is a stretch
of that order. A new image therefore moves only the few units at the borders.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.sparse import coo_array

from coral_lightning.errors import UserError
from coral_lightning.settings import DatasetSettings

VAL_SHARE = 0.1  # of the images that are not for testing, unless the user gives dataset.val_share
_LARGER_VAL_SHARES = tuple(percent / 100 for percent in range(11, 26))
_LARGEST_VAL_SHARE, _FEW_IMAGES = 0.2, 14  # only a validation set of so few images may take more
_UNITS_FOR_INTERVALS = 9  # the fewest that can calibrate intervals of 90%
_GOLDEN_RATIO = 0.618033988749895
_TOLERANCE = 0.25  # how far a split's size may stray from the size asked for, as a share of that
_MOST_TRIED = 40  # units on each side, in one step of a repair


@dataclass(frozen=True)
class Rows:
    """What a split is drawn from. Each array has one entry for each image."""

    ranks: np.ndarray
    units: np.ndarray
    order: np.ndarray  # a digest of the subject's name or the path, which does not depend on the other images

    def __getitem__(self, chosen: np.ndarray) -> "Rows":
        return Rows(self.ranks[chosen], self.units[chosen], self.order[chosen])


def assign_splits(rows: Rows, given: np.ndarray, seen: np.ndarray, settings: DatasetSettings) -> np.ndarray:
    """Return "train", "val" or "test" for each image. Neither the order of the rows nor the seed plays a part.

    Args:
        rows: The images.
        given: The split that the data brings for each image, or "". What it lacks is drawn from its training images.
        seen: The split in which a parent model met each image, or "". What it learned from is never tested on.
        settings: The shares, and the fold.
    """
    _check_shares(settings)
    splits = given.astype(object)
    if np.isin(splits, ["", "train"]).all():
        splits[:] = "train"
    elif settings.fold is not None:
        raise UserError("dataset.fold makes its own split, but this dataset already has one. Add dataset.resplit=true.")
    elif not (splits == "train").any():
        raise UserError("The given split has no training images. Mark some as train, or add dataset.resplit=true.")
    draws_test, draws_val = not (splits == "test").any(), not (splits == "val").any()
    if settings.val_share == 0:
        splits[splits == "val"] = "train"
    trained, validated, tested = (np.isin(rows.units, rows.units[seen == name]) for name in ("train", "val", "test"))
    is_new = ~(trained | validated)
    splits[~is_new & (splits == "test")] = "train"

    if settings.fold is not None and is_new.any():
        splits[np.flatnonzero(is_new)[_Units(rows[is_new]).folds(settings.folds) == settings.fold]] = "test"
    elif draws_test:
        splits[tested & is_new & (splits == "train")] = "test"
        splits[_draw(rows, splits, is_new, "test", 0, settings.test_share)] = "test"
    if not (splits == "test").any():
        raise UserError(
            "The parent model has seen every image or its subject, so none is left to test on. Add new ones."
        )
    if settings.val_share != 0 and draws_val:
        splits[validated & ~trained & (splits == "train")] = "val"
        splits[_draw_validation(rows, splits, is_new, settings)] = "val"
    return splits


def effective_count(units: np.ndarray) -> float:
    """How many units of equal size these images are worth. One large unit among small ones counts for most.

    >>> effective_count(np.array([0, 0, 1, 1])), effective_count(np.array([0, 0, 0, 1]))
    (2.0, 1.6)
    """
    return float(len(units) ** 2 / max(1, (np.unique(units, return_counts=True)[1] ** 2).sum()))


def _check_shares(settings: DatasetSettings) -> None:
    if not (0 < settings.test_share < 1 and 0 <= (settings.val_share or 0) < 1):
        raise UserError("dataset.test_share and dataset.val_share are shares below 1, and only val_share may be 0.")
    if settings.fold is not None and not (settings.folds >= 2 and 0 <= settings.fold < settings.folds):
        raise UserError(f"dataset.fold runs from 0 to dataset.folds - 1, with at least 2 folds ({settings.folds}).")


def _draw_validation(rows: Rows, splits: np.ndarray, is_new: np.ndarray, settings: DatasetSettings) -> np.ndarray:
    """By default a small set gets a larger share, if that is enough for it to have prediction intervals."""

    def draw(share: float) -> np.ndarray:
        # Each fold validates on other images, next to its test images, so that their luck averages out too.
        end = 1 if settings.fold is None else max(share, settings.fold / (settings.folds - 1))
        return _draw(rows, splits, is_new, "val", end - share, end)

    if settings.val_share:
        return draw(settings.val_share)
    usual = draw(VAL_SHARE)
    for share in (VAL_SHARE, *_LARGER_VAL_SHARES):
        drawn = usual if share == VAL_SHARE else draw(share)
        if share > _LARGEST_VAL_SHARE and drawn.sum() > _FEW_IMAGES:
            break
        if effective_count(rows.units[drawn | (splits == "val")]) >= _UNITS_FOR_INTERVALS:
            return drawn
    return usual


def _draw(rows: Rows, splits: np.ndarray, is_new: np.ndarray, split: str, low: float, high: float) -> np.ndarray:
    """Which of the training images move to `split`: those between the shares `low` and `high` of their rank's order."""
    is_free, moves = (splits == "train") & is_new, np.zeros(len(splits), dtype=bool)
    if is_free.any():
        units = _Units(rows[is_free])
        has_ranks = (
            np.isin(units.ranks, rows.ranks[part]) for part in ((splits == "train") & ~is_new, splits == split)
        )
        is_trained_anyway, is_there_anyway = has_ranks
        chosen = units.stretch(low, high, may_be_empty=(splits == split).any())
        chosen = units.repaired(chosen, high - low, ~is_trained_anyway, ~is_there_anyway & (split == "test"))
        moves[is_free] = chosen[units.of_image]
    return moves


class _Units:
    """The units of some images, in the order of their median rank and then of their digest."""

    def __init__(self, rows: Rows) -> None:
        images = pd.DataFrame(vars(rows)).groupby("units")
        table = images.agg(size=("ranks", "size"), rank=("ranks", "median"), order=("order", "min"))
        table = table.assign(rank=table["rank"].round()).sort_values(["rank", "order"])
        self.of_image, self.sizes = table.index.get_indexer(pd.Index(rows.units)), table["size"].to_numpy()
        self.ranks, columns = np.unique(rows.ranks, return_inverse=True)
        self.counts = coo_array((np.ones(len(columns)), (self.of_image, columns))).tocsr()  # (units, ranks)
        # Each rank rounds at another point, so that ranks with few images do not all round the same way.
        rounding, by_rank = (0.5 + table["rank"] * _GOLDEN_RATIO) % 1, table.groupby("rank")["size"]
        self.positions = ((by_rank.cumsum() - rounding * table["size"]) / by_rank.transform("sum")).to_numpy()

    def stretch(self, low: float, high: float, may_be_empty: bool) -> np.ndarray:
        # The only unit with some rank belongs in training, unless such units are common enough to skew the split.
        is_only = self.counts @ ((self.counts > 0).sum(0) == 1) > 0
        is_reserved = is_only & (self.sizes[is_only].sum() <= 0.2 * self.sizes.sum())
        chosen = (low <= self.positions) & (self.positions < high) & ~is_reserved
        if not (chosen.any() or may_be_empty):
            chosen[(np.abs(self.positions - (low + high) / 2) + is_reserved).argmin()] = True
        return chosen

    def folds(self, count: int) -> np.ndarray:
        """The fold of each image."""
        if len(self.sizes) < count:
            raise UserError(f"{len(self.sizes)} subjects cannot fill dataset.folds={count}. Use fewer folds.")
        folds = np.searchsorted(np.arange(1, count) / count, self.positions, side="right")
        if np.abs(np.bincount(folds, self.sizes, count) * count / self.sizes.sum() - 1).max() > 2 * _TOLERANCE:
            loads = np.zeros(count)  # with few large units, each goes to the fold that is smallest so far
            for unit in np.argsort(-self.sizes, kind="stable"):
                folds[unit] = loads.argmin()
                loads[folds[unit]] += self.sizes[unit]
        return folds[self.of_image]

    def repaired(self, chosen: np.ndarray, share: float, must_stay: np.ndarray, must_come: np.ndarray) -> np.ndarray:
        """Move or swap units while that brings a missing rank into a split, or the split's size nearer to `share`.

        `must_stay` marks the ranks that training needs from these units, and `must_come` those that the split needs.
        """
        totals = self.counts.sum(0)
        must_come = must_come & ((self.counts > 0).sum(0) > must_stay)
        worth = 0.1 + 30 * totals / totals.sum()  # a rank with a tenth of the images outweighs a size 30% further off

        def cost(counts: np.ndarray) -> np.ndarray:
            sizes = counts.sum(-1)
            excess = (np.abs(sizes / (share * totals.sum()) - 1) - _TOLERANCE).clip(min=0)
            missing = ((counts == totals) & must_stay) @ (1 + 3 * worth) + ((counts == 0) & must_come) @ worth
            return missing + 10 * excess + 1e6 * ((sizes == 0) & chosen.any())

        chosen = chosen.copy()
        while (current := cost(counts := chosen @ self.counts)) > 0:
            is_amiss = ((counts == totals) & must_stay) | ((counts == 0) & must_come)
            # The units with a missing rank come first. Among the others, those at the border move most readily.
            distance = np.abs(self.positions - self.positions[chosen].mean()) if chosen.any() else self.positions
            by_promise = np.lexsort((distance, self.counts @ is_amiss == 0))
            leaving, joining = (by_promise[side[by_promise]][:_MOST_TRIED] for side in (chosen, ~chosen))
            # Row 0 of each is no move, so that single moves are tried as well as swaps, and win a tie.
            lost, gained = (np.pad(self.counts[side].toarray(), ((1, 0), (0, 0))) for side in (leaving, joining))
            costs = cost(counts - lost[:, None] + gained)
            costs[1:, 1:] += 1e-6
            out, into = np.unravel_index(costs.argmin(), costs.shape)
            if costs[out, into] >= current - 1e-9:
                break
            chosen[leaving[out - 1 : out] if out else []] = False
            chosen[joining[into - 1 : into] if into else []] = True
        return chosen
