"""Decoded images on disk: each is decoded once, then memory-mapped by every later run and every process.

An entry serves one folder at one size. New images are appended to it. When images change or go, it is copied
without them and replaced. Either way, a job that has mapped the old file keeps its pixels.
"""

import hashlib
import json
import math
import os
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np
from filelock import FileLock, Timeout

from coral_lightning.data.images.bit_depth import PROVISIONAL_WHITE, dataset_white_level, white_level_for
from coral_lightning.data.images.locators import Locator
from coral_lightning.data.images.preprocessing import Preprocessing, Size
from coral_lightning.data.split.copies import SIGNATURE_LENGTH, signature
from coral_lightning.data.split.neighbours import THUMBNAIL_SIZE, thumbnail
from coral_lightning.errors import BadImage, UserError
from coral_lightning.system.digests import digest
from coral_lightning.system.files import remove_partials, replacing
from coral_lightning.system.parallel import chunks, parallel_map
from coral_lightning.system.progress import progress_bar

_LAYOUT = 4  # raise it when decoding or the files below change
_PIXELS, _INDEX, _LOCK = "pixels.u8", "index.npz", "lock"
_CHUNK = 32
_SPOT_CHECKS = 64
_UNUSED_SECONDS = 30 * 24 * 3600
_RECORD = np.dtype(
    [
        ("stamp", np.int64, 3),
        ("digest", np.int64),  # of the pixels: equal for identical images
        ("patient", np.int64),
        ("peak", np.float64),
        ("bulk", np.float64),
        ("white", np.float64),
        ("signature", np.float16, SIGNATURE_LENGTH),
        ("thumbnail", np.uint8, (THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3)),
    ]
)


@dataclass(frozen=True)
class ImageCache:
    pixels: np.ndarray  # (rows, height, width, 3), mapped read-only; it may hold other images too
    slots: np.ndarray  # the row of each usable path, in the order asked for
    records: np.ndarray  # one for each of `slots`
    errors: dict[str, str]  # why each other path cannot be used
    folder: Path  # what is computed from these pixels may be kept here, and is removed with them


class _Entry(NamedTuple):
    paths: list[str]  # "" marks a row left blank by an image that failed
    records: np.ndarray
    pixels: np.ndarray


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "coral_lightning"
    return Path(os.environ.get("CORAL_CACHE_DIR") or default).expanduser().absolute()


def open_cache(root: Path, paths: Sequence[str], preprocessing: Preprocessing) -> ImageCache:
    """The pixels of `paths`. Only the images that are new or have changed are decoded."""
    shared = preprocessing if preprocessing.white_is_fixed else replace(preprocessing, white_level=None)
    identity = json.dumps([_LAYOUT, asdict(shared), str(root.absolute())])
    folder = cache_root() / "images" / hashlib.sha256(identity.encode()).hexdigest()[:20]
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with suppress(PermissionError):  # another user's, shared on purpose
            folder.parent.chmod(0o700)
        with FileLock(folder / _LOCK, mode=0o600):
            os.utime(folder)
            entry, errors = _update(folder, root, paths, preprocessing)
        _remove_abandoned(folder.parent)
    except (OSError, UserError) as error:
        raise UserError(f"Cannot build the image cache: {error}\nSet CORAL_CACHE_DIR to move it.") from error
    rows = {path: row for row, path in enumerate(entry.paths)}
    slots = np.array([rows[path] for path in paths if path not in errors], dtype=np.int64)
    return ImageCache(entry.pixels, slots, entry.records[slots], errors, folder)


def open_training_cache(
    root: Path, paths: Sequence[str], preprocessing: Preprocessing
) -> tuple[ImageCache, Preprocessing, list[str]]:
    """Like `open_cache`, but finds the white level if `preprocessing` has none. Also returns the result, and notes."""
    cache = open_cache(root, paths, replace(preprocessing, white_level=preprocessing.white_level or PROVISIONAL_WHITE))
    needs_level = ~np.isnan(cache.records["peak"])
    if preprocessing.white_level or not needs_level.any():
        return cache, preprocessing, []
    names = np.array([path for path in paths if path not in cache.errors], dtype=object)[needs_level]
    peaks, bulks = cache.records["peak"][needs_level], cache.records["bulk"][needs_level]
    white = dataset_white_level(names, peaks, bulks) if preprocessing.full_bit_depth else white_level_for(peaks.max())
    note = f"Images of more than 8 bits are scaled so that {white:.0f} is white (dataset.white_level)."
    if dim := int((peaks < white / 8).sum()):
        note += f" {dim:,} images stay below an eighth of that."
    preprocessing = replace(preprocessing, white_level=white)
    return open_cache(root, paths, preprocessing), preprocessing, [note]


