"""The things to predict, and how their labels follow from the rows that a reader lists."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from coral_lightning.data.read.labels import label_values, scale_from_labels, scale_from_ranks
from coral_lightning.data.read.source import Source
from coral_lightning.errors import UserError, require_choice
from coral_lightning.ordinal.ratings import Ratings
from coral_lightning.ordinal.scale import Label, Scale
from coral_lightning.settings import DatasetSettings
from coral_lightning.system.digests import digest


@dataclass(frozen=True)
class Target:
    """One thing to predict. A label is a distribution over the ranks, so that one rating and many votes are alike."""

    name: str  # "" unless `dataset.targets` names it
    scale: Scale
    distribution: csr_array  # (images, ranks); a row adds up to 1, or to 0 if the label is blank
    values: np.ndarray  # the label that is scored against, in the scale's units, or NaN; it may lie between the ranks
    ratings: Ratings | None = None  # if some image has more than one

    @cached_property
    def is_known(self) -> np.ndarray:
        return ~np.isnan(self.values)

    @cached_property
    def ranks(self) -> np.ndarray:
        """The index of the rank nearest to each value. A blank gets the index past the last rank."""
        return np.where(self.is_known, self.scale.indices(self.values), len(self.scale))

    @property
    def written_labels(self) -> list[Label | None]:
        """The labels as a table can hold them. A mean of words becomes the nearest word."""
        nearest = np.append(self.scale.values, np.nan)[self.ranks]
        return self.scale.labels_at(self.values if self.scale.is_numeric else nearest)

    @property
    def has_shares(self) -> bool:
        """Whether some image's label is spread over several ranks."""
        return bool(self.distribution.nnz > self.is_known.sum())

    @property
    def fingerprint(self) -> int:
        return digest(repr(self.scale.ranks).encode() + self.ranks.astype(np.int64).tobytes())


class _Rows(NamedTuple):
    images: np.ndarray
    values: np.ndarray
    weights: np.ndarray


def read_targets(
    source: Source, settings: DatasetSettings, scales: dict[str, Scale], for_training: bool
) -> list[Target]:
    """The targets of the source's images, in the order of its table.

    Args:
        source: The rows that a reader has listed.
        settings: The keys of the dataset.
        scales: The ranks of an existing model, by target. The others come from the settings or from the labels.
        for_training: If true, every label must be on its scale, unless it is a mean or `dataset.step` rounds it.
    """
    require_choice("dataset.consensus", settings.consensus, ["median", "majority", "mean"])
    labels, targets = source.labels(), []
    if isinstance(settings.ranks, dict):
        for name in settings.ranks:
            require_choice("a target in dataset.ranks", str(name).casefold(), [*map(str.casefold, labels)])
    for name, rows in labels.items():
        try:
            if rows.empty:
                raise UserError("No image has a label.")
            ranks = settings.ranks_of(name) or source.ranks
            scale = scales.get(name) or (scale_from_ranks(ranks) if ranks else scale_from_labels(rows, settings.step))
            may_lie_between = settings.step is not None or (settings.consensus == "mean" and source.ratings is None)
            values = label_values(rows, scale, may_lie_between or not for_training)
        except UserError as error:
            hint = "\nEach target can have its own ranks, as in 'dataset.ranks={a:[0,1,2],b:[low,high]}'."
            raise (
                UserError(f"For the target {name!r}: {error}{hint * ('.ranks' in str(error))}") if name else error
            ) from None
        is_rated = source.ratings is not None
        images = (
            pd.Index(source.table["path"]).get_indexer(pd.Index(rows["path"])) if is_rated else np.arange(len(rows))
        )
        found = _Rows(images, values, rows["weight"].to_numpy(float) if is_rated else np.ones(len(rows)))
        ratings = Ratings(*found, rows["rater"].to_numpy(object)) if is_rated else None
        shares = found.weights / np.bincount(images, found.weights)[images]
        distribution = csr_array((shares, (images, scale.indices(values))), (len(source.table), len(scale)))
        consensus = _consensus(found._replace(weights=shares), len(source.table), settings.consensus)
        has_panel = is_rated and np.bincount(images, found.weights).max() > 1.5
        targets.append(Target(name, scale, distribution, consensus, ratings if has_panel else None))
    return targets


def _consensus(rows: _Rows, count: int, rule: str) -> np.ndarray:
    """Of two middle ratings the median is the lower. Of tied ones the majority is the nearest to the median."""
    result = np.full(count, np.nan)
    if np.bincount(rows.images).max() == 1:
        result[rows.images] = rows.values
        return result
    table = pd.DataFrame(rows._asdict()).groupby(["images", "values"], as_index=False)["weights"].sum()
    if rule == "mean":
        found = (table["values"] * table["weights"]).groupby(table["images"]).sum().round(10)
    else:
        found = table[table.groupby("images")["weights"].cumsum() > 0.5 - 1e-9].groupby("images")["values"].first()
    if rule == "majority":
        table = table.assign(
            weights=-table["weights"].round(9), gap=(table["values"] - table["images"].map(found)).abs()
        )
        found = table.sort_values(["weights", "gap", "values"]).groupby("images")["values"].first()
    result[found.index] = found
    return result
