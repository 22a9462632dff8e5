"""Reading a user's cost matrix: rows are true ranks, columns are predictions."""

from pathlib import Path

import numpy as np

from coral_lightning.data.read.labels import label_key
from coral_lightning.data.read.tables import Row, parse_number, read_rows, refuse_ambiguous_numbers
from coral_lightning.errors import UserError
from coral_lightning.ordinal.costs import NAMED_COSTS, check_cost
from coral_lightning.ordinal.scale import Scale


def read_cost(key: str, scale: Scale) -> str | list[list[float]]:
    """What `cost=` stands for: the name of a built-in cost, or the matrix in a file."""
    return key if key in NAMED_COSTS else read_cost_matrix(Path(key), scale).tolist()


def read_cost_matrix(file: Path, scale: Scale) -> np.ndarray:
    """K rows of K numbers. A header and a first column may name the ranks, in any order."""
    if not file.is_file():
        raise UserError(f"cost={file} is not absolute, classification or an existing file.")
    size = len(scale)
    rows = [(number, _trimmed(cells)) for number, cells in read_rows(file)]
    rows = [row for row in rows if len(row[1]) > 1]  # a lone cell is a title or a footnote
    if len(rows) not in (size, size + 1) or any(len(cells) not in (size, size + 1) for _, cells in rows):
        raise UserError(f"{file} must hold {size} rows of {size} costs, one for each rank of {scale}.")
    body = rows[-size:]
    refuse_ambiguous_numbers((cell for _, cells in body for cell in cells), str(file))
    cost = np.array([_numbers(file, row, size) for row in body])
    if len(rows) > size:
        cost = cost[:, _order(file, rows[0][1][-size:], scale)]
    if any(len(cells) > size for _, cells in body):
        cost = cost[_order(file, [cells[0] for _, cells in body], scale)]
    check_cost(cost, scale)
    return cost


def _trimmed(cells: list[str]) -> list[str]:
    filled = [place for place, cell in enumerate(cells) if cell]
    return cells[filled[0] : filled[-1] + 1]


def _numbers(file: Path, row: Row, size: int) -> list[float | None]:
    number, cells = row
    values = [parse_number(cell) for cell in cells[-size:]]
    if None in values:
        raise UserError(f"{file}, row {number}: {cells[-size:][values.index(None)]!r} is not a number.")
    return values


def _order(file: Path, names: list[str], scale: Scale) -> list[int]:
    keys, wanted = [label_key(name) for name in names], [label_key(str(rank)) for rank in scale.ranks]
    if set(keys) != set(wanted):
        raise UserError(f"{file} names the ranks {names}, but the scale is {scale}.")
    return [keys.index(key) for key in wanted]
