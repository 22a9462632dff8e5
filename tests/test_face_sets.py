import unicodedata

import pytest
from helpers import SHARED, config_of, metrics_of, model_of, needs_shared, noise_image, prepared, rows_of

from coral_lightning import UserError
from coral_lightning.data.read import face_sets
from coral_lightning.data.read.readers import read_source
from coral_lightning.reporting.published import published_result
from coral_lightning.settings import DatasetSettings

NAMES = {
    "morph2": lambda person, age, n: f"Album2/{person:06d}_{n:02d}{'MF'[person % 2]}{age}.JPG",
    "afad": lambda person, age, n: f"AFAD-Full/{age}/{111 + person % 2}/{person}-{n}.jpg",
    "cacd": lambda person, age, n: f"CACD2000/{age}_Zoë_O'Neil_Jr._{person}_{n:04d}.jpg",
    "utkface": lambda person, age, n: f"UTKFace/{age}_{person % 2}_2_2017{person}{n}.jpg.chip.jpg",
}


def face_folder(root, dataset):
    for person in range(1, 21):
        for number, age in enumerate([25, 30, 77]):
            noise_image(root / NAMES[dataset](person, age, number), 10 * person + number)
    return root


@pytest.mark.parametrize("dataset", NAMES)
def test_each_set_trains_from_its_default_folder_in_true_years(train, tmp_path, dataset):
    face_folder(tmp_path / "data" / dataset, dataset)
    run = train(f"dataset={dataset}", "trainer.max_epochs=1", "dataset.faces=false")
    rows = rows_of(run / "splits.csv")
    assert len(rows) == 60 and {row["label"] for row in rows} == {"25", "30", "77"}
    if dataset != "utkface":
        assert len({row["group"] for row in rows}) == len({(row["group"], row["split"]) for row in rows}) == 20


@pytest.mark.parametrize("dataset", NAMES)
def test_a_missing_set_says_where_to_get_it_and_put_it(cli, tmp_path, dataset):
    error = cli("train", f"dataset={dataset}").error
    assert "Get them from" in error and str(tmp_path / "data" / dataset) in error


def test_the_papers_recipe(train, tmp_path):
    face_folder(tmp_path / "data/morph2", "morph2")
    overrides = ["dataset=morph2", "backbone=tiny", "image_size=120", "trainer.max_epochs=1", "dataset.val_share=0"]
    run = train("experiment=paper", *overrides, "dataset.faces=false")
    model = model_of(run)
    assert model.spec.scale.ranks == tuple(range(16, 71)) and len(rows_of(run / "splits.csv")) == 40
    assert (model.spec.preprocessing.stored, model.spec.preprocessing.size) == ((128, 128), (120, 120))
    assert [round(share * side) for share, side in zip(model.spec.preprocessing.window, (200, 240), strict=True)] == [
        140
    ] * 2
    # One step of Adam from zero moves a free bias by the rate.
    assert model.network.head.biases.abs().max().item() == pytest.approx(5e-4, rel=1e-3)
    assert model.network.mean.max() == 0 and config_of(run)["optimizer"]["epochs"] == 200
    assert metrics_of(run)["val"] == {"n": 0} and metrics_of(run)["test"]["coverage"] is None


def test_odd_utkface_names(tmp_path):
    for name in [
        "24_0_1_2017 .jpg.chip.jpg",
        "39_1_2017.jpg.chip.jpg",
        "55_1_0_2017jpg.chip.jpg",
        "116_1__2.jpg",
        "x.jpg",
    ]:
        noise_image(tmp_path / name, 0)
    source = read_source(DatasetSettings("utkface", str(tmp_path)))
    assert dict(zip(source.table["label"], source.table["by:sex"], strict=True)) == {
        "24": "male",
        "39": "unknown",
        "55": "female",
        "116": "unknown",
    }
    assert "x.jpg" in source.notes[0]


def test_listed_files_that_are_absent_are_reported_together(tmp_path):
    noise_image(tmp_path / "21_0_0_1.jpg", 0)
    (tmp_path / "utk_train.csv").write_text(",file,age\n0,21_0_0_1.jpg,0\n1,22_0_0_2.jpg,1\n")
    (tmp_path / "utk_test.csv").write_text(",file,age\n2,23_0_0_3.jpg,2\n")
    with pytest.raises(UserError, match=r"(?s)2 of 3.*22_0_0_2.jpg: missing.*23_0_0_3.jpg: missing"):
        prepared("utkface", tmp_path, splits=str(tmp_path))


@needs_shared
@pytest.mark.parametrize(
    ("dataset", "column", "first_age", "leak"),
    [("morph2", "", 16, 0.942), ("cacd", "file", 14, 1), ("utkface", "file", 21, 0), ("afad", "path", 15, 0)],
)
def test_the_papers_split_files_load_unchanged(tmp_path, monkeypatch, dataset, column, first_age, leak):
    splits = SHARED / "splits" / dataset
    listed = [row for file in splits.iterdir() for row in rows_of(file)]
    ages = {
        "sub/" + unicodedata.normalize("NFD", row[column][:-3] + "JPG"): int(row["age"]) + first_age for row in listed
    }
    monkeypatch.setattr(face_sets, "walk_images", lambda root: ages)
    table = read_source(DatasetSettings(dataset, str(tmp_path), str(splits))).table
    assert dict(zip(table["path"], table["label"].astype(int), strict=True)) == ages
    tested, trained = (table["group"][table["split"] == split] for split in ("test", "train"))
    assert (tested.isin(trained) & (tested != "")).mean() == pytest.approx(leak, abs=5e-4)
    rows = [
        {"path": path, "split": side}
        for path, side in zip(table["path"].tolist(), table["split"].tolist(), strict=True)
    ]
    assert published_result(dataset, "coral", rows)[0]
    assert published_result(dataset, "coral", [*rows, {"path": "x.jpg", "split": "test"}]) == (None, None)
