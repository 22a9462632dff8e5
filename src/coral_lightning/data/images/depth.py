"""Images deeper than 8 bits: their values, and what counts as white in them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from coral_lightning.errors import BadImage

# A level that scales each image by its own peak. It serves only until the dataset's level is known.
PROVISIONAL_WHITE = math.inf
_DEEP_MODES = ("I", "F", "I;16", "I;16L", "I;16B", "I;16N")
_TWELVE_BIT, _SIXTEEN_BIT = 4095, 65535
_OVERSHOOT = 1.25  # sharpening and resampling leave values a little above white
_MOST_CLIPPED = 0.01  # share of the pixels, as in burnt-in markers
_PHOTOMETRIC_TAG, _WHITE_IS_ZERO = 262, 0
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if np.little_endian else "L"}


class WhiteLevel(NamedTuple):
    value: float | None = None
    is_fixed: bool = False  # set by the user, not found in the data


class Deep(NamedTuple):
    values: np.ndarray  # (height, width) or (height, width, 3)
    is_inverted: bool = False  # zero is white
    declared_white: float | None = None  # where the file itself says

    def peak(self) -> float:
        """The brightest value, or NaN if the image's depth is plain without knowing its dataset."""
        if self.values.dtype.kind != "u" and not (np.isfinite(self.values).all() and self.values.min() >= 0):
            raise BadImage("holds negative or non-finite values; window it to 8 or 16 bits first")
        peak = float(self.values.max())
        if self.declared_white or (self.values.dtype.kind == "f" and peak <= _OVERSHOOT):
            return math.nan
        if peak == _SIXTEEN_BIT:  # in a 12-bit X-ray, a burnt-in marker at full white says nothing about the depth
            unmarked = float(self.values.max(where=self.values != _SIXTEEN_BIT, initial=0))
            return unmarked if 0 < unmarked <= _TWELVE_BIT else peak
        return peak

    def white(self, level: WhiteLevel, peak: float) -> float:
        if math.isnan(peak):
            own = self.declared_white or 1.0
            return level.value if level.value and level.is_fixed and level.value <= own * _OVERSHOOT else own
        if level.value == PROVISIONAL_WHITE:
            return white_level_for(peak)
        if level.value is None:
            if white_level_for(peak) == _SIXTEEN_BIT or not peak:  # no other depth is possible, or none matters
                return _SIXTEEN_BIT
            raise BadImage(
                f"deeper than 8 bits, with values up to {peak:g}, and the model knows no depth; "
                f"give white_level, such as white_level={white_level_for(peak):g}"
            )
        is_brighter = not level.is_fixed and peak > _OVERSHOOT * level.value
        if is_brighter and (self.values > _OVERSHOOT * level.value).mean() > _MOST_CLIPPED:
            raise BadImage(
                f"has values up to {peak:g}, but white was {level.value:g} in training; "
                f"give white_level, such as white_level={white_level_for(peak):g}"
            )
        return level.value

    def eight_bit(self, white: float) -> Image.Image:
        if self.values.ndim == 3 and white == _SIXTEEN_BIT:
            pixels = (self.values >> 8).astype(np.uint8)
        else:
            scaled = np.multiply(self.values, np.float32(255 / white), dtype=np.float32)
            pixels = np.rint(np.minimum(scaled, 255, out=scaled), out=scaled).astype(np.uint8)
        return Image.fromarray(255 - pixels if self.is_inverted else pixels)


def white_level_for(peak: float) -> float:
    """The smallest bit depth that holds a value.

    >>> white_level_for(4000), white_level_for(4096)
    (4095.0, 8191.0)
    """
    return float(2 ** max(1, math.ceil(math.log2(peak + 1))) - 1)


def deep_values(image: Image.Image, reopen: Callable[[], Image.Image] | None) -> Deep | None:
    """The upright values of an image that has not been loaded yet, or None if it has 8 bits."""
    if image.mode in _DEEP_MODES:
        # Pillow inverts an 8-bit WhiteIsZero TIFF, but not a deeper one.
        is_inverted = getattr(image, "tag_v2", {}).get(_PHOTOMETRIC_TAG) == _WHITE_IS_ZERO
        return Deep(np.asarray(ImageOps.exif_transpose(image)), is_inverted)
    tiles: Any = getattr(image, "tile", None)
    layout = tiles and tiles[0].args and (tiles[0].args if isinstance(tiles[0].args, str) else tiles[0].args[0])
    if not (reopen and isinstance(layout, str) and layout.startswith("RGB") and layout[:-1].endswith(";16")):
        return None
    # Of 16-bit colour Pillow keeps the top byte. Told the opposite byte order, it gives the bottom one.
    swapped = layout[:-1] + _OTHER_BYTE[layout[-1]]
    with reopen() as again:
        again.tile = [  # type: ignore[attr-defined]
            tile._replace(args=swapped if isinstance(tile.args, str) else (swapped, *tile.args[1:])) for tile in tiles
        ]
        top, bottom = (np.asarray(ImageOps.exif_transpose(part)).astype(np.uint16) for part in (image, again))
    values = top << 8 | bottom
    is_transparent = image.mode == "RGBA" and top[..., 3].min() == 0 and top[..., :3].max() > 127
    return None if is_transparent else Deep(values[..., :3])
