"""Simulate test sets with few subjects, and print how often the error bars keep their promises.

Each row is one arrangement of subjects. It is tried with every kind of error, under weak and strong correlation
within a subject, and each column shows the worst of those cases. Widths are medians over the cases.
"""

import argparse
from itertools import product

import numpy as np
import pandas as pd
from scipy import special

from coral_lightning.ordinal.predictions import Predictions
from coral_lightning.ordinal.scale import Scale
from coral_lightning.scoring import metrics
from coral_lightning.scoring.confidence import Subjects

# The number of images of each subject.
LAYOUTS = {
    **{f"{count} subjects of 20 images": [20] * count for count in (2, 3, 4, 5, 6, 10, 30, 100)},
    **{f"{count} single images": [1] * count for count in (5, 12, 30, 100, 1000)},
    **{f"{count} subjects of 1 to 100": np.geomspace(1, 100, count).round().astype(int) for count in (5, 12, 30)},
    **{f"1 subject of {size} and 100 single": [size] + [1] * 100 for size in (20, 70, 200)},
}
# The share of the images that have each rank, and the quantile function of the size of an error.
ERRORS = {
    "ordinary": ([0.2] * 5, lambda quantile: 0.8 * special.ndtri((1 + quantile) / 2)),
    "skewed": ([1 / 60] * 60, lambda quantile: np.exp(1 + 0.9 * special.ndtri(quantile))),
    "mostly zero": ([0.2] * 5, lambda quantile: np.searchsorted([0.9, 0.97, 0.99], quantile)),
    "rare and large": ([0.2] * 5, lambda quantile: 3 * (quantile > 0.95)),
    "rare ranks": ([0.7, 0.15, 0.1, 0.05], lambda quantile: np.searchsorted([0.75, 0.95], quantile)),
}
CORRELATIONS = (0.1, 0.95)


class Simulation:
    """Draws test sets. The labels, the errors' sizes and their signs are all correlated within a subject."""

    def __init__(self, sizes, errors: str, correlation: float, seed: int = 0) -> None:
        self.shares, self.error_size = ERRORS[errors]
        self.scale = Scale(tuple(range(len(self.shares))))
        self.subject = np.repeat(np.arange(len(sizes)), sizes)
        self.groups = self.subject.astype(str).astype(object)
        self.correlation, self.random = correlation, np.random.default_rng(seed)

    def quantiles(self) -> np.ndarray:
        shared = self.random.normal(size=self.subject[-1] + 1)[self.subject]
        own = self.random.normal(size=len(shared))
        return special.ndtr(self.correlation**0.5 * shared + (1 - self.correlation) ** 0.5 * own)

    def labels(self) -> np.ndarray:
        return np.searchsorted(np.cumsum(self.shares)[:-1], self.quantiles())

    def model(self, true: np.ndarray) -> Predictions:
        errors = np.round(self.error_size(self.quantiles())) * np.where(self.quantiles() < 0.7, -1, 1)
        top = len(self.scale) - 1
        predicted = (true + errors).clip(0, top).astype(int)
        reach = np.ceil(top / 4 * self.quantiles()).astype(int) + top * (self.quantiles() > 0.95)
        bounds = np.column_stack([predicted - reach, predicted + reach]).clip(0, top)
        return Predictions(self.scale, self.groups, 1.0 * true, predicted, self.groups, bounds)

    def useless_model(self, true: np.ndarray, baseline: int) -> Predictions:
        """It is right for most images and as wrong as can be for the rest, which gives it the baseline's MAE."""
        ranks = np.arange(len(self.scale))
        farthest = np.where(ranks < ranks[-1] / 2, ranks[-1], 0)
        failures = (self.shares @ np.abs(ranks - baseline)) / (self.shares @ np.abs(ranks - farthest))
        predicted = np.where(self.quantiles() < failures, farthest[true], true)
        return Predictions(self.scale, self.groups, 1.0 * true, predicted, self.groups)


def true_metrics(errors: str) -> dict[str, float]:
    population = Simulation([1] * 400_000, errors, 0)
    return metrics.headline_metrics(population.model(population.labels()))


def simulate(simulation: Simulation, truth: dict[str, float], trials: int) -> dict[str, float]:
    """Return each metric's coverage, the shares of false verdicts and of missed warnings, and the MAE's width."""
    subjects, rows, estimates = Subjects(simulation.groups), [], []
    baseline = int(np.searchsorted(np.cumsum(simulation.shares), 0.5))
    for _ in range(trials):
        true = simulation.labels()
        first, second, useless = (
            simulation.model(true),
            simulation.model(true),
            simulation.useless_model(true, baseline),
        )
        intervals = metrics.confidence_intervals(first)
        if intervals["mae"] is None:
            return {}
        row = {name: found[0] <= truth[name] <= found[1] for name, found in intervals.items() if found}
        low, high = subjects.difference_interval(np.abs(first.errors) - np.abs(second.errors), 1)
        gain, _ = subjects.difference_interval(np.abs(true - baseline) - np.abs(useless.errors), 1)
        rows.append(
            row | {"false verdict": low > 0 or high < 0, "not warned": gain > 0, "width": np.ptp(intervals["mae"])}
        )
        estimates.append(np.abs(first.errors).mean())
    found = pd.DataFrame(rows, dtype=float).mean().to_dict()
    # The width is relative to that of a normal interval from the true standard error.
    return found | {"width": found["width"] / (2 * 1.96 * np.std(estimates))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    trials = parser.parse_args().trials
    truths = {errors: true_metrics(errors) for errors in ERRORS}
    names = ["mae", "rmse", "bias", "accuracy", "kappa", "macro_mae", "coverage", "mean_width"]
    print("| Test set | Effective subjects |", " | ".join(names), "| False verdict | Not warned | Width |")
    print("|---|" + "--:|" * (len(names) + 4))
    for layout, sizes in LAYOUTS.items():
        cases = [(Simulation(sizes, errors, value), truths[errors]) for errors, value in product(ERRORS, CORRELATIONS)]
        found = pd.DataFrame([simulate(*case, trials) for case in cases])
        cells = ["too few subjects"]
        if not found.empty:
            worst = [*found[names].min(), *found[["false verdict", "not warned"]].max()]
            cells = [*(f"{share:.1%}" for share in worst), f"{found['width'].median():.1f}"]
        print(f"| {layout} | {Subjects(cases[0][0].groups).effective_count:.1f} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
