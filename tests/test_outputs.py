import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from helpers import metrics_of, noise_image, synthetic_root
from PIL import Image

from coral_lightning import UserError
from coral_lightning.runs.directory import RunDirectory
from coral_lightning.system import outputs
from coral_lightning.system.files import remove_partials, write_text
from coral_lightning.system.outputs import OutputGuard


@pytest.fixture(autouse=True)
def record(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("state")
    monkeypatch.setenv("CORAL_STATE_DIR", str(folder))
    return folder / "outputs.sqlite"


def write(file, text="ours", overwrite=False):
    with OutputGuard("predict", [file], [], overwrite).writing(file) as partial:
        write_text(partial, text)


def correct_a_grade(file):
    """The header and the size stay as they were."""
    header, row, *rest = file.read_text().splitlines(keepends=True)
    path, grades = row.split(",", 1)
    file.write_text("".join([header, f"{path},{'8' if grades[0] == '7' else '7'}{grades[1:]}", *rest]))
    return file.read_text()


def test_a_run_directory_is_never_overwritten(cli, trained, tmp_path):
    before = {file: file.stat().st_mtime_ns for file in trained.glob("[!.]*")}
    assert "already holds a run" in cli("train", "experiment=smoke", f"hydra.run.dir={trained}").error
    assert "would be lost" in cli("evaluate", f"model={trained}", f"output={trained}").error
    assert "would be lost" in cli("report", f"runs={trained}", f"output={trained}").error
    image = synthetic_root(trained) / "1/000000.png"
    assert "would be lost" in cli("predict", f"model={trained}", f"input={image}", f"output={trained}/splits.csv").error
    assert before == {file: file.stat().st_mtime_ns for file in trained.glob("[!.]*")}
    with RunDirectory(tmp_path / "busy").locked():
        assert "Another run" in cli("train", "experiment=smoke", "hydra.run.dir=busy").error


@pytest.mark.slow
def test_commands_replace_only_their_own_output_and_never_an_input(cli, trained, tmp_path):
    noise_image(tmp_path / "a.png", 0)
    mine, predict = tmp_path / "grades.csv", ["predict", f"model={trained}", "output=grades.csv"]
    for text in ("path,label\na.png,1\n", "path,prediction,lower,upper,error,my grade\na.png,1,1,1,,2\n"):
        mine.write_text(text)
        assert "overwrite=true" in cli(*predict, "input=a.png").error
        assert "is an input" in cli(*predict, "input=grades.csv", "overwrite=true").error
        assert mine.read_text() == text
    assert not cli(*predict, "input=a.png", "overwrite=true", "probabilities=true").error
    assert not cli(*predict, "input=a.png").error

    (tmp_path / "labels.csv").write_text("path,label\na.png,1\n")
    evaluate = ["evaluate", f"model={trained}", "dataset=table", "dataset.root=.", "output=out"]
    assert not any(cli(*evaluate, "dataset.file=labels.csv").error for _ in range(2))
    assert "is an input" in cli(*evaluate, "dataset.file=out/predictions.csv", "overwrite=true").error
    assert "overwrite=true" in cli("report", f"runs={trained}", "output=out").error
    assert not any(cli("report", f"runs={trained}", "output=page").error for _ in range(2))
    assert "overwrite=true" in cli("evaluate", f"model={trained}", "output=page").error
    (tmp_path / "m.onnx").write_text("another program's")
    assert "overwrite=true" in cli("export", f"model={trained}", "output=m.onnx").error


def test_overwrite_replaces_a_run_but_not_the_model_that_it_starts_from(cli, train):
    run = train("trainer.max_steps=1")
    keys = ["train", "experiment=smoke", "trainer.max_steps=2", f"hydra.run.dir={run}", "overwrite=true"]
    assert "is an input" in cli(*keys, f"init={run}").error
    assert not cli(*keys).error and metrics_of(run)["training"]["steps"] == 2


@pytest.mark.parametrize(("name", "file"), [("predict", "out/grades.csv"), ("evaluate", "out/predictions.csv")])
def test_a_corrected_grade_is_never_overwritten(cli, trained, tmp_path, name, file):
    noise_image(tmp_path / "a.png", 0)
    keys = {"predict": ["input=a.png", f"output={file}"], "evaluate": ["output=out"]}[name]
    assert not cli(name, f"model={trained}", *keys).error
    corrected = correct_a_grade(tmp_path / file)
    assert "overwrite=true" in cli(name, f"model={trained}", *keys).error
    assert (tmp_path / file).read_text() == corrected and not list(tmp_path.glob("out/.*"))


def test_corrected_suspects_are_kept_also_when_there_are_no_folds_any_more(cli, train, trained, tmp_path):
    train("dataset.count=60", "dataset.fold=0", "trainer.max_steps=1", name="folds")
    assert not cli("report", "runs=folds", "output=out").error
    corrected = correct_a_grade(tmp_path / "out/suspects.csv")
    assert "overwrite=true" in cli("report", "runs=folds", "output=out").error
    assert "suspects.csv is not a result of this run" in cli("report", f"runs={trained}", "output=out").err
    assert (tmp_path / "out/suspects.csv").read_text() == corrected and not (tmp_path / "out/out_of_fold.csv").exists()


def test_a_heat_map_that_was_drawn_on_is_kept(cli, trained, tmp_path):
    noise_image(tmp_path / "a.png", 0)
    predict = ["predict", f"model={trained}", "input=a.png", "heatmaps=maps"]
    assert not any(cli(*predict).error for _ in range(2))
    Image.open(tmp_path / "maps/a.png").rotate(5).save(tmp_path / "maps/a.png")
    assert "overwrite=true" in cli(*predict).error


def test_evaluate_cannot_make_a_stopped_run_look_finished(cli, trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run", ignore=shutil.ignore_patterns("*.json", "*.html", "pred*"))
    assert "belongs to a run" in cli("evaluate", f"model={trained}", "output=run").error
    assert not (run / "metrics.json").exists()


def test_predictions_may_be_written_again_beside_their_images(cli, trained, tmp_path):
    noise_image(tmp_path / "photos/a.png", 0)
    keys = [f"model={trained}", "input=photos", "output=photos/predictions.csv"]
    assert not any(cli("predict", *keys).error for _ in range(2))


@pytest.mark.parametrize("overwrite", [False, True])
def test_an_edit_during_a_command_and_the_new_result_are_both_kept(tmp_path, overwrite):
    write(file := tmp_path / "grades.csv")
    guard = OutputGuard("predict", [file], [], overwrite)
    with pytest.raises(UserError, match=r"grades\.new-"), guard.writing(file) as partial:
        partial.write_text("new")
        file.write_text("mine")
    assert file.read_text() == "mine" and sorted(path.read_text() for path in tmp_path.iterdir()) == ["mine", "new"]


@pytest.mark.parametrize("damage", [b"", b"not a database" * 99])
def test_a_lost_record_causes_one_refusal(tmp_path, record, damage):
    write(file := tmp_path / "grades.csv")
    record.write_bytes(damage)
    with pytest.raises(UserError, match="overwrite=true"):
        write(file)
    write(file, "second", overwrite=True)
    write(file, "third")
    assert file.read_text() == "third"


def test_commands_work_where_no_record_can_be_kept(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CORAL_STATE_DIR", str(tmp_path / "file"))
    write(tmp_path / "grades.csv")
    with pytest.raises(UserError, match="overwrite=true"):
        write(tmp_path / "grades.csv")


def test_parallel_writers_lose_no_record_and_the_record_stays_bounded(tmp_path, record, monkeypatch):
    monkeypatch.setattr(outputs, "_MOST_RECORDS", 100)
    files = [tmp_path / f"{number}.csv" for number in range(50)]
    with ThreadPoolExecutor(4) as pool:
        for text in "abc":
            list(pool.map(write, files, text * 50))
    with closing(sqlite3.connect(record)) as database:
        assert database.execute("SELECT count(*) FROM written").fetchone() == (100,)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["c"] * 50


def test_the_next_write_removes_a_killed_writers_file_but_not_a_live_ones(tmp_path):
    code = (
        "import pathlib; from coral_lightning.system.files import replacing\n"
        "with replacing(pathlib.Path('a.csv')): print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, stdin=-1, stdout=-1) as writer:
        writer.stdout.readline()
        remove_partials(tmp_path)
        assert len(list(tmp_path.glob(".*.partial"))) == 1
        writer.kill()
    (tmp_path / ".another-program.partial").touch()
    write(tmp_path / "b.csv")
    assert sorted(file.name for file in tmp_path.iterdir()) == [".another-program.partial", "b.csv"]
