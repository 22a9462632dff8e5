"""The one guard on what commands write: never an input, and nothing but their own earlier output unless told."""

import mmap
import re
from collections.abc import Iterable
from pathlib import Path

from coral_lightning.errors import UserError

HEATMAP_MARK = "coral_lightning heat map"
_ADDED_COLUMN = r'face|left|top|right|bottom|unfamiliar|expected_error|p_[^,\n]*|"p_[^"]*"'
_PAGE = r"<!doctype html>.{0,999}#1d2733.{0,3000}<h1>"
# What marks each kind of output. A table of predictions to which someone has added a column is no longer ours.
_MARKS = {
    "predict": rf"path,prediction,lower,upper,error(,({_ADDED_COLUMN}))*\n",
    "evaluate": rf'path,label,prediction,lower,upper,deviation,|\{{\s+"test": \{{|{_PAGE}(?!Comparison of runs)',
    "report": rf"name(,dataset,backbone,head,|\n)|path,label,prediction,(surprise|[^\n]*,fold)\b"
    rf"|## (Test|Runs) |{_PAGE}Comparison of runs",
    "export": r'.*"layout": "uint8 RGB, ',
    "heatmaps": rf".{{0,100}}{HEATMAP_MARK}",
}
_RUN_FILES = ("config.yaml", "splits.csv")


def guard_outputs(kind: str, targets: Iterable[Path], inputs: Iterable[object], overwrite: bool) -> None:
    """`inputs` are the files and the run directories that the command reads. Blanks among them are passed over."""
    sources = [path for item in inputs if item and (path := Path(str(item)).expanduser()).exists()]
    for target in filter(Path.exists, targets):
        is_ours = not target.is_dir() and _has_mark(kind, target)
        is_in_a_run = kind in ("evaluate", "report") and all((target.parent / name).exists() for name in _RUN_FILES)
        is_part_of_model = target.name in (*_RUN_FILES, "predictions.csv", "metrics.json", "report.html", "best.ckpt")
        if any(target.samefile(path) or (is_part_of_model and target.parent.samefile(path)) for path in sources):
            raise UserError(f"{target} is an input, which would be lost. Choose another output.")
        if not overwrite and (is_in_a_run or not is_ours):
            raise UserError(
                f"{target} is not an earlier output of this command, and would be lost. "
                "Choose another output, or add overwrite=true."
            )


def _has_mark(kind: str, file: Path) -> bool:
    if not file.stat().st_size:
        return True  # nothing to lose, as in a file that mktemp made
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return kind in _MARKS and re.match(_MARKS[kind].encode(), content, re.DOTALL) is not None
