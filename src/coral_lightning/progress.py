"""Telling the user what is going on. All of it goes to stderr, so that results can be piped."""

import sys

from tqdm import tqdm


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def progress_bar(title: str, total: int | None, unit: str = "image", disable: bool = False) -> tqdm:
    """Quick steps show nothing, and a log file gets two updates a minute."""
    delay, interval = (0.5, 0.2) if sys.stderr.isatty() else (30, 30)
    return tqdm(desc=title, total=total, unit=unit, leave=False, delay=delay, mininterval=interval, disable=disable)