def _update(folder: Path, root: Path, paths: Sequence[str], steps: Preprocessing) -> tuple[_Entry, dict[str, str]]:
    entry = _read(folder, steps.stored)
    is_used = np.array([bool(path) for path in entry.paths], dtype=bool)
    is_current = is_used & (_stamps(root, entry.paths) == entry.records["stamp"]).all(1)
    is_current &= _has_white_level(entry.records, steps.white_level)
    kept = {path for path, is_kept in zip(entry.paths, is_current, strict=True) if is_kept}
    wanted = [path for path in paths if path not in kept]
    if not wanted and (is_current == is_used).all():
        return entry, {}

    remove_partials(folder)
    listed, records = entry.paths, entry.records
    if (is_current != is_used).any() or not listed:
        rows = np.flatnonzero(is_current)
        listed, records = [listed[row] for row in rows], records[rows]
        with replacing(folder / _PIXELS, private=True) as target, target.open("wb") as stream:
            stream.writelines(entry.pixels[row].data for row in rows)
    errors: dict[str, str] = {}
    parts = [records]
    with progress_bar("Decoding", len(wanted)) as progress:
        decode = partial(_decode_into, folder / _PIXELS, root, steps)
        for part, failed in parallel_map(decode, chunks(enumerate(wanted, len(listed)), _CHUNK)):
            parts.append(part)
            errors |= failed
            progress.update(len(part))
    listed = listed + ["" if path in errors else path for path in wanted]
    while listed and not listed[-1]:  # failures are tried again each time, and must not pile up
        listed.pop()
    records = np.concatenate(parts)[: len(listed)]
    with replacing(folder / _INDEX, private=True) as target, target.open("wb") as stream:
        np.savez(
            stream,
            root=str(root.absolute()),
            paths=np.frombuffer(os.fsencode("\0".join(listed)), np.uint8),
            records=records,
            pixels_stamp=_stamps(folder, [_PIXELS]),
        )
    return _Entry(listed, records, _map(folder, len(listed), steps.stored)), errors


def _has_white_level(records: np.ndarray, level: float | None) -> np.ndarray:
    """Whether each cached image was scaled as `level` would scale it."""
    if level == PROVISIONAL_WHITE:
        return np.ones(len(records), dtype=bool)
    is_right = records["white"] == level if level else (records["white"] == 65535) & (records["peak"] > 32767)
    return np.isnan(records["peak"]) | is_right


def _stamps(root: Path, paths: Sequence[str]) -> np.ndarray:
    """Numbers that change when a file does. The inode time catches edits that keep the size and the date."""
    prefix = f"{root}/"

    def stamp(path: str) -> tuple[int, int, int]:
        try:
            file = Locator.of(path).file if "#" in path else path
            status = os.stat(file if file.startswith("/") else prefix + file)  # noqa: PTH116 (Path doubles the time)
        except (OSError, ValueError):
            return (-1, 0, 0)
        return (status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    return np.array(list(map(stamp, paths)), dtype=np.int64).reshape(-1, 3)


def _map(folder: Path, rows: int, size: Size) -> np.ndarray:
    shape = (rows, *size, 3)
    return np.asarray(np.memmap(folder / _PIXELS, np.uint8, "r", shape=shape)) if rows else np.zeros(shape, np.uint8)


def _read(folder: Path, size: Size) -> _Entry:
    """Empty if the entry is absent or damaged."""
    with (
        suppress(OSError, ValueError, KeyError, EOFError, BadZipFile),
        (folder / _INDEX).open("rb") as stream,
        np.load(stream) as index,
    ):
        records = index["records"]
        if len(records) and np.array_equal(index["pixels_stamp"], _stamps(folder, [_PIXELS])):
            entry = _Entry(os.fsdecode(index["paths"].tobytes()).split("\0"), records, _map(folder, len(records), size))
            sample = [row for row in range(0, len(records), math.ceil(len(records) / _SPOT_CHECKS)) if entry.paths[row]]
            if all(digest(entry.pixels[row].tobytes()) == records["digest"][row] for row in sample):
                return entry
    return _Entry([], np.zeros(0, _RECORD), _map(folder, 0, size))


def _decode_into(
    target: Path, root: Path, steps: Preprocessing, rows: list[tuple[int, str]]
) -> tuple[np.ndarray, dict[str, str]]:
    """Each worker writes its own rows, so pixels never pass between processes."""
    records, errors = np.zeros(len(rows), _RECORD), {}
    stamps = _stamps(root, [path for _, path in rows])  # before reading, so that an edit meanwhile is noticed later
    with target.open("r+b") as stream:
        for index, (row, path) in enumerate(rows):
            try:
                image, (peak, bulk), patient = steps.decode(root / path)
            except BadImage as error:
                errors[path] = str(error)
                continue
            pixels = steps.resize(image)
            content = pixels.tobytes()
            stream.seek(row * len(content))
            stream.write(content)
            white = steps.white_level
            if white in (None, PROVISIONAL_WHITE):
                white = peak if math.isnan(peak) else white_level_for(peak)
            identity = (stamps[index], digest(content), patient)
            records[index] = (*identity, peak, bulk, white, signature(image), thumbnail(pixels))
    return records, errors


def _remove_abandoned(images: Path) -> None:
    """Removes the entries whose folder is gone, that have long lain unused, or that cannot be read."""
    for folder in images.iterdir():
        with suppress(OSError, Timeout, ValueError, EOFError, BadZipFile):
            if not (folder / _INDEX).exists():
                continue
            with (folder / _INDEX).open("rb") as stream, np.load(stream) as index:
                has_root = "root" in index and Path(str(index["root"])).exists()
            if not has_root or time.time() - folder.stat().st_mtime > _UNUSED_SECONDS:
                with FileLock(folder / _LOCK, timeout=0, mode=0o600):
                    shutil.rmtree(folder)
