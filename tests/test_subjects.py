"""Subjects and copies: finding them, saying how they are known, and keeping their ids private."""

import hashlib
import io
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import blotches, files_at, metrics_of, prepared, rows_of, subject_photos, table_at
from PIL import Image

from benchmarks.subjects import trials
from coral_lightning import UserError
from coral_lightning.data.findings import summarise
from coral_lightning.data.read.synthetic import draw
from coral_lightning.data.split.copies import copy_pairs, find_copies, signature

TURNS = [Image.Transpose.FLIP_LEFT_RIGHT, Image.Transpose.ROTATE_90, Image.Transpose.TRANSVERSE]


@pytest.mark.slow
def test_over_many_naming_schemes_no_subject_is_missed_and_none_is_invented():
    found, invented = (list(trials(has_subjects, 48, 4, 0.4, seed=7)) for has_subjects in (True, False))
    assert len(found) > 35 and [outcome.scheme for outcome in found if outcome.parted or not outcome.is_claimed] == []
    assert len(invented) > 20 and [outcome.scheme for outcome in invented if outcome.is_claimed] == []


def test_the_pixels_find_the_subject_and_the_note_gives_the_evidence(tmp_path):
    subjects = {f"{n // 8 % 3}/{n % 8:03}_{2000 + n // 8}.png": n // 8 for n in range(168)}
    data = prepared(root=subject_photos(tmp_path, subjects))
    assert data.groups.tolist() == [path[-8:-4] for path in data.images.paths]
    assert data.table.groupby("group")["split"].nunique().max() == 1
    assert "21 groups. The images show it" in data.notes[0] and summarise(data)["leaks"]["test"]["same_group"] == 0
    assert not prepared(root=tmp_path, groups="none").groups.any()


@pytest.mark.parametrize("layout", ["{label}/{subject}_{side}.png", "{label}/IMG_{subject}_png.rf.{hash}.jpg"])
def test_tiny_groups_that_the_pixels_do_not_show_are_a_precaution_and_never_a_leak(tmp_path, layout):
    fields = [{"subject": n // 2, "label": n // 2 % 3, "side": "LR"[n % 2], "hash": f"{n * 7919:x}"} for n in range(60)]
    data = prepared(root=files_at(tmp_path, [layout.format(**row) for row in fields]))
    assert data.table.groupby("group")["split"].nunique().tolist() == [1] * 30 and "only a precaution" in data.notes[0]
    assert summarise(data)["leaks"]["test"]["same_group"] is None


@pytest.mark.parametrize(
    "layout",
    ["{label}/IMG_{n:04d}.png", "{label}/camera{odd}/{n}.png", "{label}/{label}_{odd}_{n}.png", "{label}/{third}.png"],
)
def test_what_is_no_subject(tmp_path, layout):
    paths = [layout.format(n=n, label=n % 3, odd=n % 2, third=n // 3) for n in range(60)]
    data = prepared(root=files_at(tmp_path, paths))
    assert not data.groups.any() and "Subjects were not checked" in data.notes[0]
    assert summarise(data)["leaks"]["test"]["same_group"] is None


def test_a_running_number_is_no_subject_though_neighbours_look_alike(tmp_path):
    data = prepared(root=subject_photos(tmp_path, {f"{n % 2}/cell{n:04}.png": n // 13 for n in range(200)}))
    assert data.subjects.basis == "not checked"


@pytest.mark.parametrize("placeholder", ["Unknown", "", "0"])
def test_a_placeholder_id_is_no_subject_and_does_not_hide_the_real_ones(tmp_path, placeholder):
    files_at(tmp_path, paths := [f"{n}.png" for n in range(100)])
    ids = [f"p{n // 2}" if n < 40 else placeholder for n in range(100)]
    data = prepared(**table_at(tmp_path, path=paths, label=np.arange(100) // 2 % 2, patient_id=ids))
    assert "20 groups, and 60 images in none. Its name says" in data.notes[0] and 17 <= len(data.rows("test")) <= 23


def test_a_guess_that_cripples_the_split_stops_but_the_same_key_from_the_user_is_kept(tmp_path):
    subjects = {
        f"{int(n < 20)}/{n // 20 if n < 20 else 1 + n // 8}_{n}.png": n // 20 if n < 20 else 1 + n // 8
        for n in range(140)
    }
    with pytest.raises(UserError, match=r"(?s)No test image has these ranks: 1.*dataset.regex.*dataset.groups=none"):
        prepared(root=subject_photos(tmp_path, subjects))
    assert prepared(root=tmp_path, pattern="{group}_*").notes[-1] == "No test image has these ranks: 1."
    assert prepared(root=tmp_path, groups="none").counts("test").all()


def test_too_few_subjects_stop_the_run(tmp_path):
    with pytest.raises(UserError, match=r"(?s)too few or too uneven.*dataset.groups=none"):
        prepared(root=files_at(tmp_path, [f"{n % 2}/patient{n % 3}/{n}.png" for n in range(30)]))
    with pytest.raises(UserError, match="too few distinct"):
        prepared(root=tmp_path, pattern="patient{group}/*", ignore="patient2")


def test_a_users_split_that_leaks_is_kept_and_its_clean_images_are_scored_apart(train, cli, tmp_path):
    subjects = {
        f"{'train' if v else 'test'}/{p % 3}/{3100 + p}-{v}.png": p for p in range(30) for v in range(p // 20, 4)
    }
    subjects |= {f"test/{p % 3}/{3100 + p}-0.png": p for p in range(30, 42)}
    run = train("trainer.max_steps=1", data=subject_photos(tmp_path / "photos", subjects))
    metrics, table = metrics_of(run), pd.read_csv(run / "splits.csv")
    clean = [abs(float(row["deviation"])) for row in rows_of(run / "predictions.csv") if subjects[row["path"]] >= 30]
    assert metrics["data"]["leaks"]["test"]["same_group"] == 20 and metrics["test"]["n"] == 32
    assert metrics["test"]["unseen"]["n"] == 12 and metrics["test"]["unseen"]["mae"] == pytest.approx(np.mean(clean))
    assert table[table["split"] != "test"].groupby("group")["split"].nunique().max() == 1
    assert "12 test images that do not leak" in (run / "report.html").read_text()


def test_copies_stay_together_and_clashing_labels_are_listed(tmp_path):
    for n in range(40):
        original = Image.open(blotches(tmp_path / f"{n % 2}/a{n}.png", n, 96))
        original.resize((60, 60), Image.Resampling.LANCZOS).save(tmp_path / f"{n % 2}/b{n}.jpg", quality=70)
        original.transpose(TURNS[n % 3]).save(tmp_path / f"{n % 2}/c{n}.jpg")
    blotches(tmp_path / "1/d0.png", 0, 96)
    data = prepared(root=tmp_path, groups="none")
    by_picture = data.table.groupby(data.table["path"].str.extract(r"/.(\d+)")[0])
    assert by_picture["split"].nunique().max() == 1 and len(set(data.groups)) == 40
    assert summarise(data)["conflicts"] == [{"0/a0.png": "0", "1/d0.png": "1"}]


def saved_again(image, side):
    image.resize((side, side), Image.Resampling.LANCZOS).save(buffer := io.BytesIO(), "JPEG", quality=90)
    return Image.open(buffer)


def test_copies_are_found_among_thousands_of_look_alikes():
    random = np.random.default_rng(0)
    images = [draw(1 + number % 10, random) for number in range(3500)]
    images += [saved_again(image.transpose(TURNS[number % 3]), 96) for number, image in enumerate(images[:50])]
    pairs = {tuple(sorted(pair)) for pair in copy_pairs(np.array(list(map(signature, images)), np.float16)).tolist()}
    assert len(pairs) >= 47 and pairs <= {(number, 3500 + number) for number in range(50)}


def test_any_number_of_copies_are_one_picture_unless_they_make_up_a_rank(tmp_path):
    originals = [Image.open(blotches(tmp_path / f"{n}.png", n, 64)) for n in range(12)]
    signatures = np.array([signature(saved_again(image, 50 + side)) for image in originals for side in range(40)])
    truth = np.arange(12).repeat(40)
    assert np.array_equal(find_copies(np.arange(480), signatures, truth % 2), truth)
    assert len(set(find_copies(np.arange(480), signatures, truth))) == 480  # as from a fixed camera and a dial


@pytest.fixture
def patients(tmp_path):
    def frame(numbers, view):
        paths = [f"scan{view}{7 * number % 100}.png" for number in numbers]
        for number, path in zip(numbers, paths, strict=True):
            blotches(tmp_path / path, [number, ord(view)])
        return pd.DataFrame(
            {"path": paths, "label": [n % 2 for n in numbers], "patient": [100_200 + n for n in numbers]}
        )

    pd.concat([frame(range(30), view) for view in "abc"]).to_csv(tmp_path / "first.csv", index=False)
    frame(range(60), "d").to_csv(tmp_path / "later.csv", index=False)


def test_no_file_of_a_run_gives_away_a_patient_or_a_path_and_init_still_knows_the_patients(train, tmp_path, patients):
    run = train("trainer.max_steps=1", data="first.csv")
    guesses = [hashlib.sha1(b"%d" % number).digest()[:8] for number in range(100_200, 100_230)]
    guesses += [b"%d" % number for number in range(100_200, 100_230)]
    for name in ("best.ckpt", "last.ckpt", "splits.csv"):
        content = (run / name).read_bytes()
        assert not any(guess in content for guess in guesses) and str(tmp_path).encode() not in content
    assert "patient" not in rows_of(run / "predictions.csv")[0] and not metrics_of(run)["test"]["by"]
    assert len({row["group"] for row in rows_of(run / "splits.csv")}) == 30

    learned = {row["group"] for row in rows_of(run / "splits.csv") if row["split"] != "test"}
    later = train(
        "trainer.max_steps=1", f"init={shutil.copy(run / 'best.ckpt', 'shared.ckpt')}", data="later.csv", name="b"
    )
    splits = {row["group"]: row["split"] for row in rows_of(later / "splits.csv")}
    assert {splits[group] for group in learned} == {"train", "val"}


@pytest.mark.slow
def test_another_user_can_evaluate_a_shared_checkpoint_but_cannot_match_its_patients(
    train, cli, tmp_path, patients, monkeypatch
):
    run = train("trainer.max_steps=1", data="first.csv")
    shutil.copy(run / "best.ckpt", "shared.ckpt")
    assert not cli("evaluate", "model=shared.ckpt", "output=mine").error
    monkeypatch.setenv("CORAL_STATE_DIR", str(tmp_path / "someone else"))
    assert "dataset.file=FILE" in cli("evaluate", "model=shared.ckpt", "output=theirs").error
    assert not cli("evaluate", "model=shared.ckpt", "dataset.file=first.csv", "output=theirs").error
    assert not cli("evaluate", f"model={run}", "output=from-the-run").error
    assert len({(tmp_path / name / "predictions.csv").read_text() for name in ("mine", "theirs", "from-the-run")}) == 1
    later = train("trainer.max_steps=1", "init=shared.ckpt", data="later.csv", name="b")
    assert any("another user's secret" in note for note in metrics_of(later)["data"]["notes"])
    digests = (
        torch.load(folder / "best.ckpt")["provenance"]["test_paths"]
        for folder in (run, train(data="first.csv", name="c"))
    )
    assert not torch.isin(*digests).any()
