"""Finding the header of a user's table, and which column is which."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import pandas as pd

from coral_lightning.data.read.listing import has_image_extension, name_key
from coral_lightning.data.read.tables import IsHeader, Row, parse_number
from coral_lightning.errors import UserError, paste
from coral_lightning.system.parallel import chunks

_HEADER_WITHIN = 50  # rows
_DEFAULTS = {"path": "path", "label": "label"}
_USUAL_PATH_NAMES = re.compile(r"(image|img|file) ?(path|name|id|file)?|path|id code")
_USUAL_LABEL_NAMES = re.compile(r"label|grade|level|score|class|severity|diagnosis|stage|age|mos|rating|target")
LABELLED_AS = "labelled_as"  # the column that `label` adds
_TEMPLATE_FIELD = re.compile(r"\{([^{}]+)\}")


def column_key(name: object) -> str:
    return name_key(re.sub(r"[\s_]+", " ", str(name)).strip())


@dataclass
class Cells:
    """A table as text. The columns of `frame` are numbered from 0, and its index holds the file's row numbers."""

    file: Path
    header: list[str]  # empty if there is none
    frame: pd.DataFrame

    def name(self, index: int) -> str:
        return self.header[index] if self.header else str(index)

    def index(self, role: str, column: str | int | None) -> int | None:
        """Where the column that `dataset.ROLE_column` names is, if it is there."""
        if isinstance(column, int):
            if not 0 <= column < (width := self.frame.shape[1]):
                raise UserError(
                    f"dataset.{role}_column={column}, but {self.file} has columns 0 to {width - 1}; they count from 0."
                )
            return column
        indices = [] if column is None else indices_of(self.header, column)
        if len(indices) > 1:
            names = [self.header[index] for index in indices]
            raise UserError(
                f"{self.file} has several columns that fit: {names}. Give dataset.{role}_column as a number."
            )
        return indices[0] if indices else None

    def texts(self, role: str, column: str | int) -> tuple[list[str], set[int | None]]:
        """The cells of one column, or a template filled in from several, and the numbers of the columns used."""
        parts = _TEMPLATE_FIELD.split(str(column))
        if len(parts) == 1:
            index = self.index(role, column)
            return self.frame[index].tolist(), {index}
        indices = [self.index(role, int(name) if name.isdigit() else name) for name in parts[1::2]]
        template = "{}".join(text.replace("{", "{{").replace("}", "}}") for text in parts[::2])
        rows = zip(*(self.frame[index].tolist() for index in indices), strict=True)
        # A label with a part missing is empty, so that it is refused and does not become a rank of its own.
        return [template.format(*row) if all(row) or role == "path" else "" for row in rows], set(indices)


def read_cells(
    file: Path,
    read: Callable[[IsHeader], Iterator[Row]],
    wanted: dict[str, str | int],
    is_image: Callable[[str], bool],
    one_hot: list[str],
) -> tuple[Cells, dict[str, str | int]]:
    """`wanted` maps roles to the columns that must be there; columns named `one_hot` may stand in for the label's.

    It comes back with numbers in index of the default names if the table has no header and only those columns.
    """
    names = {role: names_in(column) for role, column in wanted.items()}

    def is_header(cells: list[str]) -> bool:
        def has(columns: list[str]) -> bool:
            return all(indices_of(cells, name) for name in columns)

        return all(has(columns) or (role == "label" and one_hot and has(one_hot)) for role, columns in names.items())

    is_named = any(names.values())
    rows = read(lambda cells: is_named and is_header(cells))
    top = list(islice(rows, _HEADER_WITHIN))
    start = next((index + 1 for index, (_, cells) in enumerate(top) if is_named and is_header(cells)), None)
    if start is None and is_named:
        is_bare = bool(top) and len(top[-1][1]) == len(wanted) and is_image(top[-1][1][0])
        numbered = dict(zip(wanted, range(len(wanted)), strict=True))
        if not (is_bare and wanted.items() <= _DEFAULTS.items()) or _first_data_row(file, top, numbered, is_image)[0]:
            raise _no_header(file, top, wanted, is_image)
        wanted = {**numbered}
    header, start = _first_data_row(file, top, wanted, is_image) if start is None else (top[start - 1][1], start)
    if start == len(top):
        raise UserError(f"{file} lists no images.")
    numbers = [column + 1 for role, column in wanted.items() if isinstance(column, int) and role in _DEFAULTS]
    width = len(header) or max(min(len(cells) for _, cells in top[start:]), *numbers, 1)
    return Cells(file, header, _collect(file, chain(top[start:], rows), width)), wanted


