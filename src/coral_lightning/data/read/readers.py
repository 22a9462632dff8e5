"""The built-in readers, and the steps that follow any reader. A reader only lists paths, labels and groups."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from coral_lightning.data.read.columns import column_key, names_in
from coral_lightning.data.read.face_sets import FACE_SETS, read_face_set
from coral_lightning.data.read.folder import read_folder
from coral_lightning.data.read.labels import label_key
from coral_lightning.data.read.listing import glob_test
from coral_lightning.data.read.source import ATTRIBUTE, Source, group_key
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
    for name in {"label", "group", "case"} & set(table):
        tidy = cell_text if name == "label" else lambda cell: group_key(cell_text(cell))
        codes, cells = pd.factorize(table[name], use_na_sentinel=False)
        table[name] = pd.Series(list(map(tidy, cells)), dtype=object).take(codes).set_axis(table.index)
    if settings.ignore:
        is_ignored = glob_test(as_list(settings.ignore))
        table = table[[not is_ignored(path) for path in table["path"]]]
    unwanted, before = {label_key(cell_text(label)) for label in as_list(settings.exclude)}, table
    if source.ratings is None:
        is_unwanted = _is_among(table, unwanted)
        source.excluded, table = table["label"][is_unwanted].value_counts().to_dict(), table[~is_unwanted]
    else:
        rated = pd.concat(source.ratings.values())
        source.excluded = rated["label"][_is_among(rated, unwanted)].value_counts().to_dict()
        source.ratings = {name: _without(rows, unwanted) for name, rows in source.ratings.items()}
        table = table[table["path"].isin(pd.concat(source.ratings.values())["path"])]
    if unwanted:
        parts = ", ".join(f"{count:,} labelled {label!r}" for label, count in source.excluded.items())
        source.notes.append(f"Left out by dataset.exclude: {parts or 'no image'}.")
    if source.ratings is not None and len(table) < len(before):
        source.notes.append(f"Left out {len(before) - len(table):,} images that have no label.")
    if table.empty:
        raise UserError(f"No image under {source.root} is selected. Check the dataset's keys.")
    source.table = table.assign(split="") if settings.resplit else table
    return source


def _is_among(rows: pd.DataFrame, labels: set[float | str]) -> pd.Series:
    return rows["label"].isin([text for text in rows["label"].unique() if label_key(text) in labels])


def _without(ratings: pd.DataFrame, unwanted: set[float | str]) -> pd.DataFrame:
    """An image loses all its ratings if most of them are unwanted, as when most raters found it ungradable."""
    is_unwanted = _is_among(ratings, unwanted).to_numpy()
    balance = (ratings["weight"] * (2 * is_unwanted - 1)).groupby(ratings["path"].to_numpy()).transform("sum")
    return ratings[~is_unwanted & (balance.to_numpy() <= 0)]


def with_columns_of_training(settings: DatasetSettings, trained: Mapping[str, Any]) -> DatasetSettings:
    """Fill in the keys for cases and boxes as a model's training had them, if the table has those columns."""
    keys: dict[str, Any] = {
        key: trained.get(key) for key in ("case_column", "box_columns") if getattr(settings, key) is None
    }
    names = {key: [name for column in as_list(value) for name in names_in(column)] for key, value in keys.items()}
    if settings.name != "table" or not any(names.values()):
        return settings
    table = read_table(replace(settings, case_column=None, box_columns=None), labelled=False).table
    present = {column_key(name.removeprefix(ATTRIBUTE)) for name in table if name.startswith(ATTRIBUTE)}
    return replace(
        settings, **{key: keys[key] for key, own in names.items() if own and set(map(column_key, own)) <= present}
    )
