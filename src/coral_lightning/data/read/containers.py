"""Parquet and .npz files as tables. An image that is stored inside one gets a path that points to it."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any
from zipfile import BadZipFile, ZipFile

import numpy as np

from coral_lightning.data.images.locators import embedded_paths, stored_array
from coral_lightning.data.read.names import split_mentioned
from coral_lightning.errors import UserError

if TYPE_CHECKING:
    import pandas as pd

_MOST_ARRAY_BYTES = 16e9


def read_parquet(file: Path) -> "pd.DataFrame":
    """The only column of image bytes, if there is one, becomes the column `path`."""
    import pandas as pd
    import pyarrow as arrow
    from pyarrow import parquet

    def holds_bytes(field: Any) -> bool:
        if arrow.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0:
            return True
        return arrow.types.is_binary(field.type) or arrow.types.is_large_binary(field.type)

    try:
        schema, count = parquet.read_schema(file), parquet.read_metadata(file).num_rows
        binary = [field.name for field in schema if holds_bytes(field)]
        frame = pd.read_parquet(file, columns=[name for name in schema.names if name not in binary])
        firsts = next(parquet.ParquetFile(file).iter_batches(1, columns=binary)).to_pylist()[0] if binary else {}
        for name, first in firsts.items():
            if isinstance(first, dict) and not first["bytes"]:  # Hugging Face then names a file instead
                frame[name] = [
                    cell and cell.get("path") for cell in parquet.read_table(file, columns=[name])[0].to_pylist()
                ]
            else:
                frame[name] = embedded_paths(file, name, count)
    except (ValueError, OSError, StopIteration) as error:
        raise UserError(f"{file} cannot be read as Parquet ({error}). Save it again.") from error
    has_own_paths = "path" in frame and not _is_image(firsts.get(binary[0]) if binary else None)
    return frame.assign(path=frame.pop(binary[0])) if len(binary) == 1 and not has_own_paths else frame


def _is_image(cell: object) -> bool:
    """Tells an image from a short binary value, such as a hash."""
    return isinstance(cell, dict) or (isinstance(cell, bytes) and len(cell) > 64)


def read_arrays(file: Path) -> "pd.DataFrame":
    """Each array of images gives rows, and the other arrays of its split give their columns."""
    import pandas as pd

    try:
        with ZipFile(file) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > _MOST_ARRAY_BYTES:
                raise UserError(f"{file} unpacks to more than the limit of 16 GB. Save its images as files.")
        with np.load(file) as stored:
            names = list(stored)
        arrays = {name: stored_array(file, name, file.stat().st_mtime_ns) for name in names}
    except UserError:
        raise
    except (ValueError, OSError, BadZipFile) as error:
        raise UserError(f"{file} cannot be read as NumPy arrays of numbers or text ({error}).") from error
    images = {name: array for name, array in arrays.items() if array.ndim > 2}
    splits, frames = list(map(split_mentioned, images)), []
    if not images or len(set(splits)) < len(splits) or (len(splits) > 1 and "" in splits):
        shapes = ", ".join(f"{name} {array.shape}" for name, array in arrays.items())
        raise UserError(f"{file} must hold one array of images, or one for each split, but it holds: {shapes}.")
    for (name, pixels), split in zip(images.items(), splits, strict=True):
        own = {
            other: array.reshape(len(pixels), -1)
            for other, array in arrays.items()
            if 0 < array.ndim < 3 and len(array) == len(pixels) and split_mentioned(other) == split
        }
        columns: dict[str, Any] = {"path": embedded_paths(file, name, len(pixels))}
        for other, array in own.items():
            title = "_".join(word for word in re.split("[_ -]", other) if not split_mentioned(word))
            title = "label" if len(own) == 1 or re.fullmatch("labels?|y|targets?", title.lower()) else title
            titles = [title] if array.shape[1] == 1 else [f"{title}_{number}" for number in range(array.shape[1])]
            columns |= dict(zip(titles, (array.astype(str) if array.dtype.kind == "S" else array).T, strict=True))
        frames.append(pd.DataFrame(columns | ({"split": split} if len(splits) > 1 else {})))
    return pd.concat(frames, ignore_index=True)
