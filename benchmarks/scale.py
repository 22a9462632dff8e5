"""Time and memory as the data grows: real runs on generated images, and the table steps on millions of rows."""

import argparse
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.measuring import (
    generate_images,
    measure,
    previous_release,
    print_hardware,
    print_table,
    train,
    use_fresh_cache,
)
from coral_lightning.data.images.cache import open_cache
from coral_lightning.data.images.preprocessing import Preprocessing, Size
from coral_lightning.data.prepare import prepare
from coral_lightning.data.split.subjects import find_copies, find_subjects
from coral_lightning.settings import DatasetSettings


def images(work: Path, count: int) -> list[object]:
    """The run is short and its backbone tiny, so that the data path dominates."""
    folder = generate_images(work / "images", count, side=64)
    use_fresh_cache(work)
    keys = ["dataset=utkface", f"dataset.root={folder}", "backbone=tiny", "image_size=120", "trainer.max_steps=20"]
    run, _ = train(work / "run", *keys, "head.refit=false")
    settings, steps = DatasetSettings("utkface", str(folder)), Preprocessing(Size.of(120), Size.of(128))
    data, preparing = timed(prepare, settings, steps)
    cache, reopening = timed(open_cache, folder, data.table["path"].tolist(), steps)
    _, copies = timed(find_copies, cache.records["digest"], cache.records["signature"])
    _, subjects = timed(find_subjects, data.table, data.table["picture"], True)
    figures = (cache.pixels.nbytes / 1e9, run.seconds, run.gigabytes, preparing, reopening, copies, subjects)
    return [f"{count:,}", *(f"{figure:.1f}" for figure in figures)]


def timed(function: Callable, *arguments: object) -> tuple[Any, float]:
    started = time.perf_counter()
    return function(*arguments), time.perf_counter() - started


# It also runs under release 0.2.0, for comparison.
READ_TABLE = """
import sys, time
from coral_lightning.data import labels, sources
from coral_lightning.settings import DatasetSettings
started = time.perf_counter()
table = sources.read_source(DatasetSettings("table", file=sys.argv[1])).table
labels.label_values(table, labels.scale_from_labels(table))
print(f"{time.perf_counter() - started:.1f}")
"""


def rows(work: Path, count: int) -> list[object]:
    file = work / "labels.csv"
    file.write_text("path,label,group\n" + "".join(f"{n % 1000}/{n}.jpg,{n % 50},p{n // 3}\n" for n in range(count)))
    runs = [measure([sys.executable, "-c", READ_TABLE, str(file)], env=env) for env in (None, previous_release(work))]
    return [f"{count:,}", *(cell for run in runs for cell in (run.output.strip(), f"{run.gigabytes:.1f}"))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="*", default=[16_000, 165_000])
    parser.add_argument("--rows", type=int, nargs="*", default=[160_000, 1_600_000])
    options = parser.parse_args()
    print_hardware()
    cases = [
        (rows, options.rows, ["Table rows", "Read, s", "Peak memory, GB", "0.2.0: read, s", "0.2.0: GB"]),
        (
            images,
            options.images,
            [
                "Images",
                "Cache, GB",
                "Cold run, s",
                "Peak, GB",
                "Warm start, s",
                "Reopen cache, s",
                "Copies, s",
                "Subjects, s",
            ],
        ),
    ]
    for step, counts, header in cases:
        results = []
        for count in counts:
            work = Path(tempfile.mkdtemp())
            try:
                results.append(step(work, count))
            finally:
                shutil.rmtree(work)
        print_table(header, results)


if __name__ == "__main__":
    main()
