"""The table of labels on disk. Every change is written at once, and nothing that the user put there is lost."""

import os
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from coral_lightning.data.read.columns import LABELLED_AS, Cells, indices_of
from coral_lightning.data.read.matching import PathMatcher
from coral_lightning.data.read.split_column import find_split_column
from coral_lightning.data.read.tables import read_rows
from coral_lightning.errors import UserError
from coral_lightning.system.files import as_written, print_cells, replacing


class Entry(NamedTuple):
    """What a table says of one image. An image that it does not list has only empty texts."""

    label: str = ""
    split: str = ""
    how: str = ""


class LabelTable:
    """A CSV file whose rows are found by the paths of their images from `root`."""

    def __init__(self, file: Path, root: Path, label_column: str) -> None:
        self.file, self.root, self._names = file, root, {"label": label_column, "split": "split", "how": LABELLED_AS}
        self.base = file.parent  # the folder that the written paths start from
        self._content: bytes | None = None
        self.refresh()

    def refresh(self) -> bool:
        """Read the file again if somebody has changed it, and say whether they had."""
        content = self.file.read_bytes() if self.file.exists() else b""
        if content == self._content:
            return False

        def is_header(cells: list[str]) -> bool:
            return all(len(indices_of(cells, name)) == 1 for name in ("path", self._names["label"]))

        rows = (
            [cells for _, cells in read_rows(self.file, is_header=is_header)]
            if content.strip()
            else [["path", self._names["label"]]]
        )
        if (start := next((place for place, cells in enumerate(rows) if is_header(cells)), None)) is None:
            raise UserError(
                f"{self.file} has no header with the columns path and {self._names['label']}. Mend it, or choose "
                "another output."
            )
        self._title, self.header, body = rows[:start], rows[start], rows[start + 1 :]
        self.header += [""] * (max(map(len, body), default=0) - len(self.header))
        self._places = {
            role: found[0]
            for role, name in (self._names | {"path": "path"}).items()
            if (found := indices_of(self.header, name))
        }
        self._rows = [cells + [""] * (len(self.header) - len(cells)) for cells in body]
        self._by_path, self._content = self._matched(), content
        return True

    def __contains__(self, path: str) -> bool:
        return path in self._by_path

    def __len__(self) -> int:
        return len(self._rows)

    def entries(self) -> dict[str, Entry]:
        return {path: self.get(path) for path in self._by_path}

    def get(self, path: str) -> Entry:
        cells = self._by_path.get(path)
        return Entry(*(cells[self._places[role]] if cells and role in self._places else "" for role in Entry._fields))

    def other_cells(self, path: str) -> dict[str, str]:
        """The user's own columns of an image's row."""
        cells = enumerate(self._by_path.get(path, []))
        return {self.header[place]: cell for place, cell in cells if place not in self._places.values()}

    def other_split_column(self) -> str | None:
        """The name of a column that gives the split, if it is not called `split`."""
        if "split" in self._places or not self._rows:
            return None
        index = find_split_column(Cells(self.file, self.header, pd.DataFrame(self._rows)), set(self._places.values()))
        return None if index is None else self.header[index]

    def put(self, path: str, entry: Entry, others: dict[str, str] | None = None) -> None:
        """Change or add an image's row, in memory. `others` are further cells by their columns' names."""
        if path not in self._by_path:
            self._rows.append(self._by_path.setdefault(path, [""] * len(self.header)))
            self._by_path[path][self._places["path"]] = as_written(os.path.relpath(self.root / path, self.base))
        for role, text in entry._asdict().items():
            if role not in self._places and text:
                self._places[role] = self._add_column(self._names[role])
                for cells in self._rows if role == "split" else ():  # the labels that were there are for training
                    cells[-1] = "train" * bool(cells[self._places["label"]])
            if role in self._places:
                self._by_path[path][self._places[role]] = text
        for name, text in (others or {}).items():
            self._by_path[path][self.header.index(name) if name in self.header else self._add_column(name)] = text

    def remove(self, path: str) -> None:
        cells = self._by_path.pop(path, None)
        self._rows = [other for other in self._rows if other is not cells]

    def save(self) -> None:
        """If writing fails, the next `refresh` goes back to what is on disk."""
        before, self._content = self._content or b"", None
        # Excel wrote a file that has this mark or is not UTF-8, and needs the mark to read UTF-8.
        encoding = "utf-8" if before.decode("utf-8-sig", "ignore").encode() == before else "utf-8-sig"
        with replacing(self.file) as partial:
            with partial.open("w", encoding=encoding, errors="backslashreplace", newline="") as stream:
                print_cells(stream, [*self._title, self.header, *self._rows])
            content = partial.read_bytes()
        self._content = content

    def _add_column(self, name: str) -> int:
        self.header.append(name)
        for cells in self._rows:
            cells.append("")
        return len(self.header) - 1

    def _matched(self) -> dict[str, list[str]]:
        """The paths may start from the table's folder, as `train` expects by default, or from the images' folder."""
        written = [cells[self._places["path"]] for cells in self._rows]
        matchers = [PathMatcher(base) for base in (self.file.parent, self.root)]
        matcher = max(
            matchers, key=lambda candidate: sum(bool(candidate.in_place(candidate.tidy(path))) for path in written[:50])
        )
        self.base, by_path = matcher.root, dict[str, list[str]]()
        for text, cells in zip(written, self._rows, strict=True):
            path = matcher.tidy(text)
            here = [str(matcher.root / found) for found in matcher.in_place(path)] if text else []
            found = here or ([str(self.root / found) for found in matchers[1].elsewhere(path)] if text else [])
            if len(found) == 1 and by_path.setdefault(os.path.relpath(found[0], self.root), cells) is not cells:
                raise UserError(
                    f"{self.file} lists {text} more than once. Keep one row for each image, or choose another output."
                )
        return by_path
