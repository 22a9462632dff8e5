"""The usual shape of a dataset's images, from a small sample of them."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from coral_lightning.data.images.decoding import Rendering, decode
from coral_lightning.errors import BadImage
from coral_lightning.system.digests import text_digests

_SAMPLE = 12


def usual_aspect(root: Path, paths: Sequence[str]) -> float:
    """The width over the height. Three quarters of the images are at least this oblong, so mixed shapes give 1."""
    aspects = []
    for row in np.argsort(text_digests(paths))[:_SAMPLE]:  # more images seldom change this sample
        with suppress(BadImage):  # reported when all the images are decoded
            image = decode(root / paths[row], Rendering(white_level=1, white_is_fixed=True), at_least=64).image
            aspects.append(image.width / image.height)
    return float(np.clip(1, *np.quantile(aspects or [1], [0.25, 0.75])))
