"""Turning a file, bytes, a PIL image or an array into an upright 8-bit image. Training and prediction share this."""

import io
import os
import warnings
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import Image, UnidentifiedImageError

from coral_lightning.data.images.bit_depth import Brightness, HighBitDepth
from coral_lightning.data.images.colour import srgb_transform
from coral_lightning.data.images.formats import TOO_LARGE, Picture, metadata_of, open_picture, picture_of
from coral_lightning.data.images.locators import Locator, read_embedded, without_box
from coral_lightning.errors import BadImage, UserError, require_extra

ImageSource = str | os.PathLike[str] | bytes | Image.Image | np.ndarray

MISSING = "missing"
_DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
_FIRST_DICOM_TAGS = (b"\x08\0\0\0", b"\x08\0\x05\0", b"\x08\0\x08\0", b"\x08\0\x16\0")  # in a file with no preamble
_TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# These libraries remark on odd metadata, and may quote a patient's tags. The filter is set once, because
# `catch_warnings` is not thread-safe, and is put last, so that a program's own filters come first.
warnings.filterwarnings("ignore", module=r"(PIL|pydicom)\.", append=True)


@dataclass(frozen=True, kw_only=True)
class Rendering:
    """How the values in a file become 8-bit pixels. A model keeps the rendering that it was trained with."""

    white_level: float | None = None  # the value that is white in images of more than 8 bits
    white_is_fixed: bool = False  # the user gave that level, and it was not found in the data
    colour_profiles: bool = True  # convert colours to sRGB
    full_bit_depth: bool = True  # read every layout of 16 bits in full, and ignore hot pixels in finding the bit depth
    dicom_as_displayed: bool = True  # honour functional groups, padding, and the stated range of a lookup table


class Decoded(NamedTuple):
    image: Image.Image  # upright, in the mode L or RGB
    brightness: Brightness
    patient: int = 0  # a digest of the id in a DICOM file


_DEFAULT = Rendering()


def decode(source: ImageSource, rendering: Rendering = _DEFAULT, at_least: int | None = None) -> Decoded:
    """Raises BadImage, and never substitutes pixels. With `at_least`, a large image may be reduced to save time."""
    try:
        if isinstance(source, str | os.PathLike):
            locator = Locator.of(path := os.fspath(source))
            if locator.box:
                whole = _whole_image(without_box(path), rendering, Path(locator.file).stat().st_mtime_ns)
                return whole._replace(image=_cut(whole.image, locator.box))
            source = read_embedded(locator) if locator.column else source
        if isinstance(source, np.ndarray | Image.Image):
            image: Any = _from_array(source) if isinstance(source, np.ndarray) else source
            is_unread = image.format in ("PNG", "PPM", "TIFF") and image.tile and not image.tell()
            if is_unread and rendering.full_bit_depth:  # its file may hold more bits than Pillow would load
                return _render(*open_picture(image.fp, at_least, True), rendering, at_least)
            return _render(picture_of(image), metadata_of(image), rendering, at_least)
        with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as stream:
            is_named_dicom = not isinstance(source, bytes) and Path(source).suffix.lower() in _DICOM_SUFFIXES
            return _from_stream(stream, is_named_dicom, rendering, at_least)
    except FileNotFoundError as error:
        raise BadImage(MISSING) from error
    except UnidentifiedImageError as error:
        raise BadImage("damaged, or a format that cannot be read; convert it to PNG, JPEG or TIFF") from error
    except Image.DecompressionBombError as error:
        raise BadImage(f"{TOO_LARGE}; scale it down") from error
    except (BadImage, UserError) as error:
        raise BadImage(str(error)) from error
    except Exception as error:  # decoders raise all sorts on damaged files
        raise BadImage(f"cannot be decoded: {' '.join(str(error).split())[:300]}") from error


@lru_cache(maxsize=1)
def _whole_image(path: str, rendering: Rendering, version: int) -> Decoded:
    """The boxes of one photo follow each other, so it is decoded once for them all."""
    return decode(path, rendering)


def _cut(image: Image.Image, box: tuple[int, ...]) -> Image.Image:
    left, top, right, bottom = np.clip(box, 0, image.size * 2).tolist()
    if 2 * (right - left) * (bottom - top) <= (box[2] - box[0]) * (box[3] - box[1]) or right <= left:
        raise BadImage(f"most of the box lies outside the image, which has {image.width} x {image.height} pixels")
    return image.crop((left, top, right, bottom))


def _from_stream(stream: IO[bytes], is_named_dicom: bool, rendering: Rendering, at_least: int | None) -> Decoded:
    start = stream.read(132)
    stream.seek(0)
    if not start:
        raise BadImage("empty file")
    if start.startswith(b"version https://git-lfs"):
        raise BadImage("a Git LFS pointer, not the image itself; install Git LFS and run `git lfs pull` in the clone")
    if is_named_dicom or start[128:] == b"DICM" or start.startswith(_FIRST_DICOM_TAGS):
        require_extra("dicom", "pydicom")
        from coral_lightning.data.images.dicom import read_dicom

        picture, profile, patient = read_dicom(stream, rendering.dicom_as_displayed)
        return _render(picture, {"icc_profile": profile}, rendering, at_least)._replace(patient=patient)
    return _render(*open_picture(stream, at_least, rendering.full_bit_depth), rendering, at_least)


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    is_grey = array.ndim == 2 and array.dtype in (np.uint8, np.uint16)
    if not (is_grey or (array.ndim == 3 and array.shape[2] in (3, 4) and array.dtype == np.uint8)):
        raise BadImage(
            f"a {array.dtype} array of shape {array.shape}; give uint8 (height, width, 3) in RGB order, "
            "or uint8 or uint16 (height, width)"
        )
    return Image.fromarray(array)


def _render(picture: Picture, metadata: dict[str, Any], rendering: Rendering, at_least: int | None) -> Decoded:
    brightness = Brightness()
    if isinstance(picture, HighBitDepth):
        brightness = picture.brightness(ignore_hot_pixels=rendering.full_bit_depth)
        picture = picture.eight_bit(picture.white(rendering.white_level, rendering.white_is_fixed, brightness))
    turn = _TURNS.get(metadata.get("orientation", 1))
    image = picture.copy() if turn is None else picture.transpose(turn)
    transform = srgb_transform(metadata, image.mode) if rendering.colour_profiles else None
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    mode = transform.input_mode if transform else "L" if image.mode == "L" else "RGB"
    if image.mode != mode:
        image = image.convert(mode)
    if transform:
        # Converting costs more than decoding, so a large photo is first reduced to at least half of `at_least`.
        factor = 2 * min(image.size) // at_least if at_least else 1
        image = transform.apply(image.reduce(max(1, factor)))
    image.info = {}  # or the image would be turned and converted again if it were passed back in
    return Decoded(image, brightness)
