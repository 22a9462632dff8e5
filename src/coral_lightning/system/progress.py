"""Telling the user what is going on. All of it goes to stderr, so that results can be piped."""

import sys

from tqdm import tqdm


def say(message: str) -> None:
    (tqdm.write if sys.stderr.isatty() else print)(message, file=sys.stderr)  # tqdm would redraw its bar in a log


def progress_bar(title: str, total: int | None, unit: str = "image", disable: bool = False) -> tqdm:
    """Quick steps show nothing, and a log file gets two updates a minute."""
    delay, interval = (0.5, 0.2) if sys.stderr.isatty() else (30, 30)
    return tqdm(desc=title, total=total, unit=unit, leave=False, delay=delay, mininterval=interval, disable=disable)
