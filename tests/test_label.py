import codecs
import csv

import httpx
import numpy as np
import pandas as pd
import pytest
from helpers import files_at, graded_folder, metrics_of, rows_of, subject_photos, table_at
from hypothesis import given
from hypothesis import strategies as st
from web_helpers import QUICK_MODEL, serving, wait_for

from coral_lightning import UserError, run_command
from coral_lightning.data.read.readers import read_source
from coral_lightning.ordinal.scale import Scale
from coral_lightning.settings import DatasetSettings, TrainSettings
from coral_lightning.web.labelling.learner import _blind_images
from coral_lightning.web.labelling.opening import _rows_for_learning, open_labelling
from coral_lightning.web.labelling.table import LabelTable
from coral_lightning.web.labelling.work import UNGRADABLE, Change, Labelling

GRADES = ["low", "mid", "high"]
NAMES = ["a.png", "b.png", "=c.png"]


def work_in(folder):
    (folder / "photos").mkdir(exist_ok=True)
    for name in NAMES:
        (folder / "photos" / name).touch()
    work = Labelling(
        folder / "photos",
        NAMES,
        Scale((*GRADES,)),
        LabelTable(folder / "labels.csv", folder / "photos", "label"),
        None,
        "",
    )
    return work, {path: name for name, path in work.paths.items()}


@given(st.lists(st.tuples(st.sampled_from(NAMES), st.sampled_from([None, UNGRADABLE, 0, 1, 2])), max_size=8))
def test_after_any_labels_a_restart_finds_the_same(tmp_path_factory, steps):
    work, ids = work_in(folder := tmp_path_factory.mktemp("work"))
    expected = {}
    for path, rank in steps:
        assert not work.record([Change(ids[path], rank, "blind", expected.get(path))])
        expected[path] = rank
    assert work_in(folder)[0].ranks == work.ranks == {path: rank for path, rank in expected.items() if rank is not None}


def test_an_existing_table_keeps_its_title_its_columns_and_its_other_rows(tmp_path):
    (tmp_path / "labels.csv").write_text(
        "My study\nNote;Filename;Label\n+ve;A.PNG;Mid\n1,5;b.png;\nkept;gone.png;high\n"
    )
    work, ids = work_in(tmp_path)
    assert work.ranks == {"a.png": 1}
    work.record([Change(ids["b.png"], 2, "accepted"), Change(ids["=c.png"], 0, "accepted")])
    assert list(csv.reader((tmp_path / "labels.csv").read_text().splitlines())) == [
        ["My study"],
        ["Note", "Filename", "Label", "split", "labelled_as"],
        ["+ve", "A.PNG", "Mid", "train", ""],
        ["1,5", "b.png", "high", "train", "accepted"],
        ["kept", "gone.png", "high", "train", ""],
        ["", "./=c.png", "low", "train", "accepted"],
    ]
    work.record([Change(ids["a.png"], UNGRADABLE, "blind", 1)])
    assert rows_of(tmp_path / "labels.ungradable.csv")[0]["Note"] == "+ve"


def test_edits_in_the_file_and_labels_from_another_tab_stand(tmp_path):
    work, ids = work_in(tmp_path)
    work.record([Change(ids["a.png"], 0, "blind")])
    (file := tmp_path / "labels.csv").write_text(file.read_text().replace("low", "high"))
    assert work.record([Change(ids["a.png"], 1, "accepted"), Change(ids["b.png"], 1, "accepted")]) == [ids["a.png"]]
    assert [row["label"] for row in rows_of(file)] == ["high", "mid"]
    file.write_text(edited := file.read_text().replace("high", "hihg"))
    for _ in range(2):
        with pytest.raises(UserError, match="'hihg', which is not on the scale"):
            work.record([Change(ids["=c.png"], 1, "blind")])
    assert file.read_text() == edited


