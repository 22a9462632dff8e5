"""Error against time, for our recipes, release 0.2.0 and the peers: whole processes, each with a cold cache.

Each result is stored as soon as it is ready, so the command continues where it was stopped.
"""

import argparse
import json
import shutil
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from benchmarks.measuring import command, measure, previous_release, print_hardware, print_table, train, use_fresh_cache

# Image size, epochs and learning rate. Each is the best by validation MAE of the settings that docs/results.md lists.
PEERS = {
    "utkface": {"loop": (96, 2, 1e-3), "fastai": (96, 2, 4e-3)},
    "coffee": {"loop": (128, 4, 1e-3), "fastai": (128, 4, 8e-3)},
}
STYLES = {"ours": ("o", "#0b6bcb"), "0.2.0": ("s", "#555555"), "loop": ("^", "#e08a00"), "fastai": ("v", "#b03a8c")}
NAMES = {"ours": "coral_lightning", "0.2.0": "its release 0.2.0", "loop": "tuned PyTorch loop", "fastai": "fastai"}


class Results:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.file, self.seed = folder, folder / "results.json", 0
        self.rows = json.loads(self.file.read_text()) if self.file.exists() else {}

    def take(self, dataset: str, tool: str, name: str, work: Callable[[Path], dict]) -> dict:
        key = f"{dataset}/{tool}-{name}-{self.seed}".replace(" ", "_").replace(",", "").replace("=", "-")
        if key not in self.rows:
            shutil.rmtree(self.folder / key, ignore_errors=True)
            cache = use_fresh_cache(self.folder)
            row = {"dataset": dataset, "tool": tool, "name": name, "seed": self.seed, "run": str(self.folder / key)}
            self.rows[key] = row | work(self.folder / key)
            self.file.write_text(json.dumps(self.rows, indent=1))
            shutil.rmtree(cache)
            print(*self.rows[key].values(), flush=True)
        return self.rows[key]

    def train(self, dataset: str, name: str, *keys: object, tool: str = "ours") -> dict:
        def work(run: Path) -> dict:
            release = previous_release(self.folder) if tool == "0.2.0" else None
            measured, metrics = train(run, *keys, f"seed={self.seed}", env=release)
            scores = {"val": metrics["val"].get("mae"), "test": metrics["test"]["mae"]}
            return {"seconds": measured.seconds, "exact": metrics["test"]["accuracy"]} | scores

        return self.take(dataset, tool, name, work)

    def against_peers(self, dataset: str, keys: list[str], splits: Path, root: Path) -> None:
        """Runs each installed peer, and then gives us half of the loop's time."""
        rows = {
            peer: self._peer(dataset, peer, splits, root)
            for peer in PEERS[dataset]
            if peer == "loop" or find_spec(peer)
        }
        self.train(dataset, "half the loop's time", *keys, f"time_budget={rows['loop']['seconds'] / 2:.0f}")

    def _peer(self, dataset: str, peer: str, splits: Path, root: Path) -> dict:
        def work(_: Path) -> dict:
            arguments = map(str, (peer, splits, root, *PEERS[dataset][peer], self.seed))
            measured = measure([sys.executable, "-W", "ignore", "-m", "benchmarks.peers", *arguments])
            val, test = map(float, measured.output.split()[-2:])
            return {"seconds": measured.seconds, "val": val, "test": test}

        return self.take(dataset, peer, "{} px, {} epochs, rate {:g}".format(*PEERS[dataset][peer]), work)

    def table(self, name: str, rows: pd.DataFrame, root: Path) -> list[str]:
        """The keys of a dataset with these rows."""
        rows[["path", "label", "split"]].to_csv(file := self.folder / f"{name}.csv", index=False)
        return ["dataset=table", f"dataset.file={file}", f"dataset.root={root}"]

    def split_by_check(self, name: str, root: Path, *keys: str) -> list[str]:
        """Both releases get the split that this one draws."""
        if not (splits := self.folder / name / "check/splits.csv").exists():
            measure(command("check", *keys, f"output={splits.parent}"))
        return self.table(name, pd.read_csv(splits), root)

    def defaults(self, dataset: str, keys: list[str]) -> None:
        self.train(dataset, "default", *keys)
        self.train(dataset, "default", *keys, tool="0.2.0")
        self.train(dataset, "experiment=instant", *keys, "experiment=instant")


