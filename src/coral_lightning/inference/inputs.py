"""From what a user passes to `predict` to crops, decoded on all cores."""

import glob
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from coral_lightning.data.images.decoding import ImageSource, decode
from coral_lightning.data.images.locators import Locator
from coral_lightning.data.images.preprocessing import Preprocessing
from coral_lightning.data.read.listing import is_clutter, may_be_image, walk_images
from coral_lightning.data.read.tables import TABLE_SUFFIXES
from coral_lightning.errors import BadImage, UserError
from coral_lightning.faces.framing import FaceFramer
from coral_lightning.ordinal.predictions import first_places
from coral_lightning.settings import LARGEST_CASE, DatasetSettings
from coral_lightning.system.parallel import chunks, parallel_map

_CHUNK = 16


class Loaded(NamedTuple):
    """An image that is ready for the model, or the reason why it is not."""

    name: str
    position: int  # among the inputs
    crops: Sequence[np.ndarray] = ()  # one per preprocessing
    face: Sequence[int] = ()  # its number and box, in a whole photo
    error: str = ""


class Inputs(NamedTuple):
    """The images to label. The lists have an entry for each of them."""

    sources: Iterable[ImageSource]
    columns: Mapping[str, Sequence[str]] = {}  # the other columns of a table
    cases: Sequence[object] | None = None  # the images of a case follow each other


def inputs_of(
    images: ImageSource | Iterable[ImageSource],
    trained: Mapping[str, Any],
    keys: DatasetSettings | None = None,
    cases: Iterable[object] | None = None,
) -> Inputs:
    """List what a user has passed. A table is read with `keys`, and for boxes and cases as the `trained` data was."""
    inputs: Inputs
    if isinstance(images, str | os.PathLike):
        path = Path(images).expanduser()
        inputs = _from_table(path, keys or DatasetSettings(), trained) if is_table(path) else Inputs(expand(images))
    elif isinstance(images, Image.Image | bytes) or (isinstance(images, np.ndarray) and images.ndim in (2, 3)):
        inputs = Inputs([images])
    elif hasattr(images, "columns"):  # a DataFrame would yield the names of its columns
        raise UserError("Give the DataFrame's column of paths, such as frame['path'].")
    else:
        inputs = Inputs(images)
    names = inputs.cases if cases is None else list(cases)
    if names is None:
        return inputs
    if len(sources := list(inputs.sources)) != len(names):
        raise UserError(f"cases needs one name for each of the {len(sources):,} images, but it has {len(names):,}.")
    firsts = first_places(np.array(list(map(str, names))))
    if np.bincount(firsts, minlength=1).max() > LARGEST_CASE:
        raise UserError(f"A case has more than the limit of {LARGEST_CASE:,} images. Check dataset.case_column.")
    order = np.argsort(firsts, kind="stable").tolist()
    columns = {name: [cells[row] for row in order] for name, cells in inputs.columns.items()}
    return Inputs([sources[row] for row in order], columns, firsts[order].tolist())


def is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES and not path.is_dir()


def _from_table(file: Path, keys: DatasetSettings, trained: Mapping[str, Any]) -> Inputs:
    from coral_lightning.data.read.readers import with_columns_of_training
    from coral_lightning.data.read.source import ATTRIBUTE, group_key
    from coral_lightning.data.read.table_dataset import read_table

    keys = replace(keys, name="table", file=str(file), group_column=None, split_column=None)
    source = read_table(with_columns_of_training(keys, trained), labelled=False)
    table, paths = source.table, [str(source.root / name) for name in source.table["path"]]
    columns = {name.removeprefix(ATTRIBUTE): table[name].tolist() for name in table if name.startswith(ATTRIBUTE)}
    return Inputs(paths, columns, list(map(group_key, table["case"])) if "case" in table else None)


def expand(place: str | os.PathLike[str]) -> Iterator[str]:
    """The images that a file, a folder or a glob stands for."""
    path = Path(place).expanduser()
    if Path(Locator.of(str(path)).file).is_file():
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
    sources: Iterable[ImageSource],
    preprocessings: list[Preprocessing],
    framer: FaceFramer | None,
    one_by_one: bool,
) -> Iterator[Loaded]:
    """Decode and crop images in order. With `one_by_one`, none is asked for before the last has been passed on."""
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
                loaded.append(Loaded(name, position, crops(source)))
                continue
            faces = framer.frame(decode(source, preprocessings[0]).image.convert("RGB"))
            if not faces:
                raise BadImage("no face found")
            loaded += [
                Loaded(name, position, crops(face), (number, *box)) for number, (face, box) in enumerate(faces, 1)
            ]
        except BadImage as error:
            loaded.append(Loaded(name, position, error=str(error)))
    return loaded
