"""What `check` shows of a dataset, in the terminal and on a page."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from coral_lightning.data.dataset import Dataset
from coral_lightning.data.findings import summarise
from coral_lightning.data.images.encoding import image_uri
from coral_lightning.data.read.names import SPLITS
from coral_lightning.errors import UserError
from coral_lightning.ordinal.scale import describe_scales
from coral_lightning.reporting.pages import render
from coral_lightning.reporting.summary import data_remarks
from coral_lightning.runs.directory import REPORT
from coral_lightning.system.files import write_text

_SETS_SHOWN, _IMAGES_SHOWN, _LINES_LISTED, _RANKS_PRINTED = 5, 8, 200, 15


def write_data_page(file: Path, dataset: Dataset | None, stop: UserError | None, command: str, embed: bool) -> None:
    """Write the page and print a summary. `stop` is the error that keeps the data from being trained on, if any."""
    facts: dict[str, Any] = {}
    if dataset:
        summary, counts, scale = summarise(dataset), _counts(dataset), describe_scales(dataset.scales)
        ranks = sum(map(len, dataset.scales.values()))
        shown = [["Rank", *SPLITS, "all"], *(counts if ranks <= _RANKS_PRINTED else counts[ranks:])]
        lines = [f"{row[0][:20]:<20}" + "".join(f"{cell:>9}" for cell in row[1:]) for row in shown]
        print("\n".join([f"Scale: {scale}", "", *lines, "", *data_remarks(summary, REPORT)[1:]]))
        conflicts = [[path, label] for labels in summary["conflicts"] for path, label in labels.items()]
        facts = {
            "scale": scale,
            "counts": counts,
            "remarks": data_remarks(summary | {"conflicts": [], "skipped": {}})[1:],
            "lists": {
                "Identical images with different labels": (["Image", "Label"], conflicts),
                "Files that cannot be used": (["File", "Why"], list(summary["skipped"].items())),
            },
            "sets": {
                "A few subjects": _examples(dataset, dataset.subjects.codes) if embed else [],
                "A few sets of copies": _examples(dataset, dataset.pictures) if embed else [],
            },
        }
    values = {"stop": stop, "command": command, "embed": embed, "most": _LINES_LISTED}
    write_text(file, render("data.html", title="Check of the data", facts=facts, **values))


def _counts(dataset: Dataset) -> list[list[str]]:
    rows: dict[str, np.ndarray] = {}
    for number, (name, scale) in enumerate(dataset.scales.items()):
        counts = np.stack([dataset.counts(split, number) for split in SPLITS], axis=1)
        rows |= dict(zip((f"{name} {rank}".strip() for rank in scale.ranks), np.c_[counts, counts.sum(1)], strict=True))
    counted = {"All cases": dataset.graded} if dataset.has_cases else {}
    sizes = {
        name: [len(rows_in(split)) for split in SPLITS]
        for name, rows_in in (counted | {"All images": dataset.rows}).items()
    }
    totals = {name: np.r_[parts, sum(parts)] for name, parts in sizes.items()}
    if (codes := dataset.subjects.codes).max() >= 0:
        parts = [*(codes[dataset.rows(split)] for split in SPLITS), codes]
        totals["Subjects"] = np.array([len(np.unique(part[part >= 0])) for part in parts])
    return [[name, *(f"{count:,}" for count in row)] for name, row in [*rows.items(), *totals.items()]]


def _examples(dataset: Dataset, sets: np.ndarray) -> list[list[dict[str, str]]]:
    """Some images of each of a few sets. The sets range from the largest to the smallest, which shows bad guesses."""
    sizes, table = np.bincount(sets[sets >= 0]), dataset.table
    by_size = np.argsort(-sizes, kind="stable")[: (sizes > 1).sum()]

    def spread(items: np.ndarray, most: int) -> np.ndarray:
        return items[np.linspace(0, len(items) - 1, min(most, len(items))).astype(int)]

    def described(row: int) -> dict[str, str]:
        return table.iloc[row].to_dict() | {"uri": image_uri(Image.fromarray(dataset.images.crops(np.array([row]))[0]))}

    return [
        list(map(described, spread(np.flatnonzero(sets == code), _IMAGES_SHOWN)))
        for code in spread(by_size, _SETS_SHOWN)
    ]
