"""Mistakes that the user can mend, and the wording they share."""

import re
import shlex
from collections.abc import Sequence
from importlib.util import find_spec


class UserError(ValueError):
    """A mistake that the user can mend. Commands print its message without a traceback.

    Args:
        message: The cause and the remedy.

    Example:
        >>> from coral_lightning import UserError, load
        >>> try:
        ...     load("nowhere")
        ... except UserError as error:
        ...     print(error)
        There is no model at nowhere. Give a run directory or a checkpoint file.
    """


class BadImage(Exception):
    """Its message says why an image cannot be used."""


def listing(items: Sequence[object], most: int = 50) -> str:
    """One indented line per item, cut short so that a message stays readable."""
    lines = [f"  {item}" for item in items[:most]]
    if len(items) > most:
        lines.append(f"  ... and {len(items) - most:,} more")
    return "\n".join(lines)


def paste(key: str, value: object) -> str:
    """An override that survives both the shell and Hydra's grammar.

    >>> print(paste("seed", 1), paste("dataset.ranks", ["low", "1, 2"]), paste("resume", "Smith, J"))
    seed=1 "dataset.ranks=[low,'1, 2']" "resume='Smith, J'"
    """
    text = f"{key}={hydra_value(value)}"
    return f'"{text}"' if shlex.quote(text) != text and not re.search(r'["$`!\\]', text) else shlex.quote(text)


def hydra_value(value: object) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(hydra_value, value))}]"
    if not isinstance(value, str) or re.fullmatch(r"(?!(null|true|false|inf|nan)$)[a-z/][\w/.-]*", value, re.I | re.A):
        return str(value)
    return "'" + re.sub(r"(\\*)('|\$\{|\Z)", lambda m: 2 * m[1] + ("\\" + m[2] if m[2] else ""), value) + "'"


def require_choice(key: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise UserError(f"{key}={value} is not known. Choose one of: {', '.join(choices)}.")


def require_extra(extra: str, *modules: str) -> None:
    missing = [module for module in modules if find_spec(module) is None]
    if missing:
        raise UserError(
            f"This needs {', '.join(missing)}. Install the extra: pip install 'coral-lightning[{extra}]' "
            f"(in a checkout: pip install '.[{extra}]')"
        )


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:200]


def explain(error: UserError | OSError | ModuleNotFoundError) -> str:
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, ModuleNotFoundError):
        return (
            f"This needs a library that is not installed ({error}). Install coral-lightning with its dependencies, "
            'or only those that docs/shipping.md lists under "A server without torch".'
        )
    place = f"{error.filename}: " if error.filename else ""
    return f"{place}{error.strerror or error}. Check the path, its permissions and the free disk space."
