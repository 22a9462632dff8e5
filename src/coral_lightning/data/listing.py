"""Finding the images under a folder, and matching the names that people write to them."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

_READABLE = "avif bmp gif j2k jfif jp2 jpe jpeg jpg mpo pbm pgm png pnm ppm tga tif tiff webp"
# Listed as images so that they are reported as unreadable, not passed over in silence.
_UNREADABLE = (
    "arw cr2 cr3 czi dcm dicom dng eps exr fits hdr heic heif ima jpf jpx jxl lif mha mhd mrxs nd2 ndpi nef nii nii.gz "
    "nrrd orf pcx psd raf raw rw2 svg svs"
)
_EXTENSIONS = tuple(f".{extension}" for extension in f"{_READABLE} {_UNREADABLE}".split())
_CLUTTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "lost+found", "icon\r"}
_CLUTTER |= {"readme", "license", "licence", "makefile", "md5sums", "sha256sums"}


def has_image_extension(name: str) -> bool:
    return name.lower().endswith(_EXTENSIONS)


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER


def name_key(name: str) -> str:
    """Equal for names that differ only in letter case or Unicode form."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).casefold()


def walk_images(root: Path) -> Iterator[str]:
    """Relative paths with forward slashes, in a fixed order. Files with no extension, as DICOM often is, count too."""

    def walk(folder: Path, prefix: str, above: frozenset[Path]) -> Iterator[str]:
        real = folder.resolve()
        if real in above:  # a symbolic link back to an ancestor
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
            elif has_image_extension(name) or "." not in name or name.rpartition(".")[2].isdigit():
                yield prefix + name

    return walk(root, "", frozenset())


class PathMatcher:
    """Matches paths as written in a table to files, listing each folder once."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._prefix = root.as_posix().rstrip("/") + "/"
        self._names: dict[str, set[str]] = {}
        self._loose_names: dict[str, dict[str, list[str]]] = {}

    def tidy(self, written: str) -> str:
        """Forward slashes, and relative to the root where the path lies under it."""
        path = written.replace("\\", "/")
        if "./" in path or "//" in path:
            path = os.path.normpath(path).replace("\\", "/")
        return path.removeprefix(self._prefix)

    def matches(self, path: str) -> list[str]:
        """The path itself if it exists, else those that differ in case, Unicode form or a left-out extension."""
        folder, slash, name = path.rpartition("/")
        folder += slash
        if name in self._names_in(folder):
            return [path]
        if self._names_in(folder) or not folder:
            folders = [folder]
        elif folder == "/" or not name:
            return []
        else:
            folders = [f"{match}/" for match in self.matches(folder[:-1])]
        return [place + match for place in folders for match in self._loose(place).get(name_key(name), [])]

    def _names_in(self, folder: str) -> set[str]:
        if folder not in self._names:
            try:
                self._names[folder] = set(os.listdir(self._root / folder))  # noqa: PTH208 (names, not Paths)
            except (OSError, ValueError):
                self._names[folder] = set()
        return self._names[folder]

    def _loose(self, folder: str) -> dict[str, list[str]]:
        if folder not in self._loose_names:
            index = self._loose_names[folder] = {}
            for name in sorted(self._names_in(folder)):
                key = name_key(name)
                index.setdefault(key, []).append(name)
                if has_image_extension(name):
                    index.setdefault(key.rpartition(".")[0], []).append(name)
        return self._loose_names[folder]
