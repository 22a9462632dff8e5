"""Images that are not whole files: boxes, bytes in Parquet, and arrays. Also tables that come in several parts."""

import io

import numpy as np
import pandas as pd
import pytest
from helpers import blotches, files_at, prepared, rows_of, table_at
from PIL import Image

from coral_lightning import UserError, load, run_command

IMAGES = np.random.default_rng(0).integers(256, size=(40, 16, 16, 3), dtype=np.uint8)
LABELS = np.arange(40) % 3


def png(pixels):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def pixels_of(dataset):
    return dataset.images.crops(np.arange(len(dataset)))


@pytest.mark.parametrize("cell", [png, lambda pixels: {"bytes": png(pixels), "path": None}])
def test_bytes_in_parquet(tmp_path, cell):
    table = pd.DataFrame({"image": list(map(cell, IMAGES)), "label": LABELS, "image_id": range(40)})
    table.to_parquet(tmp_path / "set.parquet", row_group_size=7)
    dataset = prepared("table", file=str(tmp_path / "set.parquet"))
    assert np.array_equal(pixels_of(dataset), IMAGES) and np.array_equal(dataset.target.values, LABELS)


@pytest.mark.parametrize("names", [("{}_images", "{}_labels"), ("x_{}", "y_{}")])
def test_arrays_bring_their_splits_and_are_read_again_when_they_change(tmp_path, names):
    for images in (IMAGES, 255 - IMAGES):
        parts = {"test": slice(0, 10), "train": slice(10, 30), "val": slice(30, 40)}
        arrays = {
            name.format(split): array[part]
            for split, part in parts.items()
            for name, array in zip(names, (images, LABELS[:, None]), strict=True)
        }
        np.savez(tmp_path / "set.npz", **arrays)
        dataset = prepared("table", file=str(tmp_path / "set.npz"))
        assert np.array_equal(pixels_of(dataset), images) and np.array_equal(dataset.target.values, LABELS)
        assert dataset.splits.tolist() == ["test"] * 10 + ["train"] * 20 + ["val"] * 10


def test_arrays_that_do_not_say_what_they_are(tmp_path):
    np.savez(tmp_path / "set.npz", images=IMAGES, masks=IMAGES, labels=LABELS)
    with pytest.raises(UserError, match="one array of images"):
        prepared("table", file=str(tmp_path / "set.npz"))


@pytest.fixture
def boxes(tmp_path):
    rows = [
        (blotches(tmp_path / f"{photo}.png", photo).name, left, 8, left + 16, 24, (photo + left) % 3)
        for photo in range(30)
        for left in (0, 16, 32)
    ]
    return pd.DataFrame(rows, columns=["path", "x0", "y0", "x1", "y1", "label"])


def test_boxes_are_cut_out_and_stay_with_their_photo(tmp_path, boxes):
    dataset = prepared(**table_at(tmp_path, **boxes), box_columns=["x0", "y0", "x1", "y1"])
    assert len(dataset) == 90 and dataset.images.paths[1] == "0.png#box=16,8,32,24"
    assert np.array_equal(pixels_of(dataset)[1], np.asarray(Image.open(tmp_path / "0.png"))[8:24, 16:32])
    assert dataset.table.groupby(dataset.photos)["split"].nunique().max() == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda boxes: boxes.assign(x1=16), "not a width"),
        (lambda boxes: boxes.assign(**boxes[["x0", "y0", "x1", "y1"]] / 48), "shares of the image"),
        (lambda boxes: boxes.assign(y1=200), "outside the image"),
    ],
)
def test_boxes_in_another_form_are_refused(tmp_path, boxes, change, message):
    with pytest.raises(UserError, match=message):
        prepared(**table_at(tmp_path, **change(boxes)), box_columns=["x0", "y0", "x1", "y1"])


@pytest.mark.slow
def test_a_model_of_boxes_predicts_evaluates_and_trains_again_on_its_own_split(train, tmp_path, boxes):
    file = table_at(tmp_path, **boxes)["file"]
    run = train("dataset.box_columns=[x0,y0,x1,y1]", "image_size=16", "embed_images=true", data=file)
    rows, found = rows_of(run / "predictions.csv"), load(run).predict(file).set_index("path")
    assert [found["prediction"][str(tmp_path / row["path"])] for row in rows] == [
        int(row["prediction"]) for row in rows
    ]
    assert found["x1"].tolist() == boxes["x1"].astype(str).tolist()
    assert run_command("evaluate", f"model={run}", "output=scores")["test"]["n"] == len(rows)
    again = train("image_size=16", data=run / "splits.csv", name="again")
    assert rows_of(again / "predictions.csv")[0]["path"] == rows[0]["path"]


def test_a_sheet_for_each_split(tmp_path):
    table = pd.DataFrame({"path": [f"{number:02}.png" for number in range(40)], "label": LABELS})
    with pd.ExcelWriter(files_at(tmp_path, table["path"]) / "labels.xlsx") as book:
        for name, part in {"Training set": table[:24], "notes": table[:2], "Test": table[24:]}.items():
            part.to_excel(book, sheet_name=name, index=False)
    dataset = prepared("table", file=str(tmp_path / "labels.xlsx"), sheet=["training set", "test"])
    assert dataset.rows("test").tolist() == list(range(24, 40))
