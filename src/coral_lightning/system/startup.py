"""Making a command's process start and end sooner."""

import atexit
import gc


def collect_garbage_rarely() -> None:
    """Importing torch makes a million lasting objects, and scanning them over and over costs a second."""
    gc.set_threshold(100_000, 50, 100)
    atexit.register(gc.freeze)  # skips the scans at exit
