"""Writing files so that nothing half-written passes for whole, and text stays text."""

import csv
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from coral_lightning.errors import UserError

if TYPE_CHECKING:
    import pandas as pd

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_SIGNED_NUMBER = re.compile(r"[+-]\d+(\.\d+)?")


@contextmanager
def replacing(target: Path, private: bool = False) -> Iterator[Path]:
    """Yield a path beside `target` to write to; it becomes `target` only if the block succeeds."""
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        if private:
            partial.touch(0o600)
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(target)
    except OSError as error:
        raise UserError(
            f"Cannot write {target}: {error.strerror or error}. Free some space or choose a writable folder."
        ) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def remove_partials(folder: Path) -> None:
    """Clear what killed writers left. Call it only while holding the folder's lock."""
    for partial in folder.glob(".*.partial"):
        partial.unlink(missing_ok=True)


def write_text(target: Path, text: str) -> None:
    with replacing(target) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_csv(target: Path, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with (
        replacing(target) as partial,
        partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as stream,
    ):
        print_csv(stream, columns, rows)


def write_frame_as_csv(target: Path, table: "pd.DataFrame") -> None:
    write_csv(target, list(table.columns), zip(*(table[column].tolist() for column in table), strict=True))


def print_csv(stream: TextIO, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write rows as they come. No cell can run as a formula in a spreadsheet."""
    writer = csv.writer(_UnixLines(stream))
    writer.writerow([_as_text(column, "'") for column in columns])
    guards = list(map(_guard, columns))
    writer.writerows([_as_text(cell, guard) for cell, guard in zip(row, guards, strict=True)] for row in rows)


def as_written(cell: object, column: str = "path") -> str:
    """As it reads back from a file of `write_csv`."""
    return str(_as_text(cell, _guard(column))).encode(errors="backslashreplace").decode()


@dataclass
class _UnixLines:
    """Told to end lines in \\n, the csv module would leave a cell that holds \\r unquoted."""

    stream: TextIO

    def write(self, line: str) -> None:
        self.stream.write(line.removesuffix("\r\n") + "\n")


def _guard(column: str) -> str:
    return "./" if column == "path" else "'"  # "./=x.jpg" is inert and still opens the file


def _as_text(cell: object, guard: str) -> object:
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) and not _SIGNED_NUMBER.fullmatch(cell):
        return guard + cell
    return cell
