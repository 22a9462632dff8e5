"""Error against time, for our recipes, release 0.1.0 and the peers: whole processes, each with a cold cache.

Each result is stored as soon as it is ready, so the command continues where it was stopped.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from benchmarks.measuring import command, first_release, measure, print_hardware, print_table, train, use_fresh_cache
from coral_lightning.runs.directory import RunDirectory

# Image size, epochs and rate.
PEERS = {
    "utkface": {"loop": [(64, 1, 1e-3), (96, 2, 1e-3), (96, 2, 4e-4)], "fastai": [(64, 1, 1e-2), (96, 2, 4e-3)]},
    "coffee": {"loop": [(128, 4, 1e-3), (160, 6, 5e-4)], "fastai": [(128, 4, 8e-3), (128, 4, 2e-2)]},
}
ACCURATE = ["experiment=accurate", "image_size=128"]
STYLES = {"ours": ("o", "#0b6bcb"), "0.1.0": ("s", "#555555"), "loop": ("^", "#e08a00"), "fastai": ("v", "#b03a8c")}


class Results:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.file = folder, folder / "results.json"
        self.rows = json.loads(self.file.read_text()) if self.file.exists() else {}

    def take(self, dataset: str, tool: str, name: str, work: Callable[[Path], dict]) -> dict:
        key = f"{dataset}/{tool}-{name}".replace(" ", "_").replace(",", "").replace("=", "-")
        if key not in self.rows:
            use_fresh_cache(self.folder)
            self.rows[key] = {"dataset": dataset, "tool": tool, "name": name, "run": str(self.folder / key)}
            self.rows[key] |= work(self.folder / key)
            self.file.write_text(json.dumps(self.rows, indent=1))
            print(*self.rows[key].values(), flush=True)
        return self.rows[key]

    def train(self, dataset: str, name: str, *keys: object, tool: str = "ours") -> dict:
        def work(run: Path) -> dict:
            measured, metrics = train(run, *keys, env=first_release(self.folder) if tool == "0.1.0" else None)
            return {"seconds": measured.seconds, "gigabytes": measured.gigabytes} | _scores(metrics)

        return self.take(dataset, tool, name, work)

    def ensemble(self, dataset: str, name: str, members: list[dict]) -> None:
        def work(output: Path) -> dict:
            models = [member["run"] for member in members]
            measured = measure(command("evaluate", f"model={models}", "flip=true", f"output={output}"))
            seconds = measured.seconds + sum(member["seconds"] for member in members)
            return {"seconds": seconds, "gigabytes": measured.gigabytes} | _scores(RunDirectory(output).read_metrics())

        self.take(dataset, "ours", name, work)

    def peers(self, dataset: str, splits: Path, root: Path, seeds: int = 1) -> dict[str, list[dict]]:
        """Runs each setting once. Returns each peer's best by validation, over the seeds."""
        rows = {}
        for peer, grid in PEERS[dataset].items():
            if peer == "loop" or find_spec(peer):
                best = min(grid, key=lambda setting: self._peer(dataset, peer, splits, root, setting, 0)["val"])
                rows[peer] = [self._peer(dataset, peer, splits, root, best, seed) for seed in range(seeds)]
        return rows

    def _peer(self, dataset: str, peer: str, splits: Path, root: Path, setting: tuple, seed: int) -> dict:
        def work(_: Path) -> dict:
            arguments = map(str, (peer, splits, root, *setting, seed))
            measured = measure([sys.executable, "-W", "ignore", "-m", "benchmarks.peers", *arguments])
            val, test = map(float, measured.output.split()[-2:])
            return {"seconds": measured.seconds, "gigabytes": measured.gigabytes, "val": val, "test": test}

        name = "{} px, {} epochs, rate {:g}".format(*setting) + f", seed {seed}" * (seed > 0)
        return self.take(dataset, peer, name, work)


def _scores(metrics: dict) -> dict:
    return {"val": metrics["val"]["mae"], "test": metrics["test"]["mae"], "exact": metrics["test"]["accuracy"]}


def utkface(results: Results, root: Path, lists: Path) -> None:
    data = ["dataset=utkface", f"dataset.root={root}", f"dataset.splits={lists}"]
    seconds = results.train("utkface", "2 epochs", *data, "trainer.max_epochs=2", tool="0.1.0")["seconds"]
    fast = results.train("utkface", "experiment=fast", *data, "experiment=fast")
    for share in (12, 6, 1):
        longest = results.train("utkface", budget := f"time_budget={seconds // share:.0f}", *data, budget)
    results.peers("utkface", Path(fast["run"], "splits.csv"), root)
    accurate = results.train("utkface", " ".join(ACCURATE), *data, *ACCURATE)
    results.ensemble("utkface, ensemble", "the last two, flip=true", [longest, accurate])


