"""From what a user passes to `predict` to crops, decoded on all cores."""

import glob
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from coral_lightning.data.images import BadImage, ImageSource, Preprocessing, decode
from coral_lightning.data.listing import has_image_extension, is_clutter, walk_images
from coral_lightning.errors import UserError
from coral_lightning.faces.framing import FaceFramer
from coral_lightning.parallel import chunks, parallel_map

_CHUNK = 16


class Loaded(NamedTuple):
    name: str
    crops: Sequence[np.ndarray] = ()  # one per model
    face: Sequence[int] = ()  # its number and box, in a whole photo
    error: str = ""


def expand(place: str | os.PathLike[str]) -> Iterator[str]:
    """The images that a file, a folder or a glob stands for."""
    path = Path(place).expanduser()
    if path.is_file():
        return iter([str(path)])
    if path.is_dir():
        found: Iterator[str] = (str(path / name) for name in walk_images(path))
    else:
        matches = sorted(glob.iglob(str(path), recursive=True))  # noqa: PTH207 (absolute patterns too)
        found = (
            match
            for match in matches
            if has_image_extension(match) and not any(map(is_clutter, set(Path(match).parts) - set(path.parts)))
        )
    first = next(found, None)
    if first is None:
        raise UserError(f"There are no images at {place}. Give an image, a folder or a glob.")
    return chain([first], found)


def load_inputs(
    images: ImageSource | Iterable[ImageSource],
    preprocessings: list[Preprocessing],
    framer: FaceFramer | None,
) -> Iterator[Loaded]:
    sources: Iterable[ImageSource]
    if isinstance(images, str | os.PathLike):
        sources = expand(images)
    elif isinstance(images, Image.Image) or (isinstance(images, np.ndarray) and images.ndim in (2, 3)):
        sources = [images]
    else:
        sources = images
    work = partial(_load_chunk, preprocessings, framer)
    for on_disk, run in groupby(enumerate(sources), key=lambda item: isinstance(item[1], str | os.PathLike)):
        # Sending decoded images to another process would cost more than resizing them here.
        for loaded in (parallel_map if on_disk else map)(work, chunks(run, 1 if framer else _CHUNK)):
            yield from loaded


def _load_chunk(
    preprocessings: list[Preprocessing], framer: FaceFramer | None, sources: list[tuple[int, ImageSource]]
) -> list[Loaded]:
    loaded = []
    for position, source in sources:
        if not isinstance(source, str | os.PathLike | Image.Image | np.ndarray):
            raise UserError(f"Cannot predict on a {type(source).__name__}. Give paths, PIL images or NumPy arrays.")
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else f"<image {position}>"
        try:
            if framer is None:
                loaded.append(Loaded(name, _crops(source, preprocessings)))
                continue
            faces = framer.frame(decode(source, preprocessings[0].white).image)
            if not faces:
                raise BadImage("no face found")
            loaded += [
                Loaded(name, _crops(face, preprocessings), (number, *box))
                for number, (face, box) in enumerate(faces, 1)
            ]
        except BadImage as error:
            loaded.append(Loaded(name, error=str(error)))
    return loaded


def _crops(source: ImageSource, preprocessings: list[Preprocessing]) -> list[np.ndarray]:
    crops = {steps: steps.load(source)[0][steps.centre, steps.centre] for steps in set(preprocessings)}
    return [crops[steps] for steps in preprocessings]
