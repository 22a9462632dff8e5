"""What every reader returns, and the steps that they share."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from tarfile import is_tarfile
from zipfile import is_zipfile

import pandas as pd

from coral_lightning.data.read.listing import name_key
from coral_lightning.data.read.names import compile_pattern, compile_regex, split_mentioned, split_named
from coral_lightning.errors import UserError, listing
from coral_lightning.settings import DatasetSettings

ATTRIBUTE = "by:"  # starts the name of a column that metrics can be broken down by


@dataclass
class Source:
    """What a reader returns: a table with a row for each image.

    Args:
        root: The folder that the paths start from.
        table: It has the columns `path` and `label`, and may have `group` (the subject) and `split`.
        ranks: The scale, if it should hold even where the data has gaps.
        notes: Sentences to show to the user.

    Example:
        >>> Source("photos", pd.DataFrame({"path": ["a.png", "b.png"], "label": [0, 2]})).table["label"].tolist()
        [0, 2]
    """

    root: Path
    table: pd.DataFrame
    ranks: list[int] | None = None
    notes: list[str] = field(default_factory=list)
    names_show_subjects: bool = True  # false where the reader knows what each part of a path means
    group_key: str = "the dataset's own ids"  # says where the column `group` comes from
    excluded: dict[str, int] = field(default_factory=dict)  # images left out, by label
    # For each target, a row for each rating, with its `path`, `row`, `label`, `rater` and `weight`. These stand in for
    # the column `label`. Anonymous votes have the rater "".
    ratings: dict[str, pd.DataFrame] | None = None

    def __post_init__(self) -> None:
        self.root = Path(self.root)
        self.table = self.table.assign(**{name: "" for name in ("group", "split") if name not in self.table})

    def labels(self) -> dict[str, pd.DataFrame]:
        """For each target, the rows that label the images of `table`. A single target has the name ""."""
        if self.ratings is None:
            return {"": self.table}
        return {name: rows[rows["path"].isin(self.table["path"])] for name, rows in self.ratings.items()}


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


def path_pattern(settings: DatasetSettings) -> tuple[str, re.Pattern[str]]:
    """The key that reads fields from the paths, and its expression. With neither key, it is "" and reads nothing."""
    if settings.pattern and settings.regex:
        raise UserError("Give either dataset.pattern or dataset.regex, not both.")
    if settings.regex:
        return "dataset.regex", compile_regex(settings.regex)
    return ("dataset.pattern", compile_pattern(settings.pattern)) if settings.pattern else ("", re.compile(""))


def with_path_fields(table: pd.DataFrame, settings: DatasetSettings, notes: list[str]) -> pd.DataFrame:
    """The rows whose path fits `dataset.pattern` or `dataset.regex`, with its fields as columns."""
    key, compiled = path_pattern(settings)
    if not key:
        return table
    matches = list(map(compiled.search, table["path"].tolist()))
    if unfit := [path for path, match in zip(table["path"], matches, strict=True) if not match]:
        if len(unfit) == len(table):
            wanted = "be found in a path" if settings.regex else "fit the end of a path"
            given = settings.regex or settings.pattern
            raise UserError(f"{key}={given} must {wanted}, but matches none:\n{listing(unfit, 5)}")
        notes.append(f"Left out {len(unfit):,} files that do not match {key}:\n{listing(unfit, most=5)}")
    first = next(filter(None, matches))
    notes.append(f"{key} reads {first.string} as {first.groupdict()}.")
    table = table[list(map(bool, matches))].copy()
    for name in compiled.groupindex:
        values = [(match[name] or "").strip() for match in matches if match]
        table[name] = pd.Series(values, table.index, dtype=object)
    if "split" in compiled.groupindex:
        table["split"] = split_names(table["split"], table["path"], "the paths", "dataset.ignore leaves folders out.")
    return table


def require_folder(root: Path, wanted: str) -> None:
    """Refuse a `dataset.root` that is no folder. `wanted` describes the right one."""
    if root.is_file():
        advice = "Unpack it, and set" if is_zipfile(root) or is_tarfile(root) else "For a table, use dataset.file. Set"
        raise UserError(f"{root} is a file, not a folder. {advice} dataset.root to the folder that {wanted}.")
    if not root.is_dir():
        raise UserError(f"There is no folder {root}. Set dataset.root to the folder that {wanted}.")
