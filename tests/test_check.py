import pytest
from helpers import rows_of, subject_photos

KEYS = ["dataset=folder", "dataset.root=photos", "experiment=smoke"]


@pytest.fixture
def photos(tmp_path):
    return subject_photos(tmp_path / "photos", {f"{n // 4 % 3}/<b>{n // 4}_{n % 4}.png": n // 4 for n in range(96)})


@pytest.mark.slow
def test_check_splits_as_train_does_and_shows_why(cli, photos, tmp_path):
    outcome = cli("check", *KEYS, "output=checked")
    page = (tmp_path / "checked/report.html").read_text()
    assert not outcome.error and "24 groups. The images show it" in outcome.out and "The images show it" in page
    assert sorted(file.name for file in tmp_path.glob("checked/*")) == ["report.html", "splits.csv"]
    assert "data:image" not in page and not (tmp_path / "outputs").exists()
    assert not cli("train", *KEYS, "trainer.max_steps=1", "hydra.run.dir=run").error
    assert rows_of(tmp_path / "checked/splits.csv") == rows_of(tmp_path / "run/splits.csv")

    assert not cli("check", *KEYS, "output=checked", "embed_images=true").error
    page = (tmp_path / "checked/report.html").read_text()
    assert page.count("data:image/jpeg") == 5 * 4 and "/<b>" not in page
    assert "would be lost" in cli("check", *KEYS, "output=run").error


def test_check_stops_where_train_would_and_still_reports(cli, photos, tmp_path):
    (photos / "0/cut.png").write_text("no image")
    assert "skip_bad=true" in cli("check", *KEYS, "output=checked").error
    assert "0/cut.png" in (tmp_path / "checked/report.html").read_text()
    assert len(rows_of(tmp_path / "checked/splits.csv")) == 96
    skipping = cli("check", *KEYS, "output=checked", "dataset.skip_bad=true")
    assert not skipping.error and "(see report.html)" in skipping.out

    assert "not on the scale" in cli("check", *KEYS, "output=checked", "dataset.ranks=[0,1]").error
    assert "train would stop" in (tmp_path / "checked/report.html").read_text()
    assert not (tmp_path / "checked/splits.csv").exists()
