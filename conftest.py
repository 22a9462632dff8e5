"""Keeps the tests, and the examples in docstrings, away from the user's own files."""

import os

import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """A private cache and state folder, no hub, and one thread, since tests run side by side."""
    folders = {f"CORAL_{name}_DIR": str(tmp_path_factory.mktemp(name.lower())) for name in ("CACHE", "STATE")}
    os.environ.update(folders, HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")
    os.environ.pop("CORAL_DATA_DIR", None)
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def examples_run_in_an_empty_folder(request):
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
