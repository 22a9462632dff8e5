"""Writes files atomically, and writes CSV cells so that a spreadsheet does not run them as formulas."""

import csv
import os
import re
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from filelock import FileLock

from coral_lightning.errors import UserError

if TYPE_CHECKING:
    import pandas as pd

Writing = Callable[[Path], AbstractContextManager[Path]]  # `replacing`, or the `writing` of an OutputGuard

_PARTIAL = ".coral-*.partial"
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_SIGNED_NUMBER = re.compile(r"[+-]\d+(\.\d+)?")


@contextmanager
def replacing(target: Path, private: bool = False) -> Iterator[Path]:
    """Yield a temporary file beside `target` to write to. It becomes `target` only if the block succeeds."""
    if target.match(_PARTIAL):  # The caller is already inside `replacing`.
        yield target
        return
    partial = target.with_name(_PARTIAL.replace("*", secrets.token_hex(8)))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        _remove_partials_once(target.parent.absolute())
        with _owning(partial):
            partial.touch(0o600 if private else 0o666)
            yield partial
            with partial.open("rb+") as written:
                os.fsync(written.fileno())
            partial.replace(target)
    except OSError as error:
        raise UserError(
            f"Cannot write {target}: {error.strerror or error}. Free some space or choose a writable folder."
        ) from error


def remove_partials(folder: Path) -> None:
    """Delete the temporary files of writers that were killed. A live writer holds a lock, so its file is kept."""
    for lock in folder.glob(f"{_PARTIAL}.lock"):
        partial = lock.with_suffix("")
        with suppress(OSError):
            # A new lock file with nothing beside it may belong to a writer that is about to lock it.
            if partial.exists() or time.time() - lock.stat().st_mtime > 3600:
                with _owning(partial):
                    pass


_remove_partials_once = cache(remove_partials)  # Listing a folder for each of its 20,000 new files would be slow.


@contextmanager
def _owning(partial: Path) -> Iterator[None]:
    """Lock a temporary file, and delete it at the end. The system releases the lock when its process dies."""
    lock = FileLock(f"{partial}.lock", timeout=0)
    lock.acquire()
    try:
        yield
    finally:
        with suppress(OSError):
            partial.unlink()
        lock.release()
        with suppress(OSError):
            Path(lock.lock_file).unlink()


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
    guards = list(map(_guard, columns))
    print_cells(stream, [[_as_text(column, "'") for column in columns]])
    print_cells(stream, ([_as_text(cell, guard) for cell, guard in zip(row, guards, strict=True)] for row in rows))


def print_cells(stream: TextIO, rows: Iterable[Sequence[object]]) -> None:
    """Write cells as they are."""
    csv.writer(_UnixLines(stream)).writerows(rows)


def as_written(cell: object, column: str = "path") -> str:
    """Return the cell as it reads back from a file that `write_csv` wrote."""
    return str(_as_text(cell, _guard(column))).encode(errors="backslashreplace").decode()


@dataclass
class _UnixLines:
    """Told to end lines in \\n, the csv module would leave a cell that holds \\r unquoted."""

    stream: TextIO

    def write(self, line: str) -> None:
        self.stream.write(line.removesuffix("\r\n") + "\n")


def _guard(column: str) -> str:
    return (
        "./" if column == "path" or column.endswith("deciding_image") else "'"
    )  # "./=x.jpg" is inert and still opens the file


def _as_text(cell: object, guard: str) -> object:
    if isinstance(cell, bool):
        return str(cell).lower()
    if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) and not _SIGNED_NUMBER.fullmatch(cell):
        return guard + cell
    return cell
