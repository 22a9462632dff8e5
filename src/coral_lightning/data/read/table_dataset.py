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
from coral_lightning.data.read.source import ATTRIBUTE, Source, split_names, text_frame, with_pattern_fields
from coral_lightning.data.read.tables import could_be_decimal_comma, frame_rows, parse_number, read_rows
from coral_lightning.errors import UserError, listing
from coral_lightning.settings import DatasetSettings, as_list

_ROLES = ("path", "label", "group", "split")
_YES_OR_NO = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


def read_table(settings: DatasetSettings, frame: pd.DataFrame | None = None, labelled: bool = True) -> Source:
    files = [Path(str(file)) for file in as_list(settings.file)] if frame is None else [Path("DataFrame")]
    if not files:
        raise UserError("dataset=table needs dataset.file=FILE, a table that lists paths and labels.")
    root = Path(settings.root or os.path.commonpath([file.parent for file in files]))
    is_ignored = glob_test(as_list(settings.ignore))
    matcher, notes = PathMatcher(root, is_ignored), list[str]()
    tables = []
    for file in files:
        table = _read_one(file, frame, settings, matcher, labelled, notes)
        if len(files) > 1 and "split" not in table:
            table["split"] = _split_of_file(file)
        folder = "" if settings.root else file.parent.relative_to(root).as_posix().removeprefix(".")
        tables.append(_with_files(file, table, matcher, folder))
    if not root.is_dir():
        raise UserError(f"There is no folder {root}. Set dataset.root to the folder that the paths start from.")
    table = pd.concat(tables, ignore_index=True).fillna("") if len(tables) > 1 else tables[0]
    if settings.ignore:
        table = table[[not is_ignored(path) for path in table["path"]]]
    if settings.pattern:
        table = with_pattern_fields(table, settings.pattern, notes)
    if "split" not in table and settings.split_column == "auto" and all(map(split_of_path, table["path"])):
        splits = list(map(split_of_path, table["path"]))
        if {"train"} < set(splits):
            table["split"] = splits
            notes.append("The folders' names set the splits; dataset.split_column=null ignores them.")
    if labelled:
        table = _without_repeats(files[0], table, matcher, notes)
    return Source(root, table.drop(columns="found"), notes=list(dict.fromkeys(notes)))


def _read_one(
    file: Path,
    frame: pd.DataFrame | None,
    settings: DatasetSettings,
    matcher: PathMatcher,
    labelled: bool,
    notes: list[str],
) -> pd.DataFrame:
    """The paths as written, and each other column under its role."""
    wanted = {role: getattr(settings, f"{role}_column") for role in _ROLES}
    in_paths = [role for role in _ROLES if f"{{{role}}}" in (settings.pattern or "")] + ["label"] * (not labelled)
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
    paths, used = cells.paths(wanted["path"])
    table = text_frame(path=paths).assign(row=cells.frame.index)
    places = {role: cells.place(role, wanted.get(role)) for role in _ROLES[1:]}

    if "label" in wanted:
        excluded = [name for name in map(str, as_list(settings.exclude)) if ranks and name in cells.header]
        table["label"], label_places = _labels(cells, places["label"], ranks + excluded, set(places.values()))
        used |= label_places
    if settings.group_column == "auto" and "group" not in in_paths:
        places["group"] = cells.place("group", "group")
        if places["group"] is not None and not cells.frame[places["group"]].any():
            places["group"] = None
    if settings.split_column == "auto" and "split" not in in_paths:
        places["split"] = _split_column(cells, used)
    for role, read_role in (("group", _groups), ("split", _splits)):
        if (place := places[role]) is not None:
            table[role] = pd.Series(read_role(cells, place).to_numpy(), dtype=object)
            if role not in wanted:
                notes.append(
                    f"The column {cells.name(place)!r} sets the {role}s; dataset.{role}_column=null ignores it."
                )
    for place in cells.frame:
        if place not in (*used, places["split"]) or (len(used) > 2 and place != places["label"]):
            table[ATTRIBUTE + (cells.name(place) or str(place))] = cells.frame[place].reset_index(drop=True)
    return table


def _labels(cells: Cells, place: int | None, ranks: list[str], taken: set) -> tuple[pd.Series, set]:
    """From the label column or from one-hot columns named like the ranks, with the places that were read."""
    frame = cells.frame.reset_index(drop=True)
    marks = [cells.place("label", rank) for rank in ranks]
    if marks and None not in marks and (place is None or place in marks):
        is_marked = frame[marks].map(parse_number).to_numpy() == 1
        if len(unclear := cells.frame.index[is_marked.sum(1) > 1]):
            raise UserError(f"In {cells.file}, rows {unclear[:10].tolist()} mark several of the one-hot columns.")
        return pd.Series(np.where(is_marked.any(1), np.array(ranks)[is_marked.argmax(1)], ""), dtype=object), set(marks)
    assert place is not None
    if problem := one_hot_problem(cells.header, frame, place):
        raise UserError(f"In {cells.file}, the column {cells.name(place)!r} marks one class alone. {problem}")
    if not cells.header and place + 1 in frame and place + 1 not in taken:
        whole, fraction = frame[place], frame[place + 1]
        are_digits = whole.str.fullmatch(r"-?\d+").all() and fraction.str.fullmatch(r"\d+").all()
        if are_digits and could_be_decimal_comma(cells.file, whole[0], fraction[0]):
            raise UserError(
                f"In {cells.file}, {whole[0]},{fraction[0]} may be one label with a decimal comma, or two columns. "
                "Write decimals with a point, or add a header row."
            )
    return frame[place], {place}


