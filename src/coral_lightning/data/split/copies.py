"""Finding images that are re-saved or resized copies of each other.

Likeness alone does not make a copy: the solar cells of one module are more alike than a photo and its thumbnail.
A copy stands out: it is far nearer to its original than the original's other neighbours are.
"""

from collections.abc import Iterator

import numpy as np
from PIL import Image

_THUMBNAIL, _FREQUENCIES = 32, 16
_PATTERN = _FREQUENCIES**2
SIGNATURE_LENGTH = _PATTERN + 2
_STEPS = np.arange(_FREQUENCIES)
_COSINES = np.cos(np.pi * np.outer(_STEPS, np.arange(_THUMBNAIL) + 0.5) / _THUMBNAIL)
_EMPHASIS = np.hypot(*np.meshgrid(_STEPS, _STEPS))  # or the lighting would outweigh the detail
_FLAT = 1000.0  # a norm below which an image is too even to be recognised

# Distances are 1 - correlation.
_ALWAYS_A_COPY, _NEVER_A_COPY = 2e-4, 0.05
_BRIGHTNESS_DRIFT, _CONTRAST_DRIFT = 3.0, 0.1  # how far saving moves the grey level, and the logarithm of the norm
_CROWD = 8  # the neighbour whose distance shows how alike unrelated images are
_BLOCK, _SORTINGS = 512, 5
_SKETCH_BITS, _BITS_APART = 128, 4


def signature(image: Image.Image) -> np.ndarray:
    """The low frequencies of a grey thumbnail, as a unit vector or zero if it is flat; then its tone."""
    thumbnail = np.asarray(image.convert("L").resize((_THUMBNAIL,) * 2, Image.Resampling.BILINEAR, reducing_gap=8))
    spectrum = (_COSINES @ thumbnail @ _COSINES.T * _EMPHASIS).ravel()
    norm = np.linalg.norm(spectrum)
    tone = np.mean(thumbnail) / _BRIGHTNESS_DRIFT, np.log(norm + 1) / _CONTRAST_DRIFT
    return np.r_[spectrum / norm if norm > _FLAT else 0 * spectrum, tone]


def copy_pairs(signatures: np.ndarray) -> np.ndarray:
    """Rows of two indices. Only images that sort close together are compared, so the time is near linear."""
    crowd = np.ones(len(signatures))
    found = [np.zeros((3, 0))]
    for block in _blocks(signatures):
        vectors = _unit(signatures[block])
        distances = 1 - vectors @ vectors.T
        np.fill_diagonal(distances, np.inf)
        rows = np.flatnonzero(distances.min(1) < _NEVER_A_COPY)
        count = max(1, min(_CROWD, len(block) - 1))
        nearest = np.argpartition(distances[rows], count - 1, axis=1)[:, :count]
        near = distances[rows[:, None], nearest]
        crowd[block[rows]] = np.minimum(crowd[block[rows]], near[:, -1])
        found.append(np.stack([np.repeat(block[rows], count), block[nearest].ravel(), near.ravel()]))
    *ends, distance = np.concatenate(found, axis=1)
    pairs = np.stack(ends, axis=1).astype(np.int64)
    usual = crowd[pairs].min(1)
    # The more alike the neighbours, the more a copy must stand out from them.
    limit = (usual * (usual / 2).clip(0.012, 0.1)).clip(_ALWAYS_A_COPY, _NEVER_A_COPY)
    has_same_tone = (np.abs(np.diff(signatures[:, _PATTERN:][pairs], axis=1)) <= 1).all((1, 2))
    return pairs[distance < np.where(has_same_tone, limit, _ALWAYS_A_COPY)]


def sketches(signatures: np.ndarray) -> np.ndarray:
    """128 bits for each image: enough to know a copy again, and too few to show the image."""
    directions = np.random.RandomState(0).normal(size=(_PATTERN, _SKETCH_BITS)).astype(np.float32)  # never changes
    return np.packbits(_unit(signatures) @ directions > 0, axis=1)


def resemble(new: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Whether each new sketch is within a few bits of a known one."""
    first, second = (np.unpackbits(part).reshape(-1, _SKETCH_BITS) * np.float32(2) - 1 for part in (new, known))
    blocks = np.array_split(first, 1 + len(first) // _BLOCK)
    return np.concatenate([(block @ second.T).max(1, initial=0) for block in blocks]) >= _SKETCH_BITS - 2 * _BITS_APART


def _unit(signatures: np.ndarray) -> np.ndarray:
    vectors = signatures[:, :_PATTERN].astype(np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-9)


def _blocks(signatures: np.ndarray) -> Iterator[np.ndarray]:
    """Sets of alike images: runs of an order by the signs of random projections, for several such orders."""
    count = len(signatures)
    if count <= 6 * _BLOCK:
        yield np.arange(count)
        return
    directions = np.random.default_rng(0).normal(size=(_PATTERN, _SORTINGS * 24)).astype(np.float32)
    projections = np.concatenate([_unit(part) @ directions for part in np.array_split(signatures, count // _BLOCK)])
    for signs in np.split(projections > projections.mean(0), _SORTINGS, axis=1):
        yield from np.array_split(np.argsort(signs @ 2 ** np.arange(24), kind="stable"), count // _BLOCK)
