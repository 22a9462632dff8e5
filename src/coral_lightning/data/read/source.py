"""What every reader returns, and the steps that they share."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path

import pandas as pd

from coral_lightning.data.read.listing import name_key
from coral_lightning.data.read.names import compile_pattern, split_mentioned, split_named
from coral_lightning.errors import UserError, listing

ATTRIBUTE = "by:"  # prefix of the columns that metrics can be broken down by


@dataclass
class Source:
    """`table` has the text columns `path` (relative to `root`, or absolute) and `label`.

    It may add `group`, `split`, `row` (the place in the user's file) and attribute columns.
    """

    root: Path
    table: pd.DataFrame
    ranks: list[int] | None = None  # a scale that holds even where the data has gaps
    notes: list[str] = field(default_factory=list)
    names_show_subjects: bool = True  # false where the reader knows what each part of a path means
    excluded: dict[str, int] = field(default_factory=dict)  # images left out, by label

    def __post_init__(self) -> None:
        self.root = Path(self.root)
        self.table = self.table.assign(**{name: "" for name in ("group", "split") if name not in self.table})


def text_frame(**columns: Sequence[object]) -> pd.DataFrame:
    """pandas' own string type cannot hold the file names that are not valid Unicode."""
    return pd.DataFrame(columns, dtype=object)


def folder_names(paths: pd.Series) -> pd.DataFrame:
    """One column for each depth, with None where a path has no folder that deep."""
    levels = zip_longest(*([name.strip() for name in path.split("/")[:-1]] for path in paths))
    return pd.DataFrame(dict(enumerate(levels)), paths.index, dtype=object)


def group_key(text: str) -> str:
    """Equal for two spellings of one group. Exports write a column of whole numbers with gaps as 7.0."""
    text = name_key(" ".join(text.split()))
    return text[:-2] if text.endswith(".0") and text[:-2].isdigit() else text


def split_names(texts: pd.Series, places: Iterable[object], where: object, remedy: str) -> pd.Series:
    splits = texts.map({text: split_named(text) or split_mentioned(text) for text in texts.unique()})
    if (splits == "").any():
        wrong = [f"{place}: {text!r}" for place, text, split in zip(places, texts, splits, strict=True) if not split]
        raise UserError(f"In {where}, a split must be train, val or test:\n{listing(wrong, most=10)}\n{remedy}")
    return splits


def with_pattern_fields(table: pd.DataFrame, pattern: str, notes: list[str]) -> pd.DataFrame:
    """The rows whose path fits `dataset.pattern`, with its fields as columns."""
    compiled: re.Pattern[str] = compile_pattern(pattern)
    matches = list(map(compiled.search, table["path"].tolist()))
    if unfit := [path for path, match in zip(table["path"], matches, strict=True) if not match]:
        if len(unfit) == len(table):
            raise UserError(
                f"dataset.pattern={pattern} must fit the end of a path, but fits none:\n{listing(unfit, 5)}"
            )
        notes.append(f"Left out {len(unfit):,} files that do not match dataset.pattern:\n{listing(unfit, most=5)}")
    first = next(filter(None, matches))
    notes.append(f"dataset.pattern reads {first.string} as {first.groupdict()}.")
    table = table[list(map(bool, matches))].copy()
    for name in compiled.groupindex:
        table[name] = pd.Series([match[name].strip() for match in matches if match], table.index, dtype=object)
    if "split" in compiled.groupindex:
        table["split"] = split_names(table["split"], table["path"], "the paths", "dataset.ignore leaves folders out.")
    return table
