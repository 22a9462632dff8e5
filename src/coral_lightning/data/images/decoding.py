"""Turning any image into the uint8 RGB square that a network sees. Shared by training and prediction."""

import io
import math
import os
import warnings
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from coral_lightning.data.images.depth import Deep, WhiteLevel, deep_values
from coral_lightning.errors import BadImage, UserError, require_extra

ImageSource = str | os.PathLike[str] | bytes | Image.Image | np.ndarray

MAX_PIXELS = 120_000_000
MISSING = "missing"
_TOO_LARGE = f"larger than the limit of {MAX_PIXELS // 1_000_000} megapixels; scale it down"
# Named, because Pillow would hand some other formats to an outside program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "JPEG2000", "TGA")
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"mif1", b"msf1")
_UNKNOWN_WHITE = WhiteLevel()


class Decoded(NamedTuple):
    image: Image.Image  # upright, in the mode L or RGB
    peak: float = math.nan  # the brightest value, if the white level applied to this image
    patient: int = 0  # a digest of the id in a DICOM file


def decode(source: ImageSource, white_level: WhiteLevel = _UNKNOWN_WHITE, at_least: int | None = None) -> Decoded:
    """Raises BadImage; never substitutes pixels."""
    try:
        with warnings.catch_warnings(action="ignore"):  # the libraries' remarks on size and metadata
            if isinstance(source, np.ndarray | Image.Image):
                image = _from_array(source) if isinstance(source, np.ndarray) else source
                return _eight_bit(deep_values(image, None) or image, white_level)
            with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as stream:
                is_named_dicom = not isinstance(source, bytes) and Path(source).suffix.lower() == ".dcm"
                return _from_stream(stream, is_named_dicom, white_level, at_least)
    except FileNotFoundError as error:
        raise BadImage(MISSING) from error
    except UnidentifiedImageError as error:
        raise BadImage("damaged, or a format that cannot be read; convert it to PNG, JPEG or TIFF") from error
    except Image.DecompressionBombError as error:
        raise BadImage(_TOO_LARGE) from error
    except (BadImage, UserError) as error:
        raise BadImage(str(error)) from error
    except Exception as error:  # decoders raise all sorts on damaged files
        raise BadImage(f"cannot be decoded: {' '.join(str(error).split())[:300]}") from error


def _from_stream(stream: IO[bytes], is_named_dicom: bool, white_level: WhiteLevel, at_least: int | None) -> Decoded:
    start = stream.read(132)
    stream.seek(0)
    if not start:
        raise BadImage("empty file")
    if is_named_dicom or start[128:] == b"DICM":
        require_extra("dicom", "pydicom")
        from coral_lightning.data.images.dicom import read_dicom

        picture, patient = read_dicom(stream)
        return _eight_bit(picture, white_level)._replace(patient=patient)
    formats: tuple[str, ...] = _FORMATS
    if start[4:8] == b"ftyp" and start[8:12] in _HEIC_BRANDS and b"avif" not in start[:40]:
        require_extra("heic", "pillow_heif")
        import pillow_heif

        pillow_heif.register_heif_opener()
        formats = ("HEIF",)
    image = Image.open(stream, formats=formats)
    if image.width * image.height > MAX_PIXELS:
        raise BadImage(_TOO_LARGE)
    if at_least:
        image.draft(None, (at_least, at_least))
    return _eight_bit(deep_values(image, lambda: Image.open(stream, formats=formats)) or image, white_level)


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


def _eight_bit(picture: Image.Image | Deep, white_level: WhiteLevel) -> Decoded:
    if isinstance(picture, Deep):
        peak = picture.peak()
        return Decoded(picture.eight_bit(picture.white(white_level, peak)), peak)
    image = ImageOps.exif_transpose(picture)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return Decoded(image if image.mode in ("L", "RGB") else image.convert("RGB"))
