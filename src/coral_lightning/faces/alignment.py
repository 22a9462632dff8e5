"""The paper's preprocessing of a whole set: level eyes at the set's mean distance, nose tip at the centre."""

import io
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image

from coral_lightning.data.images.decoding import decode
from coral_lightning.data.read.listing import walk_images
from coral_lightning.errors import BadImage, UserError
from coral_lightning.faces.detector import FaceDetector
from coral_lightning.faces.geometry import eye_line, nose_centred
from coral_lightning.system.files import write_csv
from coral_lightning.system.outputs import OutputGuard
from coral_lightning.system.parallel import parallel_map
from coral_lightning.system.progress import progress_bar

RECORD = "alignment.csv"
ALIGNED = "aligned"
Item = TypeVar("Item")


class _Finding(NamedTuple):
    name: str
    status: str
    landmarks: np.ndarray | None = None
    eye_share: float = 0.0  # of the image's width


def align_folder(
    source: Path,
    target: Path,
    detector: FaceDetector,
    size: tuple[int, int],
    eye_distance: float | None,
    overwrite: bool,
) -> Counter[str]:
    """Write each image with exactly one face under its own name, and every outcome to alignment.csv."""
    names = list(walk_images(source)) if source.is_dir() else []
    if not names:
        raise UserError(f"There are no images under {source}. Give input= a folder of photos.")
    if target.resolve().is_relative_to(source.resolve()) or any(
        (target / name).resolve().is_relative_to(source.resolve()) for name in names
    ):
        raise UserError("output must lie outside input, so that no original is overwritten or read twice.")
    guard = OutputGuard("align", [target / name for name in (RECORD, *names)], [], overwrite)

    findings = list(_shown("Finding faces", len(names), parallel_map(partial(_find, source, detector), names)))
    usable = [finding for finding in findings if finding.status == ALIGNED]
    if usable:
        distance = eye_distance or size[0] * float(np.mean([finding.eye_share for finding in usable]))
        faces = _shown("Aligning", len(usable), parallel_map(partial(_aligned, source, size, distance), usable))
        for finding, content in zip(usable, faces, strict=True):
            with guard.writing(target / finding.name) as file:
                file.write_bytes(content)
    for finding in findings:
        if finding.status != ALIGNED:
            guard.remove_stale(target / finding.name)
    with guard.writing(target / RECORD) as file:
        write_csv(file, ["path", "status"], (finding[:2] for finding in findings))
    return Counter(finding.status.partition(":")[0] for finding in findings)


def _shown(title: str, total: int, items: Iterator[Item]) -> Iterator[Item]:
    with progress_bar(title, total) as progress:
        for item in items:
            progress.update()
            yield item


def _find(source: Path, detector: FaceDetector, name: str) -> _Finding:
    try:
        image = decode(source / name).image.convert("RGB")
    except BadImage as error:
        return _Finding(name, f"unreadable: {error}")
    faces = detector.find(image)
    if len(faces) != 1:
        return _Finding(name, f"several faces: {len(faces)}" if faces else "no face")
    return _Finding(name, ALIGNED, faces[0], abs(eye_line(faces[0])) / image.width)


def _aligned(source: Path, size: tuple[int, int], eye_distance: float, finding: _Finding) -> bytes:
    assert finding.landmarks is not None
    face = nose_centred(finding.landmarks, eye_distance, size).warp(
        decode(source / finding.name).image.convert("RGB"), size
    )
    with io.BytesIO() as file:
        face.save(file, Image.registered_extensions().get(Path(finding.name).suffix.lower(), "PNG"), quality=95)
        return file.getvalue()
