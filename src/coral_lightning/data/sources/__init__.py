"""Readers. Each only lists rows of path, label and group; checking, splitting and caching come later."""

from collections.abc import Callable

from coral_lightning.data.sources.face_sets import FACE_SETS, read_face_set
from coral_lightning.data.sources.folder import read_folder
from coral_lightning.data.sources.source import Source
from coral_lightning.data.sources.synthetic import read_synthetic
from coral_lightning.data.sources.table import read_table
from coral_lightning.errors import UserError, require_choice
from coral_lightning.settings import DatasetSettings

READERS: dict[str, Callable[[DatasetSettings], Source]] = {
    **dict.fromkeys(FACE_SETS, read_face_set),
    "folder": read_folder,
    "table": read_table,
    "synthetic": read_synthetic,
}


def read_source(settings: DatasetSettings) -> Source:
    require_choice("dataset.name", settings.name, list(READERS))
    if settings.splits and settings.name not in FACE_SETS:
        raise UserError("dataset.splits is for the paper's face sets. Use split folders or a split column here.")
    if settings.file and settings.name != "table":
        raise UserError(f"dataset={settings.name} reads no dataset.file. Use dataset=table.")
    return READERS[str(settings.name)](settings)
