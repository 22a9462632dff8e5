"""Which images must stay in one split: those of one subject, and copies of one picture.

A subject shows as a key that cuts the images into many small groups. The keys tried are the other columns, the
folders, and the beginnings of the file names.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from coral_lightning.data.read.labels import label_key
from coral_lightning.data.read.listing import has_image_extension
from coral_lightning.data.read.names import is_placeholder
from coral_lightning.data.read.source import ATTRIBUTE, folder_names, group_key
from coral_lightning.data.split.copies import copy_pairs
from coral_lightning.errors import UserError

_SUBJECT = "(patient|subject|person|participant|specimen|case|mrn|pid)"
_SUBJECT_COLUMN = re.compile(rf"(\w+ )?{_SUBJECT} ?(id|no|nr|num|number|name|code|key|uid|ref)?")
_SUBJECT_FOLDER = re.compile(rf"{_SUBJECT}[ _-]?\w*\d")
_NAME_PARTS = re.compile(r"[\s_.()-]+|(?<=\d)(?=[a-z]{1,5}$)")
_NAME_PIECES = [
    re.compile(r"(?<![^_])(?![a-f\d]{6})[a-z]+\d{2,}(?![^_])"),  # front_apple07, but no hash
    re.compile(r"^(?![a-f\d]{8})(\d{2,}(?=[a-z])|[a-z]{2,}(?=\d))"),  # 001A10, anna2
    re.compile(r"[a-z]{3,}_\d{3,}$"),  # aug_IMG_0001 beside IMG_0001
]
_MOST_NAME_PARTS = 4
# The fewest groups, counted as if they were of equal size, that a key may leave.
_FEWEST_IF_NAMED, _FEWEST, _FEWEST_IF_DOUBTFUL = 3.5, 7, 30
_TINY_SHARE, _COLLAPSED_SHARE = 0.02, 0.05


@dataclass(frozen=True)
class _Key:
    description: str
    values: pd.Series  # "" where an image has none
    is_named: bool = False  # its name says that it is a subject
    is_column: bool = False
    is_weak: bool = False  # tried only if nothing else shows subjects


def find_copies(digests: np.ndarray, signatures: np.ndarray) -> np.ndarray:
    """One number for each picture and all its identical, re-saved and resized copies."""
    _, first, images = np.unique(digests, return_index=True, return_inverse=True)
    pairs = copy_pairs(signatures[first])
    sets = _components(len(first), pairs)
    # Hundreds of "copies" are a fixed camera's views of different things.
    is_collapsed = np.bincount(sets)[sets] > max(12, _COLLAPSED_SHARE * len(first))
    return _components(len(first), pairs[~is_collapsed[pairs[:, 0]]])[images]


def link(units: np.ndarray, keys: pd.Series) -> np.ndarray:
    """Merge the units whose images share a key, however indirectly."""
    has_key = (keys != "").to_numpy()
    codes, distinct = pd.factorize(keys[has_key])
    start = units.max() + 1
    return _components(start + len(distinct), np.stack([units[has_key], start + codes], axis=1))[units]


def find_subjects(table: pd.DataFrame, pictures: pd.Series, use_paths: bool) -> tuple[pd.Series, list[str]]:
    """Each image's group, or "", and a description of each key that was used."""
    units, used = np.arange(len(table)), list[str]()
    names = pd.Series("", table.index, dtype=object)

    def promise(key: _Key) -> tuple:
        """A subject's images tend to share their label; those of one weight or one date do not."""
        return not key.is_named, key.is_weak, -round(_agreement(key.values, table["rank"]), 1), key.is_column

    for key in sorted(_keys(table, use_paths), key=promise):
        has_subjects = (np.bincount(units)[units] > 1).mean() > 0.5
        if has_subjects and key.is_weak:
            break
        values = key.values
        if not key.is_named:  # such as IMG, or "unknown"
            counts = values.value_counts()
            values = values.mask(values.isin(counts.index[counts > max(2, len(table) / 4)]), "")
        if values[values != ""].nunique() < 2 or not (key.is_named or values[values != ""].duplicated().any()):
            continue
        merged = link(units, values)
        is_doubtful = key.is_column and has_subjects  # beside a subject, it is rather a site or an age
        fewest = _FEWEST_IF_NAMED if key.is_named else _FEWEST_IF_DOUBTFUL if is_doubtful else _FEWEST
        adds = len(np.unique(merged)) < len(np.unique(units)) or (not used and key.is_named)
        if (
            adds
            and _are_many_and_small(link(merged, pictures), fewest)
            and (key.is_named or _could_be_subjects(merged, table["rank"]))
        ):
            units, names = merged, names.mask(names == "", values)
            used.append(key.description)
        elif adds and key.is_named and not used and not table["split"].any():
            raise UserError(
                f"Subjects show in {key.description}, but they are too few or too uneven for a fair split. "
                "To keep them apart all the same, name them with dataset.group_column or dataset.pattern. "
                "Or set dataset.groups=none."
            )
    # A unit that two keys have joined takes its first name.
    named = names[names != ""].sort_values()
    first = named.groupby(units[named.index]).first()
    return pd.Series(units, table.index).map(first).astype(object).fillna(""), used


def possible_groups(table: pd.DataFrame, use_paths: bool) -> list[pd.Series]:
    """Every key with many values, repeated or not. A subject that an earlier model knew may have one image here."""
    return [key.values for key in _keys(table, use_paths) if key.is_named or key.values.nunique() >= _FEWEST]


