"""Images of more than 8 bits for each channel, and the white level that scales them to 8 bits."""

import math
from typing import NamedTuple

import numpy as np
from PIL import Image

from coral_lightning.errors import BadImage, UserError

# This level scales each image by its own bit depth. It serves only until the dataset's level is known.
PROVISIONAL_WHITE = math.inf
_TWELVE_BIT, _SIXTEEN_BIT = 4095, 65535
_COMMON_WHITE_LEVELS = (1023, 4095)
_OVERSHOOT = 1.25  # sharpening and resampling leave values a little above white
_HOT_PIXELS, _HOT_SHARE = 12, 0.0001  # whichever is more
_MARKER_SHARE = 0.01  # of an image's pixels, as in burnt-in text
_LARGE = 100_000  # from this many values, a percentile is taken from a sample
_OUTLIER_SHARE = 0.02  # of a dataset's images


class Brightness(NamedTuple):
    """Both are NaN for an image that needs no white level."""

    peak: float = math.nan  # the brightest value, apart from hot pixels
    bulk: float = math.nan  # the 99th percentile


class HighBitDepth(NamedTuple):
    values: np.ndarray  # (height, width) or (height, width, 3)
    is_inverted: bool = False  # zero is white
    declared_white: float | None = None  # where the file itself says
    alpha: np.ndarray | None = None  # uint8
    padding: np.ndarray | None = None  # true for the pixels that are shown black

    def brightness(self, ignore_hot_pixels: bool) -> Brightness:
        values = self.values.ravel()
        if values.dtype.kind != "u" and not (np.isfinite(values).all() and values.min() >= 0):
            raise BadImage("holds negative or non-finite values; window it to 8 or 16 bits first")
        if self.declared_white:
            return Brightness()
        sample = np.sort(values[:: 1 if values.size < _LARGE else 31])
        bulk = float(sample[-1 - int(_MARKER_SHARE * sample.size)])
        brightest = np.sort(np.append(values[values > bulk], bulk))
        hot = max(_HOT_PIXELS, int(_HOT_SHARE * values.size)) if ignore_hot_pixels else 0
        peak = float(brightest[-1 - hot :][0] or brightest[-1])
        if values.dtype.kind == "f" and peak <= _OVERSHOOT:
            return Brightness()
        if peak == _SIXTEEN_BIT:  # in a 12-bit X-ray, a burnt-in marker at full white says nothing about the bit depth
            unmarked = float(values.max(where=values != _SIXTEEN_BIT, initial=0))
            peak = unmarked if 0 < unmarked <= _TWELVE_BIT else peak
        return Brightness(peak, min(peak, bulk))

    def white(self, level: float | None, is_fixed: bool, brightness: Brightness) -> float:
        """The value that becomes 255, given the model's level. A level that the user has fixed is never doubted."""
        peak = brightness.peak
        if math.isnan(peak):
            own = self.declared_white or 1.0
            return level if level and is_fixed and level <= own * _OVERSHOOT else own
        if level == PROVISIONAL_WHITE:
            return white_level_for(peak)
        remedy = f"give white_level, such as white_level={white_level_for(peak):g}"
        if level is None:
            if white_level_for(peak) == _SIXTEEN_BIT or not peak:  # no other bit depth is possible, or none matters
                return _SIXTEEN_BIT
            raise BadImage(f"has values up to {peak:g}, and the model knows no bit depth above 8; {remedy}")
        if not is_fixed and brightness.bulk > _OVERSHOOT * level:
            raise BadImage(f"has values up to {peak:g}, but white was {level:g} in training; {remedy}")
        return level

    def eight_bit(self, white: float) -> Image.Image:
        if self.values.ndim == 3 and self.values.dtype.kind == "u" and white == _SIXTEEN_BIT:
            pixels = (self.values >> 8).astype(np.uint8)  # as Pillow does
        else:
            scaled = np.multiply(self.values, np.float32(255 / white), dtype=np.float32)
            pixels = np.rint(np.minimum(scaled, 255, out=scaled), out=scaled).astype(np.uint8)
        if self.is_inverted:
            pixels = 255 - pixels
        if self.padding is not None:
            pixels[self.padding] = 0
        return Image.fromarray(pixels if self.alpha is None else np.dstack([pixels, self.alpha]))


def white_level_for(peak: float) -> float:
    """The white of the smallest bit depth that holds a value.

    >>> white_level_for(4000), white_level_for(4096)
    (4095.0, 8191.0)
    """
    return float(2 ** max(1, math.ceil(math.log2(peak + 1))) - 1)


def dataset_white_level(paths: np.ndarray, peaks: np.ndarray, bulks: np.ndarray) -> float:
    """One level for all images, which bright spots in a few of them do not raise. Refuses a mix of bit depths."""
    outliers = min(math.ceil(_OUTLIER_SHARE * len(peaks)), len(peaks) - 1)
    ceiling = max(np.sort(peaks)[-1 - outliers], bulks.max()) or peaks.max()
    white = white_level_for(ceiling)
    peaks = peaks.clip(max=white)
    for level in _COMMON_WHITE_LEVELS:
        # Exposure varies gradually. Images that fill one bit depth, with a wide gap above them, are another format.
        is_above = peaks > _OVERSHOOT * level
        if is_above.any() and peaks[is_above].min() > 6 * level and (peaks[~is_above] > level / 2).any():
            raise UserError(
                f"The images seem to have different bit depths. Values stay within about {level} in "
                f"{(~is_above).sum():,} of them, such as {paths[~is_above][0]}, and go far beyond that in "
                f"{is_above.sum():,}, such as {paths[is_above][0]}. Convert them to one bit depth. "
                f"If the first kind really is darker, set dataset.white_level={white:.0f}."
            )
    return white
