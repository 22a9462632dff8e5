"""From what a user passes to `predict` to crops, decoded on all cores."""

import glob
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from coral_lightning.data.images.decoding import ImageSource, decode
from coral_lightning.data.images.preprocessing import Preprocessing
from coral_lightning.data.read.listing import is_clutter, may_be_image, walk_images
from coral_lightning.data.read.tables import TABLE_SUFFIXES
from coral_lightning.errors import BadImage, UserError
from coral_lightning.faces.framing import FaceFramer
from coral_lightning.settings import DatasetSettings
from coral_lightning.system.parallel import chunks, parallel_map

_CHUNK = 16


class Loaded(NamedTuple):
    """An image that is ready for the model, or the reason why it is not."""

    name: str
    crops: Sequence[np.ndarray] = ()  # one per preprocessing
    face: Sequence[int] = ()  # its number and box, in a whole photo
    error: str = ""


def expand(place: str | os.PathLike[str], table: DatasetSettings | None = None) -> Iterator[str]:
    """The images that a file, a folder, a glob or a table stands for. `table` says how to read a table."""
    path = Path(place).expanduser()
    if path.suffix.lower() in TABLE_SUFFIXES and not path.is_dir():
        from coral_lightning.data.read.table_dataset import read_table

        settings = replace(table or DatasetSettings(), file=str(path), group_column=None, split_column=None)
        source = read_table(settings, labelled=False)
        return (str(source.root / name) for name in source.table["path"])
    if path.is_file():
        return iter([str(path)])
    if path.is_dir():
        found: Iterator[str] = (str(path / name) for name in walk_images(path))
    else:
        matches = sorted(glob.iglob(str(path), recursive=True))  # noqa: PTH207 (absolute patterns too)
        found = (
            match
            for match in matches
            if may_be_image(Path(match).name)
            and not Path(match).is_dir()
            and not any(map(is_clutter, set(Path(match).parts) - set(path.parts)))
        )
    first = next(found, None)
    if first is None:
        raise UserError(f"There are no images at {place}. Give an image, a folder, a glob or a table of paths.")
    return chain([first], found)


def load_inputs(
    images: ImageSource | Iterable[ImageSource],
    preprocessings: list[Preprocessing],
    framer: FaceFramer | None,
    one_by_one: bool,
) -> Iterator[Loaded]:
    """Decode and crop images in order. With `one_by_one`, none is asked for before the last has been passed on."""
    sources: Iterable[ImageSource]
    if isinstance(images, str | os.PathLike):
        sources = expand(images)
    elif isinstance(images, Image.Image | bytes) or (isinstance(images, np.ndarray) and images.ndim in (2, 3)):
        sources = [images]
    elif hasattr(images, "columns"):  # a DataFrame would yield the names of its columns
        raise UserError("Give the DataFrame's column of paths, such as frame['path'].")
    else:
        sources = images
    work = partial(_load_chunk, preprocessings, framer)
    for on_disk, run in groupby(enumerate(sources), key=lambda item: isinstance(item[1], str | os.PathLike)):
        # An image in memory is resized at once, since its source may use the same buffer for the next one.
        is_parallel = on_disk and not one_by_one
        for loaded in (parallel_map if is_parallel else map)(
            work, chunks(run, _CHUNK if is_parallel and not framer else 1)
        ):
            yield from loaded


def stacked_crops(items: Sequence[Loaded]) -> list[np.ndarray]:
    """One batch for each preprocessing."""
    return [np.stack(crops) for crops in zip(*(item.crops for item in items), strict=True)]


def _load_chunk(
    preprocessings: list[Preprocessing], framer: FaceFramer | None, sources: list[tuple[int, ImageSource]]
) -> list[Loaded]:
    def crops(source: ImageSource) -> list[np.ndarray]:
        return [steps.centre(steps.load(source)) for steps in preprocessings]

    loaded = []
    for position, source in sources:
        if not isinstance(source, str | os.PathLike | bytes | Image.Image | np.ndarray):
            raise UserError(f"Cannot predict on a {type(source).__name__}. Give paths, bytes, PIL images or arrays.")
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else f"<image {position}>"
        try:
            if framer is None:
                loaded.append(Loaded(name, crops(source)))
                continue
            faces = framer.frame(decode(source, preprocessings[0]).image.convert("RGB"))
            if not faces:
                raise BadImage("no face found")
            loaded += [Loaded(name, crops(face), (number, *box)) for number, (face, box) in enumerate(faces, 1)]
        except BadImage as error:
            loaded.append(Loaded(name, error=str(error)))
    return loaded