def test_doubted_labels_are_corrected_in_the_users_table(tmp_path):
    paths = [str(file.relative_to(tmp_path)) for file in sorted(graded_folder(tmp_path, [0, 1], 2).glob("*/*"))]
    pd.DataFrame({"path": paths, "label": [1, 0, 1, 1], "site": "x"}).to_csv(tmp_path / "labels.csv", index=False)
    pd.DataFrame({"path": paths, "label": [1, 0, 1, 1], "prediction": [0, 0, 1, 1], "p_label": 0.1}).to_csv(
        tmp_path / "suspects.csv", index=False
    )
    arguments = tmp_path / "suspects.csv", tmp_path / "labels.csv", None, TrainSettings(DatasetSettings("folder"))
    with open_labelling(*arguments) as work:
        first = work.next_task()["images"][0]
        assert (first["name"], first["rank"], first["prediction"]) == (paths[0], 1, "0")
        work.record([Change(first["id"], 0, "reviewed", 1)])
        with pytest.raises(UserError, match="Another label command"), open_labelling(*arguments):
            pass
    with open_labelling(*arguments) as work:
        assert work.next_task()["images"][0]["name"] == paths[1]
    assert rows_of(tmp_path / "labels.csv")[0] == {
        "path": paths[0],
        "label": "0",
        "site": "x",
        "labelled_as": "reviewed",
    }


def label_everything(client, truth):
    """Acts as a person who knows every grade. Returns the number of actions, and the images that had a suggestion."""
    actions, suggested = 0, set()
    while (task := client.get("next").json())["mode"] != "done":
        changes = []
        for image in task["images"]:
            rank = truth(image["name"])
            how = "blind" if task["mode"] == "single" else "accepted" if rank == image["suggestion"] else "corrected"
            changes.append({"id": image["id"], "rank": rank, "how": how})
        suggested |= {image["name"] for image in task["images"] if "suggestion" in image}
        actions += sum(change["how"] != "accepted" for change in changes) + (task["mode"] == "sheet")
        assert client.post("labels", json=changes).json() == {"conflicts": []}
        wait_for(lambda: (state := client.get("state").json())["fitted_on"] == state["counts"]["labelled"])
    return actions, suggested


@pytest.mark.slow
def test_a_folder_is_labelled_in_few_actions_and_trained_on_even_after_a_kill(tmp_path, train):
    root = graded_folder(tmp_path / "photos", GRADES, 100)
    (root / "broken.png").write_text("no image")
    with (
        serving(
            "label", f"input={root}", "ranks=[low,mid,high]", f"output={tmp_path / 'labels.csv'}", *QUICK_MODEL
        ) as server,
        httpx.Client(base_url=server.url) as client,
    ):
        wait_for(lambda: not client.get("state").json()["status"])
        actions, suggested = label_everything(client, lambda name: GRADES.index(name.partition("/")[0]))
        score = wait_for(lambda: client.get("state").json()["score"])
        assert client.get("image/..%2Flabels.csv").status_code == 404
        assert client.post("labels", content=iter([b"[" * 600_000] * 2)).status_code == 413
    table = pd.read_csv(tmp_path / "labels.csv")
    tested = table[table["split"] == "test"]
    assert len(table) == 300 and actions < 150 and score["accuracy"] > 0.8
    assert len(tested) == 45 and set(tested["labelled_as"]) == {"blind"}
    assert not suggested & set(tested["path"].str.removeprefix("photos/"))
    assert metrics_of(train("dataset.ranks=[low,mid,high]", data=tmp_path / "labels.csv"))["test"]["n"] == 45


