"""The configuration that a run stores: resolved, and with paths that work from any folder."""

import os
from pathlib import Path
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf

from coral_lightning.cli.entry import command_line
from coral_lightning.errors import UserError
from coral_lightning.runs.directory import RunDirectory

_PATH_KEYS = ("dataset.root", "dataset.file", "dataset.splits", "backbone.pretrained", "cost")
_MAY_CHANGE_ON_RESUME = (*_PATH_KEYS[:3], "trainer.accelerator", "trainer.devices", "trainer.num_nodes")
_GROUP_NAMES = {
    "dataset": "dataset.name",
    "backbone": "backbone.name",
    "head": "head.name",
    "experiment": "recipe",
}


def new_config(config: DictConfig) -> dict[str, Any]:
    if config.dataset.name is None:
        raise UserError(
            "Choose the data with dataset=NAME: folder, table, utkface, morph2, afad, cacd or synthetic. "
            "For a first try: experiment=demo"
        )
    config.command = command_line("train").replace("${", r"\${")
    return cast(dict[str, Any], OmegaConf.to_container(with_absolute_paths(config), resolve=True))


def resumed_config(run: RunDirectory, config: DictConfig, overrides: list[str]) -> dict[str, Any]:
    """The stored configuration. The data may have moved and the devices may differ; nothing else may."""
    stored, given = OmegaConf.create(run.read_config()), with_absolute_paths(config)
    for override in overrides:
        key = override.partition("=")[0].lstrip("+~")
        key = _GROUP_NAMES.get(key, key)
        if key in _MAY_CHANGE_ON_RESUME:
            OmegaConf.update(stored, key, OmegaConf.select(given, key))
        elif key != "resume" and OmegaConf.select(given, key) != OmegaConf.select(stored, key):
            raise UserError(
                f"A resumed run keeps its settings, so {override} cannot apply. "
                f"Drop it or start a new run. Only these may change: {', '.join(_MAY_CHANGE_ON_RESUME)}."
            )
    return cast(dict[str, Any], OmegaConf.to_container(stored))


def with_absolute_paths(config: DictConfig) -> DictConfig:
    for key in _PATH_KEYS:
        value = OmegaConf.select(config, key)
        if isinstance(value, str) and not (key == "cost" and value in ("absolute", "classification")):
            OmegaConf.update(config, key, os.path.abspath(Path(value).expanduser()))  # noqa: PTH100 (keeps links)
    return config
