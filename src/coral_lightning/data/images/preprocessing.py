"""From a decoded image to the pixels that a network sees. Training and prediction share these steps."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from coral_lightning.data.images.decoding import Decoded, ImageSource, Rendering, decode
from coral_lightning.errors import UserError
from coral_lightning.settings import DatasetSettings, as_list

MAX_IMAGE_SIZE = 2048


class Size(NamedTuple):
    """The height and the width of an image, in pixels."""

    height: int
    width: int

    @staticmethod
    def of(key: Any) -> "Size":
        """From the value of `image_size`: one number for a square, or a height and a width."""
        sides = as_list(key) * (2 if isinstance(key, int) else 1)
        if len(sides) != 2 or not all(isinstance(side, int) for side in sides):
            raise UserError(f"image_size={key} must be a number of pixels, or [HEIGHT,WIDTH].")
        return Size(*sides)

    @property
    def area(self) -> int:
        return self.height * self.width

    @property
    def key(self) -> int | list[int]:
        """As the value of `image_size`."""
        return self.height if self.height == self.width else list(self)

    def __str__(self) -> str:
        return str(self.height) if self.height == self.width else f"[{self.height},{self.width}]"


@dataclass(frozen=True)
class Preprocessing(Rendering):
    """Render the image, keep the central `window`, resize it to `stored`, then crop it to `size`."""

    size: Size
    stored: Size
    window: tuple[float, ...] | None = None

    def with_white_level(self, level: float | None) -> "Preprocessing":
        """With the level that a user gave, if any."""
        if level is not None and not 0 < level < math.inf:
            raise UserError(f"white_level={level} must be positive, such as 4095 for 12-bit images.")
        return self if level is None else replace(self, white_level=level, white_is_fixed=True)

    def decode(self, source: ImageSource) -> Decoded:
        """A large image may come back reduced. For its full size, call `decoding.decode(source, preprocessing)`."""
        # From four times the target size, the difference is negligible.
        return decode(source, self, at_least=None if self.window else 4 * max(self.stored))

    def resize(self, image: Image.Image) -> np.ndarray:
        """The pixels that are stored, as (height, width, 3)."""
        if self.window:
            width, height = (round(length * share) for length, share in zip(image.size, self.window, strict=True))
            left, top = (image.width - width) // 2, (image.height - height) // 2
            image = image.crop((left, top, left + width, top + height))
        return np.asarray(image.resize(self.stored[::-1], Image.Resampling.BILINEAR).convert("RGB"))

    def load(self, source: ImageSource) -> np.ndarray:
        return self.resize(self.decode(source).image)

    def centre(self, stored: Any) -> Any:
        """What prediction keeps of a stored image, or of an array or a tensor of them."""
        top, left = ((outer - inner) // 2 for outer, inner in zip(self.stored, self.size, strict=True))
        return stored[..., top : top + self.size.height, left : left + self.size.width, :]


def preprocessing_for(settings: DatasetSettings, size: Size) -> Preprocessing:
    """The preprocessing of a new model."""
    window = tuple(settings.window) if settings.window else None
    if window and not (len(window) == 2 and all(0 < share <= 1 for share in window)):
        raise UserError("dataset.window is two shares, of the width and of the height, such as [0.7,0.6].")
    return resized(Preprocessing(size, size, window), size, settings.margin).with_white_level(settings.white_level)


def resized(steps: Preprocessing, size: Size, has_margin: bool) -> Preprocessing:
    """The same steps for another image size."""
    if not all(16 <= side <= MAX_IMAGE_SIZE for side in size):
        raise UserError(f"image_size={size} must lie between 16 and {MAX_IMAGE_SIZE}.")
    # The paper crops 120 pixels from 128, and 299 from 320.
    stored = Size(*(8 * math.ceil(side * 16 / 15 / 8) for side in size)) if has_margin else size
    return replace(steps, size=size, stored=stored)