def names_in(column: str | int) -> list[str]:
    """The names of the columns that a key refers to. A number names none, and a template may name several."""
    if isinstance(column, int):
        return []
    return [name for name in _TEMPLATE_FIELD.findall(column) if not name.isdigit()] if "{" in column else [column]


def indices_of(header: list[str], name: str) -> list[int]:
    """The columns that a name fits. The name `path` also fits the usual other names for it."""
    keys, key = list(map(column_key, header)), column_key(name)
    indices = [index for index, other in enumerate(keys) if other == key]
    if indices or name != _DEFAULTS["path"]:
        return indices
    return [index for index, other in enumerate(keys) if _USUAL_PATH_NAMES.fullmatch(other)]


def _first_data_row(file: Path, top: list[Row], wanted: dict, is_image: Callable[[str], bool]) -> tuple[list[str], int]:
    """With numbered columns: the header's cells, if there is one, and the index where the data starts."""

    def cell(cells: list[str], role: str) -> str:
        column = wanted.get(role)
        column = int(_TEMPLATE_FIELD.findall(column)[-1]) if isinstance(column, str) else column
        return cells[column] if column is not None and 0 <= column < len(cells) else ""

    labels = [cell(cells, "label") for _, cells in top]
    above: list[str] = []
    for index, ((_, cells), label) in enumerate(zip(top, labels, strict=True)):
        name = cell(cells, "path")
        # A header is neither a number, unless it is pandas' 0,1, nor a word that other rows have as their label.
        is_label = (parse_number(label) is not None and cells[:2] != ["0", "1"]) or (
            label and parse_number(label) is None and labels.count(label) > 1
        )
        if name and (is_label or is_image(name)):
            return above, index
        above = cells if name and (label or "label" not in wanted) else []
    raise UserError(
        f"No row of {file} has an image and a label in the columns {list(wanted.values())}, counting from 0."
    )


def _no_header(file: Path, top: list[Row], wanted: dict, is_image: Callable[[str], bool]) -> UserError:
    widest = max((cells for _, cells in top), key=lambda cells: sum(map(bool, cells)), default=[])
    message = f"{file} has no header with the columns {list(wanted.values())}; its first full row is {widest[:12]}."
    last = top[-1][1] if top else []
    path = next((index for index, cell in enumerate(last) if has_image_extension(cell) or is_image(cell)), 0)
    others = [index for index in range(len(widest)) if index != path]
    if "label" not in wanted or not others:
        return UserError(f"{message} Name the column of paths 'path', or set dataset.path_column.")
    rows = pd.DataFrame([dict(enumerate(cells)) for _, cells in top if cells is not widest])
    if problem := one_hot_problem(widest, rows):
        return UserError(f"{message}\n{problem}")
    label = next((index for index in others if _USUAL_LABEL_NAMES.search(column_key(widest[index]))), others[0])
    has_header = not is_image(widest[path])
    keys = [
        paste(f"dataset.{role}_column", widest[index] if has_header and widest[index] else index)
        for role, index in (("path", path), ("label", label))
    ]
    return UserError(f"{message}\nName them, or give their numbers from 0. These may be the ones:\n  {' '.join(keys)}")


def one_hot_problem(header: list[str], frame: pd.DataFrame, label: int | None = None) -> str | None:
    """The advice to give if three or more neighbouring columns, the label's among them, mark one class a row."""
    sample = frame.head(1000)
    binary = [index for index in sample if sample[index].isin(["0", "1", "0.0", "1.0"]).all()]
    for start in range(len(binary)):
        for end in range(len(binary), start + 2, -1):
            indices = binary[start:end]
            if (label is None or label in indices) and (sample[indices].astype(float).sum(axis=1) == 1).all():
                if len(header) <= indices[-1]:
                    return "Its labels are one-hot columns. Add a header that names them, and give dataset.ranks."
                key = paste("dataset.ranks", [header[index] for index in indices])
                return f"Its labels are one-hot columns. Name them, reordered so that the lowest comes first:\n  {key}"
    return None


def _collect(file: Path, rows: Iterator[Row], width: int) -> pd.DataFrame:
    frames = []
    for chunk in chunks(rows, 50_000):
        for number, cells in chunk:
            if len(cells) < width:
                cells += [""] * (width - len(cells))
            elif len(cells) > width:
                if any(cells[width:]):
                    raise UserError(
                        f"{file}, row {number}, has more than {width} cells: {cells}. "
                        "Put quotes around a value that holds the separator, such as a decimal comma."
                    )
                del cells[width:]
        frames.append(pd.DataFrame([cells for _, cells in chunk], [number for number, _ in chunk], dtype=object))
    return pd.concat(frames)
