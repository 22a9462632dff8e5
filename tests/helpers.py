import csv
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from PIL import Image

from coral_lightning.data.read.synthetic import draw
from coral_lightning.runs.checkpoint import load_model
from coral_lightning.settings import BackboneSettings, DatasetSettings, TrainSettings
from coral_lightning.training.plan import Machine
from coral_lightning.training.setup import set_up

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the real data in ../shared/data")


class Outcome(NamedTuple):
    error: str
    out: str
    err: str


def command(name, *arguments):
    return [sys.executable, "-m", f"coral_lightning.{name}", *map(str, arguments)]


def run_process(name, *arguments, **options):
    return subprocess.run(command(name, *arguments), capture_output=True, text=True, timeout=600, **options)


def metrics_of(run):
    return json.loads((run / "metrics.json").read_text())


def config_of(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def rows_of(file):
    with file.open(encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream))


def model_of(run):
    return load_model(Path(run))


def synthetic_root(run):
    return Path(os.environ["CORAL_CACHE_DIR"], f"synthetic-{model_of(run).provenance.dataset['count']}")


def prepared(name="folder", root=None, **keys):
    """The dataset as train would read and split it."""
    settings = TrainSettings(DatasetSettings(name, root and str(root), **keys), BackboneSettings("tiny"), image_size=16)
    return set_up(settings, Machine()).checked().dataset


def subject_photos(root, subjects):
    """From paths to subjects. The images of one subject look alike without being copies."""
    for seed, (path, subject) in enumerate(subjects.items()):
        own, shared = (np.random.default_rng(key).integers(256, size=(8, 8, 3)) for key in ([1, seed], [2, subject]))
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((0.45 * own + 0.55 * shared).astype(np.uint8)).resize((32, 32)).save(root / path)
    return root


def table_at(root, name="labels.csv", **columns):
    pd.DataFrame(columns).to_csv(root / name, index=False)
    return {"name": "table", "file": str(root / name)}


def paths_in(dataset, split):
    return dataset.images.paths[dataset.rows(split)].tolist()


def blotches(file, seed, size=48):
    """Unlike noise, it survives resizing."""
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(8, 8, 3), dtype=np.uint8)).resize(
        (size, size)
    ).save(file)
    return file


def files_at(root, paths):
    for seed, path in enumerate(paths):
        blotches(root / path, seed)
    return root


def noise_image(file, seed, size=(24, 24)):
    file.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file, Image.registered_extensions()[file.suffix.lower()])
    return file


def graded_folder(root, labels, per_label=12, seed=0):
    """Discs that grow along `labels`, one folder each."""
    random = np.random.default_rng(seed)
    for step, label in enumerate(labels):
        (root / str(label)).mkdir(parents=True, exist_ok=True)
        for number in range(per_label):
            draw(1 + 9 * step / max(1, len(labels) - 1), random).save(root / str(label) / f"{step}_{number}.png")
    return root


def same_weights(first, second, checkpoint="last.ckpt"):
    weights = [torch.load(run / checkpoint, weights_only=True)["weights"] for run in (first, second)]
    return all(torch.equal(tensor, weights[1][name]) for name, tensor in weights[0].items())
