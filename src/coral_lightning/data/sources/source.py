"""What every reader returns."""

from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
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

    def __post_init__(self) -> None:
        self.table = self.table.assign(**{name: "" for name in ("group", "split") if name not in self.table})
