"""Images listed in a user's table, in one table or sheet for each split, or in a DataFrame."""

import os
import re
from collections import Counter
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from coral_lightning.data.images.locators import Locator
from coral_lightning.data.read.columns import LABELLED_AS, Cells, names_in, read_cells
from coral_lightning.data.read.label_columns import read_labels, vote_columns, wanted_columns
from coral_lightning.data.read.listing import glob_test, has_image_extension
from coral_lightning.data.read.matching import PathMatcher
from coral_lightning.data.read.names import split_mentioned, split_of_path
from coral_lightning.data.read.repeats import one_row_for_each_image
from coral_lightning.data.read.source import (
    ATTRIBUTE,
    Source,
    path_pattern,
    require_folder,
    text_frame,
    with_path_fields,
)
from coral_lightning.data.read.split_column import find_split_column, read_splits
from coral_lightning.data.read.tables import frame_rows, parse_number, read_rows
from coral_lightning.errors import UserError
from coral_lightning.settings import DatasetSettings, as_list

_OWN_HEADER = ["path", "label", "split", "group"]  # how a run's splits.csv starts


class _Part(NamedTuple):
    """What was read from one table or sheet."""

    table: pd.DataFrame  # the paths as written, and each other column under its role
    ratings: pd.DataFrame | None
    group_key: str  # says where the groups come from


def read_table(settings: DatasetSettings, frame: pd.DataFrame | None = None, labelled: bool = True) -> Source:
    """List the images of `dataset.file`, or of a `frame` in its place. Unless `labelled`, no label is read."""
    files = [Path(str(file)) for file in as_list(settings.file)] if frame is None else [Path("DataFrame")]
    if not files:
        raise UserError("dataset=table needs dataset.file=FILE, a table that lists paths and labels.")
    root = Path(settings.root or os.path.commonpath([file.parent for file in files]))
    is_ignored, notes, tables, ratings = glob_test(as_list(settings.ignore)), list[str](), [], []
    if settings.root:
        require_folder(root, "the paths start from")
    shared, sheets = PathMatcher(root, is_ignored), list[str | None](map(str, as_list(settings.sheet))) or [None]
    for file, sheet in product(files, sheets):
        # Without dataset.root, each table's paths start from its own folder.
        matcher = shared if settings.root or file.parent == root else PathMatcher(file.parent, is_ignored)
        table, rated, group_key = _read_one(file, sheet, frame, settings, matcher, labelled, notes)
        if len(files) * len(sheets) > 1 and "split" not in table and labelled:
            table["split"] = _split_of_part(file, sheet if len(sheets) > 1 else None, not settings.resplit)
        table = _with_files(file, table, matcher, labelled)
        if matcher is not shared:
            paths = [shared.tidy(os.path.join(file.parent, path)) for path in table["path"]]  # noqa: PTH118
            table["path"] = pd.Series(paths, dtype=object)
        tables.append(table)
        if rated is not None:
            ratings.append(rated.join(table[["path", "row"]], on="place"))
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
    if 0 < len(ratings) < len(tables):
        raise UserError("Some of the tables hold votes and others labels. Give them all the same columns.")
    source = Source(root, table, notes=list(dict.fromkeys(notes)), group_key=group_key)
    source.names_show_subjects = not any(Locator.of(path).column for path in table["path"][:1])
    if labelled:
        one_row_for_each_image(
            source, files[0], pd.concat(ratings) if ratings else None, settings.rater_column is not None
        )
    source.table = source.table.drop(columns="found")
    return source


