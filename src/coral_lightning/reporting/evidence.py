"""What studies show together: paired differences, out-of-fold predictions, and labels that may be wrong."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd

from coral_lightning.ordinal.costs import named_cost
from coral_lightning.ordinal.predictions import Predictions
from coral_lightning.reporting.studies import Study, short_names
from coral_lightning.scoring.decisions import label_surprise
from coral_lightning.scoring.differences import judge_difference

_MOST_FOR_ALL_PAIRS = 6


class Difference(NamedTuple):
    first: str
    second: str
    mae: float  # The second study's MAE minus the first's.
    interval: list[float] | None
    own_rules: float  # The same difference when each head predicts by its own rule.
    verdict: str


def image_errors(by_seed: dict[int, Predictions]) -> pd.DataFrame:
    """Return each image's label, group and absolute error, indexed by path. The error is averaged over the seeds."""
    joined = Predictions.join(list(by_seed.values()))
    table = pd.DataFrame({"error": np.abs(joined.errors), "value": joined.values, "group": joined.groups})
    return table.groupby(joined.paths).agg({"error": "mean", "value": "first", "group": "first"})


def paired_differences(studies: list[Study]) -> list[Difference]:
    """Compare studies that were tested on the same images: all pairs of a few, or else each with the first."""
    differences = []
    for alike in _on_the_same_images(studies):
        names = short_names(alike)
        fair, own = ([image_errors(getattr(study, rule)) for study in alike] for rule in ("medians", "predictions"))
        pairs = [
            pair for pair in combinations(range(len(alike)), 2) if len(alike) <= _MOST_FOR_ALL_PAIRS or not pair[0]
        ]
        for first, second in pairs:
            gaps = (fair[second]["error"] - fair[first]["error"]).to_numpy()
            groups, scale = fair[first]["group"].to_numpy(object), alike[first].scale
            interval, verdict = judge_difference(gaps, groups, scale, (names[second], names[first]), len(pairs))
            own_gap = own[second]["error"].mean() - own[first]["error"].mean()
            differences.append(Difference(names[first], names[second], gaps.mean(), interval, own_gap, verdict))
    return differences


def out_of_fold(studies: list[Study]) -> pd.DataFrame:
    frames = []
    for study in studies:
        for seed, predictions in study.predictions.items():
            frame = predictions.to_frame()
            frame.insert(list(frame).index("fold"), "seed", seed)
            frame.insert(list(frame).index("seed"), "settings", study.name)
            frames.append(frame)
    return pd.concat(frames).astype(object).where(lambda table: table.notna(), None)


def suspects(studies: list[Study]) -> pd.DataFrame:
    """List every image, with the least believable label first. The studies of one dataset are averaged."""
    datasets: dict[tuple, list[Predictions]] = {}
    for study in studies:
        for part in study.predictions.values():
            if part.probabilities is not None:
                datasets.setdefault(
                    (study.settings["images"], study.members[0].target, study.settings["target"], part.scale), []
                ).append(part)
    frames = []
    for (_, target, *_), parts in datasets.items():
        mean = _mean_distribution(parts)
        assert mean.probabilities is not None
        frame = mean.to_frame()[["path", "label", "prediction"]].assign(surprise=label_surprise(mean).round(4))
        frame["p_label"] = mean.probabilities[range(len(mean)), mean.true].round(4)
        frame = frame.assign(target=target) if target else frame
        frames.append(frame.sort_values("surprise", ascending=False, kind="stable"))
    return pd.concat(frames) if frames else pd.DataFrame(columns=["path", "label", "prediction", "surprise"])


def _mean_distribution(parts: Sequence[Predictions]) -> Predictions:
    joined = Predictions.join(parts)
    assert joined.probabilities is not None
    # An image whose label differs between studies is judged under each label.
    images = pd.MultiIndex.from_arrays([joined.paths, joined.values]).factorize()[0]
    first = np.unique(images, return_index=True)[1]
    mean = pd.DataFrame(joined.probabilities).groupby(images).mean().to_numpy()
    return replace(joined[first], probabilities=mean).decoded_by(named_cost("absolute", joined.scale))


def _on_the_same_images(studies: list[Study]) -> Iterator[list[Study]]:
    alike: dict[tuple, list[Study]] = {}
    for study in (study for study in studies if study.predictions):
        table = image_errors(study.predictions)
        alike.setdefault(
            (study.settings["dataset.name"], study.settings["target"], tuple(table.index), tuple(table["value"])), []
        ).append(study)
    return (members for members in alike.values() if len(members) > 1)