def coffee(results: Results, labels: Path) -> list[str]:
    rows = pd.read_csv(labels)
    keys = results.table("coffee", rows, labels.parent)
    results.defaults("coffee", keys)
    results.against_peers("coffee", keys, labels, labels.parent)
    for count, recipe in ((200, []), (60, ["experiment=instant"])):
        chosen = rows[rows["split"] == "train"].sample(count, random_state=results.seed)
        few = results.table("few", pd.concat([chosen, rows[rows["split"] != "train"]]), labels.parent)
        results.train(f"coffee, {count} training leaves", "".join(recipe) or "default", *few, *recipe)
    return keys


def solar(results: Results, labels: Path) -> list[str]:
    given = ["dataset=table", f"dataset.file={labels}", "dataset.path_column=0", "dataset.label_column=1"]
    results.defaults("solar", keys := results.split_by_check("solar", labels.parent, *given))
    return keys


def tomatoes(results: Results, root: Path) -> None:
    results.defaults("tomatoes", results.split_by_check("tomatoes", root, "dataset=folder", f"dataset.root={root}"))


def rated(results: Results, ratings: Path) -> list[str]:
    means = pd.read_csv(ratings).groupby(["path", "split"], as_index=False).agg(label=("score", "mean"))
    results.defaults("rated faces", keys := [*results.table("rated", means, ratings.parent), "dataset.step=1"])
    return keys


def utkface(results: Results, root: Path, lists: Path) -> None:
    keys = ["dataset=utkface", f"dataset.root={root}", f"dataset.splits={lists}"]
    fast = results.train("utkface", "experiment=fast", *keys, "experiment=fast")
    results.against_peers("utkface", keys, Path(fast["run"], "splits.csv"), root)


def draw(table: pd.DataFrame, file: Path) -> None:
    datasets = [name for name in ("utkface", "coffee", "solar") if name in set(table["dataset"])]
    figure, handles = Figure(figsize=(3.8 * len(datasets), 3.5), layout="constrained"), {}
    for axes, dataset in zip(figure.subplots(1, len(datasets), squeeze=False)[0], datasets, strict=True):
        for tool, rows in table[table["dataset"] == dataset].groupby("tool", sort=False):
            marker, colour = STYLES[tool]
            handles[NAMES[tool]] = axes.scatter(rows["seconds"], rows["test"], marker=marker, color=colour)
        axes.set(title=dataset, xlabel="seconds, whole process", ylabel="test MAE")
        axes.set_xlim(left=0)
        axes.grid(alpha=0.25)
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=min(4, 2 * len(datasets)), frameon=False)
    figure.savefig(file, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coffee", type=Path, nargs=1, help="the table of BRACOL's leaves, with a split column")
    parser.add_argument("--solar", type=Path, nargs=1, help="elpv-dataset's labels.csv")
    parser.add_argument("--tomatoes", type=Path, nargs=1, help="FGrade's folder")
    parser.add_argument("--rated", type=Path, nargs=1, help="MEBeauty's ratings, with path, split, rater and score")
    parser.add_argument("--utkface", type=Path, nargs=2, metavar=("IMAGES", "LISTS"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--accurate", action="store_true", help="also run experiment=accurate, with one seed")
    parser.add_argument("--output", type=Path, default=Path("outputs/time-to-accuracy"))
    options = parser.parse_args()
    print_hardware()
    results, keys = Results(options.output.absolute()), {}
    studies = {"coffee": coffee, "solar": solar, "tomatoes": tomatoes, "rated faces": rated, "utkface": utkface}
    for seed in range(options.seeds):
        results.seed = seed
        for dataset, study in studies.items():
            if paths := getattr(options, study.__name__):
                keys[dataset] = study(results, *(path.absolute() for path in paths))
    results.seed = 0
    for dataset in (name for name in keys if keys[name] and options.accurate):
        results.train(dataset, "experiment=accurate", *keys[dataset], "experiment=accurate")
    runs = pd.DataFrame(results.rows.values()).groupby(["dataset", "tool", "name"], sort=False)
    table = runs.agg(seeds=("seed", "size"), **{name: (name, "mean") for name in ("seconds", "val", "test", "exact")})
    draw(table := table.reset_index(), options.output / "time-to-accuracy.png")
    rows = [
        [
            f"{row.dataset}: {row.tool}, {row.name}",
            row.seeds,
            f"{row.seconds:.0f}",
            f"{row.val:.3f}",
            f"{row.test:.3f}",
            "" if pd.isna(row.exact) else f"{row.exact:.1%}",
        ]
        for row in table.itertuples()
    ]
    print_table(["Run", "Seeds", "Seconds", "Validation MAE", "Test MAE", "Exact"], rows)


if __name__ == "__main__":
    main()
