"""dlib's face detector and 68 landmarks, as in the paper."""

import cmath
import math
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from coral_lightning.errors import UserError, require_extra
from coral_lightning.faces.geometry import Similarity, eye_line, nose_centred

_SYSTEM_LANDMARKS = "/usr/share/dlib/shape_predictor_68_face_landmarks.dat"
_LONGEST_SEARCHED = 1600
# dlib cuts at 0, which misses about one tilted face in ten, so weaker candidates get a second look.
_CANDIDATE_SCORE, _FACE_SCORE = -0.7, -0.15
_TURNS = (0, 20, -20)  # degrees, tried until a face is found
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
        return next(filter(None, (self._find_turned(image, degrees) for degrees in _TURNS)), [])

    def _find_turned(self, image: Image.Image, degrees: float) -> list[np.ndarray]:
        # The detector needs faces of about 80 pixels, and its time grows with the area.
        scale = cmath.rect(min(2.0, _LONGEST_SEARCHED / max(image.size)), math.radians(degrees))
        corners = scale * np.array([0, image.width, image.height * 1j, complex(*image.size)])
        size = (round(np.ptp(corners.real)) + 2 * _BORDER, round(np.ptp(corners.imag)) + 2 * _BORDER)
        view = Similarity(scale, complex(*size) / 2 - corners.mean())
        candidates = self._search(view.warp(image, size))
        faces: list[np.ndarray] = []
        for score, points in (self._refine(image, score, view.undo(points)) for score, points in candidates):
            if score > _FACE_SCORE and not any(_same_face(points, other) for other in faces):
                faces.append(points)
        return sorted(faces, key=lambda points: points.real.mean())

    def _refine(self, image: Image.Image, score: float, points: np.ndarray) -> tuple[float, np.ndarray]:
        """Look again, upright and at a standard size: a true face scores higher and its landmarks are more exact."""
        view = nose_centred(points, _UPRIGHT_EYES, _UPRIGHT_SIZE)
        for upright_score, found in self._search(view.warp(image, _UPRIGHT_SIZE)):
            if _same_face(view.undo(found), points):
                return max(score, upright_score), view.undo(found)
        return score, points

    def _search(self, image: Image.Image) -> list[tuple[float, np.ndarray]]:
        """Scores and landmarks, best first."""
        detector, predictor = _models(self._file)
        grey = np.array(image.convert("L"))
        boxes, scores, _ = detector.run(grey, 0, _CANDIDATE_SCORE)
        landmarks = [np.array([complex(p.x, p.y) for p in predictor(grey, box).parts()]) for box in boxes]
        return list(zip(scores, landmarks, strict=True))


def _same_face(first: np.ndarray, second: np.ndarray) -> bool:
    return abs((first - second).mean()) < abs(eye_line(second))


@cache
def _models(landmarks: Path) -> tuple[Any, Any]:
    import dlib

    try:
        return dlib.get_frontal_face_detector(), dlib.shape_predictor(str(landmarks))
    except RuntimeError as error:
        raise UserError(f"{landmarks} is not dlib's 68-point landmark model. Unpack it first.") from error
