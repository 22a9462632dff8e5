"""Finding each image's nearest neighbour: the other image that looks most like it, in any turn or mirror."""

import numpy as np
from PIL import Image

THUMBNAIL_SIZE = 16
_BLOCK = 4096  # images compared at once
_MANY_IMAGES, _COMPONENTS = 20_000, 128  # a larger set is compared by its principal components alone


def thumbnail(pixels: np.ndarray) -> np.ndarray:
    """Shrink a uint8 RGB image to the small square by which images are compared."""
    return np.asarray(Image.fromarray(pixels).resize((THUMBNAIL_SIZE,) * 2, Image.Resampling.BOX))


class NeighbourSearch:
    """Compares thumbnails by the cosine of what remains when their own mean and the set's mean are taken away.

    Args:
        thumbnails: One result of `thumbnail` for each image.
        queries: The numbers of the images whose neighbours are wanted.
    """

    def __init__(self, thumbnails: np.ndarray, queries: np.ndarray) -> None:
        self.queries = queries
        sample = _centred(thumbnails[:: 1 + len(thumbnails) // 2000])
        self._mean, self._basis = sample.mean(0), None
        if len(thumbnails) > _MANY_IMAGES:
            vectors = self._vectors(thumbnails[:: 1 + len(thumbnails) // 2000])
            self._basis = np.linalg.eigh(vectors.T @ vectors)[1][:, -_COMPONENTS:]
        starts = range(0, len(thumbnails), _BLOCK)
        self._blocks = {start: self._vectors(thumbnails[start : start + _BLOCK]) for start in starts}
        asked = thumbnails[queries]
        self._views = [
            self._vectors(np.rot90(side, turns, (1, 2))) for side in (asked, asked[:, ::-1]) for turns in range(4)
        ]

    def nearest_outside(self, sets: np.ndarray) -> np.ndarray:
        """For each query, the most similar image that has another number in `sets`, or -1 if there is none."""
        best, nearest = np.zeros(len(self.queries), np.float32), np.full(len(self.queries), -1)
        for start, block in self._blocks.items():
            cosines = self._views[0] @ block.T
            for view in self._views[1:]:
                np.maximum(cosines, view @ block.T, out=cosines)
            cosines[sets[self.queries, None] == sets[start : start + len(block)]] = 0
            is_nearer = cosines.max(1) > best
            best[is_nearer], nearest[is_nearer] = cosines.max(1)[is_nearer], start + cosines.argmax(1)[is_nearer]
        return nearest

    def _vectors(self, thumbnails: np.ndarray) -> np.ndarray:
        vectors = _centred(thumbnails) - self._mean
        if self._basis is not None:
            vectors = vectors @ self._basis
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-6)


def _centred(thumbnails: np.ndarray) -> np.ndarray:
    values = thumbnails.reshape(len(thumbnails), -1).astype(np.float32)
    return values - values.mean(1, keepdims=True)
