"""How far to trust runs on different datasets: what each flags as unfamiliar, and what its intervals cover."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from benchmarks.measuring import print_table
from coral_lightning import load
from coral_lightning.runs.directory import RunDirectory

FOREIGN_IMAGES, BLURRED_SIZE, BANDS = 300, 20, 8


def test_split(run: Path) -> pd.DataFrame:
    root = Path(load(run).description.provenances[0].dataset["root"])
    table = pd.DataFrame(RunDirectory(run).read_splits()).query("split == 'test'")
    return pd.DataFrame({"file": [root / path for path in table["path"]], "label": table["label"].astype(float).values})


def covered(table: pd.DataFrame, labels: pd.Series) -> pd.Series:
    return (table["lower"] <= labels.values) & (labels.values <= table["upper"])


def blurred(file: Path) -> Image.Image:
    with Image.open(file) as image:
        return image.resize((BLURRED_SIZE,) * 2, Image.BILINEAR).resize(image.size, Image.BILINEAR)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+", help="the first is also judged by band of ranks")
    runs = parser.parse_args().runs
    tests, random = {run: test_split(run) for run in runs}, np.random.default_rng(0)
    flat = [np.full((128, 128, 3), colour, np.uint8) for colour in random.integers(256, size=(100, 3))]
    noise = random.integers(256, size=(100, 128, 128, 3), dtype=np.uint8)
    rows = []
    for run, own in tests.items():
        predictor, sample = load(run), own.sample(min(len(own), 1000), random_state=0)
        foreign = [test["file"].head(FOREIGN_IMAGES) for other, test in tests.items() if other != run]
        shares = [predictor.predict(images)["unfamiliar"].mean() for images in (own["file"], *foreign, flat, noise)]
        vague = predictor.predict(map(blurred, sample["file"]))
        shares += [vague["unfamiliar"].mean(), covered(vague, sample["label"]).mean()]
        rows.append([run, *(f"{share:.1%}" for share in shares)])
    others = [f"Other set {number}" for number in range(1, len(runs))]
    header = ["Flagged", "Own test images", *others, "Flat", "Noise", "Blurred", "Coverage, blurred"]
    print_table(header, rows)

    own, rows = tests[runs[0]], []
    bands = pd.cut(own["label"], BANDS)
    for intervals in ("overall", "per_rank"):
        table = load(runs[0], intervals=intervals).predict(own["file"])
        hits = covered(table, own["label"])
        shares = [hits.mean(), *hits.groupby(bands).mean()]
        rows.append(
            [intervals, f"{(table['upper'] - table['lower']).mean():.2f}", *(f"{share:.1%}" for share in shares)]
        )
    names = [f"{part.min():g}-{part.max():g}" for _, part in own["label"].groupby(bands)]
    print_table(["90% intervals", "Mean width", "All", *names], rows)


if __name__ == "__main__":
    main()
