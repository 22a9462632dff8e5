"""Commands start, or say why they cannot, in surroundings other than the developer's."""

import argparse
import os
import sys

import pytest
from helpers import ROOT, graded_folder, run_process

from coral_lightning import UserError, fit
from coral_lightning.inference.onnx_backend import open_session
from coral_lightning.system import parallel

ONNX_FILE = ROOT / "tests/fixtures/model_v2.onnx"


def test_the_check_that_python_3_14_makes_of_help_texts(cli, monkeypatch, tmp_path):
    def add_argument(parser, *names, **options):
        parser._check_help(original(parser, *names, **options))

    def check_help(parser, action):
        assert isinstance(action.help, str | None), "badly formed help string"

    original = argparse.ArgumentParser.add_argument
    monkeypatch.setattr(argparse.ArgumentParser, "add_argument", add_argument)
    monkeypatch.setattr(argparse.ArgumentParser, "_check_help", check_help, raising=False)
    result = cli("predict", f"model={ONNX_FILE}", f"input={graded_folder(tmp_path / 'photos', [1], 2)}")
    assert not result.error and len(result.out.splitlines()) == 3


def test_a_command_ignores_a_notebooks_matplotlib_backend(tmp_path):
    keys = [f"model={ONNX_FILE}", "dataset=folder", f"dataset.root={graded_folder(tmp_path / 'photos', [1, 2])}"]
    result = run_process("evaluate", *keys, "output=scores", cwd=tmp_path, env=os.environ | {"MPLBACKEND": "absent"})
    assert result.returncode == 0 and (tmp_path / "scores/report.html").exists(), result.stderr


@pytest.mark.slow
def test_workers_ignore_a_notebooks_matplotlib_backend(tmp_path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "absent")
    run = fit("experiment=smoke", "trainer.accelerator=cpu", "trainer.devices=2", output=tmp_path)
    assert run.metrics["test"]["n"] == 60 and os.environ["MPLBACKEND"] == "absent"


def test_training_on_windows_is_refused_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(UserError, match="Run it in WSL"):
        fit("experiment=smoke", output=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("library", "arguments"),
    [("pandas", ["evaluate", f"model={ONNX_FILE}", "output=scores"]), ("torch", ["train", "experiment=smoke"])],
)
def test_a_missing_library_gets_a_sentence(tmp_path, library, arguments):
    (tmp_path / f"{library}.py").write_text("raise ModuleNotFoundError(f'No module named {__name__!r}')")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    result = run_process(*arguments, cwd=tmp_path, env=environment)
    assert result.returncode and len(result.stderr.splitlines()) == 1
    assert result.stderr.startswith(f"Error: This needs a library that is not installed (No module named '{library}')")


def test_a_library_that_the_command_line_itself_needs_gets_a_sentence(cli, monkeypatch):
    monkeypatch.delitem(sys.modules, "coral_lightning.predict", raising=False)
    monkeypatch.setitem(sys.modules, "omegaconf", None)
    assert cli("predict").error.startswith("Error: This needs a library that is not installed")


@pytest.mark.parametrize(
    ("limit", "files", "expected"),
    [
        ("", {}, 8),
        ("3", {}, 3),
        ("2,1", {}, 2),
        ("64", {"cpu.max": "max 100000"}, 8),
        ("4", {"cpu.max": "150000 100000"}, 2),
        ("0", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ("", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_onnx_runtime_keeps_to_the_limits_on_threads(tmp_path, monkeypatch, limit, files, expected):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(parallel, "_CGROUP", tmp_path, raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", limit)
    assert open_session(ONNX_FILE).get_session_options().intra_op_num_threads == expected
