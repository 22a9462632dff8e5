"""How well `calibrate` adapts a run to new sites, which are made from its test images.

One site has another exposure. At the other, the readers grade higher by half a grade. Each draw calibrates on some of
the subjects, and is scored on the others.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.measuring import print_table
from coral_lightning import load
from coral_lightning.inference.evaluation import predict_rows
from coral_lightning.inference.labelled import open_labelled
from coral_lightning.model.calibration import site
from coral_lightning.model.calibration.intervals import with_intervals
from coral_lightning.ordinal.predictions import Predictions
from coral_lightning.scoring.metrics import headline_metrics
from coral_lightning.settings import DatasetSettings

DRAWS, LEVEL, MOST_IMAGES = 20, 0.9, 800


def sites_of(run: Path) -> dict[str, Predictions]:
    predictor = load(run)
    dataset, _ = open_labelled(predictor, DatasetSettings(), "test")
    random = np.random.default_rng(0)
    rows = np.sort(random.permutation(dataset.graded("test"))[:MOST_IMAGES])
    (plain,) = predict_rows(predictor, dataset, rows, LEVEL)
    (dark,) = predict_rows(
        predictor, dataset, rows, LEVEL, change=lambda crops: (255 * (crops / 255) ** 1.3 * 0.75).astype(np.uint8)
    )
    values, grade = plain.scale.values, max(1, len(plain.scale) // 8)  # on a scale of ages, a grade is several years
    higher = np.minimum(plain.true + grade * (random.random(len(plain)) < 0.5), len(values) - 1)
    return {
        "the same": plain,
        "darker": dark,
        "graded higher": replace(plain, values=plain.values + values[higher] - values[plain.true]),
    }


def one_draw(found: Predictions, run_predictor, count: int, seed: int) -> dict[str, float]:
    subjects = pd.factorize(np.where(found.groups == "", np.arange(len(found)), found.groups))[0]
    places = np.random.default_rng(seed).permutation(subjects.max() + 1)[subjects]
    is_given = places <= np.sort(places)[count - 1]
    spec, limit = run_predictor.description.targets[0], site.unfamiliar_limit(found.distance[is_given], 1.0)
    flagged = replace(found, unfamiliar=found.distance > limit)
    _, intervals = site.cross_validate(
        flagged[is_given], spec, run_predictor.description.intervals[0], LEVEL, "overall"
    )
    after = with_intervals(
        site.adjust(flagged[~is_given], site.fit_adjustment(found[is_given]), spec),
        intervals.cutoffs(len(spec.scale), LEVEL),
    )
    parts = {"before": found[~is_given], "after": after}
    scores = {when: headline_metrics(part) | {"flagged": part.unfamiliar.mean()} for when, part in parts.items()}
    return {f"{name} {when}": scores[when][name] for name in ("bias", "mae", "coverage", "flagged") for when in parts}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    rows = []
    for run in parser.parse_args().runs:
        predictor = load(run)
        for name, found in sites_of(run).items():
            for count in (30, 100):
                means = pd.DataFrame([one_draw(found, predictor, count, seed) for seed in range(DRAWS)]).mean()
                styles = {"bias": "+.2f", "mae": ".3f", "coverage": ".0%", "flagged": ".0%"}
                cells = [
                    f"{means[f'{key} before']:{style}} to {means[f'{key} after']:{style}}"
                    for key, style in styles.items()
                ]
                rows.append([f"{run}: {name}", count, *cells])
    print_table(["Site", "Images", "Bias", "MAE", "Coverage", "Flagged"], rows)


if __name__ == "__main__":
    main()
