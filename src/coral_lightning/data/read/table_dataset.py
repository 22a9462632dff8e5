"""Images listed in a user's table, in one table for each split, or in a DataFrame."""

import os
import re
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from coral_lightning.data.read.columns import Cells, column_key, one_hot_problem, read_cells
from coral_lightning.data.read.labels import label_key
from coral_lightning.data.read.listing import glob_test, has_image_extension
from coral_lightning.data.read.matching import PathMatcher
from coral_lightning.data.read.names import split_mentioned, split_named, split_of_path
from coral_lightning.data.read.source import (
    ATTRIBUTE,
    VOTES,
    Source,
    path_pattern,
    require_folder,
    split_names,
    text_frame,
    with_path_fields,
)
from coral_lightning.data.read.tables import (
    could_be_decimal_comma,
    frame_rows,
    parse_number,
    read_rows,
    refuse_ambiguous_numbers,
)
from coral_lightning.errors import UserError, listing
from coral_lightning.settings import DatasetSettings, as_list

_ROLES = ("path", "label", "group", "split")
_YES_OR_NO = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


def read_table(settings: DatasetSettings, frame: pd.DataFrame | None = None, labelled: bool = True) -> Source:
    files = [Path(str(file)) for file in as_list(settings.file)] if frame is None else [Path("DataFrame")]
    if not files:
        raise UserError("dataset=table needs dataset.file=FILE, a table that lists paths and labels.")
    root = Path(settings.root or os.path.commonpath([file.parent for file in files]))
    is_ignored, notes, tables = glob_test(as_list(settings.ignore)), list[str](), []
    if settings.root:
        require_folder(root, "the paths start from")
    shared = PathMatcher(root, is_ignored)
    for file in files:
        # Without dataset.root, each table's paths start from its own folder.
        matcher = shared if settings.root or file.parent == root else PathMatcher(file.parent, is_ignored)
        table, group_key = _read_one(file, frame, settings, matcher, labelled, notes)
        if len(files) > 1 and "split" not in table:
            table["split"] = _split_of_file(file, is_needed=not settings.resplit)
        table = _with_files(file, table, matcher, labelled)
        if matcher is not shared:
            paths = [shared.tidy(os.path.join(file.parent, path)) for path in table["path"]]  # noqa: PTH118
            table["path"] = pd.Series(paths, dtype=object)
        tables.append(table)
    table = pd.concat(tables, ignore_index=True).fillna("") if len(tables) > 1 else tables[0]
    if settings.ignore:
        table = table[[not is_ignored(path) for path in table["path"]]]
    table = with_path_fields(table, settings, notes)
    if settings.resplit:
        table = table.assign(split="")
    if "split" not in table and settings.split_column == "auto" and all(map(split_of_path, table["path"])):
        splits = list(map(split_of_path, table["path"]))
        if {"train"} < set(splits):
            table["split"] = splits
            notes.append("The folders' names set the splits; dataset.split_column=null ignores them.")
    if labelled:
        table = _without_repeats(files[0], table, notes)
    return Source(root, table.drop(columns="found"), notes=list(dict.fromkeys(notes)), group_key=group_key)


def _read_one(
    file: Path,
    frame: pd.DataFrame | None,
    settings: DatasetSettings,
    matcher: PathMatcher,
    labelled: bool,
    notes: list[str],
) -> tuple[pd.DataFrame, str]:
    """The paths as written and each other column under its role, and a description of where the groups come from."""
    wanted = {role: getattr(settings, f"{role}_column") for role in _ROLES}
    group_key, pattern = path_pattern(settings)
    in_paths = [*pattern.groupindex, *["label"] * (not labelled)]
    wanted = {role: column for role, column in wanted.items() if column not in (None, "auto") and role not in in_paths}
    if "path" not in wanted or "label" not in [*wanted, *in_paths] or wanted["path"] == wanted.get("label"):
        raise UserError("dataset.path_column and dataset.label_column must be two different columns.")

    def is_image(name: str) -> bool:
        path = matcher.tidy(name)
        return has_image_extension(name) or bool(name and (matcher.in_place(path) or matcher.elsewhere(path)))

    ranks = [str(rank) for rank in settings.ranks or []]
    read = partial(read_rows, file, settings.sheet) if frame is None else lambda _: frame_rows(frame)
    cells, wanted = read_cells(file, read, wanted, is_image, ranks)
    if cells.header and all(isinstance(column, int) for column in wanted.values()):
        notes.append(f"The row {cells.header[:6]} was read as the header.")
    paths, in_path = cells.texts("path", wanted["path"])
    used = set(in_path)
    table = text_frame(path=paths).assign(row=cells.frame.index)
    indices = {role: cells.index(role, wanted.get(role)) for role in _ROLES[1:]}

    if "{" in str(wanted.get("label")):
        labels, label_indices = cells.texts("label", wanted["label"])
        table["label"], used = pd.Series(labels, dtype=object), used | label_indices
    elif "label" in wanted:
        excluded = [name for name in map(str, as_list(settings.exclude)) if ranks and name in cells.header]
        columns, label_indices = _labels(cells, indices["label"], ranks, excluded, set(indices.values()))
        table = table.assign(**columns)
        used |= label_indices
    if settings.group_column == "auto" and "group" not in in_paths:
        indices["group"] = cells.index("group", "group")
        if indices["group"] is not None and not cells.frame[indices["group"]].any():
            indices["group"] = None
    if settings.split_column == "auto" and "split" not in in_paths:
        indices["split"] = _split_column(cells, used)
    for role, read_role in (("group", _groups), ("split", _splits)):
        if (index := indices[role]) is not None and not (role == "split" and settings.resplit):
            table[role] = pd.Series(read_role(cells, index).to_numpy(), dtype=object)
            if role not in wanted:
                notes.append(
                    f"The column {cells.name(index)!r} sets the {role}s; dataset.{role}_column=null ignores it."
                )
    for index in cells.frame:
        if index not in (*used, indices["split"]) or (len(in_path) > 1 and index in in_path):
            table[ATTRIBUTE + (cells.name(index) or str(index))] = cells.frame[index].reset_index(drop=True)
    return table, group_key if indices["group"] is None else f"the column {cells.name(indices['group'])!r}"


