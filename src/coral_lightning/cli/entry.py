"""Runs a function as a Hydra command, and reports the user's mistakes in a sentence instead of a traceback."""

import argparse
import functools
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from coral_lightning.configuration.overrides import (
    CONF,
    CONFIG_ERRORS,
    OVERRIDES_FROM_PYTHON,
    explain_config,
    prepare_overrides,
)
from coral_lightning.errors import UserError, explain
from coral_lightning.plugins import import_plugins
from coral_lightning.system.startup import collect_garbage_rarely

_MISTAKES = (UserError, OSError, ModuleNotFoundError, *CONFIG_ERRORS)
_BROKEN_PIPE_STATUS = 141  # 128 + SIGPIPE, a signal that Windows lacks


def run_from_shell(name: str, schema: type, task: Callable[[DictConfig], Any]) -> None:
    if {"-h", "--help"} & set(sys.argv[1:]):  # Hydra would first compose the whole config, three times
        print(OmegaConf.load(CONF / f"{name}.yaml").hydra.help.template)
        return
    collect_garbage_rarely()
    os.environ["HYDRA_FULL_ERROR"] = "1"  # makes Hydra raise, where it would print a traceback
    os.environ["MPLBACKEND"] = "agg"  # a notebook passes on its own backend, which may not be installed here
    # Python 3.14 checks that each help text is a string, and one of Hydra 1.3's is not.
    argparse.ArgumentParser._check_help = lambda *_: None  # type: ignore[attr-defined]
    overrides = [argument for argument in sys.argv[1:] if "=" in argument and not argument.startswith("-")]
    flags = [argument for argument in sys.argv[1:] if argument not in overrides]
    folders = [flag.rpartition("=")[2] for flag in flags]  # --config-dir is among them
    sys.argv[1:] = flags + prepare_overrides(name, schema, overrides, folders)  # argparse needs them together
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # lets partial files be removed

    @functools.wraps(task)
    def job(config: DictConfig) -> Any:
        """Exits on a mistake, because Hydra would announce an exception with "Error executing job"."""
        try:
            return task(config)
        except BrokenPipeError:  # as in `predict ... | head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(_BROKEN_PIPE_STATUS)
        except _MISTAKES as error:
            if HydraConfig.get().mode != RunMode.MULTIRUN:
                sys.exit(_message(error, name, schema))
            # The other jobs go on, and Hydra reports only the first failure, at the end.
            print(f"Job {HydraConfig.get().job.num} failed. {_message(error, name, schema)}", file=sys.stderr)
            raise

    try:
        hydra.main(str(CONF), name, version_base="1.3")(job)()
    except _MISTAKES as error:
        sys.exit(_message(error, name, schema))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def _message(error: Any, name: str, schema: type) -> str:
    return f"Error: {explain_config(error, name, schema) if isinstance(error, CONFIG_ERRORS) else explain(error)}"


def typed(config: DictConfig) -> Any:
    """Convert the config to an instance of its schema, and import its plugins."""
    options: Any = OmegaConf.to_object(config)
    import_plugins(options.plugins)
    return options


def given_overrides() -> list[str]:
    """Return the overrides of the current job. In a sweep, each key has only this job's value."""
    given = OVERRIDES_FROM_PYTHON.get()
    return list(HydraConfig.get().overrides.task) if given is None else given


def output_file(name: str, suffix: str) -> Path:
    """Require the suffix, so that a typing mistake cannot overwrite an image or a checkpoint."""
    file = Path(name).expanduser()
    if file.suffix.lower() != suffix or file.is_dir():
        raise UserError(f"output={name} must be a file name that ends in {suffix}.")
    return file
