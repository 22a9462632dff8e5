import tarfile
from importlib.util import find_spec
from itertools import islice

import numpy as np
import pytest
from helpers import SHARED, needs_shared, rows_of
from PIL import Image

from benchmarks.whole_photos import paste_on_canvas
from coral_lightning import UserError, load
from coral_lightning.faces.detector import FaceDetector
from coral_lightning.faces.geometry import NOSE_TIP, Similarity, eye_line

POINTS = [
    [0.22, 0.3],
    [0.38, 0.31],
    [0.6, 0.31],
    [0.76, 0.3],
    [0.49, 0.29],
    [0.49, 0.52],
    [0.49, 0.59],
    [0.31, 0.69],
    [0.67, 0.69],
]
FRAMING = f"{{size:[200,200],points:{POINTS}}}"


@pytest.fixture(scope="module")
def detector():
    if not find_spec("dlib"):
        pytest.skip("needs the faces extra")
    try:
        return FaceDetector()
    except UserError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def faces(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faces")
    with tarfile.open(SHARED / "utkface-1.tar.gz") as archive:
        for number, member in enumerate(islice(filter(tarfile.TarInfo.isfile, archive), 0, 600, 100)):
            (folder / f"{number}.jpg").write_bytes(archive.extractfile(member).read())
    return folder


@pytest.mark.parametrize("scale", [2j, 0.3 + 0.1j])
def test_a_warp_moves_pixels_where_it_moves_points(scale):
    image = Image.new("L", (200, 200))
    image.paste(255, (110, 50, 130, 70))
    points = np.array([120 + 60j, 0, 5j])
    view = Similarity.fit(points, scale * (points - points[0]) + 40 + 50j)
    rows, columns = np.nonzero(np.asarray(view.warp(image, (100, 100))) > 127)
    assert (columns.mean() + 0.5, rows.mean() + 0.5) == pytest.approx((40, 50), abs=0.5)


def test_a_model_with_no_recorded_framing_refuses_to_guess(trained):
    with pytest.raises(UserError, match="faces_like"):
        load(trained).predict([], faces=True)


@needs_shared
def test_faces_in_whole_photos_are_framed_like_the_training_images(trained, detector, faces):
    framer, random = load(trained).framer(like=str(faces)), np.random.default_rng(0)
    differences = []
    for file in sorted(faces.iterdir()):
        ((framed, _),) = framer.frame(paste_on_canvas(Image.open(file), random))
        differences.append(np.abs(np.asarray(framed, float) - np.asarray(Image.open(file)))[30:170, 30:170].mean())
    assert np.median(differences) < 12


@needs_shared
def test_align_and_predict_account_for_every_photo(cli, trained, detector, faces, tmp_path):
    photos = tmp_path / "photos"
    photos.mkdir()
    paste_on_canvas(Image.open(faces / "0.jpg"), np.random.default_rng(1)).save(photos / "one.jpg")
    canvas = Image.new("RGB", (520, 300), "grey")
    canvas.save(photos / "none.png")
    for number in (0, 1):
        canvas.paste(Image.open(faces / f"{number}.jpg"), (30 + 250 * number, 50))
    canvas.save(photos / "two.png")

    assert not cli("align", "input=photos", "output=aligned").error
    statuses = {row["path"]: row["status"] for row in rows_of(tmp_path / "aligned/alignment.csv")}
    assert statuses == {"none.png": "no face", "one.jpg": "aligned", "two.png": "several faces: 2"}
    aligned = Image.open(tmp_path / "aligned/one.jpg")
    (points,) = detector.find(aligned)
    assert aligned.size == (200, 240) and abs(points[NOSE_TIP] - (100 + 120j)) < 4
    assert abs(np.angle(eye_line(points), deg=True)) < 3
    assert not cli("align", "input=photos", "output=aligned").error
    aligned.rotate(5).save(tmp_path / "aligned/one.jpg")
    assert "overwrite=true" in cli("align", "input=photos", "output=aligned").error

    outcome = cli("predict", f"model={trained}", "input=photos", f"faces_like={faces}", "output=out.csv")
    rows = [(row["face"], row["error"]) for row in rows_of(tmp_path / "out.csv")]
    assert outcome.error and rows == [("", "no face found"), ("1", ""), ("1", ""), ("2", "")]


@needs_shared
def test_evaluate_frames_the_faces_in_whole_photos_as_predict_does(cli, train, detector, faces, tmp_path):
    run, random = (
        train("dataset.faces=true", f"dataset.framing={FRAMING}", "trainer.max_steps=9"),
        np.random.default_rng(0),
    )
    for number, file in enumerate(sorted(faces.iterdir())[:3]):
        (tmp_path / f"photos/{1 + number}").mkdir(parents=True)
        paste_on_canvas(Image.open(file), random).save(tmp_path / f"photos/{1 + number}/a.jpg")
    Image.new("RGB", (200, 200)).save(tmp_path / "photos/1/empty.png")
    keys = [f"model={run}", "dataset=folder", "dataset.root=photos", "dataset.faces=true", "output=scores"]
    assert "1/empty.png: 0 faces" in cli("evaluate", *keys).error
    assert not cli("evaluate", *keys, "dataset.skip_bad=true").error
    expected = load(run).predict("photos/*/a.jpg", faces=True, probabilities=True)["p_above_5"]
    assert [float(row["p_above_5"]) for row in rows_of(tmp_path / "scores/predictions.csv")] == pytest.approx(
        expected, abs=1e-6
    )