def _read_one(
    file: Path,
    sheet: str | None,
    frame: pd.DataFrame | None,
    settings: DatasetSettings,
    matcher: PathMatcher,
    labelled: bool,
    notes: list[str],
) -> _Part:
    group_key, pattern = path_pattern(settings)
    wanted = _wanted(settings, labelled, list(pattern.groupindex))

    def is_image(name: str) -> bool:
        path = matcher.tidy(name)
        return has_image_extension(name) or bool(name and (matcher.in_place(path) or matcher.elsewhere(path)))

    read = partial(read_rows, file, sheet) if frame is None else lambda _: frame_rows(frame)
    cells, wanted = read_cells(file, read, wanted, is_image, vote_columns(settings))
    if is_own := cells.header[: len(_OWN_HEADER)] == _OWN_HEADER and _has_own_splits(cells):
        cells.frame = cells.frame.replace(r"^'(?=[=+@-])", "", regex=True)  # as guarded against spreadsheets
    if cells.header and all(isinstance(column, int) for column in wanted.values()):
        notes.append(f"The row {cells.header[:6]} was read as the header.")
    if LABELLED_AS in cells.header and not (settings.raters or settings.targets) and "label" in wanted:
        is_open = np.array(cells.texts("label", wanted["label"])[0]) == ""  # `label` was stopped before their turn
        notes += [f"Left out {is_open.sum():,} rows that have no label yet."] * bool(is_open.any())
        cells.frame = cells.frame[~is_open]
    paths, in_path = cells.texts("path", wanted["path"])
    used, ratings = set(in_path), None
    if boxes := [cells.index("box", column) for role, column in wanted.items() if role.startswith("box")]:
        paths = [path and path + box for path, box in zip(paths, _boxes(cells, boxes), strict=True)]
    table = text_frame(path=paths).assign(row=cells.frame.index)
    if "{" in (template := str(wanted.get("group"))):
        table["group"], group_key = pd.Series(cells.texts("group", template)[0], dtype=object), _named(template)
        _refuse_blanks(cells, table["group"].to_numpy(), "group")
    indices = {role: None if role in table else cells.index(role, wanted.get(role)) for role in ("group", "split")}

    if "label" in wanted:
        labels, ratings, columns = read_labels(cells, wanted, settings, set(indices.values()))
        table["label"], used = "" if labels is None else labels, used | columns | set(boxes)
    if "case" in wanted:
        table["case"] = pd.Series(cells.texts("case", wanted["case"])[0], dtype=object)
        _refuse_blanks(cells, table["case"].to_numpy(), "case")
    if settings.group_column == "auto" and "group" not in pattern.groupindex:
        indices["group"] = cells.index("group", "group")
        if indices["group"] is not None and not cells.frame[indices["group"]].any():
            indices["group"] = None
    if settings.split_column == "auto" and "split" not in pattern.groupindex:
        indices["split"] = find_split_column(cells, used)
    if (index := indices["group"]) is not None:
        groups, group_key = cells.frame[index], f"the column {cells.name(index)!r}"
        if not is_own:
            _refuse_blanks(cells, groups.to_numpy(), "group")
        # Copies are found again, and are no subjects that the user has named.
        table["group"] = pd.Series(groups.replace(r"^copies-\d+$", "", regex=True).to_numpy(), dtype=object)
    if (index := indices["split"]) is not None and not settings.resplit:
        table["split"] = pd.Series(read_splits(cells, index).to_numpy(), dtype=object)
    for role, index in indices.items():
        if index is not None and role not in wanted and role in table and table[role].any():
            notes.append(f"The column {cells.name(index)!r} sets the {role}s; dataset.{role}_column=null ignores it.")
    for index in cells.frame:
        if index not in (*used, indices["split"]) or (len(in_path) > 1 and index in in_path):
            name = ATTRIBUTE + (cells.name(index) or str(index))
            table[f"{name}_{index}" if name in table else name] = cells.frame[index].reset_index(drop=True)
    return _Part(table, ratings, group_key)


def _named(template: str) -> str:
    """Its columns are quoted as a single one is, so that reports leave them out too."""
    return f"the template of {' and '.join(map(repr, names_in(template)))}"


def _wanted(settings: DatasetSettings, labelled: bool, in_paths: list[str]) -> dict[str, str | int]:
    """The columns that the table must have, by their roles."""
    wanted = {"path": settings.path_column} | (wanted_columns(settings) if labelled and "label" not in in_paths else {})
    wanted |= {role: getattr(settings, f"{role}_column") for role in ("group", "split", "case") if role not in in_paths}
    if settings.box_columns is not None and len(settings.box_columns) != 4:
        raise UserError("dataset.box_columns names four columns: the left, top, right and bottom of a box, in pixels.")
    wanted |= {f"box {number}": column for number, column in enumerate(settings.box_columns or [])}
    wanted = {role: column for role, column in wanted.items() if column not in (None, "auto")}
    lacks_label = labelled and "label" not in [*wanted, *in_paths]
    if "path" not in wanted or lacks_label or wanted["path"] == wanted.get("label"):
        raise UserError("dataset.path_column and dataset.label_column must be two different columns.")
    return wanted