def _keys(table: pd.DataFrame, use_paths: bool) -> list[_Key]:
    return [*_column_keys(table), *(_path_keys(table) if use_paths else [])]


def _components(nodes: int, pairs: np.ndarray) -> np.ndarray:
    links = coo_array((np.ones(len(pairs), dtype=bool), tuple(pairs.T)), (nodes, nodes))
    return connected_components(links, directed=False)[1]


def _agreement(keys: pd.Series, ranks: pd.Series) -> float:
    """The share of the pairs of images with one key that also have one rank."""
    cells = pd.DataFrame({"key": pd.factorize(keys)[0], "rank": ranks})[keys != ""].value_counts()
    same, every = ((counts * (counts - 1)).sum() for counts in (cells, cells.groupby("key").sum()))
    return same / max(1, every)


def _are_many_and_small(units: np.ndarray, fewest: float) -> bool:
    sizes = np.bincount(units)
    shared = sizes[sizes > 1].astype(float)
    return sizes.max() <= max(2, _TINY_SHARE * len(units)) or shared.sum() ** 2 / (shared**2).sum() >= fewest


def _could_be_subjects(units: np.ndarray, ranks: pd.Series) -> bool:
    """Not if each group is most of a rank, nor if a few large groups cut across the ranks, as sex or a site does."""
    cells = pd.DataFrame({"unit": units, "rank": ranks.to_numpy()}).value_counts()
    by_rank, by_unit = (cells.groupby(name).agg(["max", "sum"]) for name in ("rank", "unit"))
    is_taken = (by_rank["max"] > 0.9 * by_rank["sum"]) & (by_rank["sum"] > 1)
    usual_size = (by_unit["sum"] ** 2).sum() / len(units)
    cuts_across = by_unit["max"].sum() < 0.5 * len(units) and usual_size > max(100, len(units) / _FEWEST_IF_DOUBTFUL)
    return by_rank["sum"][is_taken].sum() <= 0.8 * len(units) and not cuts_across


def _column_keys(table: pd.DataFrame) -> Iterator[_Key]:
    if table["patient"].any():
        patients = [f"patient-{patient % 2**64:x}" if patient else "" for patient in table["patient"].tolist()]
        yield _Key("the DICOM patient id", pd.Series(patients, dtype=object), is_named=True)
    keys = []
    for column in (name for name in table if name.startswith(ATTRIBUTE)):
        name, texts = column.removeprefix(ATTRIBUTE), table[column].astype(str)
        tidy = {text: group_key(text) for text in texts.unique()}
        if any(re.fullmatch(r"-?\d*[.,]\d+", text) for text in tidy.values()):
            continue  # a measurement
        words = re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", name).lower()
        is_named = bool(_SUBJECT_COLUMN.fullmatch(words.strip()))
        counts = texts.map(tidy).value_counts()
        stand_ins = set(filter(is_placeholder, counts.index))
        if len(counts) > 1 and counts.index[0] in ("0", "-1") and counts.iloc[0] > 4 * counts.iloc[1]:
            stand_ins.add(counts.index[0])
        tidy = {text: "" if key in stand_ins else key for text, key in tidy.items()}
        keys.append(_Key(f"the column {name!r}", texts.map(tidy).astype(object), is_named, is_column=True))
    yield from sorted(keys, key=lambda key: (key.values.str.isdigit().all(), -key.values.nunique()))


def _path_keys(table: pd.DataFrame) -> Iterator[_Key]:
    """Coarse keys come first. A subject's images may lie under several labels, so only names count, not whole paths."""
    paths = pd.Series([path.lower() for path in table["path"]], dtype=object)
    folders = folder_names(paths).fillna("")
    for depth in folders:
        if (values := folders[depth]).nunique() > 1:
            example = values.max()
            yield _Key(f"folders such as {example!r}", values, bool(_SUBJECT_FOLDER.match(example)))
    files = (path.rpartition("/")[2] for path in paths)
    stems = [name.rpartition(".")[0] if has_image_extension(name) else name for name in files]
    words = _without_the_label([[*filter(None, _NAME_PARTS.split(stem))] for stem in stems], table["label"])
    longest = max(map(len, words))
    for count in [*range(1, min(longest, _MOST_NAME_PARTS + 1)), *[-1] * (longest > _MOST_NAME_PARTS)]:
        values = pd.Series(["_".join(name[:count]) for name in words], dtype=object)
        # Equal whole names in two folders are only a numbering; something must follow a beginning.
        values = values.where(values.isin(values[[len(name) > count for name in words]]), "")
        yield _Key(f"file names that begin alike, such as {values.max()!r}", values)
    names = ["_".join(name) for name in words]
    for pattern in _NAME_PIECES:
        values = pd.Series([match[0] if (match := pattern.search(name)) else "" for name in names], dtype=object)
        yield _Key(f"parts of file names such as {values.max()!r}", values, is_weak=pattern is not _NAME_PIECES[0])
    values = pd.Series([f"{label}/{stem}" for label, stem in zip(table["label"], stems, strict=True)], dtype=object)
    yield _Key("equal file names under one label", values, is_weak=True)


def _without_the_label(names: list[list[str]], labels: pd.Series) -> list[list[str]]:
    """In 36_male_17.jpg the age is no part of a subject, and grouping by it would leave gaps in the ranks."""
    keys = {text: label_key(text) for text in labels.unique()}
    for place in range(2):
        pairs = zip(names, labels, strict=True)
        if all(len(name) > place and label_key(name[place]) == keys[label] for name, label in pairs):
            return [name[:place] + name[place + 1 :] for name in names]
    return names
