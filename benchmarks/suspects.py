"""Move 5% of a table's labels by two grades or more, cross-validate, and see how many top the list of suspects."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.measuring import command, measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="with the columns path and label, in whole numbers")
    parser.add_argument("keys", nargs="*", help="overrides for the five runs")
    options = parser.parse_args()
    table, random = pd.read_csv(options.table)[["path", "label"]], np.random.default_rng(0)
    grades, moved = table["label"].unique(), table.sample(frac=0.05, random_state=0)
    table.loc[moved.index, "label"] = [random.choice(grades[abs(grades - label) >= 2]) for label in moved["label"]]
    with tempfile.TemporaryDirectory() as work:
        table.to_csv(f"{work}/labels.csv", index=False)
        data = ["dataset=table", f"dataset.file={work}/labels.csv", f"dataset.root={options.table.parent}"]
        measure(command("train", "-m", *data, *options.keys, "dataset.fold=0,1,2,3,4", f"hydra.sweep.dir={work}/runs"))
        measure(command("report", f"runs={work}/runs", f"output={work}/report"))
        found = pd.read_csv(f"{work}/report/suspects.csv")["path"].head(len(moved)).isin(moved["path"])
    print(f"{found.sum()} of the first {len(moved)} suspects ({found.mean():.1%}) are labels that were moved.")


if __name__ == "__main__":
    main()
