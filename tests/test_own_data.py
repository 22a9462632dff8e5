import openpyxl
import pytest
from helpers import graded_folder, noise_image

from coral_lightning import UserError
from coral_lightning.data.labels import label_values, scale_from_labels, scale_from_ranks
from coral_lightning.data.prepare import prepare
from coral_lightning.data.sources import read_source
from coral_lightning.settings import DatasetSettings

EXPECTED = [("img/a.png", 0.5), ("img/b c.png", 2), ("img/Zoë.png", 10)]


@pytest.fixture
def read(tmp_path):
    for seed, (path, _) in enumerate(EXPECTED):
        noise_image(tmp_path / path, seed)

    def call(text=None, name="labels.csv", **keys):
        if text is not None:
            (tmp_path / name).write_bytes(text.replace("ROOT", str(tmp_path)).encode())
        settings = DatasetSettings("table", file=str(tmp_path / name), **keys)
        table = read_source(settings).table
        scale = scale_from_ranks(settings.ranks) if settings.ranks else scale_from_labels(table)
        return list(zip(table["path"], label_values(table, scale), strict=True))

    return call


@pytest.mark.parametrize(
    "text",
    [
        "path,label\nimg/a.png,0.5\nimg/b c.png,2\nimg/Zoë.png,10\n",
        "\ufeffpath;label\r\nimg/a.png;0,5\r\nimg/b c.png;2,0\r\nimg/Zoë.png;10\r\n",
        'LABEL\tPath\n0.5\timg/a.png\n\n\t\n2\t"img/b c.png"\n1e1\timg/Zoë.png',
        'Grades, spring 2026\n\n Path , Label ,\n img/a.png , "0,5",\nimg/b c.png,2,\n,,\nimg/Zoë.png,10,\n',
        "Cells, lot 1\nBy Ann, May\npath;label\nimg/a.png;0,5\nimg/b c.png;2,0\nimg/Zoë.png;10,0\n",
        "sep=;\npath;label\nimg\\a;0.5\n./IMG/B C.PNG;2\nROOT/img/Zoe\u0308.png;10\n",
        "path,label\nimg/a.png,0.5\nimg/b c.png,2\nimg/b c,2.0\nimg/Zoë.png,10\n",
    ],
)
def test_tables_as_people_save_them(read, text):
    assert read(text) == EXPECTED


@pytest.mark.parametrize(
    "text",
    [
        'img/a.png   0.5  x\n"img/b c.png"  2   y\nimg/Zoë.png 10 z\n',
        "img/a.png;0,5\nimg/b c.png;2,0\nimg/Zoë.png;10,0\n",
        "My grades\nfile,grade\nimg/a,0.5\nimg/b c,2\nimg/Zoë,10\n",
    ],
)
def test_numbered_columns_with_or_without_a_header(read, text):
    assert read(text, path_column=0, label_column=1) == EXPECTED


def test_a_missing_first_image_is_not_taken_for_a_header(read):
    assert read("gone,1\nimg/a,2\n", path_column=0, label_column=1) == [("gone", 1), ("img/a.png", 2)]


def test_spreadsheet(read, tmp_path):
    book = openpyxl.Workbook()
    for row in [["Title"], [], [None, "Path", "Label"], *([None, *row] for row in EXPECTED)]:
        book.active.append(row)
    book.save(tmp_path / "labels.xlsx")
    assert read(name="labels.xlsx") == EXPECTED
    book.create_sheet("old").append(["path", "label"])
    book.save(tmp_path / "labels.xlsx")
    with pytest.raises(UserError, match=r"dataset\.sheet"):
        read(name="labels.xlsx")
    assert read(name="labels.xlsx", sheet="Sheet") == EXPECTED


