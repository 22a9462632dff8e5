"""Our commands beside the usual pipeline, in one run, on whatever hardware is there. Needs no network."""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
import timeit
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.measuring import (
    Measured,
    command,
    generate_images,
    measure,
    median_and_range,
    print_hardware,
    print_table,
    train,
    use_fresh_cache,
)
from coral_lightning.data.images.cache import open_cache
from coral_lightning.data.images.preprocessing import Preprocessing, Size
from coral_lightning.data.read.listing import walk_images
from coral_lightning.model.devices import has_fast_bf16
from coral_lightning.runs.checkpoint import read_checkpoint, write_checkpoint
from coral_lightning.runs.directory import RunDirectory
from coral_lightning.system.parallel import usable_cores

ON_GPU = torch.cuda.is_available()
# With the default shares, these give whole batches of 256 to train on.
TRAINING_IMAGES, EPOCHS, PREDICTED_IMAGES = (16_356, 4, 40_000) if ON_GPU else (711, 3, 512)
TRIALS = 3
CACHED_IMAGES = 2000 * usable_cores()
SECTIONS = ("training", "prediction", "commands", "cache", "backbones")


class Trials(NamedTuple):
    processes: list[Measured]
    rates: list[float]


def baseline(job: str, style: str, files: list[Path], work: Path, epochs: int = 1) -> tuple[Measured, list[float]]:
    (work / "listing.txt").write_text("\n".join(map(str, files)))
    arguments = ["-W", "ignore", "-m", "benchmarks.baselines", job, style, work / "listing.txt", f"--epochs={epochs}"]
    measured = measure([sys.executable, *map(str, arguments)])
    return measured, [float(rate) for rate in measured.output.split()[-epochs:]]


def steady_rates(metrics: dict) -> list[float]:
    return [epoch["images_per_second"] for epoch in metrics["training"]["history"][1:]]


def print_comparison(title: str, results: dict[str, Trials]) -> None:
    plain, tuned = (statistics.median(results[style].rates) for style in ("plain", "tuned"))
    rows = [
        [
            name,
            median_and_range(rates),
            *(f"{statistics.median(rates) / other:.2f}" for other in (plain, tuned)),
            f"{statistics.median(process.seconds for process in processes):.1f}",
            f"{max(process.gigabytes for process in processes):.1f}",
        ]
        for name, (processes, rates) in results.items()
    ]
    print_table([title, "images/s", "x plain", "x tuned", "Whole process, s", "Peak memory, GB"], rows)


def training(work: Path, data: list[str]) -> None:
    """Our whole process also validates, saves, tests and reports; the baselines only train."""
    variants = {"ours, cold cache": [], "ours, warm cache": []}
    if ON_GPU:
        variants["ours, as in a long run"] = ["acceleration=compile", "trainer.benchmark=true"]
    results = {}
    for number, (name, keys) in enumerate(variants.items()):
        keys = [*data, "batch_size=256", f"trainer.max_epochs={EPOCHS}", *keys]
        measured, metrics = train(work / f"runs/{number}", *keys)
        results[name] = Trials([measured], steady_rates(metrics))
    splits = RunDirectory(work / "runs/0").read_splits()
    files = [work / "images" / row["path"] for row in splits if row["split"] == "train"]
    for style in ("plain", "tuned"):
        measured, rates = baseline("train", style, files, work, EPOCHS)
        results[style] = Trials([measured], rates[1:])
    print_comparison(f"Training, {len(files):,} images, {EPOCHS} epochs", results)


def prediction(work: Path, trials: int) -> None:
    """Our rate is the whole command's, less the time that it takes on one image. Trials take turns."""
    folder = generate_images(work / "unlabelled", PREDICTED_IMAGES)
    files = sorted(folder.iterdir())
    results: dict[str, Trials] = defaultdict(lambda: Trials([], []))
    for _ in range(trials):
        for precision in ["fp32", "bf16"] if has_fast_bf16("cuda" if ON_GPU else "cpu") else ["fp32"]:
            keys = [f"model={work / 'runs/0'}", f"output={work / 'labels.csv'}", f"precision={precision}"]
            one, many = (measure(command("predict", *keys, f"input={place}")) for place in (files[0], folder))
            results[f"ours, {precision}"].processes.append(many)
            results[f"ours, {precision}"].rates.append((len(files) - 1) / (many.seconds - one.seconds))
        for style in ("plain", "tuned", "bare"):
            measured, rates = baseline("predict", style, files, work)
            results[style].processes.append(measured)
            results[style].rates.extend(rates)
    print_comparison(f"Prediction, {len(files):,} images", results)


