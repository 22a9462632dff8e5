"""Running a command from Python."""

from importlib import import_module
from typing import Any

from coral_lightning.configuration.overrides import (
    CONF,
    CONFIG_ERRORS,
    OVERRIDES_FROM_PYTHON,
    compose_command,
    explain_config,
)
from coral_lightning.errors import UserError, explain, require_choice


def run_command(name: str, *overrides: str) -> Any:
    """Do in this process what `coral-lightning NAME key=value ...` does. For training, use `fit`.

    Args:
        name: A command, such as "check", "evaluate", "calibrate", "compare", "export", "label" or "serve".
        *overrides: Its keys, each written as "key=value".

    Returns:
        For "evaluate" and "compare", the content of metrics.json. For "calibrate", the scores `before` and `after`, and
        those of the `decision`. The other commands return None.

    Raises:
        UserError: If a key or the data is wrong. The message names the cause and the remedy.

    Example:
        >>> from coral_lightning import fit, run_command
        >>> run = fit("experiment=smoke")  # doctest: +ELLIPSIS
        <BLANKLINE>
        Test, 60 images ...
        >>> metrics = run_command("evaluate", f"model={run.path}", "output=scores")  # doctest: +ELLIPSIS
        <BLANKLINE>
        Test, 60 images ...
        >>> metrics["test"]["mae"] == run.metrics["test"]["mae"]
        True
    """
    if name == "train":
        raise UserError("To train from Python, call coral_lightning.fit with the same keys.")
    require_choice("command", name, sorted({file.stem for file in CONF.glob("*.yaml")} - {"train", "quiet"}))
    module = import_module(f"coral_lightning.{name}")
    schema = getattr(module, f"{name.capitalize()}Options")
    config, quoted = compose_command(name, schema, overrides)
    outer = OVERRIDES_FROM_PYTHON.set(quoted)
    try:
        return getattr(module, name)(config)
    except CONFIG_ERRORS as error:
        raise UserError(explain_config(error, name, schema)) from None
    except OSError as error:
        raise UserError(explain(error)) from error
    finally:
        OVERRIDES_FROM_PYTHON.reset(outer)
