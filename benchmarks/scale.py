"""Time and memory as the data grows: real runs on generated images, and the table steps on millions of rows."""

import argparse
import shutil
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measuring import generate_images, measure, print_hardware, print_table, train, use_fresh_cache
from coral_lightning.data.cache import open_cache
from coral_lightning.data.images import Preprocessing
from coral_lightning.data.labels import label_values, scale_from_labels
from coral_lightning.data.prepare import prepare
from coral_lightning.data.sources import read_source
from coral_lightning.data.splits import assign_splits
from coral_lightning.settings import DatasetSettings


def images(work: Path, count: int) -> list[object]:
    """The run is short and its backbone tiny, so that the data path dominates."""
    folder = generate_images(work / "images", count, side=64)
    use_fresh_cache(work)
    keys = ["dataset=utkface", f"dataset.root={folder}", "backbone=tiny", "image_size=120", "trainer.max_steps=20"]
    run, _ = train(work / "run", *keys, "head.refit=false")
    started = time.perf_counter()
    paths = prepare(DatasetSettings("utkface", str(folder), margin=True), 120).table["path"].tolist()
    prepared = time.perf_counter()
    size = open_cache(folder, paths, Preprocessing(120, 128)).pixels.nbytes / 1e9
    reopened = time.perf_counter()
    figures = (size, run.seconds, run.gigabytes, prepared - started, reopened - prepared)
    return [f"{count:,}", *(f"{figure:.1f}" for figure in figures)]


def table_steps(file: Path) -> None:
    started = time.perf_counter()
    settings = DatasetSettings("table", file=str(file))
    table = read_source(settings).table
    scale = scale_from_labels(table)
    table = table.assign(rank=scale.indices(label_values(table, scale)), digest=table.index)
    read = time.perf_counter()
    assign_splits(table, settings)
    print(f"{read - started:.1f} {time.perf_counter() - read:.1f}")


def rows(work: Path, count: int) -> list[object]:
    file = work / "labels.csv"
    file.write_text("path,label,group\n" + "".join(f"{n % 1000}/{n}.jpg,{n % 50},p{n // 3}\n" for n in range(count)))
    run = measure([sys.executable, "-m", "benchmarks.scale", "--table", str(file)])
    return [f"{count:,}", *run.output.split(), f"{run.gigabytes:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="*", default=[16_000, 165_000])
    parser.add_argument("--rows", type=int, nargs="*", default=[160_000, 1_600_000])
    parser.add_argument("--table", type=Path, help="only time reading and splitting this table")
    options = parser.parse_args()
    if options.table:
        return table_steps(options.table)
    print_hardware()
    cases = [
        (rows, options.rows, ["Table rows", "Read, s", "Split, s", "Peak memory, GB"]),
        (
            images,
            options.images,
            ["Images", "Cache, GB", "Cold run, s", "Peak memory, GB", "Warm list and split, s", "Reopen cache, s"],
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
