"""Images listed in a user's table."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path

import pandas as pd

from coral_lightning.data.labels import label_key
from coral_lightning.data.listing import PathMatcher, has_image_extension, name_key
from coral_lightning.data.sources.source import ATTRIBUTE, SPLIT_NAMES, Source
from coral_lightning.data.tables import Row, parse_number, read_rows
from coral_lightning.errors import UserError, listing
from coral_lightning.parallel import chunks
from coral_lightning.settings import DatasetSettings

_HEADER_WITHIN = 50  # rows
_OPTIONAL = ("group", "split")


def read_table(settings: DatasetSettings) -> Source:
    if not settings.file:
        raise UserError("dataset=table needs dataset.file=FILE, a table that lists paths and labels.")
    file = Path(settings.file)
    root = Path(settings.root) if settings.root else file.parent
    wanted = {role: getattr(settings, f"{role}_column") for role in ("path", "label", *_OPTIONAL)}
    names = {_column_key(name) for name in wanted.values() if isinstance(name, str) and name != "auto"}
    rows = read_rows(file, settings.sheet, partial(_holds, names))
    top = list(islice(rows, _HEADER_WITHIN))
    if not root.is_dir():
        raise UserError(f"There is no folder {root}. Set dataset.root to the folder that the paths start from.")
    matcher = PathMatcher(root)

    if names:
        header, start = _named_header(file, top, names)
    else:
        header, start = _first_data_row(file, top, wanted["path"], wanted["label"], matcher)
    if start == len(top):
        raise UserError(f"{file} lists no images.")
    width = len(header) or min(len(cells) for _, cells in top[start:])
    places = _column_places(file, header, width, wanted)
    table = _collect(file, chain(top[start:], rows), header, width, places)
    table["path"] = _match_paths(file, table, matcher)
    if "group" in table:
        _refuse_empty_groups(file, table, is_optional=wanted["group"] == "auto")
        table["group"] = table["group"].map({text: _group_key(text) for text in table["group"].unique()})
    if "split" in table:
        table["split"] = _read_splits(file, table)
    table, notes = _without_repeats(file, table)
    notes += [
        f"The column {header[places[role]]!r} sets the {role}s; dataset.{role}_column=null ignores it."
        for role in _OPTIONAL
        if wanted[role] == "auto" and role in places
    ]
    if header and not names:
        notes.append(f"The row {header[:6]} was read as the header.")
    return Source(root, table, notes=notes)


def _column_key(name: object) -> str:
    return name_key(re.sub(r"[\s_]+", " ", str(name)).strip())


def _holds(names: set[str], cells: list[str]) -> bool:
    return names <= set(map(_column_key, cells))


def _named_header(file: Path, top: list[Row], names: set[str]) -> tuple[list[str], int]:
    """The header's cells, and the place in `top` where the data starts."""
    for place, (_, cells) in enumerate(top):
        if _holds(names, cells):
            return cells, place + 1
    widest = max((cells for _, cells in top), key=lambda cells: sum(map(bool, cells)), default=[])
    raise UserError(
        f"{file} has no header with the columns {sorted(names)}; its first full row is {widest[:12]}. Set "
        "dataset.path_column and dataset.label_column to names, or both to numbers counted from 0."
    )


def _first_data_row(file: Path, top: list[Row], path: int, label: int, matcher: PathMatcher) -> tuple[list[str], int]:
    """With numbered columns: the header's cells, if there is one, and the place where the data starts."""
    above: list[str] = []
    for place, (_, cells) in enumerate(top):
        name, value = (cells[column] if 0 <= column < len(cells) else "" for column in (path, label))
        is_numbered = parse_number(value) is not None and cells[:2] != ["0", "1"]  # pandas' default header
        if name and (has_image_extension(name) or is_numbered or matcher.matches(matcher.tidy(name))):
            return above, place
        above = cells if name and value else []
    raise UserError(f"No row of {file} has an image in column {path} and a label in column {label}, counting from 0.")


