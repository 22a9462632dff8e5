"""Whether a model is as good as a rater, and how each rater differs from the others."""

from typing import Any

import numpy as np
import pandas as pd

from coral_lightning.ordinal.predictions import Predictions
from coral_lightning.ordinal.ratings import Ratings
from coral_lightning.scoring.confidence import Mean, Subjects, too_few_subjects
from coral_lightning.scoring.metrics import relative_disagreement, usual_step

_OWN_HABITS = 10  # ratings; with fewer, a rater's mean and spread are taken to be those of all such raters


def rater_metrics(
    ratings: Ratings, groups: np.ndarray, tested: np.ndarray, found: Predictions
) -> dict[str, Any] | None:
    """The part `raters` of metrics.json, or None if no tested image has two ratings.

    Args:
        ratings: Those of all the images. A rater's bias does not involve the model, so it is measured on them all.
        groups: The subject of each of those images.
        tested: The numbers of the images that `found` predicts, in rising order.
        found: The model's predictions.
    """
    everywhere, table = _beside_the_others(ratings), _beside_the_others(ratings.of_images(tested))
    if table.empty:
        return None
    step, images = usual_step(found.scale), np.unique(table["images"])
    table["rank"], table["model_rank"] = (
        found.scale.indices(table["values"].to_numpy()),
        found.predicted[table["images"]],
    )
    table["mae"] = (table["values"] - table["others"]).abs()
    table["model_mae"] = (found.scale.values[table["model_rank"]] - table["others"]).abs()
    subjects, errors = (
        Subjects(found.groups[images]),
        {name: _image_means(table, table[name]) for name in ("mae", "model_mae")},
    )
    disagreements = _disagreements(table)
    kappas = {name: mean and 1 - mean.estimate for name, mean in disagreements.items()}
    intervals = {name: mean and subjects.interval(mean) for name, mean in disagreements.items()}
    ci = {name: limits and [1 - limits[1], 1 - limits[0]] for name, limits in intervals.items()}
    ci |= {name: subjects.interval(Mean(values, (0, 2 * step), (0, np.inf))) for name, values in errors.items()}
    ci["difference"] = subjects.difference_interval(gaps := errors["model_mae"] - errors["mae"], step)

    by_rater, on_test = {}, table.groupby("raters")[["mae", "model_mae"]].mean().to_dict("index")
    for name, own in everywhere[everywhere["raters"] != ""].groupby("raters"):
        offsets = (own["values"] - own["others"]).to_numpy()
        interval = Subjects(groups[own["images"]]).difference_interval(offsets, step)
        by_rater[name] = {"n": len(own), "bias": offsets.mean(), "ci": interval} | on_test.get(
            name, dict.fromkeys(errors)
        )
    return (
        kappas
        | {name: values.mean() for name, values in errors.items()}
        | {
            "n": len(images),
            "difference": gaps.mean(),
            "ci": ci,
            "verdict": _verdict(ci["difference"], subjects),
            "bias": {name: own["bias"] for name, own in by_rater.items()},
            "by_rater": by_rater,
        }
    )


def _beside_the_others(ratings: Ratings) -> pd.DataFrame:
    """The ratings of the images that have several, each with the mean of that image's other ratings."""
    table = pd.DataFrame(ratings._asdict())
    table["count"] = table.groupby("images")["weights"].transform("sum")
    table = table[table["count"] > 1.5].copy()
    total = (table["values"] * table["weights"]).groupby(table["images"]).transform("sum")
    return table.assign(others=(total - table["values"]) / (table["count"] - 1))


def _image_means(table: pd.DataFrame, values: Any) -> np.ndarray:
    return (values * table["weights"] / table["count"]).groupby(table["images"]).sum().to_numpy()


def _disagreements(table: pd.DataFrame) -> dict[str, Mean | None]:
    """One minus quadratic kappa, over all pairs of raters of an image, and over all pairs of the model and a rater.

    Chance follows from each rater's own mean and spread, so for two raters this is Cohen's kappa.
    """
    ranks, weights = table["rank"], table["weights"]
    habits = table["raters"].where(table.groupby("raters")["rank"].transform("size") >= _OWN_HABITS, "")

    def usual(values: pd.Series) -> pd.Series:
        return (values * weights).groupby(habits).transform("sum") / weights.groupby(habits).transform("sum")

    def means(values: Any) -> np.ndarray:
        return _image_means(table, values)

    count, model = means(table["count"]), means(table["model_rank"])
    centre = usual(ranks)
    variance = usual((ranks - centre) ** 2)

    def between_pairs(values: pd.Series) -> np.ndarray:
        return 2 * (means(values**2) - means(values) ** 2) * count / (count - 1)

    spread = means((ranks - means(ranks).mean()) ** 2)
    cases = {
        "kappa": (between_pairs(ranks), 2 * means(variance) + between_pairs(centre), 2 * spread),
        "model_kappa": (
            means((ranks - table["model_rank"]) ** 2),
            model.var() + means(variance + (centre - model.mean()) ** 2),
            spread + (model - means(ranks).mean()) ** 2,
        ),
    }
    return {
        name: relative_disagreement(observed / chance.mean(), spreads / spreads.mean())
        if chance.mean() > 1e-9
        else None
        for name, (observed, chance, spreads) in cases.items()
    }


def _verdict(interval: list[float] | None, subjects: Subjects) -> str:
    if interval is None:
        reason = too_few_subjects(subjects.count, subjects.effective_count)
        return f"The model cannot be compared with the raters: there are {reason}."
    if interval[0] <= 0 <= interval[1]:
        return (
            f"The model and a rater cannot be told apart here: the model's error is at most {interval[1]:.2g} larger."
        )
    return f"The model is {'farther from' if interval[0] > 0 else 'closer to'} the other raters than a rater is."
