"""Reading the cells of a table in any format, and the numbers written in them."""

import csv
import io
import json
import math
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from coral_lightning.errors import UserError
from coral_lightning.settings import CONTAINER_SUFFIXES
from coral_lightning.system.files import write_text

if TYPE_CHECKING:
    import pandas as pd

Row = tuple[int, list[str]]  # the row number that an editor shows, and the trimmed cells
IsHeader = Callable[[list[str]], bool]

MAX_TABLE_BYTES = 1_000_000_000
_SPREADSHEETS, _JSON_LINES = (".xlsx", ".xlsm", ".xls", ".ods"), (".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *_SPREADSHEETS, *_JSON_LINES, *CONTAINER_SUFFIXES)
_SEPARATORS = "\t;|, "  # on a tie the earlier wins: commas and spaces also occur inside cells
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE | re.ASCII)


def read_rows(file: Path, sheet: str | None = None, is_header: IsHeader = lambda cells: False) -> Iterator[Row]:
    """Every row that is not blank. A separator that reveals the header beats any other."""
    if not file.is_file():
        raise UserError(f"There is no file {file}.")
    suffix = file.suffix.lower()
    if suffix in CONTAINER_SUFFIXES:  # their size is that of their images
        from coral_lightning.data.read.containers import read_arrays, read_parquet

        return frame_rows((read_arrays if suffix == ".npz" else read_parquet)(file))
    if file.stat().st_size > MAX_TABLE_BYTES:
        raise UserError(f"{file} is larger than the limit of 1 GB. Keep only the columns that you need.")
    if suffix in (".json", ".xml", ".gz", ".zip"):
        raise UserError(f"{file} is in a format that is not read. Save it as CSV, xlsx, JSON Lines or Parquet.")
    if suffix in _SPREADSHEETS:
        return _spreadsheet_rows(file, sheet)
    if suffix in _JSON_LINES:
        return _json_rows(file)
    return _filled(_text_rows(file, is_header))


def frame_rows(frame: "pd.DataFrame") -> Iterator[Row]:
    """The header, then the rows from 1. A named index counts as a column."""
    if any(frame.index.names) and not set(frame.index.names) & set(frame.columns):
        frame = frame.reset_index()
    # Widening float32 would turn 0.1 into 0.10000000149.
    frame = frame.astype(dict.fromkeys(frame.select_dtypes("float32"), str)).astype(object).where(frame.notna(), None)
    return _typed_rows(enumerate(chain([frame.columns], frame.itertuples(index=False, name=None))))


def write_json_lines(frame: "pd.DataFrame", file: Path) -> Path:
    """As JSON Lines that read back as the same cells."""
    rows = (cells for _, cells in frame_rows(frame))
    header = next(rows, [])
    write_text(file, "".join(json.dumps(dict(zip(header, cells, strict=True))) + "\n" for cells in rows))
    return file


def cell_text(cell: object) -> str:
    if isinstance(cell, float):
        return "" if math.isnan(cell) else str(cell).removesuffix(".0")
    return "" if cell is None or isinstance(cell, bytes | dict) else str(cell)


def parse_number(text: str) -> float | None:
    """
    >>> [parse_number(text) for text in ("2", "-0,5", "1e2", "NaN", "mild")]
    [2.0, -0.5, 100.0, None, None]
    """
    text = text.replace("\N{MINUS SIGN}", "-")
    if not _NUMBER.fullmatch(text):
        return None
    number = float(text.replace(",", "."))
    return number if math.isfinite(number) else None


