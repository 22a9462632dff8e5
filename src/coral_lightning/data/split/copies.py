"""Finding images that are copies of each other: saved again, resized, mirrored or turned by quarter turns.

Likeness alone does not make a copy, since the solar cells of one module are more alike than a photo and its thumbnail.
Copies stand out instead: they are far nearer to each other than to any other image.
"""

import math
from collections.abc import Iterator
from functools import reduce

import numpy as np
from PIL import Image

_THUMBNAIL, _FREQUENCIES = 32, 16
_PATTERN = _FREQUENCIES**2
SIGNATURE_LENGTH = _PATTERN + 2
_STEPS = np.arange(_FREQUENCIES)
_COSINES = np.cos(np.pi * np.outer(_STEPS, np.arange(_THUMBNAIL) + 0.5) / _THUMBNAIL)
_EMPHASIS = np.hypot(*np.meshgrid(_STEPS, _STEPS))  # without it, the lighting would outweigh the detail
_MIRROR = np.float32(-1) ** _STEPS.astype(np.float32)  # a mirror changes the sign of the odd frequencies
_FLAT = 1000.0  # an image with a smaller norm is too even to be recognised

# A distance is 1 minus the correlation of two signatures.
_ALWAYS_A_COPY, _NEVER_A_COPY = 2e-4, 0.05
_BRIGHTNESS_DRIFT, _CONTRAST_DRIFT = 3.0, 0.1  # how far saving moves the grey level, and the logarithm of the norm
_CROWD = 8  # the distance of this neighbour, or of the first beyond the copies, shows how alike unrelated images are
_FEW_COPIES, _LARGE_SHARE = 12, 0.05
_BLOCK, _SORTINGS = 512, 5
SKETCH_BYTES, _BITS_APART = 16, 4
_CROWD_FACTOR, _CROWD_BITS = 4, 8  # a sure match has the crowd this many times as far away, and this many bits more


def signature(image: Image.Image) -> np.ndarray:
    """The low frequencies of a grey thumbnail as a unit vector (zero if it is flat), then brightness and contrast."""
    thumbnail = np.asarray(image.convert("L").resize((_THUMBNAIL,) * 2, Image.Resampling.BILINEAR, reducing_gap=8))
    spectrum = (_COSINES @ thumbnail @ _COSINES.T * _EMPHASIS).ravel()
    norm = np.linalg.norm(spectrum)
    tone = int(thumbnail.sum()) / thumbnail.size / _BRIGHTNESS_DRIFT, math.log(norm + 1) / _CONTRAST_DRIFT
    return np.concatenate([spectrum / norm if norm > _FLAT else 0 * spectrum, tone])


