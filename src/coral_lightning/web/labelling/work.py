"""The work in hand: which images to show next, and what to do with each label."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from coral_lightning.data.images.bit_depth import PROVISIONAL_WHITE
from coral_lightning.data.read.labels import label_key, values_by_label
from coral_lightning.data.read.names import split_named
from coral_lightning.errors import UserError
from coral_lightning.ordinal.scale import Scale
from coral_lightning.system.digests import text_digests
from coral_lightning.system.files import as_written
from coral_lightning.web.labelling.table import Entry, LabelTable

BLIND_SHARE = 0.15
UNGRADABLE = -1  # in place of a rank
_SCREENFUL, _RUN_OF_BLIND, _EXAMPLES = 24, 8, 2


class Doubt(NamedTuple):
    """A row of suspects.csv."""

    prediction: str
    chance: float | None  # that the model gives to the label


@dataclass
class Change:
    """One label from the page. A rank of None takes the label away again."""

    id: str
    rank: int | None
    how: Literal["blind", "accepted", "corrected", "reviewed", ""]
    was: int | None = None  # the rank that the page believed the image to have


@dataclass
class Learned:
    """What the learning process has reported so far. Images are named by their paths."""

    status: str = "Reading the images"
    notes: list[str] = field(default_factory=list)
    white_level: float = PROVISIONAL_WHITE
    unreadable: dict[str, str] = field(default_factory=dict)
    blind: set[str] | None = None  # the images of the test subjects, once the subjects are known
    suggestions: dict[str, tuple[int, float]] = field(default_factory=dict)  # a rank and a score
    fitted_on: int = 0
    score: dict[str, Any] | None = None


class Labelling:
    """The images under `root`, and their labels. With `doubts`, the work is to go through those in their order."""

    def __init__(
        self,
        root: Path,
        paths: Sequence[str],
        scale: Scale,
        table: LabelTable,
        doubts: dict[str, Doubt] | None,
        command: str,
    ) -> None:
        self.root, self.scale, self.table, self.doubts, self.command = root, scale, table, doubts, command
        self.ungradable = LabelTable(table.file.with_suffix(".ungradable.csv"), root, "label")
        digests = text_digests(paths)
        order = range(len(paths)) if doubts else np.argsort(digests).tolist()  # at random, but always the same
        # An id depends on the path alone, so a page that stays open over a restart still means the same images.
        self.paths = {f"{int(digests[place]) % 2**64:x}": paths[place] for place in order}
        self.learned, self.lock = Learned(), threading.RLock()
        self.on_change: Callable[[], None] = lambda: None
        self._values, self._skipped = values_by_label(scale), dict[str, None]()
        self._provisional: set[str] = set()  # the images that got a split before the subjects were known
        self._read_ranks()

    def record(self, changes: Sequence[Change]) -> list[str]:
        """Write labels to disk.

        Returns the ids of those that were left alone, because somebody had labelled them since.
        """
        with self.lock:
            self._refresh()
            if any(
                change.id not in self.paths or not UNGRADABLE <= (change.rank or 0) < len(self.scale)
                for change in changes
            ):
                raise UserError("The page is out of date. Reload it.")
            fresh = [change for change in changes if self.ranks.get(self.paths[change.id]) == change.was]
            try:
                self._write(fresh)
            except UserError:
                self._refresh(force=True)
                raise
            self.on_change()
            return [change.id for change in changes if change not in fresh]

    def skip(self, ids: Sequence[str]) -> None:
        """These come last."""
        with self.lock:
            for name in ids:
                self._skipped[name] = self._skipped.pop(name, None)

    def learn(self, **news: Any) -> None:
        """Take in what the learning process reports."""
        with self.lock:
            vars(self.learned).update(news)
            if "blind" in news and self._provisional:
                self._refresh()
                for path in filter(self.table.__contains__, self._provisional):
                    split = "test" if path in news["blind"] else "train"
                    self.table.put(path, self.table.get(path)._replace(split=split))
                self.table.save()
                self.on_change()

    def labels(self) -> dict[str, tuple[int, bool]]:
        """The rank of each labelled image, and whether it is for testing."""
        with self.lock:
            return {path: (rank, self._is_test(path)) for path, rank in self.ranks.items() if rank != UNGRADABLE}

    def next_task(self) -> dict[str, Any]:
        """Some images to show one by one, or a screenful with suggestions."""
        with self.lock:
            self._refresh()
            waiting = [name for name, path in self.paths.items() if self._is_open(path)]
            names = [name for name in waiting if name not in self._skipped] or [
                name for name in self._skipped if name in set(waiting)
            ]
            if self.doubts or not names:
                return {
                    "mode": "review" if names else "done",
                    "images": list(map(self._described, names[:_RUN_OF_BLIND])),
                }
            blind, suggestions = self.learned.blind or set(), self.learned.suggestions
            unseen = [name for name in names if self.paths[name] in blind]
            suggested = [name for name in names if self.paths[name] in suggestions and self.paths[name] not in blind]
            # The blind labels keep step with the others, so that there is a test set whenever the user stops.
            is_behind = 1 - len(unseen) / max(1, len(blind)) < min(1, 2 * (1 - len(names) / len(self.paths)))
            if suggested and not (unseen and is_behind):
                chosen = sorted(suggested[:_SCREENFUL], key=lambda name: suggestions[self.paths[name]][::-1])
                return {
                    "mode": "sheet",
                    "images": [
                        self._described(name) | {"suggestion": suggestions[self.paths[name]][0]} for name in chosen
                    ],
                }
            return {
                "mode": "single",
                "images": list(map(self._described, (unseen if suggested else names)[:_RUN_OF_BLIND])),
            }

    def counts(self) -> dict[str, int]:
        with self.lock:
            usable = [path for path in self.paths.values() if path not in self.learned.unreadable]
            labelled = sum(rank != UNGRADABLE for rank in self.ranks.values())
            return {
                "all": len(usable),
                "open": sum(map(self._is_open, usable)),
                "labelled": labelled,
                "ungradable": len(self.ranks) - labelled,
            }

    def examples(self) -> list[list[str]]:
        """For each rank, the first images that the user gave it by their own choice."""
        with self.lock:
            ids, found = {path: name for name, path in self.paths.items()}, [list[str]() for _ in self.scale.ranks]
            for path in reversed(list(self.doubts)) if self.doubts else self.ranks:  # the least doubted first
                rank = self.ranks.get(path, UNGRADABLE)
                if rank != UNGRADABLE and len(found[rank]) < _EXAMPLES and self.table.get(path).how != "accepted":
                    found[rank].append(ids[path])
            return found

    def _write(self, changes: Sequence[Change]) -> None:
        """A row that moves between the two files is added to one before it leaves the other."""
        moves = []
        for change in changes:
            path, is_ungradable = self.paths[change.id], change.rank == UNGRADABLE
            target, other = (self.ungradable, self.table) if is_ungradable else (self.table, self.ungradable)
            home = other if path in other else target
            before, cells = home.get(path), home.other_cells(path)
            if change.rank is None and not any(cells.values()):
                moves += [(table, path) for table in (target, other)]
            else:
                label = (
                    "" if change.rank in (None, UNGRADABLE) else as_written(self.scale.ranks[change.rank or 0], "label")
                )
                split = before.split or (
                    "" if self.doubts else "test" if change.how == "blind" and self._is_blind(change.id) else "train"
                )
                if self.learned.blind is None and split != before.split:
                    self._provisional.add(path)
                how = f"{before.how} reviewed".strip() if change.how == "reviewed" else change.how
                target.put(path, Entry(label, split, how), cells)
                moves.append((other, path))
        for table, are_added in ((self.table, {None, *range(len(self.scale))}), (self.ungradable, {UNGRADABLE})):
            if any(change.rank in are_added for change in changes):
                table.save()
        for table in (self.table, self.ungradable):
            if leaving := [path for owner, path in moves if owner is table and path in table]:
                for path in leaving:
                    table.remove(path)
                table.save()
        for change in changes:
            self.ranks.pop(self.paths[change.id], None)
            self.ranks |= {} if change.rank is None else {self.paths[change.id]: change.rank}

    def _refresh(self, force: bool = False) -> None:
        """Edits that the user has made in the files stand."""
        if any([self.table.refresh(), self.ungradable.refresh(), force, self._is_unread]):
            self._read_ranks()
            self.on_change()

    def _read_ranks(self) -> None:
        self._is_unread, known = True, set(self.paths.values())
        labels = {path: entry.label for path, entry in self.table.entries().items() if entry.label and path in known}
        values = {text: self._values.get(label_key(text.removeprefix("'"))) for text in set(labels.values())}
        if unknown := [text for text, value in values.items() if value is None]:
            raise UserError(
                f"{self.table.file} has the label {unknown[0]!r}, which is not on the scale {self.scale}. Mend it, "
                "or add it to ranks."
            )
        indices = {text: int(self.scale.indices(np.array(value))) for text, value in values.items()}
        self.ranks = dict.fromkeys(known & set(self.ungradable.entries()), UNGRADABLE) | {
            path: indices[text] for path, text in labels.items()
        }
        self._is_unread = False

    def _is_open(self, path: str) -> bool:
        if self.doubts:
            return path not in self.ungradable and not self.table.get(path).how.endswith("reviewed")
        return path not in self.ranks and path not in self.learned.unreadable

    def _is_blind(self, name: str) -> bool:
        known = self.learned.blind
        return int(name, 16) % 100 < 100 * BLIND_SHARE if known is None else self.paths[name] in known

    def _is_test(self, path: str) -> bool:
        return split_named(self.table.get(path).split) == "test"

    def _described(self, name: str) -> dict[str, Any]:
        path = self.paths[name]
        doubt = self.doubts[path]._asdict() if self.doubts else {}
        return {
            "id": name,
            "name": as_written(path),
            "rank": self.ranks.get(path),
            "how": self.table.get(path).how,
        } | doubt
