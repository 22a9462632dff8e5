"""Decoded images on disk: built once, memory-mapped by every later run and every rank."""

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from filelock import FileLock

from coral_lightning.data.images import BadImage, Preprocessing
from coral_lightning.errors import UserError
from coral_lightning.files import remove_partials, replacing
from coral_lightning.parallel import chunks, parallel_map
from coral_lightning.progress import progress_bar

_LAYOUT = 1  # raise it when decoding or the files below change
_PIXELS, _INDEX = "pixels.u8", "index.npz"
_CHUNK = 32
_SPOT_CHECKS = 64


@dataclass(frozen=True)
class ImageCache:
    """One row per path asked for. A row listed in `errors` holds no image and must not be used."""

    pixels: np.ndarray  # (n, stored, stored, 3), mapped read-only
    digests: np.ndarray  # (n,) int64, equal for identical images
    peaks: np.ndarray
    errors: dict[int, str]


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "coral_lightning"
    return Path(os.environ.get("CORAL_CACHE_DIR") or default).expanduser().absolute()


def digest(content: bytes) -> int:
    return int.from_bytes(hashlib.sha1(content, usedforsecurity=False).digest()[:8], "little", signed=True)


def path_digests(paths: Sequence[str]) -> np.ndarray:
    return np.array([digest(os.fsencode(path)) for path in paths], dtype=np.int64)


def open_cache(root: Path, paths: Sequence[str], preprocessing: Preprocessing) -> ImageCache:
    """Open the cache of these images, first building it if it is absent, stale or damaged."""
    prefix = f"{root}/"
    files = [path if os.path.isabs(path) else prefix + path for path in paths]  # noqa: PTH117 (speed)
    identity = json.dumps([_LAYOUT, asdict(preprocessing), files])
    folder = cache_root() / "images" / hashlib.sha256(identity.encode()).hexdigest()[:20]
    shape = (len(files), preprocessing.stored, preprocessing.stored, 3)
    stamp = _stamp(files)
    if cache := _read(folder, stamp, shape):
        return cache
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            if cache := _read(folder, stamp, shape):  # built by another run while this one waited
                return cache
            _build(folder, files, preprocessing, stamp)
            cache = _read(folder, stamp, shape)
    except (OSError, UserError) as error:
        raise UserError(f"Cannot build the image cache: {error}\nSet CORAL_CACHE_DIR to move it.") from error
    if cache is None:
        raise UserError(f"The image cache {folder} changed as it was built. Set CORAL_CACHE_DIR to move it.")
    return cache


def _stamp(files: Sequence[str | Path]) -> int:
    """Changes when any file does. The inode time catches edits that keep the size and the date."""

    def state(file: str | Path) -> tuple[int, int, int]:
        try:
            status = os.stat(file)  # noqa: PTH116 (a Path per image would double the time)
        except (OSError, ValueError):
            return (-1, 0, 0)
        return (status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    return digest(np.array([state(file) for file in files], dtype=np.int64).tobytes())


def _read(folder: Path, stamp: int, shape: tuple[int, ...]) -> ImageCache | None:
    try:
        with (folder / _INDEX).open("rb") as stream, np.load(stream) as index:
            if index["stamp"] != stamp or index["pixels_stamp"] != _stamp([folder / _PIXELS]):
                return None
            errors = dict(zip(index["bad_rows"].tolist(), index["reasons"].tolist(), strict=True))
            pixels = np.asarray(np.memmap(folder / _PIXELS, np.uint8, "r", shape=shape))
            cache = ImageCache(pixels, index["digests"], index["peaks"], errors)
    except (OSError, ValueError, KeyError, EOFError, BadZipFile):
        return None
    sample = np.linspace(0, shape[0] - 1, min(shape[0], _SPOT_CHECKS), dtype=int)
    return cache if all(digest(pixels[row].tobytes()) == cache.digests[row] for row in sample) else None


def _build(folder: Path, files: list[str], preprocessing: Preprocessing, stamp: int) -> None:
    remove_partials(folder)
    records: list[tuple[int, float, str]] = []
    with (
        replacing(folder / _PIXELS) as target,
        progress_bar("Decoding", len(files)) as progress,
    ):
        target.touch()
        for decoded in parallel_map(partial(_decode_into, target, preprocessing), chunks(enumerate(files), _CHUNK)):
            records += decoded
            progress.update(len(decoded))
    digests, peaks, reasons = zip(*records, strict=True)
    bad_rows = [row for row, reason in enumerate(reasons) if reason]
    with replacing(folder / _INDEX) as target, target.open("wb") as stream:
        np.savez(
            stream,
            stamp=stamp,
            pixels_stamp=_stamp([folder / _PIXELS]),
            digests=np.array(digests, dtype=np.int64),
            peaks=np.array(peaks),
            bad_rows=np.array(bad_rows, dtype=np.int64),
            reasons=np.array([reasons[row] for row in bad_rows], dtype=str),
        )


def _decode_into(
    target: Path, preprocessing: Preprocessing, rows: list[tuple[int, str]]
) -> list[tuple[int, float, str]]:
    """Each worker writes its own rows, so pixels never pass between processes."""
    row_bytes = 3 * preprocessing.stored**2
    records = []
    with target.open("r+b") as stream:
        stream.seek(rows[0][0] * row_bytes)
        for _, file in rows:
            try:
                pixels, peak = preprocessing.load(file)
                content, reason = pixels.tobytes(), ""
            except BadImage as error:
                content, peak, reason = bytes(row_bytes), np.nan, str(error)
            stream.write(content)
            records.append((digest(content), peak, reason))
    return records
