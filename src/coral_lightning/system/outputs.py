"""Keeps commands from destroying files: an earlier output is replaced only if nobody has changed it.

A database in the user's state folder holds one digest for each file that a command has written. The digest covers the
command's name, the file's location and its content. A file whose digest is not there is treated as the user's own, so
losing the database can cause a refusal but never a loss.
"""

import hashlib
import os
import secrets
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from coral_lightning.errors import UserError
from coral_lightning.system.files import replacing
from coral_lightning.system.folders import state_folder
from coral_lightning.system.progress import say

_MOST_RECORDS = 1_000_000
_SIGNS_OF_A_RUN = ("config.yaml", "splits.csv")
_FILES_OF_A_RUN = (*_SIGNS_OF_A_RUN, "predictions.csv", "metrics.json", "report.html", "best.ckpt", "last.ckpt")


class OutputGuard:
    """Checks a command's output files before the work starts, and again when each one is written.

        guard = OutputGuard("predict", [table], inputs, overwrite)
        with guard.writing(table) as file:
            write_csv(file, columns, rows)

    Args:
        command: The command's name. One command does not replace the output of another.
        targets: The files that the command will write.
        inputs: The files and run directories that it reads. They are never replaced. Empty entries are ignored.
        overwrite: Whether to replace the targets as they are now, whoever wrote them.
    """

    def __init__(self, command: str, targets: Iterable[Path], inputs: Iterable[object], overwrite: bool) -> None:
        self._command = command
        sources = [path for item in inputs if item and (path := Path(str(item)).expanduser()).exists()]
        self._at_start = {target: self._check(target, sources, overwrite) for target in targets}

    @contextmanager
    def writing(self, target: Path) -> Iterator[Path]:
        """Yield a temporary file to write to, which becomes `target` if the block succeeds."""
        with replacing(target) as partial:
            yield partial
            _record(self._digest(target, partial))
            present = self._digest(target, target)
            if present not in (None, self._at_start[target]) and not _is_recorded(present):
                spare = partial.replace(target.with_stem(f"{target.stem}.new-{secrets.token_hex(3)}"))
                raise UserError(f"{target} was changed while this command ran, so it was kept. The new one is {spare}.")

    def remove_stale(self, file: Path) -> None:
        """Delete an earlier output that this run does not produce, unless somebody has changed it."""
        if _is_recorded(self._digest(file, file)):
            file.unlink(missing_ok=True)
        elif file.exists():
            say(f"{file} is not a result of this run. It was kept, because it may hold your changes.")

    def _check(self, target: Path, sources: list[Path], overwrite: bool) -> bytes | None:
        is_in_a_run = target.name in _FILES_OF_A_RUN and all(target.with_name(n).exists() for n in _SIGNS_OF_A_RUN)
        affected = [target] * target.exists() + [target.parent] * is_in_a_run
        if any(path.samefile(source) for path in affected for source in sources):
            raise UserError(f"{target} is an input, which would be lost. Choose another output.")
        if target.is_dir():
            raise UserError(f"{target} is a folder, so no file can be written there. Choose another output.")
        present = self._digest(target, target)
        if not overwrite and (is_in_a_run or (present is not None and not _is_recorded(present))):
            reason = "belongs to a run" if is_in_a_run else "was edited, or is not on record as this command's output"
            raise UserError(f"{target} {reason}, and would be lost. Choose another output, or add overwrite=true.")
        return present

    def _digest(self, target: Path, content: Path) -> bytes | None:
        """Return None if there is nothing to lose: no file, or an empty one such as mktemp makes."""
        if not content.exists() or not content.stat().st_size:
            return None
        with content.open("rb") as stream:
            location = os.fsencode(f"{self._command} {target.parent.resolve() / target.name}")
            return hashlib.sha256(location + hashlib.file_digest(stream, "sha256").digest()).digest()[:8]


def _is_recorded(value: bytes | None) -> bool:
    with suppress(OSError, sqlite3.Error), _database() as database:
        return database.execute("SELECT 1 FROM written WHERE digest = ?", [value]).fetchone() is not None
    return False


def _record(value: bytes | None) -> None:
    """A command must also work in a read-only home folder, so a failure is ignored. The next run then refuses."""
    with suppress(OSError, sqlite3.Error), _database() as database:
        newest = database.execute("REPLACE INTO written VALUES (?)", [value]).lastrowid
        database.execute("DELETE FROM written WHERE rowid <= ? - ?", [newest, _MOST_RECORDS])


@contextmanager
def _database() -> Iterator[sqlite3.Connection]:
    file = state_folder() / "outputs.sqlite"
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(file, timeout=30)) as database, database:
            database.execute("PRAGMA synchronous = OFF")  # Waiting for the disk would slow down every heat map.
            database.execute("CREATE TABLE IF NOT EXISTS written (digest UNIQUE)")
            yield database
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            file.unlink()  # The next write starts a new record.
        raise
