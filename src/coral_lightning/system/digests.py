"""Short numbers that stand for an image, a path or a group without revealing it."""

import hashlib
import os
from collections.abc import Iterable

import numpy as np


def digest(content: bytes) -> int:
    return int.from_bytes(hashlib.sha1(content, usedforsecurity=False).digest()[:8], "little", signed=True)


def text_digests(texts: Iterable[str]) -> np.ndarray:
    return np.array([digest(os.fsencode(text)) for text in texts], dtype=np.int64)
