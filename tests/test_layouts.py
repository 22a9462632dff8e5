"""Datasets as they lie on disk: where their labels, subjects and splits show."""

import os
import shlex
import shutil

import numpy as np
import pytest
from helpers import files_at, graded_folder, metrics_of, noise_image, paths_in, prepared, rows_of, table_at

from coral_lightning import OrdinalDataModule, UserError
from coral_lightning.data.read.readers import read_source
from coral_lightning.settings import DatasetSettings


def test_folder_names_sort_as_numbers(tmp_path):
    data = prepared("folder", str(graded_folder(tmp_path, [10, 9, -2, "2.0", 2], 5)))
    assert data.target.scale.ranks == (-2, 2, 9, 10)


def test_split_folders_are_kept(tmp_path):
    for seed, side in enumerate(["Training_set", "valid", "Testing"]):
        graded_folder(tmp_path / side, [0, 1], 3, seed)
    table = prepared("folder", str(tmp_path)).table
    sides = {(path.split("/")[0], side) for path, side in zip(table["path"], table["split"], strict=True)}
    assert sides == {("Training_set", "train"), ("valid", "val"), ("Testing", "test")}


@pytest.mark.parametrize(("stray", "message"), [("x.png", "no label's folder"), ("train/1/x.png", "mixes split")])
def test_an_unclear_folder_layout_is_refused(tmp_path, stray, message):
    noise_image(graded_folder(tmp_path, [1, 2], 2) / stray, 0)
    with pytest.raises(UserError, match=message):
        read_source(DatasetSettings("folder", str(tmp_path)))


@pytest.mark.parametrize(
    "ranks", [(0, 0.5, 1), ("1-2", "3-9", "10-19", "60+"), ("(1, 3)", "(5, 9)", "(11, 14)"), ("Stage 2", "stage 10")]
)
def test_numbers_in_folder_names_give_the_order(tmp_path, ranks):
    assert (
        prepared(root=graded_folder(tmp_path, [str(rank).replace("0.", ".") for rank in ranks], 5)).target.scale.ranks
        == ranks
    )


def test_subjects_above_the_grades_stop_with_a_pattern_that_works(tmp_path):
    files_at(tmp_path, [f"{n // 3}/Stage {n % 3}/{n}.png" for n in range(24)])
    with pytest.raises(UserError, match="look like subjects") as stop:
        OrdinalDataModule(tmp_path, "experiment=smoke")
    data = OrdinalDataModule(tmp_path, "experiment=smoke", *shlex.split(str(stop.value).splitlines()[1])).data
    assert data.target.scale.ranks == (0, 1, 2) and data.table.groupby("group")["split"].nunique().tolist() == [1] * 8


