"""The built-in readers, and the steps that follow any reader. A reader only lists paths, labels and groups."""

import pandas as pd

from coral_lightning.data.read.face_sets import FACE_SETS, read_face_set
from coral_lightning.data.read.folder import read_folder
from coral_lightning.data.read.labels import label_key
from coral_lightning.data.read.listing import glob_test
from coral_lightning.data.read.source import Source, group_key
from coral_lightning.data.read.synthetic import read_synthetic
from coral_lightning.data.read.table_dataset import read_table
from coral_lightning.data.read.tables import cell_text
from coral_lightning.errors import UserError
from coral_lightning.plugins import READERS
from coral_lightning.settings import DatasetSettings, as_list

READERS.update(dict.fromkeys(FACE_SETS, read_face_set), folder=read_folder, table=read_table, synthetic=read_synthetic)


def read_source(settings: DatasetSettings, frame: pd.DataFrame | None = None) -> Source:
    """The dataset's rows, less those that `dataset.ignore` and `dataset.exclude` name. `frame` replaces its file."""
    source = READERS[str(settings.name)](settings) if frame is None else read_table(settings, frame)
    table = source.table
    for name, tidy in (("label", cell_text), ("group", lambda cell: group_key(cell_text(cell)))):
        codes, cells = pd.factorize(table[name], use_na_sentinel=False)
        table[name] = pd.Series(list(map(tidy, cells)), dtype=object).take(codes).set_axis(table.index)
    if settings.ignore:
        is_ignored = glob_test(as_list(settings.ignore))
        table = table[[not is_ignored(path) for path in table["path"]]]
    if unwanted := {label_key(cell_text(label)) for label in as_list(settings.exclude)}:
        counts = table["label"].value_counts()
        source.excluded = {str(label): int(count) for label, count in counts.items() if label_key(label) in unwanted}
        table = table[~table["label"].isin(list(source.excluded))]
        parts = ", ".join(f"{count:,} labelled {label!r}" for label, count in source.excluded.items())
        source.notes.append(f"Left out by dataset.exclude: {parts or 'no image'}.")
    if table.empty:
        raise UserError(f"No image under {source.root} is selected. Check the dataset's keys.")
    source.table = table.assign(split="") if settings.resplit else table
    return source
