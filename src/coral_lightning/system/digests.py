"""Short numbers that stand for an image, a path or a subject."""

import hashlib
import os
import secrets
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import numpy as np

from coral_lightning.system.folders import state_folder


def digest(content: bytes) -> int:
    """A 64-bit number that depends on all of the content."""
    return int.from_bytes(hashlib.sha1(content, usedforsecurity=False).digest()[:8], "little", signed=True)


def text_digests(texts: Iterable[str]) -> np.ndarray:
    """The digest of each text. Anyone can test a guess against these, so names need `secret_digests` too."""
    return np.array([digest(os.fsencode(text)) for text in texts], dtype=np.int64)


def secret_digests(digests: np.ndarray) -> np.ndarray:
    """Digests of digests, which only someone with this user's secret can compute. These may be shared."""
    key = _secret(state_folder() / "secret") if len(digests) else b""
    keyed = (hashlib.blake2b(number.tobytes(), digest_size=8, key=key).digest() for number in digests.astype("<i8"))
    return np.frombuffer(b"".join(keyed), "<i8").copy()


def secret_id() -> int:
    """A number that tells this user's secret from any other."""
    return int(secret_digests(np.zeros(1))[0])


@cache
def _secret(file: Path) -> bytes:
    """It is made on first use. Where nothing can be written, it lasts only as long as the process."""
    new = secrets.token_hex(32).encode()
    try:
        if not file.exists():
            from filelock import FileLock

            from coral_lightning.system.files import replacing

            file.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(file.with_suffix(".lock")):
                if not file.exists():
                    with replacing(file, private=True) as partial:
                        partial.write_bytes(new)
        return hashlib.sha256(file.read_bytes().strip()).digest()
    except (OSError, ValueError, ImportError):
        return new
