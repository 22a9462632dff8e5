"""Finding and reading the column of a user's table that gives the split."""

import re

import pandas as pd

from coral_lightning.data.read.columns import Cells, column_key
from coral_lightning.data.read.names import split_mentioned, split_named
from coral_lightning.data.read.source import split_names
from coral_lightning.errors import UserError

_YES_OR_NO = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


def find_split_column(cells: Cells, used: set) -> int | None:
    """The column named `split`, or else one that holds the names of splits, or says whether a row is for testing."""
    for name in ("split", "partition"):
        if (named := cells.index("split", name)) is not None and cells.frame[named].any():
            return named
    found = []
    for index in set(cells.frame) - used:
        counts = cells.frame[index].value_counts()
        splits = (
            counts.groupby([split_named(text) or split_mentioned(text) for text in counts.index]).sum()
            if len(counts) <= 20
            else {}
        )
        is_flag = _flagged_split(cells, index) and set(counts.index.str.lower()) <= set(_YES_OR_NO)
        if is_flag or ("train" in splits and splits.get("", 0) < len(cells.frame) / 2 and len(splits) > 1):
            found.append(index)
    if len(found) > 1:
        names = [cells.name(index) for index in found]
        raise UserError(f"The columns {names} of {cells.file} all hold splits. Choose with dataset.split_column=NAME.")
    return found[0] if found else None


def _flagged_split(cells: Cells, index: int) -> str:
    match = re.fullmatch(
        r"(?:is ?)?(train|test)(?:ing)?(?: image| set)?|is ?(val)(?:id)?", column_key(cells.name(index))
    )
    # fastai's is_valid marks the few validation rows; elsewhere it marks the many usable ones.
    if not match or (match[2] and cells.frame[index].str.lower().map(_YES_OR_NO).eq(True).mean() >= 0.5):
        return ""
    return match[1] or match[2]


def read_splits(cells: Cells, index: int) -> pd.Series:
    """The split of each row: "train", "val" or "test"."""
    texts = cells.frame[index]
    remedy = f"Mend the column {cells.name(index)!r}, or ignore it: dataset.split_column=null"
    if flagged := _flagged_split(cells, index):
        other = "test" if flagged == "train" else "train"
        texts = texts.str.lower().replace({word: flagged if yes else other for word, yes in _YES_OR_NO.items()})
    return split_names(texts, map("row {}".format, texts.index), cells.file, remedy)