def _has_own_splits(cells: Cells) -> bool:
    """Whether the table is as a run writes it. There, an image with no group stands alone."""
    is_written_by_a_run = "splits" in cells.file.stem.lower() or any(
        re.fullmatch(r"(subject|copies|together)-[\da-f]+", group) for group in cells.frame[3].unique()
    )
    return is_written_by_a_run and bool(cells.frame[2].isin(["train", "val", "test"]).all())


def _refuse_blanks(cells: Cells, names: np.ndarray, role: str) -> None:
    """A blank may mean "as above", as under merged cells. Taking it for "alone" would leak."""
    if len(empty := cells.frame.index[names == ""]):
        raise UserError(
            f"In {cells.file}, {len(empty):,} rows have no {role}, such as rows {empty[:10].tolist()}. Give each its "
            f"{role}, or a new name if it stands alone; or check dataset.{role}_column, whose numbers count from 0."
        )


def _boxes(cells: Cells, indices: list[int | None]) -> list[str]:
    """The end of a path that names each row's box."""
    sides = cells.frame[indices].map(parse_number).to_numpy(float)
    if np.nanmax(sides, initial=0) <= 1 and not np.isnan(sides).all():
        raise UserError(f"The boxes in {cells.file} are shares of the image. Give dataset.box_columns in pixels.")
    sides = sides.round()
    if len(wrong := cells.frame.index[~(sides[:, 2:] > sides[:, :2]).all(1)]):
        raise UserError(
            f"In {cells.file}, {len(wrong):,} rows have no box, such as rows {wrong[:10].tolist()}. "
            "dataset.box_columns names the left, top, right and bottom in pixels, and not a width and a height."
        )
    return ["#box={},{},{},{}".format(*box) for box in sides.astype(int).tolist()]


def _split_of_part(file: Path, sheet: str | None, is_needed: bool) -> str:
    split = split_mentioned(sheet) if sheet else split_mentioned(file.stem) or split_mentioned(file.parent.name)
    if split or not is_needed:
        return split
    if sheet:
        raise UserError(f"With several sheets, each one's name must say train, val or test, but {sheet!r} does not.")
    raise UserError(f"With several tables, each one's name or folder must say train, val or test, but {file} does not.")


def _with_files(file: Path, table: pd.DataFrame, matcher: PathMatcher, labelled: bool) -> pd.DataFrame:
    """Paths become those of files. One with no match stays as written, to be reported with the other bad images."""
    if len(empty := table["row"][table["path"] == ""]):
        raise UserError(f"{file}, row {empty.iloc[0]}, has no path. Fill it in or remove the row.")
    # With a row for each rating, a path comes many times, and is looked for once.
    keys = table["split"] + "/" + table["path"] if "split" in table else table["path"]
    codes = pd.factorize(keys)[0]
    firsts = table.iloc[np.unique(codes, return_index=True)[1]]
    given, rows = firsts["path"].tolist(), firsts["row"].to_numpy()
    files = [Locator.of(path).file for path in given]
    written = list(map(matcher.tidy, files))
    splits = firsts["split"].tolist() if "split" in table else [""] * len(firsts)
    matches = {}
    for index, path in enumerate(written):
        if not (found := matcher.in_place(path)) and (several := matcher.several(path)):
            raise UserError(
                f"{file}, row {rows[index]}, names {len(several)} images in one cell: {path}. "
                "Give each image its own row. If they share one grade, join them with dataset.case_column."
            )
        if found := found or matcher.elsewhere(path, splits[index]):
            if len(found) > 1:
                raise UserError(
                    f"{file}, row {rows[index]}: {path} could be any of {found[:5]}. Write it in full, set "
                    "dataset.root to the folder meant, or leave the others out with dataset.ignore."
                )
            matches[index] = found[0]
    # Where paths in different folders lead to one file, those that had to be searched for are missing.
    folders = {(match, written[index].rpartition("/")[0].lower()) for index, match in matches.items()}
    claims = Counter(match for match, _ in folders)
    is_found = np.zeros(len(firsts), dtype=bool)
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
    paths = [new + path[len(old) :] for new, old, path in zip(written, files, given, strict=True)]
    return table.assign(path=pd.Series(np.array(paths, dtype=object)[codes], dtype=object), found=is_found[codes])