def refuse_ambiguous_numbers(texts: Iterable[str], where: str) -> None:
    """1,234 is a thousand or about one, unless another number shows what the comma is. So is 1.234 beside 7,5."""
    numbers = [text for text in texts if parse_number(text) is not None]
    with_comma = [text for text in numbers if "," in text]
    for mark, name in ((",", "comma"), (".", "point")):
        marked = [text for text in numbers if mark in text]
        if with_comma and marked and all(re.fullmatch(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", text) for text in marked):
            raise UserError(
                f"In {where}, the {name} in {marked[0]} may mark decimals or thousands. "
                "Write numbers with a decimal point and no thousands separator."
            )


def _filled(rows: Iterable[tuple[int, Iterable[str]]]) -> Iterator[Row]:
    for number, row in rows:
        cells = [cell.strip() for cell in row]
        if any(cells):
            yield number, cells


def _typed_rows(rows: Iterable[tuple[int, Any]]) -> Iterator[Row]:
    return _filled((number, map(cell_text, row)) for number, row in rows if len(row))


def _text(file: Path) -> io.StringIO:
    from bs4.dammit import UnicodeDammit

    text = UnicodeDammit(file.read_bytes() or b" ", user_encodings=["utf-8", "windows-1252"]).unicode_markup
    return io.StringIO(text, newline="")


def _spreadsheet_rows(file: Path, sheet: str | None) -> Iterator[Row]:
    try:
        with warnings.catch_warnings(action="ignore"):  # remarks on styles and extensions
            sheets = {name: list(_typed_rows(enumerate(rows, 1))) for name, rows in _sheets(file)}
    except Exception as error:  # the readers raise all sorts on damaged files
        raise UserError(f"{file} cannot be read as a spreadsheet ({error}). Save it again.") from error
    filled = [name for name, rows in sheets.items() if rows]
    chosen = [name for name in filled if sheet is None or name.casefold() == sheet.casefold()]
    if len(chosen) != 1:
        raise UserError(
            f"{file} has the filled sheets {filled}. Choose one with dataset.sheet=NAME, or list one for each split."
        )
    return iter(sheets[chosen[0]])


def _sheets(file: Path) -> Iterator[tuple[str, Iterable[Any]]]:
    if file.suffix.lower() in (".xls", ".ods"):
        from python_calamine import CalamineWorkbook

        with CalamineWorkbook.from_path(file) as book:
            for name in book.sheet_names:
                yield name, book.get_sheet_by_name(name).to_python(skip_empty_area=False)
        return
    # Calamine would fill in every cell up to the farthest stray one; openpyxl streams.
    from openpyxl import load_workbook

    with file.open("rb") as stream:
        for page in load_workbook(stream, read_only=True, data_only=True).worksheets:
            page.reset_dimensions()
            yield page.title, page.values


def _json_rows(file: Path) -> Iterator[Row]:
    records = {}
    for number, line in enumerate(_text(file), 1):
        if line.strip():
            try:
                records[number] = dict(json.loads(line).items())
            except (ValueError, AttributeError) as error:
                raise UserError(f"{file}, line {number}, is not one JSON object.") from error
    header = list(dict.fromkeys(key for record in records.values() for key in record))
    cells = ((number, [record.get(key) for key in header]) for number, record in records.items())
    return _typed_rows(chain([(0, header)], cells))


def _text_rows(file: Path, is_header: IsHeader) -> Iterator[Row]:
    stream = _text(file)
    try:
        sample = list(islice((line for line in stream if line.strip()), 200))
        separator = max(_SEPARATORS, key=lambda candidate: _fit(sample, candidate, is_header))
        stream.seek(0)
        reader, lines = _split(stream, separator), 0
        for number, row in enumerate(reader, 1):
            if reader.line_num > lines + 1 and _swallows_rows(row, separator):
                raise UserError(f"{file}, row {number}, opens a quote that takes in the rows below. Remove it.")
            lines = reader.line_num
            yield number, row
    except csv.Error as error:
        raise UserError(f"{file} cannot be read as a table ({error}). Look for an unclosed quote.") from error


def could_be_decimal_comma(file: Path, whole: str, fraction: str) -> bool:
    """Whether two neighbouring cells are written in the file as one number would be."""
    is_text = file.suffix.lower() not in (*_SPREADSHEETS, *_JSON_LINES, *CONTAINER_SUFFIXES)
    return is_text and f",{whole},{fraction}" in _text(file).read(100_000)


def _split(lines: Iterable[str], separator: str) -> Any:
    if separator == " ":
        lines = (line.strip() + "\n" for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _swallows_rows(row: list[str], separator: str) -> bool:
    """Whether a cell of several lines holds what looks like another row."""
    return any(line.count(separator) >= max(1, len(row) - 1) for cell in row for line in cell.splitlines()[1:])


def _fit(sample: list[str], separator: str, is_header: IsHeader) -> tuple[bool, float]:
    """Whether the separator reveals the header, and how many lines it cuts into the commonest number of cells."""
    rows = [row for row in _split(sample, separator) if len(row) > 1]
    regular = max(Counter(map(len, rows)).values(), default=0)
    # Titles and file names hold spaces, so a space must win clearly.
    return any(map(is_header, rows)), regular * (0.45 if separator == " " else 1)
