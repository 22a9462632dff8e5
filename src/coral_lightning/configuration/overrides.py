"""Overrides as people type them: quoting them for Hydra, composing them, and explaining mistakes."""

import difflib
import os
import re
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from coral_lightning.data.read.tables import TABLE_SUFFIXES
from coral_lightning.errors import UserError, hydra_value
from coral_lightning.plugins import BACKBONES, HEADS, READERS
from coral_lightning.settings import TrainSettings

CONFIG_ERRORS = (HydraException, OmegaConfBaseException)
OVERRIDES_FROM_PYTHON: ContextVar[list[str] | None] = ContextVar("overrides", default=None)
_LIKE_TRAIN = ("train", "check", "label")  # these take all the keys of train
_TEXT_KEYS = {"token", "host", "input", "output", "model", "runs", "resume", "init", "heatmaps", "faces_like"}
_TEXT_KEYS |= {"root", "file", "splits", "sheet", "dir", "pattern", "path_column", "label_column", "case_column"}
_LIST_ITEM = re.compile(r"""\s*('[^']*'|"[^"]*"|(?:[(\[][^()\[\]]*[)\]]|[^,])+)\s*(?:,|$)""")
_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries conf/ inside the package; a checkout keeps it at the top.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"


def prepare_overrides(command: str, schema: type, overrides: Sequence[str], folders: Sequence[str] = ()) -> list[str]:
    """Quote the overrides. Also give Hydra the schema, and the names from plugins that have no YAML file."""
    store = ConfigStore.instance()
    store.store(f"{'train' if command in _LIKE_TRAIN else command}_schema", _writable(OmegaConf.structured(schema)))
    given = dict(override.partition("=")[::2] for override in overrides)
    for group, registry in (("head", HEADS), ("backbone", BACKBONES), ("dataset", READERS)):
        for name in given.get(group, "").split(","):
            has_file = any(Path(folder, group, f"{name}.yaml").exists() for folder in (str(CONF), *folders))
            if name.isidentifier() and (name in registry or "plugins" in given) and not has_file:
                store.store(name, {"name": name}, group)
    return list(map(quoted, overrides))


def _writable(config: DictConfig) -> DictConfig:
    """The settings are frozen, but Hydra must be able to apply overrides to their schema."""
    OmegaConf.set_readonly(config, None)
    for _, part in config.items_ex(resolve=False):
        if isinstance(part, DictConfig):
            _writable(part)
    return config


def quoted(override: str) -> str:
    """Quote what Hydra's grammar would reject or misread.

    >>> print(*map(quoted, ["input=März (2)", "ranks=[gut,(1, 3)]", "seed=0,1", "pattern={label}/*"]))
    input='März (2)' ranks=[gut,'(1, 3)'] seed=0,1 pattern='{label}/*'
    """
    key, _, value = override.partition("=")
    # The folder 2024_01_15 would become the number 20240115, and "Smith, J" a sweep.
    is_text = key.rpartition(".")[2] in _TEXT_KEYS and not value.startswith(("'", '"', "[")) and "${" not in value
    is_number = re.fullmatch(r"[\d_.e+-]+", value) and not key.endswith("column")
    is_regex = key.endswith("dataset.regex") and not value.startswith(("'", '"')) and value != "null"
    if is_regex or (is_text and (is_number or ", " in value or "{" in value)):
        return f"{key}={hydra_value(value)}"
    try:
        OverridesParser.create().parse_overrides([override])
    except HydraException:
        if value.startswith("[") and value.endswith("]"):
            items = [item.strip().strip("'\"") for item in _LIST_ITEM.findall(value[1:-1])]
            return f"{key}={hydra_value(items)}"
        return f"{key}={hydra_value(value)}"
    return override


def compose_training(overrides: Sequence[str]) -> tuple[DictConfig, list[str]]:
    """The configuration that `train` would compose, and the overrides as quoted."""
    return compose_command("train", TrainSettings, overrides)


def compose_command(command: str, schema: type, overrides: Sequence[str]) -> tuple[DictConfig, list[str]]:
    """The configuration that a command would compose, and the overrides as quoted. A caller's own Hydra is kept."""
    if wrong := [item for item in overrides if not isinstance(item, str) or not ("=" in item or item.startswith("~"))]:
        raise UserError(
            f"An override is text such as 'seed=1', but one is {str(wrong[0])[:60]!r}. Give data with data=."
        )
    overrides = prepare_overrides(command, schema, overrides)
    shared = GlobalHydra.instance()
    outer, shared.hydra = shared.hydra, None
    try:
        with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
            return hydra.compose(command, overrides), overrides
    except CONFIG_ERRORS as error:
        raise UserError(explain_config(error, command, schema)) from None
    finally:
        GlobalHydra.instance().hydra = outer


def explain_config(error: Exception, command: str, schema: type) -> str:
    see_help = f"See: coral-lightning {command} --help"
    if isinstance(error, MissingMandatoryValue):
        return f"{command} needs {error.full_key}=... {see_help}"
    if isinstance(error, MissingConfigException) and error.options:
        group, _, choice = str(error.missing_cfg_file).rpartition("/")
        return f"{group}={choice} is not known. Choose one of: {', '.join(error.options)}."
    if str(error).startswith("Ambiguous value"):  # Hydra's own advice on commas is good
        return str(error)
    if unknown := re.match(r"Could not override '([^']+)'", str(error)):
        keys = {*_keys(OmegaConf.to_container(OmegaConf.structured(schema)))}
        keys |= {*_keys(OmegaConf.to_container(OmegaConf.load(CONF / f"{command}.yaml")))}
        keys |= {group.name for group in CONF.iterdir() if group.is_dir() and command in _LIKE_TRAIN}
        near = [key for key in sorted(keys) if key.endswith(f".{unknown[1]}") and not key.startswith("hydra")]
        near = near or difflib.get_close_matches(unknown[1], keys - {unknown[1]}, n=1)
        return f"{command} has no key {unknown[1]}. " + (f"Did you mean {near[0]}? " if near else "") + see_help
    reasons = [str(reason).strip().partition("\n")[0] for reason in (error, error.__cause__) if reason]
    return f"{': '.join(reasons)}\n{see_help}"


def _keys(config: Any, prefix: str = "") -> Iterator[str]:
    for key, value in config.items():
        yield prefix + key
        if isinstance(value, dict):
            yield from _keys(value, f"{prefix}{key}.")


def data_overrides(data: object, overrides: Sequence[str]) -> list[str]:
    """The overrides, preceded by the keys that name `data`: a folder, a table's file or a DataFrame."""
    if data is None:
        return list(overrides)
    if isinstance(data, str | os.PathLike):
        path = Path(data).expanduser()
        is_table = path.is_file() or (path.suffix.lower() in TABLE_SUFFIXES and not path.is_dir())
        keys = {"dataset": "table" if is_table else "folder"}
        keys["dataset.file" if is_table else "dataset.root"] = hydra_value(os.fspath(data))
    elif hasattr(data, "columns"):
        keys = {"dataset": "table", "dataset.root": hydra_value(str(Path.cwd()))}
    else:
        raise UserError(f"data must be a folder, a table's file or a DataFrame, but it is a {type(data).__name__}.")
    given = {str(override).partition("=")[0] for override in overrides}
    return [*(f"{key}={value}" for key, value in keys.items() if key not in given), *overrides]
