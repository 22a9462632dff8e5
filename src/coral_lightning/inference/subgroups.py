"""The columns by which the metrics are broken down."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from coral_lightning.data.dataset import Dataset
from coral_lightning.data.read.tables import parse_number
from coral_lightning.data.split.keys import is_id_column
from coral_lightning.errors import require_choice

_MOST_VALUES = 20  # a column with more is cut into bins if it holds numbers, and is otherwise used only if asked for
_BINS = 4
_COUNTER = re.compile(r"\b(id|no|nr|number|index|row|unnamed)\b|id$|^\d*$", re.IGNORECASE)


def subgroups(dataset: Dataset, rows: np.ndarray, by: Sequence[str] | None) -> dict[str, np.ndarray]:
    """The subgroup of each of these images or cases, for the columns in `by` or else for those with few values."""
    columns = {
        name: pd.Series(column[rows], dtype=object)
        for name, column in dataset.attributes.items()
        if (column == column[dataset.cases]).all()  # a case has no one view, for example
    }
    if by is None:
        # Ids must not reach a report unasked, and a split column that the run ignored would mislead beside its own.
        hidden = [name for name in columns if is_id_column(name) or repr(name) in dataset.subjects.key.description]
        chosen = {name: cells for name, cells in columns.items() if name not in [*hidden, "split", "case"]}
        chosen = {name: cells if _counts_rows(name, cells) else _binned(cells) for name, cells in chosen.items()}
        chosen = {
            name: cells for name, cells in chosen.items() if 1 < cells.nunique() <= min(_MOST_VALUES, len(rows) // 2)
        }
    else:
        known = {"group": pd.Series(dataset.groups[rows])} | {name.casefold(): cells for name, cells in columns.items()}
        for name in by:
            require_choice("by", name.casefold(), list(known))
        chosen = {name: known[name.casefold()] for name in by}
        chosen = {
            name: cells if is_id_column(name) or _counts_rows(name, cells) else _binned(cells)
            for name, cells in chosen.items()
        }
    # "Male" and "male" are one value, under the spelling that comes first.
    merged = {name: cells.groupby(cells.str.casefold()).transform("first") for name, cells in chosen.items()}
    return {name: cells.replace("", "unknown").to_numpy(object) for name, cells in merged.items()}


def _counts_rows(name: str, cells: pd.Series) -> bool:
    """Whether a column's numbers are names, and not measurements."""
    return (
        name == "group"
        or bool(_COUNTER.search(name.replace("_", " ")))
        or bool(cells.is_unique and cells.str.isdigit().all())
    )


def _binned(cells: pd.Series) -> pd.Series:
    """Many numbers become ranges of about equal size, such as "21 to 34". Other columns stay as they are."""
    numbers = cells.map({text: parse_number(text) for text in cells.unique()}).astype(float)
    is_blank = cells.str.lower().isin(["", "na", "nan", "n/a"])
    if numbers.nunique() <= _MOST_VALUES or numbers[~is_blank].isna().any():
        return cells
    bins = numbers.groupby(pd.qcut(numbers, _BINS, labels=False, duplicates="drop"))
    names = bins.transform("min").map("{:g}".format) + " to " + bins.transform("max").map("{:g}".format)
    return names.astype(object).mask(is_blank, "")
