"""The folders in which the package keeps its own files for each user."""

import os
from pathlib import Path


def state_folder() -> Path:
    """Return the folder for small records that, unlike the cache, cannot be built again."""
    default = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state") / "coral_lightning"
    return Path(os.environ.get("CORAL_STATE_DIR") or default).expanduser().absolute()
