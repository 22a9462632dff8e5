"""Images whose paths give their labels: one folder per label, or `dataset.pattern`."""

import re
from pathlib import Path
from typing import Any

import pandas as pd

from coral_lightning.data.read.labels import GRADE_NAME, label_key
from coral_lightning.data.read.listing import glob_test, walk_images
from coral_lightning.data.read.names import split_mentioned, split_named
from coral_lightning.data.read.source import (
    Source,
    folder_names,
    path_pattern,
    require_folder,
    text_frame,
    with_path_fields,
)
from coral_lightning.errors import UserError, listing, paste
from coral_lightning.settings import DatasetSettings, as_list

_MANY_FOLDERS = 6


def read_folder(settings: DatasetSettings) -> Source:
    root = Path(str(settings.root))
    require_folder(root, "holds one folder for each label")
    is_ignored = glob_test(as_list(settings.ignore))
    table = text_frame(path=[path for path in walk_images(root) if not is_ignored(path)])
    if table.empty:
        raise UserError(f"There are no images under {root}. Check dataset.root and dataset.ignore.")
    notes: list[str] = []
    table = with_path_fields(table, settings, notes)
    folders = folder_names(table["path"])
    depth, splits = _split_level(
        root, folders, table["path"], is_strict="split" not in table and not (settings.resplit and "label" in table)
    )
    if "split" not in table:
        table["split"] = splits
    if "label" not in table:
        table["label"] = _labels(root, table["path"].tolist(), folders.drop(columns=depth), settings)
    return Source(root, table, notes=notes, group_key=path_pattern(settings)[0])


def _split_level(root: Path, folders: pd.DataFrame, paths: pd.Series, is_strict: bool) -> tuple[list[int], Any]:
    """The depth of the folders that name splits, if any do, and each image's split, which its name may also give."""
    for depth in reversed(folders.columns):
        names = folders[depth].fillna("")
        plain = {name: split_named(name) for name in names.unique()}
        # seg_train and seg_test are splits, but auto_test beside test is something else.
        loose = {name: split for name in plain if (split := split_mentioned(name)) not in plain.values()}
        splits = names.map(plain | (loose if len({*plain.values(), *loose.values()} - {""}) > 1 else {}))
        if splits.all() or (splits.any() and not is_strict):
            return [depth], splits
        if splits.any():
            strays = {"/".join(path.split("/")[: depth + 1]) for path in paths[splits == ""]}
            raise UserError(
                f"{root} mixes split folders with others. Rename these to train, val or test, or leave them out:\n"
                f"  {paste('dataset.ignore', sorted(strays)[:20])}"
            )
    starts = [split_named(re.split(r"[\W\d_]", path.rpartition("/")[2], maxsplit=1)[0]) for path in paths]
    return [], starts if all(starts) and {"train"} < set(starts) else ""


def _labels(root: Path, paths: list[str], folders: pd.DataFrame, settings: DatasetSettings) -> list[str]:
    """The first folder that is not shared by all images."""
    levels = [folders[depth] for depth in folders if folders[depth].nunique(dropna=False) > 1]
    if not levels and folders.shape[1]:
        return folders.iloc[:, -1].tolist()  # one label, as evaluate may be given
    if masks := {name for level in levels[1:] for name in level.dropna().unique() if name.lower() in ("mask", "masks")}:
        raise UserError(
            f"{root} holds masks among its images. Leave them out:\n  {paste('dataset.ignore', sorted(masks))}"
        )
    loose = [path for path, label in zip(paths, levels[0], strict=True) if label is None] if levels else paths
    if loose:
        raise UserError(
            f"These images under {root} are in no label's folder:\n{listing(loose, most=10)}\nIf their names hold "
            "the label, say where, as in 'dataset.pattern={label}_*'. Otherwise move them, leave them out with "
            "dataset.ignore, or list them with dataset=table."
        )
    if len(levels) > 1 and _labels_seem_deeper(levels[0], levels[1], settings):
        below = "/*" * (paths[0].count("/") - int(str(levels[1].name)))
        example = str(levels[1].iloc[0])
        prefix = example.rstrip("0123456789.") if GRADE_NAME.fullmatch(example) and not settings.ranks else ""
        inner, outer = f"{{group}}/{prefix}{{label}}{below}", f"{{label}}/*{below}"
        raise UserError(
            f"In {root}, the folders such as {levels[0].iloc[0]!r} look like subjects or batches, "
            f"and those inside them, such as {example!r}, like labels. If so, add:\n  {paste('dataset.pattern', inner)}"
            f"\nIf the outer folders are the labels, add:\n  {paste('dataset.pattern', outer)}"
        )
    return levels[0].tolist()


def _labels_seem_deeper(outer: pd.Series, inner: pd.Series, settings: DatasetSettings) -> bool:
    """Subjects are many and each has some of a few grades; a camera or a batch occurs under every label."""
    if inner.isna().any():
        return False
    outer_names, inner_names = set(outer), set(inner)
    if given := settings.ranks_of(""):
        ranks = {label_key(str(label)) for rank in given for label in as_list(rank)}
        return set(map(label_key, inner_names)) <= ranks and not set(map(label_key, outer_names)) <= ranks
    if any(map(GRADE_NAME.fullmatch, outer_names)):
        return False
    is_crossed = len(set(zip(outer, inner, strict=True))) == len(outer_names) * len(inner_names)
    outnumbers = len(outer_names) >= max(_MANY_FOLDERS, len(inner_names) + 1)
    is_numbered = all(re.fullmatch(r"\D+\d+", name) for name in outer_names)  # as in batch2, which is no label
    are_numbers = all(isinstance(label_key(name), float) for name in inner_names)
    return (
        all(map(GRADE_NAME.fullmatch, inner_names))
        or (is_numbered and are_numbers)
        or (outnumbers and (len(inner_names) > 2 or not is_crossed))
    )
