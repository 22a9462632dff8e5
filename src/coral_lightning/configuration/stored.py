"""The configuration that a run stores: resolved, and with paths that work from any folder."""

import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any, cast

from omegaconf import DictConfig, ListConfig, OmegaConf

from coral_lightning.errors import UserError
from coral_lightning.plugins import READERS
from coral_lightning.runs.directory import SPLITS, RunDirectory, sections
from coral_lightning.settings import READERS_OF_KEY, DatasetSettings, TrainSettings, as_list

_PATH_KEYS = ("dataset.root", "dataset.file", "dataset.splits", "backbone.pretrained", "cost", "init")
_MAY_CHANGE_ON_RESUME = (
    *(f"dataset.{key}" for key in ("root", "file", "splits", "ignore", "pattern", "regex")),
    *(f"trainer.{key}" for key in ("accelerator", "devices", "num_nodes")),
    "plugins",
)
_GROUP_NAMES = {"dataset": "dataset.name", "backbone": "backbone.name", "head": "head.name", "experiment": "recipe"}


def command_line(command: str, overrides: Sequence[str]) -> str:
    return shlex.join(["python", "-m", f"coral_lightning.{command}", *overrides])


def new_config(config: DictConfig, overrides: Sequence[str], command: str = "train") -> dict[str, Any]:
    """The configuration of a new run, as plain values."""
    stored = cast(dict[str, Any], OmegaConf.to_container(with_complete_dataset(config), resolve=True))
    return stored | {"command": command_line(command, overrides)}


def with_complete_dataset(config: DictConfig) -> DictConfig:
    """Check the dataset's keys and make its paths absolute. A run's splits.csv brings that run's folder and scales."""
    refuse_unread_keys(config.dataset)
    keys = with_absolute_paths(config).dataset
    if isinstance(keys.file, str) and Path(keys.file).name == SPLITS:
        with suppress(UserError):  # it was copied, or `check` wrote it
            for key, value in dataset_keys_of(RunDirectory(Path(keys.file).parent)).items():
                keys[key] = value if keys[key] == getattr(DatasetSettings, key) else keys[key]
    return config


def dataset_keys_of(run: RunDirectory) -> dict[str, Any]:
    """The keys with which a run's own tables are read: the folder of its images, its scales and its cases."""
    before = settings_from(run.read_config()).dataset
    folders = [Path(file).parent for file in as_list(before.file)]
    keys = {key: getattr(before, key) for key in ("ranks", "step", "targets", "consensus", "combine")}
    if before.consensus == "mean" and not before.ranks and run.is_finished:  # the table holds means, and not the ranks
        by_name = {name: scores["ranks"] for name, scores in sections(run.read_metrics()["test"]).items()}
        keys["ranks"] = by_name.get("", by_name)
    root = before.root or (os.path.commonpath(folders) if folders else None)
    return keys | {
        "root": root and root.replace("${", r"\${"),
        "case_column": "case" if before.case_column is not None else None,
    }


def resumed_config(stored: dict[str, Any], config: DictConfig, overrides: Sequence[str]) -> dict[str, Any]:
    """The stored configuration. Only the way to find the data and the devices may differ from it."""
    kept, given = OmegaConf.create(stored), with_absolute_paths(config)
    for override in overrides:
        key = override.partition("=")[0].lstrip("+~")
        key = _GROUP_NAMES.get(key, key)
        if key in _MAY_CHANGE_ON_RESUME:
            OmegaConf.update(kept, key, OmegaConf.select(given, key))
        elif key != "resume" and OmegaConf.select(given, key) != OmegaConf.select(kept, key):
            raise UserError(
                f"A resumed run keeps its settings, so {override} cannot apply. "
                f"Drop it or start a new run. Only these may change: {', '.join(_MAY_CHANGE_ON_RESUME)}."
            )
    return cast(dict[str, Any], OmegaConf.to_container(kept))


def settings_from(config: dict[str, Any]) -> TrainSettings:
    """Typed settings from plain values. A key that is missing takes its default, and no text is interpolated."""
    parts = {name: config.get(name, {}) for name in ("dataset", "backbone", "head", "optimizer", "unless_given")}
    defaults = TrainSettings()
    augment = type(defaults.dataset.augment)(**parts["dataset"].get("augment", {}))
    parts["dataset"] = parts["dataset"] | {"augment": augment}
    return TrainSettings(**config | {name: type(getattr(defaults, name))(**part) for name, part in parts.items()})


def with_absolute_paths(config: DictConfig) -> DictConfig:
    def absolute(path: object) -> str:
        return os.path.abspath(Path(str(path)).expanduser()).replace("${", r"\${")  # noqa: PTH100 (keeps links)

    for key in _PATH_KEYS:
        value = OmegaConf.select(config, key)
        if isinstance(value, ListConfig):
            OmegaConf.update(config, key, list(map(absolute, value)))
        elif isinstance(value, str) and not (key == "cost" and value in ("absolute", "classification")):
            OmegaConf.update(config, key, absolute(value))
    return config


def without_paths(config: dict[str, Any]) -> dict[str, Any]:
    """A copy that may be shared. Each path is cut down to its last name, and the command is left out."""
    shared: dict[str, Any] = deepcopy(config) | {"command": "", "resume": None, "logger": {}, "callbacks": {}}
    for key in _PATH_KEYS:
        section, _, name = key.rpartition(".")
        part = shared[section] if section else shared
        if isinstance(part[name], str | list):
            part[name] = ", ".join(Path(path).name for path in as_list(part[name]))
    return shared


def require_dataset(config: DictConfig) -> None:
    if config.dataset.name is None:
        raise UserError(
            "Choose the data with dataset=NAME: folder, table, utkface, morph2, afad, cacd or synthetic. "
            "For a first try: experiment=demo"
        )


def refuse_unread_keys(dataset: DictConfig) -> None:
    """A key that the reader ignores would seem to have taken effect."""
    for key, readers in READERS_OF_KEY.items():
        is_set = dataset[key] not in (getattr(DatasetSettings, key), None)
        if is_set and dataset.name in READERS.built_in and dataset.name not in readers:
            hint = " In a folder, 'dataset.pattern={label}/{group}/*' names the groups." * (key == "group_column")
            raise UserError(f"dataset={dataset.name} does not read dataset.{key}; {' and '.join(readers)} would.{hint}")
