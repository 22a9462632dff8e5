"""The paper's four face datasets, as downloaded, with or without its split files."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from coral_lightning.data.read.listing import name_key, walk_images
from coral_lightning.data.read.names import split_mentioned
from coral_lightning.data.read.source import ATTRIBUTE, Source, require_folder
from coral_lightning.data.read.tables import parse_number, read_rows
from coral_lightning.errors import UserError, listing
from coral_lightning.settings import DatasetSettings


@dataclass(frozen=True)
class FaceSet:
    title: str
    home: str
    example: str
    pattern: str  # matches the end of a lower-case path; names `age`, and `group` if there are subjects
    paper_ages: range  # the split files count ages from its start
    path_column: str
    attributes: dict[str, dict[str, str]] = field(default_factory=dict)


FACE_SETS = {
    "morph2": FaceSet(
        "MORPH-2",
        "the University of North Carolina Wilmington, which licenses it",
        "021798_03M36.JPG",
        r"0*(?P<group>\d+)_\d+(?P<sex>[mf])(?P<age>\d+)\.[^/]+",
        range(16, 71),
        "",
        {"sex": {"m": "male", "f": "female"}},
    ),
    "afad": FaceSet(
        "AFAD",
        "https://afad-dataset.github.io",
        "AFAD-Full/39/112/406208-0.jpg",
        r"(?P<age>\d+)/(?P<sex>11[12])/(?P<group>\d+)[^/]*",
        range(15, 41),
        "path",
        {"sex": {"111": "male", "112": "female"}},
    ),
    "cacd": FaceSet(
        "CACD",
        "https://bcsiriuschen.github.io/CARC",
        "CACD2000/41_Some_Name_0003.jpg",
        r"(?P<age>\d+)_(?P<group>[^/]+)_\d+\.[^/_]+",
        range(14, 63),
        "file",
    ),
    "utkface": FaceSet(
        "UTKFace",
        "https://susanqq.github.io/UTKFace (the aligned and cropped set)",
        "36_0_1_20170117163203851.jpg.chip.jpg",
        # With a field missing, the one that is left could be either, so both count as unknown.
        r"(?P<age>\d{1,3})_(?:(?P<sex>\d)_(?P<ethnicity>\d)_)?[^/]*",
        range(21, 61),
        "file",
        {
            "sex": {"0": "male", "1": "female"},
            "ethnicity": {"0": "white", "1": "black", "2": "asian", "3": "indian", "4": "other"},
        },
    ),
}
_MORPH_ETHNICITY = {"B": "black", "W": "white", "H": "hispanic", "A": "asian", "O": "other"}


def read_face_set(settings: DatasetSettings) -> Source:
    face_set, root = FACE_SETS[str(settings.name)], Path(str(settings.root))
    if root.is_file():
        require_folder(root, "holds the images")
    paths = list(walk_images(root)) if root.is_dir() else []
    pattern = re.compile(rf"(?:^|/)(?P<name>{face_set.pattern})$")
    matches = {path: pattern.search(name_key(path)) for path in paths}
    found = {path: match for path, match in matches.items() if match}
    if not found:
        raise UserError(
            f"There are no {face_set.title} images (named like {face_set.example}) in {root}.\n"
            f"Get them from {face_set.home}.\nUnpack them into that folder, or set dataset.root or CORAL_DATA_DIR."
        )

    notes = []
    if settings.splits:
        table = _read_split_files(Path(settings.splits), face_set, pattern, found)
    else:
        table = _describe(face_set, list(found), list(found.values()))
        if odd := [path for path in paths if path not in found]:
            notes.append(f"Left out {len(odd):,} files not named like {face_set.example}, such as {odd[0]}.")
        if settings.paper_ages:
            table = table[table["label"].astype(int).isin(face_set.paper_ages)]
    ranks = list(face_set.paper_ages) if settings.splits or settings.paper_ages else None
    return Source(root, table, ranks, notes, names_show_subjects=False)


def _describe(face_set: FaceSet, paths: list[str], matches: list[re.Match[str]]) -> pd.DataFrame:
    table = pd.DataFrame({"path": paths, "label": [match["age"] for match in matches]})
    if "<group>" in face_set.pattern:
        table["group"] = [match["group"] for match in matches]
    for name, meanings in face_set.attributes.items():
        table[ATTRIBUTE + name] = [meanings.get(match[name], "unknown") for match in matches]
    return table


def _read_split_files(
    folder: Path, face_set: FaceSet, pattern: re.Pattern[str], found: dict[str, re.Match[str]]
) -> pd.DataFrame:
    on_disk: dict[str, list[str]] = {}
    for path, match in found.items():
        on_disk.setdefault(match["name"], []).append(path)

    paths, matches, labels, splits, ethnicities = [], [], [], [], []
    for split, file in _split_files(folder).items():
        for number, name, age, ethnicity in _listed(file, face_set):
            listed = pattern.search(name_key(name.replace("\\", "/")))
            if listed is None or age is None:
                raise UserError(f"{file}, row {number}, is not a {face_set.title} image and age: {name!r}.")
            copies = on_disk.get(listed["name"], [name])
            if len(copies) > 1:
                raise UserError(f"{name} exists more than once. Set dataset.root to one copy:\n{listing(copies)}")
            paths.append(copies[0])
            matches.append(listed)
            labels.append(f"{age + face_set.paper_ages.start:g}")
            splits.append(split)
            ethnicities.append(ethnicity)
    table = _describe(face_set, paths, matches).assign(label=labels, split=splits)
    if any(ethnicities):
        table[ATTRIBUTE + "ethnicity"] = [_MORPH_ETHNICITY.get(code, "unknown") for code in ethnicities]
    return table


def _split_files(folder: Path) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for file in sorted(folder.glob("[!.]*.[cC][sS][vV]")):
        split = split_mentioned(file.stem)
        if split and files.setdefault(split, file) != file:
            raise UserError(f"{folder} holds two {split} lists: {files[split].name} and {file.name}. Keep one.")
    if not files:
        raise UserError(
            f"dataset.splits={folder} is not a folder with files like *_train.csv and *_test.csv. "
            "The paper's are in https://github.com/Raschka-research-group/coral-cnn."
        )
    return files


def _listed(file: Path, face_set: FaceSet) -> Iterator[tuple[int, str, float | None, str]]:
    rows = read_rows(file)
    headers = ([cell.lower() for cell in cells] for _, cells in rows)
    header = next((cells for cells in headers if "age" in cells), [])
    if not header or (face_set.path_column and face_set.path_column not in header):
        raise UserError(f"{file} lacks the columns of the paper's {face_set.title} lists. Check dataset.splits.")
    name_column = face_set.path_column or header[0]
    for number, cells in rows:
        row = dict(zip(header, cells, strict=False))
        yield number, row.get(name_column, ""), parse_number(row.get("age", "")), row.get("race", "")