def coffee(results: Results, labels: Path) -> None:
    data = ["dataset=table", f"dataset.root={labels.parent}"]
    whole = [*data, f"dataset.file={labels}"]
    results.train("coffee", "default", *whole, tool="0.1.0")
    for seed in range(3):
        default = results.train("coffee", f"default, seed {seed}", *whole, f"seed={seed}")
    results.train("coffee", "experiment=fast", *whole, "experiment=fast")
    pd.read_csv(labels).iloc[::2].to_csv(half := results.folder / "half.csv", index=False)
    parent = results.train("coffee, half", "default", *data, f"dataset.file={half}")
    results.train("coffee", "init from half", *whole, f"init={parent['run']}")
    loop = results.peers("coffee", Path(default["run"], "splits.csv"), labels.parent, seeds=3)["loop"]
    budget = f"time_budget={statistics.fmean(row['seconds'] for row in loop) / 2:.0f}"
    for seed in range(3):
        results.train("coffee", f"{budget}, seed {seed}", *whole, budget, f"seed={seed}")


def solar(results: Results, labels: Path) -> None:
    """Ours take the split that 0.1.0 drew."""
    keys = ["dataset=table", f"dataset.file={labels}", "dataset.path_column=0", "dataset.label_column=1"]
    splits = Path(results.train("solar", "default", *keys, tool="0.1.0")["run"], "splits.csv")
    data = ["dataset=table", f"dataset.file={splits}", f"dataset.root={labels.parent}"]
    results.train("solar", "default", *data)
    results.train("solar", "experiment=fast", *data, "experiment=fast")


def draw(table: pd.DataFrame, file: Path) -> None:
    datasets = [name for name in ("utkface", "coffee", "solar") if name in set(table["dataset"])]
    figure = Figure(figsize=(3.8 * len(datasets), 3.5), layout="constrained")
    for axes, dataset in zip(figure.subplots(1, len(datasets), squeeze=False)[0], datasets, strict=True):
        for tool, (marker, colour) in STYLES.items():
            rows = table[(table["dataset"] == dataset) & (table["tool"] == tool) & ~table["name"].str.contains("init")]
            axes.scatter(rows["seconds"], rows["test"], marker=marker, color=colour, label=tool)
        axes.set(title=dataset, xlabel="seconds, whole process", ylabel="test MAE", xscale="log")
        axes.set_xticks(ticks := [tick for tick in (30, 100, 300, 1000) if tick < axes.get_xlim()[1]], map(str, ticks))
        axes.minorticks_off()
        axes.grid(alpha=0.25)
    names = ["coral_lightning", "its release 0.1.0", "tuned PyTorch loop", "fastai"]
    figure.legend(axes.get_legend_handles_labels()[0], names, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(file, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--utkface", type=Path, nargs=2, metavar=("IMAGES", "LISTS"))
    parser.add_argument("--coffee", type=Path, help="the table of BRACOL's leaves, with a split column")
    parser.add_argument("--solar", type=Path, help="elpv-dataset's labels.csv")
    parser.add_argument("--output", type=Path, default=Path("outputs/time-to-accuracy"))
    options = parser.parse_args()
    print_hardware()
    results = Results(options.output.absolute())
    for study, paths in ((utkface, options.utkface), (coffee, [options.coffee]), (solar, [options.solar])):
        if paths and all(paths):
            study(results, *(path.absolute() for path in paths))
    table = pd.DataFrame(results.rows.values())
    draw(table, options.output / "time-to-accuracy.png")
    rows = [
        [
            f"{row.dataset}: {row.tool}, {row.name}",
            f"{row.seconds:.0f}",
            f"{row.val:.3f}",
            f"{row.test:.3f}",
            "" if pd.isna(row.exact) else f"{row.exact:.1%}",
            f"{row.gigabytes:.1f}",
        ]
        for row in table.itertuples()
    ]
    print_table(["Run", "Seconds", "Validation MAE", "Test MAE", "Exact", "Peak memory, GB"], rows)


if __name__ == "__main__":
    main()