def _labels(cells: Cells, index: int | None, ranks: list[str], excluded: list[str], taken: set) -> tuple[dict, set]:
    """The label, from its column or from columns of votes named like the ranks, and the columns that were read."""
    frame = cells.frame.reset_index(drop=True)
    marks = [cells.index("label", rank) for rank in ranks + excluded]
    if marks and None not in marks and (index is None or index in marks):
        return _votes(cells, marks, ranks, excluded), set(marks)
    assert index is not None
    if problem := one_hot_problem(cells.header, frame, index):
        raise UserError(f"In {cells.file}, the column {cells.name(index)!r} marks one class alone. {problem}")
    if not cells.header and index + 1 in frame and index + 1 not in taken:
        whole, fraction = frame[index], frame[index + 1]
        are_digits = whole.str.fullmatch(r"-?\d+").all() and fraction.str.fullmatch(r"\d+").all()
        if are_digits and could_be_decimal_comma(cells.file, whole[0], fraction[0]):
            raise UserError(
                f"In {cells.file}, {whole[0]},{fraction[0]} may be one label with a decimal comma, or two columns. "
                "Write decimals with a point, or add a header row."
            )
    return {"label": frame[index]}, {index}


def _votes(cells: Cells, indices: list, ranks: list[str], excluded: list[str]) -> dict:
    """Each rank's votes, and their median as the label. A row that mostly votes for an excluded label gets that one."""
    texts = cells.frame[indices]
    distinct = pd.unique(texts.to_numpy().ravel())
    refuse_ambiguous_numbers(distinct, str(cells.file))
    votes = texts.map({text: parse_number(text.removesuffix("%") or "0") for text in distinct}.get).to_numpy(float)
    if len(wrong := texts.index[~(votes >= 0).all(1)]):
        raise UserError(f"In {cells.file}, rows {wrong[:10].tolist()} hold something other than a count of votes.")
    if np.isin(votes, (0, 1)).all() and len(unclear := texts.index[votes.sum(1) > 1]):
        raise UserError(f"In {cells.file}, rows {unclear[:10].tolist()} mark several of the one-hot columns.")
    kept, others = np.split(votes, [len(ranks)], axis=1)
    median = (kept.cumsum(1) < kept.sum(1, keepdims=True) / 2 - 1e-9).sum(1)
    chosen = np.where(others.sum(1) > kept.sum(1), len(ranks) + np.c_[others, 0 * median].argmax(1), median)
    labels = pd.Series(np.where(votes.any(1), np.array(ranks + excluded)[chosen], ""), dtype=object)
    return {"label": labels} | {VOTES + rank: column for rank, column in zip(ranks, kept.T, strict=True)}


def _groups(cells: Cells, index: int) -> pd.Series:
    """A blank may mean "as above", as under merged cells. Taking it for "alone" would leak."""
    groups = cells.frame[index]
    if len(empty := groups.index[groups == ""]):
        raise UserError(
            f"In {cells.file}, {len(empty):,} rows have no group, such as rows {empty[:10].tolist()}. Give each its "
            "group, or a new name if it stands alone; or check dataset.group_column, whose numbers count from 0."
        )
    return groups


