"""Rank-consistent ordinal regression for images."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from coral_lightning.api import Run as Run
    from coral_lightning.api import fit as fit
    from coral_lightning.cli.from_python import run_command as run_command
    from coral_lightning.data.read.source import Source as Source
    from coral_lightning.errors import UserError as UserError
    from coral_lightning.inference.loading import load as load
    from coral_lightning.model.heads import CoralHead as CoralHead
    from coral_lightning.model.heads import OrdinalHead as OrdinalHead
    from coral_lightning.model.losses import coral_loss as coral_loss
    from coral_lightning.plugins import register_backbone as register_backbone
    from coral_lightning.plugins import register_head as register_head
    from coral_lightning.plugins import register_reader as register_reader
    from coral_lightning.training.datamodule import OrdinalDataModule as OrdinalDataModule
    from coral_lightning.training.module import OrdinalModule as OrdinalModule

# Imported on first use, so that `--help` does not wait for torch, and an ONNX server needs none.
_HOMES = {
    "CoralHead": "model.heads",
    "OrdinalDataModule": "training.datamodule",
    "OrdinalHead": "model.heads",
    "OrdinalModule": "training.module",
    "Run": "api",
    "Source": "data.read.source",
    "UserError": "errors",
    "coral_loss": "model.losses",
    "fit": "api",
    "load": "inference.loading",
    "register_backbone": "plugins",
    "register_head": "plugins",
    "register_reader": "plugins",
    "run_command": "cli.from_python",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
