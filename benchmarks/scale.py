"""Time and memory as the data grows: real runs on generated images, and the table steps on millions of rows."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.measuring import (
    generate_images,
    measure,
    previous_release,
    print_hardware,
    print_table,
    train,
    use_fresh_cache,
)


def images(work: Path, count: int) -> list[object]:
    """The run is short and its backbone tiny, so that the data path dominates. Subjects are searched for."""
    folder, figures = generate_images(work / "images", count, side=64), []
    keys = [
        "dataset=folder",
        f"dataset.root={folder}",
        "dataset.pattern={label}_0_0_*",
        "backbone=tiny",
        "image_size=64",
    ]
    keys += ["trainer.max_steps=20", "dataset.test_share=0.02", "dataset.val_share=0.02", "overwrite=true"]
    for release in (None, previous_release(work)):
        use_fresh_cache(work)
        cold, warm = (train(work / "run", *keys, env=release)[0] for _ in range(2))
        figures += [cold.seconds, warm.seconds, cold.gigabytes]
    return [f"{count:,}", *(f"{figure:.1f}" for figure in figures)]


READ_TABLE = """
import sys, time
try:
    from coral_lightning.data.read import labels, readers
except ImportError:  # release 0.2.0
    from coral_lightning.data import labels, sources as readers
from coral_lightning.settings import DatasetSettings
started = time.perf_counter()
table = readers.read_source(DatasetSettings("table", file=sys.argv[1])).table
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
            ["Images", *(f"{who}{what}" for who in ("", "0.2.0: ") for what in ("cold, s", "warm, s", "GB"))],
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
