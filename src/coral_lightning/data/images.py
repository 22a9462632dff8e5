"""Turning any image into the uint8 RGB square that a network sees. Shared by training and prediction."""

import math
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

ImageSource = str | os.PathLike[str] | Image.Image | np.ndarray

MAX_PIXELS = 120_000_000
_TOO_LARGE = f"larger than the limit of {MAX_PIXELS // 1_000_000} megapixels; scale it down"
# Named, because Pillow would hand some other formats to an outside program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF", "JPEG2000", "TGA")
_DEEP_MODES = ("I", "F", "I;16", "I;16L", "I;16B", "I;16N")
_EIGHT_BIT, _TWELVE_BIT, _FOURTEEN_BIT, _SIXTEEN_BIT = 255, 4095, 16383, 65535


class BadImage(Exception):
    """Its message says why an image cannot be used."""


class Decoded(NamedTuple):
    image: Image.Image
    peak: float  # the brightest value of a greyscale image deeper than 8 bits, else NaN


class WhiteLevel(NamedTuple):
    """The value that counts as white in greyscale deeper than 8 bits."""

    value: float | None = None
    is_fixed: bool = False  # set by the user, not found in the data

    def for_peak(self, peak: float) -> float:
        # Far above the dataset's white is another bit depth, not a brighter image.
        if self.value and (self.is_fixed or peak <= 4 * self.value):
            return self.value
        return next((level for level in (1, _EIGHT_BIT, _TWELVE_BIT, _SIXTEEN_BIT) if peak <= level), peak)


BY_DEPTH = WhiteLevel()


@dataclass(frozen=True)
class Preprocessing:
    """Keep the central `window`, resize to `stored` square, then crop to `size`."""

    size: int
    stored: int
    window: tuple[float, ...] | None = None
    white_level: float | None = None
    white_is_fixed: bool = False

    @property
    def white(self) -> WhiteLevel:
        return WhiteLevel(self.white_level, self.white_is_fixed)

    @staticmethod
    def side_with_margin(size: int) -> int:
        """The paper's margin for random crops.

        >>> [Preprocessing.side_with_margin(size) for size in (120, 299)]
        [128, 320]
        """
        return 8 * math.ceil(size * 16 / 15 / 8)

    def load(self, source: ImageSource) -> tuple[np.ndarray, float]:
        """The stored square, (stored, stored, 3), and the image's peak."""
        # JPEG can decode at reduced size; from four times the target the difference is negligible.
        image, peak = decode(source, self.white, at_least=None if self.window else 4 * self.stored)
        if self.window:
            width, height = (round(side * share) for side, share in zip(image.size, self.window, strict=True))
            left, top = (image.width - width) // 2, (image.height - height) // 2
            image = image.crop((left, top, left + width, top + height))
        return np.asarray(image.resize((self.stored, self.stored), Image.Resampling.BILINEAR)), peak

    @property
    def centre(self) -> slice:
        """The rows, and the columns, that evaluation keeps of a stored square."""
        start = (self.stored - self.size) // 2
        return slice(start, start + self.size)


def decode(source: ImageSource, white_level: WhiteLevel = BY_DEPTH, at_least: int | None = None) -> Decoded:
    """An upright 8-bit RGB image. Raises BadImage; never substitutes pixels."""
    try:
        if isinstance(source, np.ndarray):
            return _as_rgb(_from_array(source), white_level)
        if isinstance(source, Image.Image):
            return _as_rgb(source, white_level)
        if Path(source).stat().st_size == 0:
            raise BadImage("empty file")
        with (
            warnings.catch_warnings(action="ignore"),  # Pillow's remarks on size and metadata
            Image.open(source, formats=_FORMATS) as image,
        ):
            if image.width * image.height > MAX_PIXELS:
                raise BadImage(_TOO_LARGE)
            if at_least:
                image.draft(None, (at_least, at_least))
            return _as_rgb(image, white_level)
    except FileNotFoundError as error:
        raise BadImage("missing") from error
    except UnidentifiedImageError as error:
        raise BadImage("damaged, or a format that cannot be read; convert it to PNG, JPEG or TIFF") from error
    except Image.DecompressionBombError as error:
        raise BadImage(_TOO_LARGE) from error
    except BadImage:
        raise
    except Exception as error:  # Pillow's decoders raise all sorts on damaged files
        raise BadImage(f"cannot be decoded: {error}") from error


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


def _as_rgb(image: Image.Image, white_level: WhiteLevel) -> Decoded:
    image = ImageOps.exif_transpose(image)
    peak = math.nan
    if image.mode in _DEEP_MODES:
        values = np.asarray(image, dtype=np.float32)
        if not np.isfinite(values).all() or values.min() < 0:
            raise BadImage("holds negative or non-finite values; window it to 8 or 16 bits first")
        # In a 12-bit X-ray, a burnt-in marker at full white says nothing about the depth.
        unmarked = float(values.max(where=values != _SIXTEEN_BIT, initial=0))
        peak = unmarked if unmarked <= _TWELVE_BIT else float(values.max())
        white = white_level.for_peak(peak)
        image = Image.fromarray((values * (255 / white)).clip(max=255).round().astype(np.uint8))
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return Decoded(image if image.mode == "RGB" else image.convert("RGB"), peak)


def shared_white_level(peaks: np.ndarray) -> float | None:
    """White for all the deep images of a dataset, so that a dim image stays dimmer than a bright one.

    None if there are none, or if each is plainly either 12-bit or 16-bit and can be read on its own.
    """
    peaks = peaks[~np.isnan(peaks)]
    if not len(peaks):
        return None
    beyond_twelve_bits = peaks[peaks > _TWELVE_BIT]
    if len(beyond_twelve_bits) and beyond_twelve_bits.min() > _FOURTEEN_BIT:
        return None
    return float(2 ** max(1, math.ceil(math.log2(peaks.max() + 1))) - 1)
