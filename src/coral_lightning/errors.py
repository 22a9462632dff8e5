"""Mistakes that the user can mend, and the wording they share."""

from collections.abc import Sequence
from importlib.util import find_spec


class UserError(ValueError):
    """Its message names the cause and the remedy. Commands print it without a traceback."""


def listing(items: Sequence[object], most: int = 50) -> str:
    """One indented line per item, cut short so that a message stays readable."""
    lines = [f"  {item}" for item in items[:most]]
    if len(items) > most:
        lines.append(f"  ... and {len(items) - most:,} more")
    return "\n".join(lines)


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


def explain(error: UserError | OSError) -> str:
    if isinstance(error, UserError):
        return str(error)
    place = f"{error.filename}: " if error.filename else ""
    return f"{place}{error.strerror or error}. Check the path, its permissions and the free disk space."
