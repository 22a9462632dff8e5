"""Similarity transforms. Points are complex numbers, x + iy, so a transform is `scale * z + shift`."""

from typing import NamedTuple

import numpy as np
from PIL import Image

# Places in dlib's 68 landmarks.
LEFT_EYE, RIGHT_EYE, NOSE_TIP = slice(36, 42), slice(42, 48), 30
STABLE = [36, 39, 42, 45, 27, 30, 33, 48, 54]  # eye corners, nose, mouth corners


class Similarity(NamedTuple):
    scale: complex  # its length zooms and its angle turns
    shift: complex

    @staticmethod
    def fit(source: np.ndarray, target: np.ndarray) -> "Similarity":
        """The least-squares transform from `source` to `target`."""
        centred = source - source.mean()
        scale = np.vdot(centred, target - target.mean()) / np.vdot(centred, centred)
        return Similarity(scale, target.mean() - scale * source.mean())

    def undo(self, points: np.ndarray) -> np.ndarray:
        return (points - self.shift) / self.scale

    def warp(self, image: Image.Image, size: tuple[int, int]) -> Image.Image:
        # Pillow's affine transform does not smooth when it shrinks, so reduce the image first.
        factor = max(1, int(1 / abs(self.scale)))
        a = 1 / (self.scale * factor)
        b = -self.shift * a
        matrix = (a.real, -a.imag, b.real, a.imag, a.real, b.imag)
        return image.reduce(factor).transform(size, Image.Transform.AFFINE, matrix, Image.Resampling.BICUBIC)


def eye_line(landmarks: np.ndarray) -> complex:
    """From the eye on the image's left to the other."""
    return landmarks[RIGHT_EYE].mean() - landmarks[LEFT_EYE].mean()


def nose_centred(landmarks: np.ndarray, eye_distance: float, size: tuple[int, int]) -> Similarity:
    """Level the eyes at a given distance, with the nose tip at the centre."""
    scale = eye_distance / eye_line(landmarks)
    return Similarity(scale, complex(*size) / 2 - scale * landmarks[NOSE_TIP])
