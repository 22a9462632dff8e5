"""Synthetic images for the demo and the tests: a disc that grows with the grade, on a noisy ground."""

from pathlib import Path

import numpy as np
from filelock import FileLock
from PIL import Image

from coral_lightning.data.images.cache import cache_root
from coral_lightning.data.read.folder import read_folder
from coral_lightning.data.read.source import Source
from coral_lightning.errors import UserError
from coral_lightning.settings import DatasetSettings
from coral_lightning.system.files import replacing

GRADES = 10
_SIDE = 64
_MARKER = ".synthetic"


def read_synthetic(settings: DatasetSettings) -> Source:
    """Draw the images once, as real files, so that they take the same path as a user's."""
    root = Path(settings.root) if settings.root else cache_root() / f"synthetic-{settings.count}"
    if any(root.glob("[!.]*")) and not (root / _MARKER).exists():
        raise UserError(
            f"dataset=synthetic would draw images into {root}, which is in use. Did you mean dataset=folder?"
        )
    root.mkdir(parents=True, exist_ok=True)
    (root / _MARKER).touch()
    with FileLock(root / ".lock"):
        for number in range(settings.count):
            grade = 1 + number % GRADES
            file = root / str(grade) / f"{number:06d}.png"
            if not file.exists():
                with replacing(file) as partial:
                    draw(grade, np.random.default_rng(number)).save(partial, "PNG", compress_level=1)
    return read_folder(DatasetSettings(root=str(root)))


def draw(grade: int, random: np.random.Generator) -> Image.Image:
    radius = 4 + 1.8 * (grade + random.normal(0, 0.35))  # neighbouring grades overlap, as real ones do
    centre = random.uniform(26, 38, 2)
    inside = np.hypot(*(np.indices((_SIDE, _SIDE)) - centre[:, None, None])) < radius
    colours = np.where(inside[..., None], random.uniform(140, 240, 3), random.uniform(20, 110, 3))
    return Image.fromarray((colours + random.normal(0, 15, colours.shape)).clip(0, 255).astype(np.uint8))
