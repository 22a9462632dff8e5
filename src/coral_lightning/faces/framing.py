"""Cutting faces from whole photos so that they sit as they did in a model's training images.

A framing is {"size": [width, height], "points": [[x, y], ...]}: where the stable landmarks lie in a typical image.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from coral_lightning.data.images.decoding import decode
from coral_lightning.data.read.listing import walk_images
from coral_lightning.errors import BadImage, UserError
from coral_lightning.faces.detector import FaceDetector
from coral_lightning.faces.geometry import STABLE, Similarity
from coral_lightning.system.parallel import parallel_map

_SAMPLE = 64
_SAME_FRAMING = 0.02  # share of the width


@dataclass(frozen=True)
class FaceFramer:
    detector: FaceDetector
    framing: dict[str, Any]

    def frame(self, photo: Image.Image) -> list[tuple[Image.Image, list[int]]]:
        """Each face, framed, with the box of its landmarks in the photo."""
        width, height = self.framing["size"]
        target = np.array([complex(x * width, y * height) for x, y in self.framing["points"]])
        return [
            (
                Similarity.fit(points[STABLE], target).warp(photo, (width, height)),
                [round(edge) for edge in (points.real.min(), points.imag.min(), points.real.max(), points.imag.max())],
            )
            for points in self.detector.find(photo)
        ]


def create_framer(framings: Sequence[dict[str, Any] | None], like: str | None, landmarks: str | None) -> FaceFramer:
    """From the framings of an ensemble's members, unless `like` names a folder of example images."""
    if like:
        folder, detector = Path(like).expanduser(), FaceDetector(landmarks)
        return FaceFramer(detector, measure_framing([folder / name for name in walk_images(folder)], detector))
    known = [framing for framing in framings if framing]
    if len(known) < len(framings):
        raise UserError(
            "This model does not record how its training faces were framed, and a guess would shift its answers. "
            "Add faces_like=FOLDER, a folder with some of its training images."
        )
    if np.ptp([framing["points"] for framing in known], axis=0).max() > _SAME_FRAMING:
        raise UserError("These models were trained on differently framed faces. Run them on whole photos one by one.")
    return FaceFramer(FaceDetector(landmarks), known[0])


def measure_framing(files: Sequence[Path], detector: FaceDetector, sample: int = _SAMPLE) -> dict[str, Any]:
    chosen = files[:: max(1, len(files) // sample)]
    found = [face for face in parallel_map(partial(_single_face, detector), chosen) if face]
    if 2 * len(found) <= len(chosen):
        raise UserError(f"Only {len(found)} of {len(chosen)} example images show exactly one face. Give other images.")
    sizes, points = zip(*found, strict=True)
    return {
        "size": np.median(sizes, axis=0).round().astype(int).tolist(),
        "points": np.median(points, axis=0).round(4).tolist(),
    }


def _single_face(detector: FaceDetector, file: Path) -> tuple[tuple[int, int], np.ndarray] | None:
    try:
        image = decode(file).image.convert("RGB")
    except BadImage:
        return None
    faces = detector.find(image)
    if len(faces) != 1:
        return None
    points = faces[0][STABLE]
    return image.size, np.stack([points.real / image.width, points.imag / image.height], axis=1)