@pytest.mark.parametrize(
    "layout", ["batch{a}/{b}/{n}.png", "{c}/{word}/{n}.png", "{b}/{kind}/{a}{n}.png", "3+{b}/{n}.png"]
)
def test_folders_that_may_not_be_the_labels_or_the_images_stop(tmp_path, layout):
    fields = [
        {"a": n % 2, "b": n % 3, "c": n // 3, "word": "xyz"[n % 3], "kind": ["images", "masks"][n % 2]}
        for n in range(18)
    ]
    with pytest.raises(UserError, match=r"dataset\.(pattern|ignore|ranks)="):
        prepared(root=files_at(tmp_path, [layout.format(n=n, **row) for n, row in enumerate(fields)]))


def test_a_pattern_reads_names_and_reports_what_does_not_match(tmp_path):
    files_at(
        tmp_path,
        [*(f"x/{n}_Unit{n // 2}_{20 + n % 3}_{'test' if n > 15 else 'train'}.png" for n in range(20)), "cover.png"],
    )
    data = prepared(root=tmp_path, pattern="*_{group}_{label}_{split}.???")
    assert data.target.scale.ranks == (20, 21, 22) and set(data.groups[data.rows("test")]) == {"unit8", "unit9"}
    assert "cover.png" in data.notes[0]


def test_a_users_split_is_honoured_at_any_level_under_any_name_and_in_separate_lists(tmp_path):
    splits, labels = ["training"] * 12 + ["test"] * 6, [n % 2 for n in range(18)]
    paths = [f"{label}/{split}/{n}.png" for n, (label, split) in enumerate(zip(labels, splits, strict=True))]
    root, flat = files_at(tmp_path / "a", paths), files_at(tmp_path / "b", names := [f"{n}.png" for n in range(18)])
    (flat / "trainLabels.txt").write_text("".join(f"{n}.png {n % 2}\n" for n in range(12)))
    (flat / "test.txt").write_text("".join(f"{n}.png {n % 2}\n" for n in range(12, 18)))
    for keys in (
        {"root": root},
        {"root": files_at(tmp_path / "c", [path.replace("/t", "/seg_t") for path in paths])},
        table_at(flat, "few.csv", path=names, label=labels, train=[split != "test" for split in splits]),
        table_at(root, path=paths, label=labels),
        table_at(flat, path=names, label=labels, part=splits),
        table_at(flat, "flag.csv", path=names, label=labels, is_test=[split == "test" for split in splits]),
        {"name": "table", "file": [str(flat / "trainLabels.txt"), str(flat / "test.txt")]},
    ):
        assert sorted(int(path.split("/")[-1][:-4]) for path in paths_in(prepared(**keys), "test")) == [*range(12, 18)]


def test_lists_find_equal_names_in_their_own_splits_folder(tmp_path):
    files_at(tmp_path, [f"{folder}/{n}.jpg" for folder in ("a. Training Set", "b. Testing Set") for n in range(6)])
    lists = [
        table_at(tmp_path, f"{name} Labels.csv", path=range(6), label=[0, 1] * 3)["file"]
        for name in ("Training", "Testing")
    ]
    assert [path[:2] for path in paths_in(prepared("table", file=lists), "test")] == ["b."] * 6


def test_an_extra_split_folder_can_be_ignored(tmp_path):
    files_at(tmp_path, [f"{split}/{n % 2}/{n}.png" for split in ("train", "test", "auto_test") for n in range(6)])
    with pytest.raises(UserError, match=r"dataset.ignore=\[auto_test\]"):
        prepared(root=tmp_path)
    assert len(prepared(root=tmp_path, ignore=["auto_*"]).table) == 12


@pytest.mark.slow
def test_a_continuous_score_is_judged_unrounded(train, cli, tmp_path):
    scores = np.random.default_rng(0).uniform(1, 5, 60).round(3)
    files_at(tmp_path, paths := [f"{n}.png" for n in range(60)])
    file = table_at(tmp_path, path=paths, label=scores)["file"]
    run = train("dataset.step=0.5", "trainer.max_steps=1", data=file)
    rows, test = rows_of(run / "predictions.csv"), metrics_of(run)["test"]
    assert test["ranks"] == [1 + 0.5 * step for step in range(9)]
    assert test["mae"] == pytest.approx(
        np.mean([abs(float(row["prediction"]) - scores[int(row["path"][:-4])]) for row in rows])
    )
    assert not cli("evaluate", f"model={run}", "output=again").error
    assert metrics_of(tmp_path / "again")["test"]["mae"] == test["mae"]


@pytest.mark.slow
def test_any_file_name_survives_a_run_and_its_resume(train, cli, tmp_path):
    root = graded_folder(tmp_path / "photos", [0, 1])
    for seed, name in enumerate(["a\rb", "c\nd", '=e,"f"', os.fsdecode(b"\xe9")]):
        noise_image(root / f"0/{name}.png", seed)
    run = train("trainer.max_steps=1", data=root)
    assert {"0/a\rb.png", "0/c\nd.png"} < {row["path"] for row in rows_of(run / "splits.csv")}
    (run / "metrics.json").unlink()
    assert (
        not cli("train", f"resume={run}").error
        and not cli("predict", f"model={run}", f"input={root}", "output=p.csv").error
    )


def test_a_regular_expression_reads_names_that_no_pattern_can(train, tmp_path):
    files_at(tmp_path / "photos", [f"{n // 2:03}{n % 3}{'LR'[n % 2]}.png" for n in range(60)])
    run = train(r"dataset.regex=(?P<group>\d{3})(?<label>[0-2])[LR]\.", "trainer.max_steps=1", data="photos")
    rows = rows_of(run / "splits.csv")
    assert len(rows) == 60 and all(row["group"] + row["label"] == row["path"][:4] for row in rows)
    for regex, message in [
        ("(", "not a regular expression"),
        (r"(?P<grade>\d)", "must name"),
        ("(?P<label>x)", "none"),
    ]:
        with pytest.raises(UserError, match=message):
            prepared(root=tmp_path / "photos", regex=regex)


def test_resplit_sets_aside_a_split_in_folders_in_a_column_or_in_lists(tmp_path):
    paths = [f"{'test' if n < 30 else 'train'}/{n % 2}/{n}.png" for n in range(60)]
    root, labels = files_at(tmp_path, paths), [n % 2 for n in range(60)]
    halves = {"a.csv": slice(30), "b.csv": slice(30, 60)}
    lists = [table_at(root, name, path=paths[part], label=labels[part])["file"] for name, part in halves.items()]
    column = table_at(root, path=paths, label=labels, split=["test", "train", "?"] * 20)
    drawn = [
        paths_in(prepared(**keys, resplit=True), "test") for keys in ({"root": root}, column, column | {"file": lists})
    ]
    assert len(drawn[0]) == 12 and drawn[0] == drawn[1] == drawn[2]
    assert len(paths_in(prepared(root=root), "test")) == 30


def test_each_of_several_tables_may_name_files_anywhere_below_its_own_folder(tmp_path):
    files_at(tmp_path, [f"{split}/images/{n}.png" for split in ("train", "test") for n in range(8)])
    names = [f"{n}.png" for n in range(8)]
    files = [table_at(tmp_path / split, path=names, label=[0, 1] * 4)["file"] for split in ("train", "test")]
    assert paths_in(prepared("table", file=files), "test") == [f"test/images/{name}" for name in names]


@pytest.mark.parametrize("name", ["folder", "utkface"])
def test_an_archive_as_the_root_is_told_to_be_unpacked(tmp_path, name):
    archive = shutil.make_archive(tmp_path / "photos", "zip", files_at(tmp_path / "photos", ["0/a.png"]))
    with pytest.raises(UserError, match="Unpack it"):
        prepared(name, archive)
