"""Rank-consistent ordinal regression for images."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from coral_lightning.errors import UserError
    from coral_lightning.inference.predictor import load
    from coral_lightning.ordinal.heads import CoralHead
    from coral_lightning.ordinal.losses import coral_loss

__all__ = ["CoralHead", "UserError", "coral_loss", "load"]

# Imported on first use, so that `--help` does not wait for torch.
_HOMES = {
    "CoralHead": "ordinal.heads",
    "UserError": "errors",
    "coral_loss": "ordinal.losses",
    "load": "inference.predictor",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
