"""Sorts runs into studies. A study is a set of runs that differ only in their seed and their fold."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from coral_lightning.configuration.stored import settings_from
from coral_lightning.errors import UserError
from coral_lightning.ordinal.costs import named_cost
from coral_lightning.ordinal.predictions import Predictions
from coral_lightning.ordinal.scale import Scale
from coral_lightning.runs.directory import PREDICTIONS, TABLE, RunDirectory, find_runs, sections
from coral_lightning.scoring.metrics import headline_metrics

_NO_EFFECT = ("seed", "command", "resume", "logger", "embed_images", "overwrite", "seconds_between_saves", "reasons")
_SET_BY_A_BUDGET = ("trainer.max_steps", "optimizer.warmup", "optimizer.replans", "optimizer.epochs")
_ALWAYS_NAMED = ("dataset.name", "backbone.name", "head.name")


@dataclass(frozen=True)
class Member:
    run: RunDirectory
    metrics: dict[str, Any]
    seed: int
    fold: int | None
    target: str  # `metrics` holds the scores of this one


@dataclass(eq=False)
class Study:
    settings: dict[str, Any]  # dotted keys
    members: list[Member] = field(default_factory=list)
    name: str = ""

    @property
    def seeds(self) -> list[int]:
        return sorted({member.seed for member in self.members})

    @property
    def has_folds(self) -> bool:
        return self.members[0].fold is not None

    @property
    def scale(self) -> Scale:
        return Scale(tuple(self.members[0].metrics["test"]["ranks"]))

    @property
    def task(self) -> tuple[Any, ...]:
        """Studies can be ranked against each other only if they share this."""
        return (*(self.settings[key] for key in ("dataset.name", "images", "target", "labels")),)

    def missing_folds(self, seed: int) -> list[int]:
        present = {member.fold for member in self.members if member.seed == seed}
        return [fold for fold in range(self.settings["dataset.folds"]) if fold not in present and self.has_folds]

    @cached_property
    def predictions(self) -> dict[int, Predictions]:
        """Each seed's predictions, with its folds pooled. There are none if a run's predictions.csv was deleted."""
        if not all((member.run.path / PREDICTIONS).exists() for member in self.members):
            return {}

        def read(member: Member) -> Predictions:
            part = member.run.read_predictions(member.target)
            return replace(part, attributes={"fold": np.full(len(part), member.fold)})

        return {
            seed: Predictions.join([read(part) for part in self.members if part.seed == seed]) for seed in self.seeds
        }

    @cached_property
    def medians(self) -> dict[int, Predictions]:
        """The predictions when every head takes the median of its distribution, so that heads compare fairly."""
        return {seed: part.decoded_by(named_cost("absolute", part.scale)) for seed, part in self.predictions.items()}

    def scores(self, name: str) -> list[float | None]:
        """Return a headline metric of each seed's test images."""
        if self.predictions:
            return [headline_metrics(part)[name] for part in self.predictions.values()]
        return [self.mean_over_folds(seed, "test", name) for seed in self.seeds]

    def mean_over_folds(self, seed: int, split: str, *keys: str) -> float | None:
        """Average a metric that the runs stored, weighting each run by its number of images."""
        parts = [member.metrics[split] for member in self.members if member.seed == seed and member.metrics[split]["n"]]
        values: list[Any] = parts
        for key in keys:
            values = [value[key] for value in values]
        known = [(value, part["n"]) for value, part in zip(values, parts, strict=True) if value is not None]
        return sum(value * count for value, count in known) / sum(count for _, count in known) if known else None

    @cached_property
    def validation_mae(self) -> float | None:
        keys = ("least_cost_decoding", "mae") if self.settings["cost"] == "absolute" else ("mae",)
        values = [value for seed in self.seeds if (value := self.mean_over_folds(seed, "val", *keys)) is not None]
        return float(np.mean(values)) if values else None


def find_studies(folder: Path) -> tuple[list[Study], dict[str, str]]:
    """The studies, each task's in the order of their validation MAE; and why each other run is not counted."""
    runs = find_runs(folder)
    if not runs:
        raise UserError(f"There are no runs under {folder}. Give runs= a sweep's folder, such as outputs.")
    studies: dict[str, Study] = {}
    left_out = {}
    for run in runs:
        name = str(run.path.relative_to(folder))
        if not run.is_finished:
            error = run.read_error()
            left_out[name] = f"unfinished: {error.splitlines()[0]}" if error else "unfinished"
            continue
        try:
            config, metrics = asdict(settings_from(run.read_config())), run.read_metrics()
        except (UserError, TypeError) as damage:
            left_out[name] = str(damage)
            continue
        for target, test in sections(metrics["test"]).items():
            scores = {"test": test, "val": sections(metrics["val"]).get(target, {"n": 0})}
            member = Member(run, metrics | scores, config["seed"], config["dataset"]["fold"], target)
            settings = _identity(config, member)
            study = studies.setdefault(json.dumps(settings, sort_keys=True), Study(settings))
            if any((other.seed, other.fold) == (member.seed, member.fold) for other in study.members):
                left_out[name] = f"repeats the settings and the seed ({member.seed}) of a run that is counted"
            else:
                study.members.append(member)
    ranked = sorted(
        studies.values(),
        key=lambda study: (
            study.task,
            study.validation_mae is None,
            study.validation_mae,
        ),
    )
    _name(ranked)
    return ranked, left_out


def _identity(config: dict[str, Any], member: Member) -> dict[str, Any]:
    settings = dict(_flat({key: value for key, value in config.items() if key not in _NO_EFFECT}))
    paths, labels, pixels, split = member.metrics["data"]["fingerprints"].values()
    settings["dataset.fold"] = None if member.fold is None else "pooled"
    if str(settings["dataset.file"]).endswith(f"/{TABLE}"):  # each run has its own copy of a DataFrame
        settings["dataset.file"] = TABLE
    settings |= dict.fromkeys(_SET_BY_A_BUDGET) if config["time_budget"] else {}
    settings |= dict.fromkeys(config["reasons"], "auto")  # each fold surveys its own training images
    pixels = "" if "image_size" in config["reasons"] else pixels
    column = "" if config["dataset"]["label_column"] == "label" else str(config["dataset"]["label_column"])
    return (
        {"target": (member.target or column).casefold()}
        | settings
        | {
            "images": paths[:6],
            "labels": member.metrics["data"].get("target_fingerprints", {}).get(member.target, labels)[:6],
            "data": pixels[:6] + (split[:6] if member.fold is None else ""),
        }
    )


def _flat(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _name(studies: list[Study]) -> None:
    """Name each study by its dataset, backbone and head, and by as few other keys as tell the studies apart."""

    def distinct(keys: list[str]) -> int:
        return len({repr([study.settings.get(key) for key in keys]) for study in studies})

    chosen = list(_ALWAYS_NAMED)
    for key in dict.fromkeys(["target", "recipe", *(key for study in studies for key in study.settings)]):
        if distinct([*chosen, key]) > distinct(chosen):
            chosen.append(key)
    for study in studies:
        extras = [f"{key}={study.settings.get(key)}" for key in chosen[len(_ALWAYS_NAMED) :]]
        study.name = ", ".join([*(study.settings[key] for key in _ALWAYS_NAMED), *extras])


def short_names(studies: list[Study]) -> list[str]:
    """Return the studies' names without the parts that they all share."""
    parts = [study.name.split(", ") for study in studies]
    shared = set.intersection(*map(set, parts)) if len(parts) > 1 else set()
    return [", ".join(part for part in own if part not in shared) for own in parts]