def _groups(cells: Cells, place: int) -> pd.Series:
    """A blank may mean "as above", as under merged cells. Taking it for "alone" would leak."""
    groups = cells.frame[place]
    if len(empty := groups.index[groups == ""]):
        raise UserError(
            f"In {cells.file}, {len(empty):,} rows have no group, such as rows {empty[:10].tolist()}. Give each its "
            "group, or a new name if it stands alone; or check dataset.group_column, whose numbers count from 0."
        )
    return groups


def _split_column(cells: Cells, used: set) -> int | None:
    """The column named `split`, or else one that holds the names of splits, or says whether a row is for testing."""
    for name in ("split", "partition"):
        if (named := cells.place("split", name)) is not None and cells.frame[named].any():
            return named
    found = []
    for place in set(cells.frame) - used:
        counts = cells.frame[place].value_counts()
        splits = (
            counts.groupby([split_named(text) or split_mentioned(text) for text in counts.index]).sum()
            if len(counts) <= 20
            else {}
        )
        is_flag = _flagged_split(cells, place) and set(counts.index.str.lower()) <= set(_YES_OR_NO)
        if is_flag or ("train" in splits and splits.get("", 0) < len(cells.frame) / 2 and len(splits) > 1):
            found.append(place)
    if len(found) > 1:
        names = [cells.name(place) for place in found]
        raise UserError(f"The columns {names} of {cells.file} all hold splits. Choose with dataset.split_column=NAME.")
    return found[0] if found else None


def _flagged_split(cells: Cells, place: int) -> str:
    match = re.fullmatch(
        r"(?:is ?)?(train|test)(?:ing)?(?: image| set)?|is ?(val)(?:id)?", column_key(cells.name(place))
    )
    # fastai's is_valid marks the few validation rows; elsewhere it marks the many usable ones.
    if not match or (match[2] and cells.frame[place].str.lower().map(_YES_OR_NO).eq(True).mean() >= 0.5):
        return ""
    return match[1] or match[2]


def _splits(cells: Cells, place: int) -> pd.Series:
    texts = cells.frame[place]
    remedy = f"Mend the column {cells.name(place)!r}, or ignore it: dataset.split_column=null"
    if flagged := _flagged_split(cells, place):
        other = "test" if flagged == "train" else "train"
        texts = texts.str.lower().replace({word: flagged if yes else other for word, yes in _YES_OR_NO.items()})
    return split_names(texts, map("row {}".format, texts.index), cells.file, remedy)


def _split_of_file(file: Path) -> str:
    if split := split_mentioned(file.stem) or split_mentioned(file.parent.name):
        return split
    raise UserError(f"With several tables, each one's name or folder must say train, val or test, but {file} does not.")


def _with_files(file: Path, table: pd.DataFrame, matcher: PathMatcher, folder: str) -> pd.DataFrame:
    """Paths become those of files. One with no match stays as written, to be reported with the other bad images."""
    if len(empty := table["row"][table["path"] == ""]):
        raise UserError(f"{file}, row {empty.iloc[0]}, has no path. Fill it in or remove the row.")
    written = [matcher.tidy(os.path.join(folder, path) if folder else path) for path in table["path"]]  # noqa: PTH118
    splits = table["split"].tolist() if "split" in table else [""] * len(table)
    matches = {}
    for place, path in enumerate(written):
        if found := matcher.in_place(path) or matcher.elsewhere(path, splits[place]):
            if len(found) > 1:
                raise UserError(
                    f"{file}, row {table['row'][place]}: {path} could be any of {found[:5]}. Write it in full, set "
                    "dataset.root to the folder meant, or leave the others out with dataset.ignore."
                )
            matches[place] = found[0]
    # Where paths in different folders lead to one file, those that had to be searched for are missing.
    folders = {(match, written[place].rpartition("/")[0].lower()) for place, match in matches.items()}
    claims = Counter(match for match, _ in folders)
    is_found = np.zeros(len(table), dtype=bool)
    for place, match in matches.items():
        if claims[match] == 1 or matcher.in_place(written[place]):
            written[place], is_found[place] = match, True
    return table.assign(path=pd.Series(written, dtype=object), found=is_found)


def _without_repeats(file: Path, table: pd.DataFrame, matcher: PathMatcher, notes: list[str]) -> pd.DataFrame:
    if len(table) and not table["found"].any() and matcher.below_root:
        example = next(iter(matcher.below_root.values()))[0]
        raise UserError(
            f"All {len(table):,} images that {file} lists are missing: it has names like {table['path'].iloc[0]}, but "
            f"under {matcher.root} they are like {example}. Mend the names, choose the column with "
            "dataset.path_column, or build the paths from several, as in 'dataset.path_column={folder}/{id}.jpg'."
        )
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
