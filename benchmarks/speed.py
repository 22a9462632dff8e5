"""Our commands beside the usual pipeline, in one run, on whatever hardware is there. Needs no network."""

import argparse
import csv
import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.measuring import (
    Measured,
    command,
    generate_images,
    measure,
    print_hardware,
    print_table,
    train,
    use_fresh_cache,
)
from coral_lightning.data.cache import open_cache
from coral_lightning.data.images import Preprocessing
from coral_lightning.models.precision import has_fast_bf16
from coral_lightning.parallel import usable_cores
from coral_lightning.runs.checkpoint import read_checkpoint, write_checkpoint

ON_GPU = torch.cuda.is_available()
# With the default shares, these give whole batches of 256 to train on.
TRAINING_IMAGES, EPOCHS, PREDICTED_IMAGES = (16_356, 4, 40_000) if ON_GPU else (711, 2, 1024)
CACHED_IMAGES = 2000 * usable_cores()
SECTIONS = ("training", "prediction", "commands", "cache", "backbones")


def baseline(job: str, style: str, files: list[Path], work: Path, epochs: int = 1) -> tuple[Measured, float]:
    (work / "listing.txt").write_text("\n".join(map(str, files)))
    arguments = ["-W", "ignore", "-m", "benchmarks.baselines", job, style, work / "listing.txt", f"--epochs={epochs}"]
    measured = measure([sys.executable, *map(str, arguments)])
    return measured, float(measured.output.split()[-1])


def steady_rate(metrics: dict) -> float:
    return metrics["training"]["history"][-1]["images_per_second"]


def training(work: Path, data: list[str]) -> None:
    """Our whole process also validates, saves, tests and reports; the baselines only train."""
    variants = {"ours, cold cache": [], "ours, warm cache": []}
    if ON_GPU:
        variants["ours, compiled"] = ["acceleration=compile"]
    results = {}
    for number, (name, keys) in enumerate(variants.items()):
        measured, metrics = train(
            work / f"runs/{number}", *data, "batch_size=256", f"trainer.max_epochs={EPOCHS}", *keys
        )
        results[name] = (measured, steady_rate(metrics))
    with (work / "runs/0/splits.csv").open() as stream:
        files = [work / "images" / row["path"] for row in csv.DictReader(stream) if row["split"] == "train"]
    results |= {style: baseline("train", style, files, work, EPOCHS) for style in ("plain", "tuned")}
    print_table(
        [
            f"Training, {len(files):,} images, {EPOCHS} epochs",
            "images/s",
            "x plain",
            "Whole process, s",
            "Peak memory, GB",
        ],
        [
            [name, f"{rate:,.1f}", f"{rate / results['plain'][1]:.2f}", f"{run.seconds:.1f}", f"{run.gigabytes:.1f}"]
            for name, (run, rate) in results.items()
        ],
    )


def prediction(work: Path) -> None:
    """Our rate is the whole command's, less the time that it takes on one image."""
    folder = generate_images(work / "unlabelled", PREDICTED_IMAGES)
    files = sorted(folder.iterdir())
    results = {}
    for precision in ["fp32", "bf16"] if has_fast_bf16("cuda" if ON_GPU else "cpu") else ["fp32"]:
        keys = [f"model={work / 'runs/0'}", f"output={work / 'labels.csv'}", f"precision={precision}"]
        one, many = (measure(command("predict", *keys, f"input={place}")) for place in (files[0], folder))
        results[f"ours, {precision}"] = (many, (len(files) - 1) / (many.seconds - one.seconds))
    results |= {style: baseline("predict", style, files, work) for style in ("plain", "tuned", "bare")}
    print_table(
        [f"Prediction, {len(files):,} images", "images/s", "Whole process, s", "Peak memory, GB"],
        [[name, f"{rate:,.1f}", f"{run.seconds:.1f}", f"{run.gigabytes:.1f}"] for name, (run, rate) in results.items()],
    )


def commands(work: Path) -> None:
    model, image = f"model={work / 'runs/0'}", next((work / "images").iterdir())
    cases = {
        "`train --help`": (command("train", "--help"), 5),
        "a mistyped key": (command("train", "experiment=smoke", "sed=1"), 5),
        "`predict`, one image": (command("predict", model, f"input={image}"), 3),
        "`evaluate`, the run's test split": (command("evaluate", model, f"output={work / 'scores'}"), 1),
        "`export`": (command("export", model, f"output={work / 'model.onnx'}"), 1),
        "`report`": (command("report", f"runs={work / 'runs'}", f"output={work / 'report'}"), 1),
    }
    rows = []
    for name, (arguments, repeats) in cases.items():
        times = [measure(arguments, must_succeed="mistyped" not in name).seconds for _ in range(repeats)]
        rows.append([name, f"{statistics.median(times):.2f}", repeats])
    content = read_checkpoint(work / "runs/0/last.ckpt")
    started = time.perf_counter()
    write_checkpoint(content, work / "copy.ckpt")
    rows.append(["writing `last.ckpt`", f"{time.perf_counter() - started:.2f}", 1])
    print_table(["Step", "Median, s", "Trials"], rows)


def cache(work: Path) -> None:
    folder = generate_images(work / "cached", CACHED_IMAGES)
    names, cores = sorted(file.name for file in folder.iterdir()), os.sched_getaffinity(0)
    rates = {}
    for allowed in ({min(cores)}, cores):
        use_fresh_cache(work)
        os.sched_setaffinity(0, allowed)
        started = time.perf_counter()
        open_cache(folder, names, Preprocessing(120, 128))
        rates[len(allowed)] = len(names) / (time.perf_counter() - started)
    print_table(
        [f"Building the cache, {len(names):,} images", "images/s", "Share of linear scaling"],
        [[f"{count} core(s)", f"{rate:,.0f}", f"{rate / count / rates[1]:.0%}"] for count, rate in rates.items()],
    )


def backbones(work: Path) -> None:
    folder = work / "images" if ON_GPU else generate_images(work / "few", 44)
    rows = []
    for name in ("vgg16", "inception_v3"):
        keys = ["dataset=utkface", f"dataset.root={folder}", "backbone.pretrained=false", "trainer.max_epochs=2"]
        _, metrics = train(work / name, *keys, f"backbone={name}", "head.refit=false")
        rows.append([name, metrics["training"]["batch_size"], f"{steady_rate(metrics):,.1f}"])
        shutil.rmtree(work / name)
    print_table(["Training", "Batch", "images/s"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    sections = parser.parse_args().only
    print_hardware()
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        use_fresh_cache(work)
        images = generate_images(work / "images", TRAINING_IMAGES)
        data = ["dataset=utkface", f"dataset.root={images}", "backbone.pretrained=false", "head.refit=false"]
        if "training" in sections:
            training(work, data)
        elif {"prediction", "commands"} & set(sections):
            train(work / "runs/0", *data, "trainer.max_steps=1")
        for section in (prediction, commands, cache, backbones):
            if section.__name__ in sections:
                section(work)


if __name__ == "__main__":
    main()
