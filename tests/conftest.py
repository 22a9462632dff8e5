import sys

import pytest
import torch
from helpers import Outcome
from hypothesis import settings

from coral_lightning import __main__ as console
from coral_lightning import fit

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def gpu_if_marked(request):
    if request.node.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """The console script in this process, training included, which saves importing torch each time."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        capsys.readouterr()
        error = None
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "argv", ["coral-lightning", *map(str, arguments)])
            patch.setenv("CORAL_IN_PROCESS", "1")
            try:
                console.main()
            except SystemExit as stop:
                error = stop.code
        printed = capsys.readouterr()
        return Outcome(str(error or ""), printed.out, printed.err)

    return call


@pytest.fixture
def train(tmp_path, monkeypatch):
    """A smoke run that must succeed. Returns its directory."""
    monkeypatch.chdir(tmp_path)
    return lambda *keys, name="run", **options: fit("experiment=smoke", *keys, output=tmp_path / name, **options).path


@pytest.fixture(scope="session")
def trained(isolated, tmp_path_factory):
    """One finished run on synthetic images, for tests that only read it."""
    return fit(
        "experiment=smoke", "dataset.count=500", "trainer.max_epochs=3", output=tmp_path_factory.mktemp("trained")
    ).path