@pytest.mark.slow
def test_a_subject_is_blind_as_a_whole_even_if_labelling_began_before_subjects_were_known(tmp_path):
    root = subject_photos(
        tmp_path / "photos", {f"patient{number // 5}/{number}.png": number // 5 for number in range(200)}
    )
    with (
        serving(
            "label", f"input={root}", "ranks=[0,1]", f"output={tmp_path / 'labels.csv'}", *QUICK_MODEL[:2]
        ) as server,
        httpx.Client(base_url=server.url) as client,
    ):
        label_everything(client, lambda name: int(name[-5]) % 2)
    table = pd.read_csv(tmp_path / "labels.csv")
    splits = table.groupby(table["path"].str.split("/").str[1])["split"]
    assert splits.nunique().max() == 1 and 4 <= np.sum(splits.first() == "test") <= 9


def test_a_second_tab_that_gives_the_same_label_does_not_own_it(tmp_path):
    work, ids = work_in(tmp_path)
    work.record([Change(ids["a.png"], 0, "blind")])
    assert work.record([Change(ids["a.png"], 0, "accepted")]) == [ids["a.png"]]
    assert rows_of(tmp_path / "labels.csv")[0]["labelled_as"] == "blind"


def test_the_test_split_of_an_earlier_sitting_stands(tmp_path):
    (tmp_path / "labels.csv").write_text(before := "path,label,split,labelled_as\nphotos/a.png,low,test,blind\n")
    work, ids = work_in(tmp_path)
    work.record([Change(ids["b.png"], 0, "blind")])
    work.learn(blind={"b.png"})
    assert (tmp_path / "labels.csv").read_text() == f"{before}photos/b.png,low,test,blind\n"


def test_a_prepared_table_from_excel_gets_a_test_split_and_can_be_read_halfway(tmp_path):
    text = "path,label,note\nphotos/a.png,,café\nphotos/b.png,,\nphotos/=c.png,,\n"
    (file := tmp_path / "labels.csv").write_text(text, "cp1252")
    work, ids = work_in(tmp_path)
    work.learn(blind={"b.png"})
    for name in ("a.png", "b.png"):
        work.record([Change(ids[name], 0, "blind")])
    assert read_source(DatasetSettings("table", file=str(file))).table["split"].tolist() == ["train", "test"]
    assert file.read_bytes().startswith(codecs.BOM_UTF8) and "café" in file.read_text("utf-8")


def test_the_tables_own_subjects_and_test_images_decide_what_is_blind(tmp_path):
    paths = [f"{number}.png" for number in range(120)]
    table_at(tmp_path, path=paths, label="", Herd=np.arange(120) // 3, split=["test"] * 3 + ["train"] * 57 + [""] * 60)
    table = LabelTable(tmp_path / "labels.csv", files_at(tmp_path, paths), "label")
    rows = _rows_for_learning(paths, table, DatasetSettings(group_column="herd"))
    blind = _blind_images(rows, pd.factorize(rows["group"])[0], {}, TrainSettings(DatasetSettings())).reshape(40, 3)
    assert blind[0].all() and not blind[1:20].any() and blind[20:].any() and (blind == blind[:, :1]).all()


@pytest.mark.parametrize(
    ("name", "columns", "keys", "message"),
    [
        ("a.png", {"set": ["train", "test"]}, {}, "the column 'set' gives the split"),
        ("a.png", {"herd": ["1", ""]}, {"group_column": "herd"}, r"b\.png has no such cell"),
        ("a\\.png", {}, {}, "rename them"),
    ],
)
def test_label_refuses(tmp_path, name, columns, keys, message):
    table_at(files_at(tmp_path, [name, "b.png"]), path=["a.png", "b.png"], label="", **columns)
    settings = TrainSettings(DatasetSettings("folder", **keys))
    with pytest.raises(UserError, match=message), open_labelling(tmp_path, tmp_path / "labels.csv", GRADES, settings):
        pass


@pytest.mark.slow
def test_a_review_into_a_new_table_keeps_the_subjects_of_the_runs(train, tmp_path):
    files = sorted(graded_folder(tmp_path / "photos", [0, 1], 20).glob("*/*"))
    table = pd.DataFrame({"path": files, "label": [file.parent.name for file in files], "herd": np.arange(40) % 10})
    keys = ["experiment=instant", "backbone=tiny", "dataset.group_column=herd", "dataset.folds=2"]
    for fold in range(2):
        train(*keys, f"dataset.fold={fold}", f"dataset.root={tmp_path}", data=table, name=f"folds/{fold}")
    run_command("report", f"runs={tmp_path / 'folds'}")
    settings = TrainSettings(DatasetSettings("folder"))
    with open_labelling(tmp_path / "folds/report/suspects.csv", tmp_path / "new.csv", None, settings):
        groups = pd.read_csv(tmp_path / "new.csv")["group"]
    assert groups.value_counts().tolist() == [4] * 10
