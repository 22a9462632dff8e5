"""Finding the images under a folder."""

import fnmatch
import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

_READABLE = "avif bmp dcm dicom gif heic heif ima j2k jfif jp2 jpe jpeg jpg mpo pbm pgm png pnm ppm tga tif tiff webp"
# These are listed as images so that they are reported as unreadable, not passed over in silence.
_UNREADABLE = (
    "arw cr2 cr3 czi dng eps exr fits hdr jpf jpx jxl lif mha mhd mrxs nd2 ndpi nef nii nii.gz nrrd orf pcx psd raf "
    "raw rw2 svg svs"
)
_EXTENSIONS = tuple(f".{extension}" for extension in f"{_READABLE} {_UNREADABLE}".split())
_CLUTTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "lost+found", "icon\r", "dicomdir"}
_CLUTTER |= {"readme", "license", "licence", "makefile", "md5sums", "sha256sums"}


def has_image_extension(name: str) -> bool:
    return name.lower().endswith(_EXTENSIONS)


def may_be_image(name: str) -> bool:
    """DICOM files often have no extension, or are named by numbers with dots between them.

    >>> [may_be_image(name) for name in ("a.JPG", "IM0001", "1.2.840.17", "notes.txt")]
    [True, True, True, False]
    """
    return has_image_extension(name) or "." not in name or name.rpartition(".")[2].isdigit()


def is_clutter(name: str) -> bool:
    """Whether a file or a folder is hidden, or is one that systems and archives add.

    >>> [is_clutter(name) for name in (".DS_Store", ".5", "README")]
    [True, False, True]
    """
    return (name.startswith(".") and not name[1:].isdigit()) or name.lower() in _CLUTTER


def name_key(name: str) -> str:
    """Equal for names that differ only in letter case or Unicode form."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).casefold()


def glob_test(globs: Sequence[object]) -> Callable[[str], bool]:
    """Whether a glob fits a path, or any run of whole names in it.

    >>> list(map(glob_test(["masks", "*_old.png"]), ["a/masks/1.png", "a/2_old.png", "a/3.png"]))
    [True, True, False]
    """
    if not globs:
        return lambda path: False
    either = re.compile("|".join(fnmatch.translate(f"*/{name_key(str(glob)).strip('/')}/*") for glob in globs))
    return lambda path: bool(either.match(f"/{name_key(path)}/"))


def walk_images(root: Path) -> Iterator[str]:
    """The paths of the images under `root`, relative to it, with forward slashes and in a fixed order."""

    def walk(folder: Path, prefix: str, above: frozenset[Path]) -> Iterator[str]:
        real = folder.resolve()
        if real in above:  # a symbolic link back to a folder above
            return
        try:
            with os.scandir(folder) as entries:
                found = sorted((entry.name, entry.is_dir()) for entry in entries if not is_clutter(entry.name))
        except PermissionError:
            if not prefix:
                raise
            yield prefix + "*"  # to be reported like any image that cannot be read
            return
        for name, is_folder in found:
            if is_folder:
                yield from walk(folder / name, f"{prefix}{name}/", above | {real})
            elif may_be_image(name):
                yield prefix + name

    return walk(root, "", frozenset())