def commands(work: Path, faces: Path | None) -> None:
    run, image = work / "runs/0", next((work / "images").iterdir())
    model, metrics = f"model={run}", RunDirectory(run).read_metrics()
    images = metrics["data"]["images"]
    cases = {
        "`train --help`": (command("train", "--help"), 5),
        "a mistyped key": (command("train", "experiment=smoke", "sed=1"), 5),
        "`predict`, one image": (command("predict", model, f"input={image}"), 5),
        f"`evaluate`, {images['test']:,} images": (command("evaluate", model, f"output={work / 'scores'}"), TRIALS),
        "`export`": (command("export", model, f"output={work / 'model.onnx'}"), TRIALS),
        "`report`": (command("report", f"runs={work / 'runs'}", f"output={work / 'report'}"), TRIALS),
    }
    if faces and find_spec("dlib"):
        (work / "faces").mkdir()
        copies = [shutil.copy(faces / name, work / "faces") for name in islice(walk_images(faces), 200)]
        aligning = command("align", f"input={work / 'faces'}", f"output={work / 'aligned'}")
        cases[f"`align`, {len(copies)} faces"] = (aligning, 1)
    times = {
        name: [measure(arguments, must_succeed="mistyped" not in name).seconds for _ in range(repeats)]
        for name, (arguments, repeats) in cases.items()
    }
    if steady := metrics["training"]["history"][1:]:
        times[f"validating {images['val']:,} images"] = [
            epoch["seconds"] - images["train"] / epoch["images_per_second"] for epoch in steady
        ]
    for name in ("best.ckpt", "last.ckpt"):
        write = partial(write_checkpoint, read_checkpoint(run / name), work / "copy.ckpt")
        times[f"writing `{name}`"] = timeit.repeat(write, number=1, repeat=TRIALS)
    rows = [[name, median_and_range(seconds, 2), len(seconds)] for name, seconds in times.items()]
    print_table(["Step", "Seconds", "Trials"], rows)


def cache(work: Path) -> None:
    folder = generate_images(work / "cached", CACHED_IMAGES)
    names, cores = sorted(file.name for file in folder.iterdir()), os.sched_getaffinity(0)
    rates = defaultdict(list)
    for allowed in [{min(cores)}, cores] * TRIALS:
        use_fresh_cache(work)
        os.sched_setaffinity(0, allowed)
        started = time.perf_counter()
        open_cache(folder, names, Preprocessing(Size.of(120), Size.of(128)))
        rates[len(allowed)].append(len(names) / (time.perf_counter() - started))
    one_core = statistics.median(rates[1])
    print_table(
        [f"Building the cache, {len(names):,} images", "images/s", "Share of linear scaling"],
        [
            [f"{count} core(s)", median_and_range(trials, 0), f"{statistics.median(trials) / count / one_core:.0%}"]
            for count, trials in rates.items()
        ],
    )


def backbones(work: Path) -> None:
    folder = work / "images" if ON_GPU else generate_images(work / "few", 44)
    rows = []
    for name in ("vgg16", "inception_v3"):
        keys = ["dataset=utkface", f"dataset.root={folder}", "backbone.pretrained=false", "trainer.max_epochs=3"]
        _, metrics = train(work / name, *keys, f"backbone={name}", "head.refit=false")
        rows.append([name, metrics["training"]["batch_size"], median_and_range(steady_rates(metrics))])
        shutil.rmtree(work / name)
    print_table(["Training", "Batch", "images/s"], rows)


def run(sections: Sequence[str] = SECTIONS, faces: Path | None = None, trials: int = TRIALS) -> None:
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        use_fresh_cache(work)
        images = generate_images(work / "images", TRAINING_IMAGES)
        data = ["dataset=utkface", f"dataset.root={images}", "backbone.pretrained=false", "head.refit=false"]
        if "training" in sections:
            training(work, data)
        elif {"prediction", "commands"} & set(sections):
            train(work / "runs/0", *data, "trainer.max_steps=1")
        if "prediction" in sections:
            prediction(work, trials)
        if "commands" in sections:
            commands(work, faces)
        if "cache" in sections:
            cache(work)
        if "backbones" in sections:
            backbones(work)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--faces", type=Path, help="a folder of real faces to time align on, if dlib is installed")
    options = parser.parse_args()
    print_hardware()
    run(options.only, options.faces)


if __name__ == "__main__":
    main()
