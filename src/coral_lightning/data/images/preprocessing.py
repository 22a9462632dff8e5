"""From a decoded image to the pixels that a network sees. Training and prediction share these steps."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from coral_lightning.data.images.decoding import Decoded, ImageSource, Rendering, decode
from coral_lightning.errors import UserError
from coral_lightning.settings import DatasetSettings

MAX_IMAGE_SIZE = 2048


@dataclass(frozen=True)
class Preprocessing(Rendering):
    """Render the image, keep the central `window`, resize to `stored` square, then crop to `size`."""

    size: int
    stored: int
    window: tuple[float, ...] | None = None

    def with_white_level(self, level: float | None) -> "Preprocessing":
        """With the level that a user gave, if any."""
        if level is not None and not 0 < level < math.inf:
            raise UserError(f"white_level={level} must be positive, such as 4095 for 12-bit images.")
        return self if level is None else replace(self, white_level=level, white_is_fixed=True)

    @staticmethod
    def size_with_margin(size: int) -> int:
        """The paper's margin for random crops.

        >>> [Preprocessing.size_with_margin(size) for size in (120, 299)]
        [128, 320]
        """
        return 8 * math.ceil(size * 16 / 15 / 8)

    def decode(self, source: ImageSource) -> Decoded:
        """A large image may come back reduced. For its full size, call `decoding.decode(source, preprocessing)`."""
        # From four times the target size, the difference is negligible.
        return decode(source, self, at_least=None if self.window else 4 * self.stored)

    def square(self, image: Image.Image) -> np.ndarray:
        """The stored square, (stored, stored, 3)."""
        if self.window:
            width, height = (round(length * share) for length, share in zip(image.size, self.window, strict=True))
            left, top = (image.width - width) // 2, (image.height - height) // 2
            image = image.crop((left, top, left + width, top + height))
        return np.asarray(image.resize((self.stored, self.stored), Image.Resampling.BILINEAR).convert("RGB"))

    def load(self, source: ImageSource) -> np.ndarray:
        return self.square(self.decode(source).image)

    def centre(self, squares: Any) -> Any:
        """What evaluation keeps of a stored square, or of an array or a tensor of them."""
        start = (self.stored - self.size) // 2
        return squares[..., start : start + self.size, start : start + self.size, :]


def preprocessing_for(settings: DatasetSettings, image_size: int) -> Preprocessing:
    """The preprocessing of a new model."""
    if not 16 <= image_size <= MAX_IMAGE_SIZE:
        raise UserError(f"image_size={image_size} must lie between 16 and {MAX_IMAGE_SIZE}.")
    window = tuple(settings.window) if settings.window else None
    if window and not (len(window) == 2 and all(0 < share <= 1 for share in window)):
        raise UserError("dataset.window is two shares, of the width and of the height, such as [0.7,0.6].")
    stored = Preprocessing.size_with_margin(image_size) if settings.margin else image_size
    return Preprocessing(image_size, stored, window).with_white_level(settings.white_level)
