"""Running a function as a Hydra command whose mistakes end in a short message."""

import difflib
import os
import re
import shlex
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from coral_lightning.errors import UserError, explain
from coral_lightning.startup import collect_garbage_rarely

_PATH_KEYS = {"input", "output", "model", "runs", "resume", "root", "file", "splits", "sheet", "dir", "faces_like"}
_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries conf/ inside the package; a checkout keeps it at the top.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"


def run_command(name: str, schema: type, task: Callable[[DictConfig], Any]) -> None:
    if {"-h", "--help"} & set(sys.argv[1:]):  # Hydra would first compose the whole config, three times
        print(OmegaConf.load(CONF / f"{name}.yaml").hydra.help.template)
        return
    collect_garbage_rarely()
    ConfigStore.instance().store(f"{name}_schema", schema)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # makes Hydra raise, where it would print a traceback
    sys.argv[1:] = arrange_arguments(sys.argv[1:])
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # unwinds, so partial files go
    try:
        hydra.main(str(CONF), name, version_base="1.3")(task)()
    except BrokenPipeError:  # as in `predict ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except (HydraException, OmegaConfBaseException) as error:
        sys.exit(f"Error: {_explain_config(error, name, schema)}")
    except (UserError, OSError) as error:
        sys.exit(f"Error: {explain(error)}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def typed(config: DictConfig) -> Any:
    """The config as an instance of its schema."""
    return OmegaConf.to_object(config)


def arrange_arguments(arguments: list[str]) -> list[str]:
    """Put overrides last, where argparse needs them together, and quote what Hydra's grammar rejects.

    >>> arrange_arguments(["input=März (2)", "-m", "ranks=[gut,mäßig]", "seed=0,1"])
    ['-m', "input='März (2)'", "ranks=['gut','mäßig']", 'seed=0,1']
    """
    overrides = [argument for argument in arguments if "=" in argument and not argument.startswith("-")]
    return [argument for argument in arguments if argument not in overrides] + list(map(_quoted, overrides))


def _quoted(override: str) -> str:
    key, _, value = override.partition("=")
    if key.rpartition(".")[2] in _PATH_KEYS and re.fullmatch(r"[\d_.e+-]+", value):
        return f"{key}='{value}'"  # or the folder 2024_01_15 would become the number 20240115
    try:
        OverridesParser.create().parse_overrides([override])
    except HydraException:
        is_list = value.startswith("[") and value.endswith("]")
        items = [item.strip().strip("'\"") for item in value[1:-1].split(",")] if is_list else [value]
        text = ",".join("'" + item.replace("'", "\\'") + "'" for item in items)
        return f"{key}=[{text}]" if is_list else f"{key}={text}"
    return override


def _explain_config(error: Exception, command: str, schema: type) -> str:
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
        keys |= {group.name for group in CONF.iterdir() if group.is_dir() and command == "train"}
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


def output_file(name: str, suffix: str) -> Path:
    """Insisting on the suffix keeps a slip from overwriting an image or a checkpoint."""
    file = Path(name).expanduser()
    if file.suffix.lower() != suffix or file.is_dir():
        raise UserError(f"output={name} must be a file name that ends in {suffix}.")
    return file


def command_line(command: str) -> str:
    """The command that repeats this job, also when it is one job of a sweep."""
    return shlex.join(["python", "-m", f"coral_lightning.{command}", *HydraConfig.get().overrides.task])
