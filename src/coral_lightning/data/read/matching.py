"""Matching paths, as people write them in tables, to files."""

import os
import re
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import takewhile
from operator import eq
from pathlib import Path
from urllib.parse import unquote

from coral_lightning.data.read.listing import has_image_extension, name_key, walk_images
from coral_lightning.data.read.names import split_of_path

_FROM_ELSEWHERE = re.compile(r"/|~/|\.\./|\w+:/")  # absolute, on a drive, or an address
_LIST_SEPARATORS = (re.compile(r"[;,|\n]"), re.compile(r"\s+"))


class PathMatcher:
    """Lists each folder once, and the whole tree only if some path is not where it says."""

    def __init__(self, root: Path, is_ignored: Callable[[str], bool] = lambda path: False) -> None:
        self.root, self._is_ignored = root, is_ignored
        self._prefix = root.as_posix().rstrip("/") + "/"
        self._names: dict[str, set[str]] = {}
        self._loose_names: dict[str, dict[str, list[str]]] = {}
        self._folders: dict[str, list[str]] = {"": [""], "/": ["/"]}

    def tidy(self, written: str) -> str:
        """Forward slashes, and relative to the root where the path lies under it."""
        path = written.replace("\\", "/")
        if "./" in path or "//" in path:
            path = os.path.normpath(path).replace("\\", "/")
        return path.removeprefix(self._prefix)

    def in_place(self, path: str) -> list[str]:
        """The path itself if it exists, else those that differ in case, Unicode form or a left-out extension."""
        folder, slash, name = path.rpartition("/")
        folder += slash
        if name in self._names_in(folder):
            return [path]
        if folder not in self._folders:
            is_there = bool(self._names_in(folder))
            self._folders[folder] = [folder] if is_there else [f"{match}/" for match in self.in_place(folder[:-1])]
        return [found for place in self._folders[folder] for found in self._loose(place).get(name_key(name), [])]

    def elsewhere(self, path: str, split: str = "") -> list[str]:
        """The files below the root that have this name and agree best with its folders, and then with its split."""
        folder, _, name = name_key(path).rpartition("/")
        files = self.below_root.get(name) or self.below_root.get(unquote(name.partition("?")[0]), [])
        if folder and files:
            written = folder.split("/")[::-1]
            is_foreign = _FROM_ELSEWHERE.match(path) and not self._names_in(path.rpartition("/")[0] + "/")
            shared = {}
            for file in files:
                real = name_key(file).split("/")[-2::-1]
                depth = len(list(takewhile(bool, map(eq, written, real))))
                # A local a/1.png that is missing must not become b/1.png, which is another image.
                if is_foreign or depth == min(len(written), len(real)):
                    shared[file] = depth
            deepest = max(shared.values(), default=0)
            files = [file for file, depth in shared.items() if depth == deepest]
        if split and len(files) > 1:
            return [file for file in files if split_of_path(file) == split] or files
        return files

    def several(self, cell: str) -> list[str]:
        """The paths in a cell that lists more than one file, such as `a.png;b.png`, or else nothing."""
        for separator in (pattern for pattern in _LIST_SEPARATORS if pattern.search(cell)):
            paths = [self.tidy(part.strip(" '\"[]()")) for part in separator.split(cell)]
            if all(self.in_place(path) or self.elsewhere(path) for path in paths):
                return paths if set(self.elsewhere(cell)) <= set(self.elsewhere(paths[-1])) else []
        return []

    @cached_property
    def below_root(self) -> dict[str, list[str]]:
        return _by_name(path for path in walk_images(self.root) if not self._is_ignored(path))

    def _names_in(self, folder: str) -> set[str]:
        if folder not in self._names:
            try:
                self._names[folder] = set(os.listdir(self.root / folder))  # noqa: PTH208 (names, not Paths)
            except (OSError, ValueError):
                self._names[folder] = set()
        return self._names[folder]

    def _loose(self, folder: str) -> dict[str, list[str]]:
        if folder not in self._loose_names:
            self._loose_names[folder] = _by_name(folder + name for name in sorted(self._names_in(folder)))
        return self._loose_names[folder]


def _by_name(paths: Iterable[str]) -> dict[str, list[str]]:
    """Under each name, with and without its extension."""
    index: dict[str, list[str]] = {}
    for path in paths:
        key = name_key(path.rpartition("/")[2])
        index.setdefault(key, []).append(path)
        if has_image_extension(key):
            index.setdefault(key.rpartition(".")[0], []).append(path)
    return index
