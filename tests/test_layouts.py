"""Datasets as they lie on disk: where their labels, subjects and splits show."""

import io
import os
import shlex

import numpy as np
import pandas as pd
import pytest
from helpers import blotches, files_at, graded_folder, metrics_of, noise_image, prepared, rows_of
from PIL import Image

from coral_lightning import OrdinalDataModule, UserError
from coral_lightning.data.read.readers import read_source
from coral_lightning.data.read.synthetic import draw
from coral_lightning.data.split.copies import copy_pairs, signature
from coral_lightning.settings import DatasetSettings


def test_folder_names_sort_as_numbers(tmp_path):
    data = prepared("folder", str(graded_folder(tmp_path, [10, 9, -1, "2.0", 2], 5)))
    assert data.scale.ranks == (-1, 2, 9, 10)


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
        prepared(root=graded_folder(tmp_path, [str(rank).replace("0.", ".") for rank in ranks], 5)).scale.ranks == ranks
    )


def table_at(root, name="labels.csv", **columns):
    frame = pd.DataFrame(columns)
    frame.to_csv(root / name, index=False)
    return {"name": "table", "file": str(root / name)}


@pytest.mark.parametrize(
    "layout",
    [
        "{label}/patient{subject}/{view}.png",
        "{label}/site{site}/s{subject}/visit{view}/scan.png",
        "{label}/{subject}_{side}.png",
        "{label}/900{subject}{letter}.png",
        "{label}/IMG_{subject}_png.rf.{hash}.jpg",
        "{label}/{label}_leaf {subject} ({view}).png",
        "{label}/{side}_apple{subject}.png",
        "{label}/0{subject}A{view}.png",
        "{label}/{side}/{subject}.png",
    ],
)
def test_subjects_in_paths_stay_together(tmp_path, layout):
    rows = [
        {"subject": 10 + n // 2, "label": n // 2 % 3, "site": n // 2 % 2, "view": n % 2, "hash": f"{n * 7919:x}"}
        | {"side": ["left", "right"][n % 2], "letter": "LR"[n % 2]}
        for n in range(60)
    ]
    subjects = {layout.format(**row): row["subject"] for row in rows}
    data = prepared(root=files_at(tmp_path, subjects))
    by_subject = data.table.groupby(data.table["path"].map(subjects))
    assert by_subject["split"].nunique().max() == 1 and data.table["group"].nunique() == 30
    assert "30 groups" in data.notes[0] and not prepared(root=tmp_path, groups="none").table["group"].any()


@pytest.mark.parametrize(
    "layout",
    ["{label}/IMG_{n:04d}.png", "{label}/camera{odd}/{n}.png", "{label}/{label}_{odd}_{n}.png", "{label}/{third}.png"],
)
def test_what_is_no_subject(tmp_path, layout):
    data = prepared(
        root=files_at(tmp_path, [layout.format(n=n, label=n % 3, odd=n % 2, third=n // 3) for n in range(60)])
    )
    assert not data.table["group"].any() and "Subjects were not checked" in data.notes[0]


@pytest.mark.parametrize("name", ["Patient ID", "plant"])
def test_a_column_that_repeats_is_a_subject_but_a_site_or_the_labels_name_is_not(tmp_path, name):
    numbers = np.arange(90)
    files_at(tmp_path, paths := [f"{n}.png" for n in numbers])
    others = {
        "weight": np.random.default_rng(0).integers(60, size=90),
        "site": numbers // 3 % 10,
        "sex": numbers % 2,
        "stage": [f"s{n // 3 % 9}" for n in numbers],
        "batch": numbers % 15,
    }
    data = prepared(**table_at(tmp_path, path=paths, label=numbers // 3 % 9, **others, **{name: numbers // 3}))
    assert data.table["group"].tolist() == [str(int(path[:-4]) // 3) for path in data.table["path"]]
    assert data.table.groupby("group")["split"].nunique().max() == 1


def test_subjects_above_the_grades_stop_with_a_pattern_that_works(tmp_path):
    files_at(tmp_path, [f"{n // 3}/Stage {n % 3}/{n}.png" for n in range(24)])
    with pytest.raises(UserError, match="look like subjects") as stop:
        OrdinalDataModule(tmp_path, "experiment=smoke")
    data = OrdinalDataModule(tmp_path, "experiment=smoke", *shlex.split(str(stop.value).splitlines()[1])).data
    assert data.scale.ranks == (0, 1, 2) and data.table.groupby("group")["split"].nunique().tolist() == [1] * 8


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
    assert data.scale.ranks == (20, 21, 22) and set(data.split("test")["group"]) == {"unit8", "unit9"}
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
        assert sorted(int(path.split("/")[-1][:-4]) for path in prepared(**keys).split("test")["path"]) == [
            *range(12, 18)
        ]


def test_lists_find_equal_names_in_their_own_splits_folder(tmp_path):
    files_at(tmp_path, [f"{folder}/{n}.jpg" for folder in ("a. Training Set", "b. Testing Set") for n in range(6)])
    lists = [
        table_at(tmp_path, f"{name} Labels.csv", path=range(6), label=[0, 1] * 3)["file"]
        for name in ("Training", "Testing")
    ]
    assert prepared("table", file=lists).split("test")["path"].str.startswith("b.").tolist() == [True] * 6


def test_an_extra_split_folder_can_be_ignored(tmp_path):
    files_at(tmp_path, [f"{split}/{n % 2}/{n}.png" for split in ("train", "test", "auto_test") for n in range(6)])
    with pytest.raises(UserError, match=r"dataset.ignore=\[auto_test\]"):
        prepared(root=tmp_path)
    assert len(prepared(root=tmp_path, ignore=["auto_*"]).table) == 12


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


def test_copies_stay_together_and_clashing_labels_are_listed(tmp_path):
    for n in range(40):
        original = blotches(tmp_path / f"{n % 2}/a{n}.png", n, 96)
        Image.open(original).resize((60, 60), Image.Resampling.LANCZOS).save(tmp_path / f"{n % 2}/b{n}.jpg", quality=70)
    blotches(tmp_path / "1/c0.png", 0, 96)
    data = prepared(root=tmp_path)
    by_picture = data.table.groupby(data.table["path"].str.extract(r"/.(\d+)")[0])
    assert by_picture["split"].nunique().max() == 1 and data.table["together"].nunique() == 40
    assert data.summary()["conflicts"] == [{"0/a0.png": "0", "1/c0.png": "1"}]


def test_copies_are_found_among_thousands_of_look_alikes():
    random = np.random.default_rng(0)
    images = [draw(1 + number % 10, random) for number in range(3500)]
    for image in images[:50]:
        image.resize((96, 96), Image.Resampling.LANCZOS).save(buffer := io.BytesIO(), "JPEG", quality=90)
        images.append(Image.open(buffer))
    pairs = {tuple(sorted(pair)) for pair in copy_pairs(np.array(list(map(signature, images)), np.float16)).tolist()}
    assert len(pairs) >= 48 and pairs <= {(number, 3500 + number) for number in range(50)}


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


@pytest.mark.parametrize("placeholder", ["Unknown", "", "0"])
def test_a_placeholder_id_is_no_subject_and_does_not_hide_the_real_ones(tmp_path, placeholder):
    files_at(tmp_path, paths := [f"{n}.png" for n in range(100)])
    ids = [f"p{n // 2}" if n < 40 else placeholder for n in range(100)]
    data = prepared(**table_at(tmp_path, path=paths, label=np.arange(100) // 2 % 2, patient_id=ids))
    assert "20 groups, and 60 images in none" in data.notes[0] and 17 <= len(data.split("test")) <= 23


def test_subjects_too_few_to_split_stop_the_run(tmp_path):
    with pytest.raises(UserError, match=r"too few or too uneven.*dataset.groups=none"):
        prepared(root=files_at(tmp_path, [f"{n % 2}/patient{n % 3}/{n}.png" for n in range(30)]))
