"""Reading the cells of a text table or a spreadsheet, and the numbers written in them."""

import csv
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook

from coral_lightning.errors import UserError

Row = tuple[int, list[str]]  # the row number that an editor shows, and the trimmed cells

MAX_TABLE_BYTES = 1_000_000_000
_SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods")
_SEPARATORS = "\t;|, "  # on a tie the earlier wins: commas and spaces also occur inside cells
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE | re.ASCII)


def read_rows(
    file: Path, sheet: str | None = None, is_header: Callable[[list[str]], bool] = lambda cells: False
) -> Iterator[Row]:
    """Every row that is not blank. A separator that reveals the header beats any other."""
    if not file.is_file():
        raise UserError(f"There is no file {file}.")
    if file.stat().st_size > MAX_TABLE_BYTES:
        raise UserError(f"{file} is larger than the limit of 1 GB. Keep only the columns that you need.")
    rows = _spreadsheet_rows(file, sheet) if file.suffix.lower() in _SPREADSHEETS else _text_rows(file, is_header)
    for number, row in rows:
        cells = [cell.strip() for cell in row]
        if any(cells):
            yield number, cells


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


def refuse_ambiguous_commas(texts: Iterable[str], where: str) -> None:
    """1,234 is a thousand or about one, unless another number shows that commas are decimal."""
    with_comma = [text for text in texts if "," in text and parse_number(text) is not None]
    if with_comma and all(re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", text) for text in with_comma):
        raise UserError(
            f"In {where}, the comma in {with_comma[0]} may mark decimals or thousands. "
            "Write numbers with a decimal point and no thousands separator."
        )


def _spreadsheet_rows(file: Path, sheet: str | None) -> Iterator[Row]:
    try:
        with CalamineWorkbook.from_path(file) as book:
            sheets = {name: book.get_sheet_by_name(name) for name in book.sheet_names}
            filled = [name for name, cells in sheets.items() if cells.height]
            chosen = [name for name in filled if sheet is None or name.casefold() == sheet.casefold()]
            if len(chosen) != 1:
                raise UserError(f"{file} has the filled sheets {filled}. Choose one with dataset.sheet=NAME.")
            rows = sheets[chosen[0]].to_python(skip_empty_area=False)
    except CalamineError as error:
        raise UserError(f"{file} cannot be read as a spreadsheet ({error}). Save it again.") from error
    for number, row in enumerate(rows, 1):
        yield number, [str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell) for cell in row]


def _text_rows(file: Path, is_header: Callable[[list[str]], bool]) -> Iterator[Row]:
    try:
        with file.open(encoding="utf-8-sig", newline="") as stream:
            sample = list(islice((line for line in stream if line.strip()), 200))
            separator = max(_SEPARATORS, key=lambda candidate: _fit(sample, candidate, is_header))
            stream.seek(0)
            reader, lines = _split(stream, separator), 0
            for number, row in enumerate(reader, 1):
                if reader.line_num > lines + 1 and _swallows_rows(row, separator):
                    raise UserError(f"{file}, row {number}, opens a quote that takes in the rows below. Remove it.")
                lines = reader.line_num
                yield number, row
    except UnicodeDecodeError as error:
        raise UserError(f"{file} is not UTF-8 text. Save it as 'CSV UTF-8' or as xlsx.") from error
    except csv.Error as error:
        raise UserError(f"{file} cannot be read as a table ({error}). Look for an unclosed quote.") from error


def _split(lines: Iterable[str], separator: str) -> Any:
    if separator == " ":
        lines = (line.strip() + "\n" for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _swallows_rows(row: list[str], separator: str) -> bool:
    """Whether a cell of several lines holds what looks like another row."""
    return any(line.count(separator) >= max(1, len(row) - 1) for cell in row for line in cell.splitlines()[1:])


def _fit(sample: list[str], separator: str, is_header: Callable[[list[str]], bool]) -> tuple[bool, float]:
    """Whether the separator reveals the header, and how many lines it cuts into the commonest number of cells."""
    rows = [row for row in _split(sample, separator) if len(row) > 1]
    regular = max(Counter(map(len, rows)).values(), default=0)
    # Titles and file names hold spaces, so a space must win clearly.
    return any(map(is_header, rows)), regular * (0.45 if separator == " " else 1)
