"""Sorting runs into groups that differ in the seed alone."""

import json
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from coral_lightning.errors import UserError
from coral_lightning.runs.directory import RunDirectory, find_runs

_NO_EFFECT_ON_RESULTS = ("seed", "command", "resume", "logger", "embed_images")
_ALWAYS_NAMED = ("dataset.name", "backbone.name", "head.name")


@dataclass
class Group:
    settings: dict[str, Any]  # dotted keys
    first: RunDirectory
    metrics: dict[int, dict[str, Any]] = field(default_factory=dict)  # by seed
    name: str = ""

    def values(self, *keys: str) -> list[float]:
        """A test metric of each seed that has it."""
        found = [metrics["test"] for metrics in self.metrics.values()]
        for key in keys:
            found = [scores[key] for scores in found]
        return [value for value in found if value is not None]

    def mean_and_sd(self, *keys: str) -> tuple[float | None, float | None]:
        values = self.values(*keys)
        return statistics.fmean(values) if values else None, statistics.stdev(values) if len(values) > 1 else None


def group_runs(folder: Path) -> tuple[list[Group], dict[str, str]]:
    """The groups, and why each other run is not counted."""
    runs = find_runs(folder)
    if not runs:
        raise UserError(f"There are no runs under {folder}. Give runs= a sweep's folder, such as outputs.")
    groups: dict[str, Group] = {}
    left_out = {}
    for run in runs:
        name = str(run.path.relative_to(folder))
        if not run.is_finished:
            error = run.read_error()
            left_out[name] = f"unfinished: {error.splitlines()[0]}" if error else "unfinished"
            continue
        try:
            config, metrics = run.read_config(), run.read_metrics()
        except UserError as damage:
            left_out[name] = str(damage)
            continue
        settings = dict(_flat({key: value for key, value in config.items() if key not in _NO_EFFECT_ON_RESULTS}))
        settings["data"] = "".join(part[:2] for part in metrics["data"]["fingerprints"].values())
        identity = json.dumps([settings, metrics["data"]["fingerprints"]], sort_keys=True)
        group = groups.setdefault(identity, Group(settings, run))
        if config["seed"] in group.metrics:
            left_out[name] = f"repeats the settings and the seed ({config['seed']}) of a run that is counted"
        else:
            group.metrics = dict(sorted({**group.metrics, config["seed"]: metrics}.items()))
    _name(list(groups.values()))
    return list(groups.values()), left_out


def _flat(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _name(groups: list[Group]) -> None:
    """Dataset, backbone and head, then as few other keys as it takes to tell all the groups apart."""

    def distinct(keys: list[str]) -> int:
        return len({repr([group.settings.get(key) for key in keys]) for group in groups})

    chosen = list(_ALWAYS_NAMED)
    for key in dict.fromkeys(["recipe", *(key for group in groups for key in group.settings)]):
        if distinct([*chosen, key]) > distinct(chosen):
            chosen.append(key)
    for group in groups:
        extras = [f"{key}={group.settings.get(key)}" for key in chosen[len(_ALWAYS_NAMED) :]]
        group.name = ", ".join([*(group.settings[key] for key in _ALWAYS_NAMED), *extras])
