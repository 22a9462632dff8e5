"""Several raters, targets and images for a case: what each gains and costs. Run it again to continue."""

import argparse
import statistics
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.measuring import print_hardware, print_table, train
from coral_lightning import load
from coral_lightning.data.read.synthetic import draw
from coral_lightning.runs.directory import RunDirectory
from coral_lightning.system.parallel import usable_cores

SEEDS = (0, 1, 2)
FINDINGS = "[severity,miner,rust,phoma,cercospora]"


def side_by_side(runs: dict[Path, list[str]]) -> list[dict]:
    """The metrics of runs whose time does not matter, on one core each."""

    def finish(run: Path) -> dict:
        if not RunDirectory(run).is_finished:
            train(run, "dataset=table", *runs[run], "overwrite=true", env={"OMP_NUM_THREADS": "1"})
        return RunDirectory(run).read_metrics()

    with ThreadPoolExecutor(usable_cores()) as pool:
        return list(pool.map(finish, runs))


def raters(file: Path, output: Path) -> None:
    """With three ratings for each training image, validation and test keep all theirs."""
    table = pd.read_csv(file).sample(frac=1, random_state=0)
    table[(table.groupby("path").cumcount() < 3) | (table["split"] != "train")].to_csv(
        output / "three.csv", index=False
    )
    keys = [
        f"dataset.root={file.parent}",
        "dataset.label_column=score",
        "dataset.rater_column=rater",
        "dataset.consensus=mean",
    ]
    settings, files = (
        list(product(["all", "three"], ["ratings", "consensus"])),
        {"all": file, "three": output / "three.csv"},
    )
    runs = {
        output / f"{kept}-{goal}-{seed}": [*keys, f"dataset.file={files[kept]}", f"train_on={goal}", f"seed={seed}"]
        for (kept, goal), seed in product(settings, SEEDS)
    }
    found = np.array([[run["val"]["mae"], run["test"]["mae"]] for run in side_by_side(runs)]).reshape(
        len(settings), len(SEEDS), 2
    )
    rows = [
        [*setting, *(f"{part.mean():.3f} ± {part.std(ddof=1):.3f}" for part in own.T)]
        for setting, own in zip(settings, found, strict=True)
    ]
    print_table(["Ratings of a training image", "train_on", "Validation MAE", "Test MAE"], rows)


def targets(file: Path, output: Path) -> None:
    rows = []
    for name, key in {
        "severity alone": "dataset.label_column=severity",
        "five targets": f"dataset.targets={FINDINGS}",
    }.items():
        measured, metrics = train(output / name, "dataset=table", f"dataset.file={file}", key, "overwrite=true")
        test = metrics["test"]
        rows.append(
            [
                name,
                f"{measured.seconds:.0f}",
                f"{metrics['val']['mae']:.3f}",
                "{:.3f} ({:.3f} to {:.3f})".format(test["mae"], *test["ci"]["mae"]),
            ]
        )
    print_table(["Model", "Seconds", "Validation MAE of severity", "Test MAE"], rows)


def cases(output: Path) -> None:
    """One image of four has a disc whose size is the grade. The other three have the lowest grade."""
    random, rows = np.random.default_rng(0), []
    for case in range(400):
        grade = case % 5
        for size in random.permutation([grade, 0, 0, 0]):
            draw(1 + 1.5 * size, random).save(output / (name := f"{random.integers(10**9)}.png"))
            rows.append((name, grade, case, "test" if case >= 300 else "val" if case >= 260 else "train"))
    (table := pd.DataFrame(rows, columns=["path", "label", "exam", "split"])).to_csv(output / "cases.csv", index=False)
    keys = [f"dataset.file={output / 'cases.csv'}", "experiment=demo", "dataset.group_column=exam", "augment=false"]
    ways = {
        "max": ["dataset.case_column=exam", "dataset.combine=max"],
        "mean": ["dataset.case_column=exam"],
        "images": [],
    }
    runs = {
        output / f"{way}-{seed}": [*keys, *own, f"seed={seed}"] for (way, own), seed in product(ways.items(), SEEDS)
    }
    maes = dict(zip(runs, (metrics["test"]["mae"] for metrics in side_by_side(runs)), strict=True))
    results = {
        f"`dataset.combine={way}`": [maes[output / f"{way}-{seed}"] for seed in SEEDS] for way in ("max", "mean")
    }
    test = table[table["split"] == "test"].reset_index()
    for seed in SEEDS:
        grades = (
            load(output / f"images-{seed}")
            .predict([output / path for path in test["path"]])["prediction"]
            .groupby(test["exam"])
        )
        for name, joined in {"highest": grades.max(), "mean": grades.mean().round()}.items():
            errors = joined - test.groupby("exam")["label"].first()
            results.setdefault(f"Each image gets its case's label; the {name} prediction counts", []).append(
                errors.abs().mean()
            )
    print_table(
        ["Training", "Test MAE of cases"], [[name, f"{statistics.fmean(own):.3f}"] for name, own in results.items()]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rated", type=Path, help="MEBeauty's ratings, with path, split, rater and score")
    parser.add_argument("--findings", type=Path, help="the table of BRACOL's leaves, with severity and four findings")
    parser.add_argument("--cases", action="store_true", help="also train on generated cases")
    parser.add_argument("--output", type=Path, default=Path("outputs/labels"))
    options = parser.parse_args()
    print_hardware()
    (output := options.output.absolute()).mkdir(parents=True, exist_ok=True)
    if options.rated:
        raters(options.rated.absolute(), output)
    if options.findings:
        targets(options.findings.absolute(), output)
    if options.cases:
        cases(output)


if __name__ == "__main__":
    main()