def _column_places(file: Path, header: list[str], width: int, wanted: dict) -> dict[str, int]:
    keys = [_column_key(cell) for cell in header]
    places = {}
    for role, column in wanted.items():
        key = role if column == "auto" else _column_key(column)
        if isinstance(column, int):
            if column < 0 or (header and column >= width):
                raise UserError(f"dataset.{role}_column={column}, but {file} has columns 0 to {width - 1}.")
            places[role] = column
        elif column is not None and keys.count(key) > 1:
            raise UserError(f"{file} has several columns named {key!r}. Give dataset.{role}_column as a number.")
        elif column is not None and key in keys:
            places[role] = keys.index(key)
    if "path" not in places or "label" not in places or places["path"] == places["label"]:
        raise UserError("dataset.path_column and dataset.label_column must be two different columns.")
    return places


def _collect(file: Path, rows: Iterator[Row], header: list[str], width: int, places: dict[str, int]) -> pd.DataFrame:
    width = max(width, max(places.values()) + 1)
    columns = dict(places)
    for place, name in enumerate(header):
        if name and place not in (places["path"], places["label"], places.get("split")):
            columns.setdefault(ATTRIBUTE + name, place)
    frames = []
    for chunk in chunks(rows, 50_000):
        for number, cells in chunk:
            if len(cells) < width:
                cells += [""] * (width - len(cells))
            elif len(cells) > width and any(cells[width:]):
                raise UserError(
                    f"{file}, row {number}, has more than {width} cells: {cells}. "
                    "Put quotes around a value that holds the separator, such as a decimal comma."
                )
        cells_by_column = {name: [cells[place] for _, cells in chunk] for name, place in columns.items()}
        frames.append(pd.DataFrame({"row": [number for number, _ in chunk], **cells_by_column}))
    return pd.concat(frames, ignore_index=True)


def _match_paths(file: Path, table: pd.DataFrame, matcher: PathMatcher) -> list[str]:
    """A path with no match stays as written, to be reported with the other bad images."""
    paths = []
    for number, written in zip(table["row"].tolist(), table["path"].tolist(), strict=True):
        if not written:
            raise UserError(f"{file}, row {number}, has no path. Fill it in or remove the row.")
        path = matcher.tidy(written)
        matches = matcher.matches(path) or [path]
        if len(matches) > 1:
            raise UserError(f"{file}, row {number}: {written} could be any of {matches}. Write the full name.")
        paths.append(matches[0])
    return paths


def _refuse_empty_groups(file: Path, table: pd.DataFrame, is_optional: bool) -> None:
    """A blank may mean "as above", as under merged cells. Taking it for "alone" would leak."""
    empty = table["row"][table["group"] == ""].tolist()
    if empty and not (is_optional and len(empty) == len(table)):
        raise UserError(
            f"In {file}, {len(empty):,} rows have no group, such as rows {empty[:10]}. Give each its group, or a "
            "new name if it stands alone; or check dataset.group_column, whose numbers count from 0."
        )


def _group_key(text: str) -> str:
    # Exports write a column of whole numbers with gaps as 7.0.
    return name_key(re.sub(r"^(\d+)\.0$", r"\1", " ".join(text.split())))


def _read_splits(file: Path, table: pd.DataFrame) -> pd.Series:
    sides = table["split"].str.lower().map(SPLIT_NAMES)
    if len(unknown := table[sides.isna()]):
        cells = [f"row {number}: {text!r}" for number, text in zip(unknown["row"], unknown["split"], strict=True)]
        raise UserError(f"In {file}, a split must be train, val or test:\n{listing(cells, most=20)}")
    return sides


def _without_repeats(file: Path, table: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    repeated = table[table["path"].duplicated(keep=False)]
    if repeated.empty:
        return table, []
    facts = repeated.assign(label=repeated["label"].map(lambda text: str(label_key(text))))
    versions = facts.drop_duplicates([name for name in ("path", "label", *_OPTIONAL) if name in table])
    if len(clashes := versions[versions["path"].duplicated(keep=False)]):
        lines = [f"{path}: rows {rows.tolist()}" for path, rows in clashes.groupby("path")["row"]]
        raise UserError(
            f"{file} lists images more than once with different labels, groups or splits. "
            f"Keep one row for each:\n{listing(lines, most=20)}"
        )
    unique = table.drop_duplicates("path")
    return unique, [f"{len(table) - len(unique):,} repeated rows were read once."]
