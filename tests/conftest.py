import os
import sys

import pytest
import torch
from helpers import Outcome
from hypothesis import settings
from omegaconf import OmegaConf

from coral_lightning import __main__ as console
from coral_lightning.cli import launch
from coral_lightning.settings import TrainSettings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """A private cache, no hub, and one thread, since tests run side by side."""
    os.environ.update(CORAL_CACHE_DIR=str(tmp_path_factory.mktemp("cache")), HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")
    os.environ.pop("CORAL_DATA_DIR", None)
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def gpu_if_marked(request):
    if request.node.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


def _train_here(run, config):
    from coral_lightning.training.job import run_job

    run_job(OmegaConf.to_object(OmegaConf.merge(TrainSettings, config)), run)


def _call(*arguments):
    """The console script in this process, training included, which saves importing torch each time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["coral-lightning", *map(str, arguments)])
        patch.setattr(launch, "_supervise", _train_here)
        try:
            console.main()
        except SystemExit as stop:
            return stop.code
    return None


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        capsys.readouterr()
        error = _call(*arguments)
        printed = capsys.readouterr()
        return Outcome(str(error or ""), printed.out, printed.err)

    return call


@pytest.fixture
def train(cli, tmp_path):
    """A smoke run that must succeed. Returns its directory."""

    def call(*overrides, name="run"):
        outcome = cli("train", "experiment=smoke", f"hydra.run.dir={tmp_path / name}", *overrides)
        assert not outcome.error
        return tmp_path / name

    return call


@pytest.fixture(scope="session")
def trained(isolated, tmp_path_factory):
    """One finished run on synthetic images, for tests that only read it."""
    run = tmp_path_factory.mktemp("trained")
    assert not _call("train", "experiment=smoke", "dataset.count=500", "trainer.max_epochs=3", f"hydra.run.dir={run}")
    return run