def test_none_and_na_are_labels_when_on_the_scale(read):
    rows = read("path,label\na,NONE\nb,na\nc, Very  bad\n", ranks=["None", "NA", "very bad"])
    assert [value for _, value in rows] == [0, 1, 2]


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        ("path,label\na,severe\nb,mild\n", {}, r"dataset.ranks=\[severe,mild\]"),
        ("path,label\na,1\n\nb,\n", {}, "(?s)empty.*row 4"),
        ("path,label\na,1\nb,NaN\nc,2\n", {}, "row 3, b: 'NaN'"),
        ("path,label\na,mild\nb,midl\n", {"ranks": ["none", "mild"]}, "row 3, b: 'midl'"),
        ("path,label\na,2\nb,2.0\n", {}, "at least two ranks"),
        ("path,label\na,1\nb,2\n", {"ranks": [2, 1]}, "must rise"),
        ("path,label\n" + "".join(f"{n},{n / 7}\n" for n in range(1200)), {}, "limit is 1,000"),
        ("path,label\na,0,5\nb,1\n", {}, "row 2, has more than 2 cells"),
        ("path;label\na;1,250\nb;2,500\n", {}, "decimals or thousands"),
        ("path,label\na,1\nb,2\na,3\n", {}, r"a: rows \[2, 4\]"),
        ("file,grade\na,1\n", {}, r"'file', 'grade'.*dataset.path_column"),
        ("path,label,Label\na,1,2\n", {}, "several columns"),
        ("path,label\n,1\n", {}, "row 2, has no path"),
        ("path,label,split\na,1,train\nb,2,\n", {}, "row 3"),
        ('path,label,note\na,1,x\nb,2,"oops\nc,3,y\n', {}, "row 3, opens a quote"),
        ('path,label,note\na,1,"\nb,2,"\nc,3,y\n', {}, "row 2, opens a quote"),
        ("path,label,group\na,1,p1\nb,2,\n", {}, r"no group, such as rows \[3\]"),
        ("a,1,p1\nb,2,p1\n", {"path_column": 0, "label_column": 1, "group_column": 3}, "count from 0"),
        ("a.png\nb.png 1\nc.png 2\n", {"path_column": 0, "label_column": 1}, "(?s)empty.*row 1"),
        ("path,label\n", {}, "lists no images"),
        ("", {}, "no header"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_mistakes_are_named(read, text, keys, message):
    with pytest.raises(UserError, match=message):
        read(text, **keys)


def test_a_name_that_fits_two_files_is_refused(read, tmp_path):
    noise_image(tmp_path / "img/a.jpg", 0)
    with pytest.raises(UserError, match="could be any of"):
        read("path,label\nimg/a,1\n")


def test_groups_match_whatever_their_case(tmp_path):
    (tmp_path / "t.csv").write_text("path,label,Patient ID\na,1,P7\nb,2, p7\nc,1,8\nd,1,8.0\n")
    table = read_source(DatasetSettings("table", file=str(tmp_path / "t.csv"), group_column="patient_id")).table
    assert table["group"].tolist() == ["p7", "p7", "8", "8"]


def test_folder_names_sort_as_numbers(tmp_path):
    data = prepare(DatasetSettings("folder", str(graded_folder(tmp_path, [10, 9, -1, "2.0", 2], 5))), 16)
    assert data.scale.ranks == (-1, 2, 9, 10)


def test_split_folders_are_kept(tmp_path):
    for seed, side in enumerate(["Train", "validation", "test"]):
        graded_folder(tmp_path / side, [0, 1], 3, seed)
    table = prepare(DatasetSettings("folder", str(tmp_path)), 16).table
    sides = {(path.split("/")[0], side) for path, side in zip(table["path"], table["split"], strict=True)}
    assert sides == {("Train", "train"), ("validation", "val"), ("test", "test")}


@pytest.mark.parametrize(("stray", "message"), [("x.png", "no label's folder"), ("train/1/x.png", "mixes split")])
def test_an_unclear_folder_layout_is_refused(tmp_path, stray, message):
    noise_image(graded_folder(tmp_path, [1, 2], 2) / stray, 0)
    with pytest.raises(UserError, match=message):
        read_source(DatasetSettings("folder", str(tmp_path)))
