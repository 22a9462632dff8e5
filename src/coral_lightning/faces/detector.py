"""dlib's face detector and 68 landmarks, as in the paper."""

import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from coral_lightning.errors import UserError, require_extra
from coral_lightning.faces.geometry import Similarity, nose_centred

_SYSTEM_LANDMARKS = "/usr/share/dlib/shape_predictor_68_face_landmarks.dat"
_LONGEST_SEARCHED = 1600
_BORDER = 48  # lets the detector see faces that fill the picture
_UPRIGHT_SIZE, _UPRIGHT_EYES = (256, 256), 56


@dataclass
class FaceDetector:
    """Holds only a path, so that it can be sent to other processes."""

    landmarks: str | None = None

    def __post_init__(self) -> None:
        require_extra("faces", "dlib")
        self._file = Path(self.landmarks or os.environ.get("CORAL_LANDMARKS") or _SYSTEM_LANDMARKS).expanduser()
        if not self._file.is_file():
            raise UserError(
                f"There is no landmark model at {self._file}. Install it (apt install libdlib-data), or unpack "
                "http://dlib.net/files/shape_predictor_68_face_landmarks.dat.bz2 and give landmarks=FILE."
            )
        _models(self._file)  # before any fork, so that workers share it

    def find(self, image: Image.Image) -> list[np.ndarray]:
        """The 68 landmarks of each face, left to right."""
        # The detector needs faces of about 80 pixels, and its time grows with the area.
        zoom = min(2.0, _LONGEST_SEARCHED / max(image.size))
        view = Similarity(zoom, complex(_BORDER, _BORDER))
        size = (round(zoom * image.width) + 2 * _BORDER, round(zoom * image.height) + 2 * _BORDER)
        faces = [self._refine(image, view.undo(points)) for points in self._search(view.warp(image, size))]
        return sorted(faces, key=lambda points: points.real.mean())

    def _refine(self, image: Image.Image, points: np.ndarray) -> np.ndarray:
        """Landmarks are more exact on an upright face of a standard size."""
        view = nose_centred(points, _UPRIGHT_EYES, _UPRIGHT_SIZE)
        again = [view.undo(found) for found in self._search(view.warp(image, _UPRIGHT_SIZE))]
        same_face = [found for found in again if abs((found - points).mean() * view.scale) < _UPRIGHT_EYES]
        return same_face[0] if same_face else points

    def _search(self, image: Image.Image) -> list[np.ndarray]:
        detector, predictor = _models(self._file)
        grey = np.array(image.convert("L"))
        return [np.array([complex(p.x, p.y) for p in predictor(grey, box).parts()]) for box in detector(grey)]


@cache
def _models(landmarks: Path) -> tuple[Any, Any]:
    import dlib

    try:
        return dlib.get_frontal_face_detector(), dlib.shape_predictor(str(landmarks))
    except RuntimeError as error:
        raise UserError(f"{landmarks} is not dlib's 68-point landmark model. Unpack it first.") from error