def find_copies(digests: np.ndarray, signatures: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Number the pictures, so that an image and all its copies have the same number."""
    _, first, images = np.unique(digests, return_index=True, return_inverse=True)
    pairs, ranks = copy_pairs(signatures[first]), ranks[first]
    sets = _components(len(first), pairs)
    # A fixed camera's views of different things can pass for copies. They give themselves away by making up most of
    # a rank, or by being many and having different labels.
    _, cell, in_cell = np.unique(sets * (ranks.max() + 1) + ranks, return_inverse=True, return_counts=True)
    alike, sizes = in_cell[cell], np.bincount(sets)[sets]
    is_mixed = (alike < sizes / 2) & (sizes > _LARGE_SHARE * len(first))
    views = sets[(sizes > _FEW_COPIES) & (is_mixed | (alike > np.bincount(ranks)[ranks] / 2))]
    return _components(len(first), pairs[~np.isin(sets[pairs[:, 0]], views)])[images]


def link(sets: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Merge the sets whose images share a code, however indirectly. The code -1 links nothing.

    >>> link(np.array([0, 0, 1, 2]), np.array([-1, 5, 5, -1])).tolist()
    [0, 0, 0, 1]
    """
    start, has_code = sets.max() + 1, codes >= 0
    return _components(start + codes.max() + 1, np.stack([sets[has_code], start + codes[has_code]], axis=1))[sets]


def copy_pairs(signatures: np.ndarray) -> np.ndarray:
    """Rows of two image numbers. Only images that sort close together are compared, so the time is nearly linear."""
    crowd = np.ones(len(signatures))
    found = [np.zeros((3, 0))]
    for block in _blocks(signatures):
        distances = _distances(_spectra(signatures[block]))
        rows = np.flatnonzero(distances.min(1) < _NEVER_A_COPY)
        distances, count = distances[rows], max(1, min(_CROWD, len(block) - 1))
        rising = np.sort(distances, axis=1)[:, : max(1, len(block) - 1)]
        places = np.arange(1, rising.shape[1])
        beyond = ((rising[:, :-1] < _limit(rising[:, 1:])) * places).max(1, initial=count - 1)
        usual = rising[range(len(rows)), beyond]
        crowd[block[rows]] = np.minimum(crowd[block[rows]], usual)
        # Besides its nearest few, each image names the first of all its copies, which holds a large set together.
        others = np.c_[np.argpartition(distances, count - 1)[:, :count], (distances < _limit(usual)[:, None]).argmax(1)]
        near = np.take_along_axis(distances, others, axis=1)
        found.append(np.stack([np.repeat(block[rows], count + 1), block[others].ravel(), near.ravel()]))
    *ends, distance = np.concatenate(found, axis=1)
    pairs = np.stack(ends, axis=1).astype(np.int64)
    has_same_tone = (np.abs(np.diff(signatures[:, _PATTERN:][pairs], axis=1)) <= 1).all((1, 2))
    return pairs[distance < np.where(has_same_tone, _limit(crowd[pairs].min(1)), _ALWAYS_A_COPY)]


def sketches(signatures: np.ndarray) -> np.ndarray:
    """128 bits for each image: enough to know a copy again, and too few to show the image."""
    return np.packbits(_sketch_signs(_spectra(signatures)) > 0, axis=1)


def resemble(signatures: np.ndarray, known: np.ndarray, surely: bool = False) -> np.ndarray:
    """Whether each image, in some turn or mirror, has nearly the same sketch as one of those in `known`.

    A fixed camera's views of different things can have that too. To be a copy `surely`, the match must also stand out.
    """
    stored = np.unpackbits(known).reshape(-1, 8 * SKETCH_BYTES) * np.float32(2) - 1
    if not len(stored):
        return np.zeros(len(signatures), dtype=bool)
    found, crowd = [], min(_CROWD, len(stored)) - 1
    for block in np.array_split(_spectra(signatures), 1 + len(signatures) // _BLOCK):
        mirrors = [block, block * _MIRROR, block * _MIRROR[:, None], block * _MIRROR * _MIRROR[:, None]]
        views = [*mirrors, *(mirror.transpose(0, 2, 1) for mirror in mirrors)]
        bits_apart = (8 * SKETCH_BYTES - reduce(np.maximum, (_sketch_signs(view) @ stored.T for view in views))) / 2
        nearest = bits_apart.min(1)
        found.append(is_near := nearest <= _BITS_APART)
        if surely:
            usual = np.partition(bits_apart[is_near], crowd)[:, crowd]
            is_near[is_near] = usual >= _CROWD_FACTOR * nearest[is_near] + _CROWD_BITS
    return np.concatenate(found)


def _sketch_signs(spectra: np.ndarray) -> np.ndarray:
    # Checkpoints store sketches, so these directions must never change.
    directions = np.random.RandomState(0).normal(size=(_PATTERN, 8 * SKETCH_BYTES)).astype(np.float32)
    return np.where(spectra.reshape(-1, _PATTERN) @ directions > 0, np.float32(1), np.float32(-1))


def _limit(usual: np.ndarray) -> np.ndarray:
    """The greatest distance of a copy. The more alike unrelated images are, the more it must stand out from them."""
    return (usual * (usual / 2).clip(0.012, 0.1)).clip(_ALWAYS_A_COPY, _NEVER_A_COPY)


def _spectra(signatures: np.ndarray) -> np.ndarray:
    vectors = signatures[:, :_PATTERN].astype(np.float32)
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-9)).reshape(-1, *_EMPHASIS.shape)


def _distances(spectra: np.ndarray) -> np.ndarray:
    """Between all pairs, each in the turn or mirror in which it is nearest."""

    def quarters(part: np.ndarray) -> list[np.ndarray]:
        return [part[:, row::2, column::2].reshape(len(part), -1) for row in (0, 1) for column in (0, 1)]

    # Mirrors change only the signs of the products of the odd frequencies, so four products give all four mirrors.
    best = np.zeros((len(spectra), len(spectra)), np.float32)
    for view in (spectra, spectra.transpose(0, 2, 1)):
        even, across, down, both = (a @ b.T for a, b in zip(quarters(spectra), quarters(view), strict=True))
        np.maximum(best, even + both + np.abs(across + down), out=best)
        np.maximum(best, even - both + np.abs(across - down), out=best)
    np.fill_diagonal(best, -1)
    return 1 - best


def _blocks(signatures: np.ndarray) -> Iterator[np.ndarray]:
    """Sets of similar images: stretches of several orders, each by the signs of random projections."""
    count = len(signatures)
    if count <= 6 * _BLOCK:
        yield np.arange(count)
        return
    directions = np.random.default_rng(0).normal(size=(_PATTERN, _SORTINGS * 24)).astype(np.float32)
    # No turn or mirror changes the magnitudes of a spectrum and its transpose, added together.
    parts = (np.abs(_spectra(part)) for part in np.array_split(signatures, count // _BLOCK))
    projections = np.concatenate(
        [(part + part.transpose(0, 2, 1)).reshape(-1, _PATTERN) @ directions for part in parts]
    )
    for signs in np.split(projections > projections.mean(0), _SORTINGS, axis=1):
        yield from np.array_split(np.argsort(signs @ 2 ** np.arange(24), kind="stable"), count // _BLOCK)


def _components(nodes: int, pairs: np.ndarray) -> np.ndarray:
    from scipy.sparse import coo_array, csgraph  # not at the top, since prediction from ONNX runs without SciPy

    links = coo_array((np.ones(len(pairs), dtype=bool), tuple(pairs.T)), (nodes, nodes))
    return csgraph.connected_components(links, directed=False)[1]