def _split_column(cells: Cells, used: set) -> int | None:
    """The column named `split`, or else one that holds the names of splits, or says whether a row is for testing."""
    for name in ("split", "partition"):
        if (named := cells.index("split", name)) is not None and cells.frame[named].any():
            return named
    found = []
    for index in set(cells.frame) - used:
        counts = cells.frame[index].value_counts()
        splits = (
            counts.groupby([split_named(text) or split_mentioned(text) for text in counts.index]).sum()
            if len(counts) <= 20
            else {}
        )
        is_flag = _flagged_split(cells, index) and set(counts.index.str.lower()) <= set(_YES_OR_NO)
        if is_flag or ("train" in splits and splits.get("", 0) < len(cells.frame) / 2 and len(splits) > 1):
            found.append(index)
    if len(found) > 1:
        names = [cells.name(index) for index in found]
        raise UserError(f"The columns {names} of {cells.file} all hold splits. Choose with dataset.split_column=NAME.")
    return found[0] if found else None


def _flagged_split(cells: Cells, index: int) -> str:
    match = re.fullmatch(
        r"(?:is ?)?(train|test)(?:ing)?(?: image| set)?|is ?(val)(?:id)?", column_key(cells.name(index))
    )
    # fastai's is_valid marks the few validation rows; elsewhere it marks the many usable ones.
    if not match or (match[2] and cells.frame[index].str.lower().map(_YES_OR_NO).eq(True).mean() >= 0.5):
        return ""
    return match[1] or match[2]


def _splits(cells: Cells, index: int) -> pd.Series:
    texts = cells.frame[index]
    remedy = f"Mend the column {cells.name(index)!r}, or ignore it: dataset.split_column=null"
    if flagged := _flagged_split(cells, index):
        other = "test" if flagged == "train" else "train"
        texts = texts.str.lower().replace({word: flagged if yes else other for word, yes in _YES_OR_NO.items()})
    return split_names(texts, map("row {}".format, texts.index), cells.file, remedy)


def _split_of_file(file: Path, is_needed: bool) -> str:
    if (split := split_mentioned(file.stem) or split_mentioned(file.parent.name)) or not is_needed:
        return split
    raise UserError(f"With several tables, each one's name or folder must say train, val or test, but {file} does not.")


def _with_files(file: Path, table: pd.DataFrame, matcher: PathMatcher, labelled: bool) -> pd.DataFrame:
    """Paths become those of files. One with no match stays as written, to be reported with the other bad images."""
    if len(empty := table["row"][table["path"] == ""]):
        raise UserError(f"{file}, row {empty.iloc[0]}, has no path. Fill it in or remove the row.")
    written = list(map(matcher.tidy, table["path"]))
    splits = table["split"].tolist() if "split" in table else [""] * len(table)
    matches = {}
    for index, path in enumerate(written):
        if not (found := matcher.in_place(path)) and (several := matcher.several(path)):
            raise UserError(
                f"{file}, row {table['row'][index]}, names {len(several)} images in one cell: {path}. "
                "Give each image its own row."
            )
        if found := found or matcher.elsewhere(path, splits[index]):
            if len(found) > 1:
                raise UserError(
                    f"{file}, row {table['row'][index]}: {path} could be any of {found[:5]}. Write it in full, set "
                    "dataset.root to the folder meant, or leave the others out with dataset.ignore."
                )
            matches[index] = found[0]
    # Where paths in different folders lead to one file, those that had to be searched for are missing.
    folders = {(match, written[index].rpartition("/")[0].lower()) for index, match in matches.items()}
    claims = Counter(match for match, _ in folders)
    is_found = np.zeros(len(table), dtype=bool)
    for index, match in matches.items():
        if claims[match] == 1 or matcher.in_place(written[index]):
            written[index], is_found[index] = match, True
    if labelled and not is_found.any() and matcher.below_root:
        example = next(iter(matcher.below_root.values()))[0]
        raise UserError(
            f"All {len(table):,} images that {file} lists are missing: it has names like {written[0]}, but "
            f"under {matcher.root} they are like {example}. Mend the names, choose the column with "
            "dataset.path_column, or build the paths from several, as in 'dataset.path_column={folder}/{id}.jpg'."
        )
    return table.assign(path=pd.Series(written, dtype=object), found=is_found)


def _without_repeats(file: Path, table: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    repeated = table[table["path"].duplicated(keep=False) & table["found"]]
    facts = repeated.assign(label=repeated["label"].map(lambda text: str(label_key(text))))
    versions = facts.drop_duplicates([name for name in _ROLES if name in table])
    if len(clashes := versions[versions["path"].duplicated(keep=False)]):
        lines = [f"{path}: rows {rows.tolist()}" for path, rows in clashes.groupby("path")["row"]]
        raise UserError(
            f"{file} lists images more than once with different labels, groups or splits. "
            f"Keep one row for each:\n{listing(lines, most=20)}"
        )
    unique = table.drop_duplicates("path")
    if len(unique) < len(table):
        notes.append(f"{len(table) - len(unique):,} repeated rows were read once.")
    return unique
