import openpyxl
import pandas as pd
import pytest
from helpers import files_at, noise_image, prepared, table_at

from coral_lightning import UserError
from coral_lightning.data.read.readers import read_source
from coral_lightning.data.targets import read_targets
from coral_lightning.settings import DatasetSettings

EXPECTED = [("img/a.png", 0.5), ("img/b c.png", 2), ("img/Zoë.png", 10)]


@pytest.fixture
def read(tmp_path):
    for seed, (path, _) in enumerate(EXPECTED):
        noise_image(tmp_path / path, seed)

    for name in ("b", "c"):
        noise_image(tmp_path / f"{name}.png", 0)

    def call(text=None, name="labels.csv", encoding="utf-8", **keys):
        if text is not None:
            (tmp_path / name).write_bytes(text.replace("ROOT", str(tmp_path)).encode(encoding))
        settings = DatasetSettings("table", file=str(tmp_path / name), **keys)
        source = read_source(settings)
        return list(zip(source.table["path"], read_targets(source, settings, {}, True)[0].values, strict=True))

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
    assert len(read("gone,bad\nlost,bad\nimg/a,ok\n", path_column=0, label_column=1, ranks=["ok", "bad"])) == 3


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_excels_encodings(read, encoding):
    assert read("path\tlabel\nimg/a\t0,5\nimg/b c\t2\nimg/Zoë\t10\n", encoding=encoding) == EXPECTED


def test_json_lines_and_parquet(read, tmp_path):
    frame = pd.DataFrame(EXPECTED, columns=["file_name", "label"]).astype({"label": "float32"})
    frame.to_json(tmp_path / "metadata.jsonl", orient="records", lines=True)
    frame.set_index("file_name").to_parquet(tmp_path / "labels.parquet")
    assert read(name="metadata.jsonl") == read(name="labels.parquet") == EXPECTED


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("path,label\na,0.5\nb c,2\nZoë,10\n", {}),
        ("path,label\n/srv/7/a.png,0.5\nhttps://host/x/b%20c.png?v=1,2\nC:\\data\\img\\Zoë.png,10\n", {}),
        ("kind,dir,label\na,img,0.5\nb c,img,2\nZoë,img,10\n", {"path_column": "{dir}/{kind}.png"}),
        ("path,label\nimg/a,0.5\nb,9\nimg/b c,2\nc,\nimg/Zoë,10\n", {"exclude": [9, ""]}),
        ("path,label\nimg/a,0.5\nb,9\nimg/b c,2\nimg/Zoë,10\n", {"ignore": "b.*"}),
        ("filename,10,0.5,2\na,0,1,0\nb c,0,0,1\nZoë,1,0,0\n", {"ranks": [0.5, 2, 10]}),
    ],
)
def test_paths_that_are_not_quite_there_and_rows_to_leave_out(read, text, keys):
    assert read(text, **keys) == EXPECTED


def test_a_missing_file_is_never_replaced_by_its_namesake(read):
    rows = read("path,label\nother/a.png,1\n/srv/1/b.png,2\n/srv/2/b.png,3\nc,4\n")
    assert [path for path, _ in rows] == ["other/a.png", "/srv/1/b.png", "/srv/2/b.png", "c.png"]


def test_spreadsheet(read, tmp_path):
    book = openpyxl.Workbook()
    for row in [["Title"], [], [None, "Path", "Label"], *([None, *row] for row in EXPECTED)]:
        book.active.append(row)
    book.active["XFD1048576"] = " "
    book.save(tmp_path / "labels.xlsx")
    assert read(name="labels.xlsx") == EXPECTED
    book.create_sheet("old").append(["path", "label"])
    book.save(tmp_path / "labels.xlsx")
    with pytest.raises(UserError, match=r"dataset\.sheet"):
        read(name="labels.xlsx")
    assert read(name="labels.xlsx", sheet="Sheet") == EXPECTED


@pytest.mark.parametrize("labels", [(-1, 0, 1), (-2, -1, 2), (6, 8, 9), (10, 50, 99)])
def test_a_scale_with_negative_or_high_grades_is_no_code(read, labels):
    assert [value for _, value in read("path,label\na,{}\nb,{}\nc,{}\n".format(*labels))] == list(labels)


