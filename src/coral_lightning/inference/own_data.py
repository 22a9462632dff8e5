"""Finding a model's own training, validation and test images again."""

from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from coral_lightning.data.dataset import Dataset
from coral_lightning.data.images.cache import open_cache
from coral_lightning.data.images.preprocessing import Preprocessing
from coral_lightning.data.prepare import load_dataset
from coral_lightning.data.provenance import Provenance
from coral_lightning.data.read.readers import read_source
from coral_lightning.data.split.keys import key_of
from coral_lightning.data.split.subjects import Basis, Subjects
from coral_lightning.errors import UserError
from coral_lightning.ordinal.scale import Scale
from coral_lightning.settings import DatasetSettings


def own_settings(provenance: Provenance, given: DatasetSettings) -> DatasetSettings:
    """The dataset that a model was trained on, with the keys that the user has changed, such as a new root."""
    if not len(provenance.test_paths):
        raise UserError("This model does not record its data. Name the images with dataset=...")
    defaults, stored = asdict(DatasetSettings()), DatasetSettings(**provenance.dataset)
    changed = {key: value for key, value in asdict(given).items() if value != defaults[key]}
    if given.file and not given.root and stored.root == str(Path(str(stored.file)).parent):
        changed["root"] = None  # the images lay beside the table, so they have moved with it
    settings = replace(stored, **changed)
    if not (settings.file if settings.name == "table" else settings.root or settings.name == "synthetic"):
        key = "dataset.file=FILE" if settings.name == "table" else "dataset.root=FOLDER"
        raise UserError(
            f"This model does not say where its data lies. Add {key}, or name other images with dataset=..."
        )
    return settings


def own_test_set(
    provenance: Provenance, given: DatasetSettings, steps: Preprocessing, scales: dict[str, Scale]
) -> Dataset:
    """The model's test images. They are found by their paths or, without the user's secret, by their pixels."""
    settings = own_settings(provenance, given)
    source = read_source(settings)
    table, count = source.table, len(provenance.test_paths)
    if provenance.knows_names:
        table = table[provenance.was_tested(table["path"])]
    else:
        table = table[table["split"] == "test"] if (table["split"] == "test").any() else table
        cache = open_cache(source.root, table["path"].tolist(), steps)
        table = table[~table["path"].isin(list(cache.errors))][np.isin(cache.records["digest"], provenance.test_images)]
    if len(table) < count:
        raise UserError(
            f"Only {len(table):,} of the model's {count:,} test images are under {source.root}. "
            "Set dataset.root if they have moved, or name other images with dataset=..."
        )
    dataset = load_dataset(replace(source, table=table), settings, steps, scales, for_training=False)
    changed = (~np.isin(dataset.images.digests, provenance.test_images)).sum()
    notes = [f"{changed:,} test images have changed since the model was trained."] if changed else []
    # The test images alone may be too few to show their subjects, or may seem to show others.
    if dataset.subjects.basis not in (Basis.GIVEN, Basis.NAMED) and len(provenance.test_subjects) == len(dataset):
        names = [f"{code}" if code >= 0 else "" for code in provenance.test_subjects.tolist()]
        dataset = replace(dataset, subjects=Subjects(key_of("the groups of training", names), Basis.PRECAUTION))
    return replace(dataset, notes=(*notes,))


def own_training_set(
    provenance: Provenance, given: DatasetSettings, steps: Preprocessing, scales: dict[str, Scale]
) -> Dataset:
    """The model's dataset, in which the images that it learned from are marked "train" and "val"."""
    settings = replace(own_settings(provenance, given), skip_bad=True)
    dataset = load_dataset(read_source(settings), settings, steps, scales, for_training=False)
    met = [
        np.isin(dataset.images.digests, known) for known in (provenance.validation_images, provenance.training_images)
    ]
    met = [np.isin(dataset.cases, dataset.cases[flags]) for flags in met]
    return replace(dataset, splits=np.select(met, ["val", "train"], "test").astype(object))
