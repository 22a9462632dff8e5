"""The configuration that a run stores: resolved, and with paths that work from any folder."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from omegaconf import DictConfig, ListConfig, OmegaConf

from coral_lightning.errors import UserError
from coral_lightning.settings import FACE_SET_NAMES, READERS_OF_KEY, DatasetSettings, TrainSettings

_PATH_KEYS = ("dataset.root", "dataset.file", "dataset.splits", "backbone.pretrained", "cost", "init")
_MAY_CHANGE_ON_RESUME = (*_PATH_KEYS[:3], "trainer.accelerator", "trainer.devices", "trainer.num_nodes", "plugins")
_GROUP_NAMES = {"dataset": "dataset.name", "backbone": "backbone.name", "head": "head.name", "experiment": "recipe"}
_BUILT_IN_READERS = ("folder", "table", "synthetic", *FACE_SET_NAMES)
_SET_BY_EXPERIMENTS = ("count", "paper_ages")


def command_line(command: str, overrides: Sequence[str]) -> str:
    return shlex.join(["python", "-m", f"coral_lightning.{command}", *overrides])


def new_config(config: DictConfig, overrides: Sequence[str]) -> dict[str, Any]:
    refuse_unread_keys(config.dataset, overrides)
    stored = cast(dict[str, Any], OmegaConf.to_container(with_absolute_paths(config), resolve=True))
    return stored | {"command": command_line("train", overrides)}


def resumed_config(stored: dict[str, Any], config: DictConfig, overrides: Sequence[str]) -> dict[str, Any]:
    """The stored configuration. The data may have moved and the devices may differ; nothing else may."""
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
    """Keys that a stored run lacks take the defaults in `settings`. Its text is never interpolated again."""
    parts = {name: config.get(name, {}) for name in ("dataset", "backbone", "head", "optimizer")}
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


def refuse_unread_keys(dataset: DictConfig, overrides: Sequence[str]) -> None:
    """A key that the reader passes over would seem to have taken effect."""
    given = {override.partition("=")[0].lstrip("+") for override in overrides}
    for key, readers in READERS_OF_KEY.items():
        is_set = dataset[key] not in (getattr(DatasetSettings, key), None)
        is_meant = is_set and (key not in _SET_BY_EXPERIMENTS or f"dataset.{key}" in given)
        if is_meant and dataset.name in _BUILT_IN_READERS and dataset.name not in readers:
            hint = " In a folder, 'dataset.pattern={label}/{group}/*' names the groups." * (key == "group_column")
            raise UserError(f"dataset={dataset.name} does not read dataset.{key}; {' and '.join(readers)} would.{hint}")