def test_votes_give_their_median_and_keep_their_distribution(tmp_path):
    votes = [(4, 1, 0), (1, 4, 0), (2, 1, 2), (0, 1, 4), ("", "20%", "80%")] * 4
    files_at(tmp_path, paths := [f"{n:02}.png" for n in range(20)])
    columns = dict(zip(["low", "mid", "high"], zip(*votes, strict=True), strict=True))
    target = prepared(**table_at(tmp_path, path=paths, **columns), ranks=list(columns)).target
    assert target.ranks.tolist() == [0, 1, 1, 2, 2] * 4
    assert target.distribution.toarray()[[0, 4]].tolist() == [[0.8, 0.2, 0], [0, 0.2, 0.8]]


def test_none_and_na_are_labels_when_on_the_scale(read):
    rows = read("path,label\na,NONE\nb,na\nc, Very  bad\n", ranks=["None", "NA", "very bad"])
    assert [value for _, value in rows] == [0, 1, 2]


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        ("path,label\na,severe\nb,mild\n", {}, r"dataset.ranks=\[severe,mild\]"),
        ("path,label\na,1\n\nb,\n", {}, "(?s)empty.*row 4"),
        ("path,label\na,1\nb,NaN\nc,2\n", {}, "row 3, b.png: 'NaN'"),
        ("path,label\na,mild\nb,midl\n", {"ranks": ["none", "mild"]}, "row 3, b.png: 'midl'"),
        ("path,label\na,2\nb,2.0\n", {}, "at least two ranks"),
        ("path,label\na,1\nb,2\n", {"ranks": [2, 1]}, "must rise"),
        ("path,label\n" + "".join(f"{n or 'a'},{n / 7}\n" for n in range(1200)), {}, "dataset.step=5"),
        ("path,label\na,0,5\nb,1\n", {}, "row 2, has more than 2 cells"),
        ("path;label\na;1,250\nb;2,500\n", {}, "decimals or thousands"),
        ("path,label\na,1\nb,2\na,3\n", {}, r"a.png: rows \[2, 4\]"),
        ("file,grade\na,1\n", {}, "dataset.path_column=file dataset.label_column=grade"),
        ("path,label,Label\na,1,2\n", {}, "several columns"),
        ("path,label\n,1\n", {}, "row 2, has no path"),
        ("path,label,split\na,1,train\nb,2,\n", {}, "row 3"),
        ('path,label,note\na,1,x\nb,2,"oops\nc,3,y\n', {}, "row 3, opens a quote"),
        ('path,label,note\na,1,"\nb,2,"\nc,3,y\n', {}, "row 2, opens a quote"),
        ("path,label,group\na,1,p1\nb,2,\n", {}, r"no group, such as rows \[3\]"),
        ("a,1,p1\nb,2,p1\n", {"path_column": 0, "label_column": 1, "group_column": 3}, "count from 0"),
        ("a.png\nb.png 1\nc.png 2\n", {"path_column": 0, "label_column": 1}, "(?s)empty.*row 1"),
        ("path;label\na;1.000\nb;750,5\n", {}, "point in 1.000"),
        ("a.png,0,5\nb.png,1,0\n", {"path_column": 0, "label_column": 1}, "decimal comma"),
        ("file,x,y,z\na,1,0,0\nb,0,0,1\n", {"path_column": 0, "label_column": 1}, r"(?s)one-hot.*ranks=\[x,y,z\]"),
        ("file,x,y,z\na,1,1,0\n", {"ranks": ["x", "y", "z"]}, "mark several"),
        ("path,label\na,10 mm\nb,2 cm\nc,none\n", {}, r"ranks=\[none,'2 cm','10 mm'\]"),
        ("path,label\nx,1\ny,2\ny,3\n", {}, "(?s)are missing.*dataset.path_column"),
        ("path,label\na,-1\nb,0\nc,2\n", {}, r"(?s)exclude=\[-1\].*ranks=\[-1,0,2\]"),
        ("path,label\na,99\nb,1\nc,2\n", {}, r"exclude=\[99\]"),
        ("path,label\nx/b.png;x/c.png,1\na,2\n", {}, "2 images in one cell"),
        ("path,label\nimg/a.png img/Zoë.png,1\nb,2\n", {}, "2 images in one cell"),
        ("path,x,y\na,3,4\nb,4,3\n", {"label_column": "{x}+{y}"}, r"ranks=\['3\+4','4\+3'\]"),
        ("path,x,y\na,3,4\nb,4,\n", {"label_column": "{x}+{y}"}, "(?s)empty.*row 3"),
        ("file,x,y,z\na,4,one,0\n", {"ranks": ["x", "y", "z"]}, "other than a count"),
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
