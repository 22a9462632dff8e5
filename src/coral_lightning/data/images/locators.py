"""Paths that name a part of a file: an image inside a Parquet or .npz file, or a box of an image.

`set.npz#train_images=007` is the eighth image of an array or a column, and `tray.jpg#box=0,4,20,60` is a box. Such a
path serves wherever the path of a whole image does.
"""

import re
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from coral_lightning.errors import BadImage
from coral_lightning.settings import CONTAINER_SUFFIXES

_PART = re.compile(
    r"(?P<file>.+?)(?:#(?!box=)(?P<column>[^#/=]+)=(?P<row>\d+))?(?:#box=(?P<box>(?:-?\d+,){3}-?\d+))?", re.DOTALL
)


class Locator(NamedTuple):
    """The parts of a path.

    >>> Locator.of("a/set.npz#images=07#box=0,4,20,60")
    Locator(file='a/set.npz', column='images', row=7, box=(0, 4, 20, 60))
    >>> Locator.of("flat #2=3").file
    'flat #2=3'
    """

    file: str
    column: str | None = None
    row: int = 0
    box: tuple[int, ...] | None = None

    @staticmethod
    def of(path: str) -> "Locator":
        match = _PART.fullmatch(path) if "#" in path else None
        if not match:
            return Locator(path)
        box = tuple(map(int, match["box"].split(","))) if match["box"] else None
        if match["column"] and match["file"].lower().endswith(CONTAINER_SUFFIXES):
            return Locator(match["file"], match["column"], int(match["row"]), box)
        return Locator(path.rpartition("#")[0] if box else path, box=box)


def embedded_paths(file: Path, column: str, count: int) -> list[str]:
    """The paths of the images in one column. Zeros in front make them sort as they are stored."""
    return [f"{file.absolute()}#{column}={row:0{len(str(count))}}" for row in range(count)]


def without_box(path: str) -> str:
    """The path of the whole image."""
    return path.rpartition("#")[0] if Locator.of(path).box else path


def read_embedded(locator: Locator) -> bytes | np.ndarray:
    """The image in a container, as the bytes of a file or as an array."""
    file, column, row = Path(locator.file), str(locator.column), locator.row
    version = file.stat().st_mtime_ns
    if file.suffix.lower() == ".npz":
        return stored_array(file, column, version)[row]
    ends = _row_group_ends(file, version)
    group = int(np.searchsorted(ends, row, side="right"))
    cells = _row_group(file, column, group, version)
    cell = cells[row - int(ends[group]) + len(cells)].as_py()
    if not (content := cell.get("bytes") if isinstance(cell, dict) else cell):
        raise BadImage("the table holds no bytes for this image")
    return content


# Images are read in the order in which they are stored. `version` keeps a changed file from being served from memory.
@lru_cache(maxsize=3)
def stored_array(file: Path, name: str, version: int) -> np.ndarray:
    with np.load(file) as arrays:
        return arrays[name]


@lru_cache(maxsize=3)
def _row_group_ends(file: Path, version: int) -> np.ndarray:
    from pyarrow import parquet

    metadata = parquet.read_metadata(file)
    return np.cumsum([metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)])


@lru_cache(maxsize=1)
def _row_group(file: Path, column: str, group: int, version: int) -> Any:
    from pyarrow import parquet

    # Arrow's threads do not survive into the forked processes that decode.
    with parquet.ParquetFile(file, pre_buffer=False) as table:
        return table.read_row_group(group, [column], use_threads=False).column(0)
