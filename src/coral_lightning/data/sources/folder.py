"""Images whose paths give their labels: one folder per label, or `dataset.pattern`."""

import re
from pathlib import Path

import pandas as pd

from coral_lightning.data.labels import label_key
from coral_lightning.data.listing import glob_test, walk_images
from coral_lightning.data.names import split_named, split_of_path
from coral_lightning.data.sources.source import Source, text_frame, with_pattern_fields
from coral_lightning.errors import UserError, listing, paste
from coral_lightning.settings import DatasetSettings, as_list

_GRADE_NAME = re.compile(r"(grade|stage|level|class|score|severity|mayo|kl)[ _-]?[\d.]+", re.IGNORECASE)
_MANY_FOLDERS = 6


def read_folder(settings: DatasetSettings) -> Source:
    root = Path(str(settings.root))
    if not root.is_dir():
        raise UserError(f"There is no folder {root}. Set dataset.root to the folder that holds one folder per label.")
    is_ignored = glob_test(as_list(settings.ignore))
    table = text_frame(path=[path for path in walk_images(root) if not is_ignored(path)])
    if table.empty:
        raise UserError(f"There are no images under {root}. Check dataset.root and dataset.ignore.")
    notes: list[str] = []
    if settings.pattern:
        table = with_pattern_fields(table, settings.pattern, notes)
    if "split" not in table:
        table["split"] = _splits(root, table["path"].tolist())
    if "label" not in table:
        table["label"] = _labels(root, table["path"].tolist(), settings)
    return Source(root, table, notes=notes)


def _splits(root: Path, paths: list[str]) -> list[str]:
    splits = list(map(split_of_path, paths))
    if any(splits) and not all(splits):
        depth = list(map(bool, map(split_named, paths[splits.index(max(splits))].split("/")))).index(True)
        strays = {
            "/".join(path.split("/")[: depth + 1]) for path, split in zip(paths, splits, strict=True) if not split
        }
        raise UserError(
            f"{root} mixes split folders with others. Move these into a split, or leave them out:\n"
            f"  {paste('dataset.ignore', sorted(strays)[:20])}"
        )
    return splits


def _labels(root: Path, paths: list[str], settings: DatasetSettings) -> list[str]:
    """The first folder that is neither a split nor shared by all images."""
    folders = pd.DataFrame(
        [[name.strip() for name in path.split("/")[:-1] if not split_named(name)] for path in paths], dtype=object
    )
    levels = [folders[depth] for depth in folders if folders[depth].nunique(dropna=False) > 1]
    if not levels and folders.shape[1]:
        return folders.iloc[:, -1].tolist()  # one label, as evaluate may be given
    loose = [path for path, label in zip(paths, levels[0], strict=True) if label is None] if levels else paths
    if loose:
        raise UserError(
            f"These images under {root} are in no label's folder:\n{listing(loose, most=10)}\nIf their names hold "
            "the label, say where, as in 'dataset.pattern={label}_*'. Otherwise move them, leave them out with "
            "dataset.ignore, or list them with dataset=table."
        )
    if len(levels) > 1 and _labels_seem_deeper(levels[0], levels[1], settings):
        below = "/*" * (folders.shape[1] - int(str(levels[1].name)))
        example = str(levels[1].iloc[0])
        prefix = example.rstrip("0123456789.") if _GRADE_NAME.fullmatch(example) and not settings.ranks else ""
        inner, outer = f"{{group}}/{prefix}{{label}}{below}", f"{{label}}/*{below}"
        raise UserError(
            f"In {root}, the folders such as {levels[0].iloc[0]!r} look like subjects, and those inside them, such as "
            f"{example!r}, like labels. If so, add:\n  {paste('dataset.pattern', inner)}"
            f"\nIf the outer folders are the labels, add:\n  {paste('dataset.pattern', outer)}"
        )
    return levels[0].tolist()


def _labels_seem_deeper(outer: pd.Series, inner: pd.Series, settings: DatasetSettings) -> bool:
    """Subjects are many and each has some of a few grades; a camera or a batch occurs under every label."""
    if inner.isna().any():
        return False
    outer_names, inner_names = set(outer), set(inner)
    if settings.ranks:
        ranks = {label_key(str(rank)) for rank in settings.ranks}
        return set(map(label_key, inner_names)) <= ranks and not set(map(label_key, outer_names)) <= ranks
    if any(map(_GRADE_NAME.fullmatch, outer_names)):
        return False
    is_crossed = len(set(zip(outer, inner, strict=True))) == len(outer_names) * len(inner_names)
    are_numbers = all(isinstance(label_key(name), float) for name in inner_names) and len(inner_names) > 2
    outnumbers = len(outer_names) >= max(_MANY_FOLDERS, len(inner_names) + 1)
    return all(map(_GRADE_NAME.fullmatch, inner_names)) or (outnumbers and (are_numbers or not is_crossed))
