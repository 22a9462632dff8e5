"""Everything that is settled before training starts: the plan, the dataset and its split.

`train`, `check` and `OrdinalDataModule` all begin here. Torch is imported only to open a parent model,
and to survey the images.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from coral_lightning.data.dataset import Dataset
from coral_lightning.data.findings import split_problems
from coral_lightning.data.images.cache import open_training_cache
from coral_lightning.data.images.preprocessing import Preprocessing, preprocessing_for, resized
from coral_lightning.data.images.shape import usual_aspect
from coral_lightning.data.prepare import draw_split, load_dataset, restore_split
from coral_lightning.data.read.labels import label_key, values_by_label
from coral_lightning.data.read.readers import read_source
from coral_lightning.data.read.source import Source
from coral_lightning.data.split.assignment import VAL_SHARE, effective_count
from coral_lightning.model.spec import ModelSpec
from coral_lightning.ordinal.scale import Scale
from coral_lightning.plugins import import_plugins
from coral_lightning.settings import MOST_TRAINED_OF_A_CASE, DatasetSettings, TrainSettings
from coral_lightning.system.files import as_written
from coral_lightning.training.plan import Machine, Outline, Plan, decide_plan

if TYPE_CHECKING:
    from coral_lightning.model.model import Model

_ENOUGH_VALIDATION_SUBJECTS = 50


@dataclass(frozen=True)
class Setup:
    """What a run starts from."""

    plan: Plan
    dataset: Dataset
    parent: "Model | None" = None  # the model that `init` names

    def checked(self, may_stop: bool = True) -> "Setup":
        """With notes on the flaws of its split. Raises UserError if the split is not fit to train on."""
        problems = split_problems(self.dataset, self.plan.dataset, bool(self.plan.init), may_stop)
        return replace(self, dataset=replace(self.dataset, notes=(*self.dataset.notes, *problems)))

    def surveyed(self, device: str) -> "Setup":
        """With the mirrors and the image size that the training images call for, where the plan has left them open."""
        plan, dataset = self.plan, self.dataset
        if not (plan.open_mirrors or plan.backbone.detailed_size):
            return self
        from coral_lightning.training.survey import survey

        plan = plan.after(survey(plan, dataset, self.parent, device))
        if plan.size != self.plan.size:
            steps = resized(dataset.images.preprocessing, plan.size, plan.dataset.margin)
            dataset = replace(dataset, images=dataset.images.prepared_as(steps))
        return replace(self, plan=plan, dataset=dataset)


def set_up(settings: TrainSettings, machine: Machine, frame: pd.DataFrame | None = None) -> Setup:
    """Read the data, plan the run, and split the data. A `frame` takes the place of `dataset.file`."""
    import_plugins(settings.plugins)
    keys, parent = settings.dataset, load_parent(settings)
    source, spec = read_source(keys, frame), parent.spec if parent else None
    plan = decide_plan(settings, outline_of(source, keys), spec, machine)
    dataset = load_dataset(source, keys, preprocessing_of(plan, spec), _inherited_scales(plan, spec, source))
    dataset = draw_split(dataset, source, keys, parent.provenance if parent else None)
    is_drawn = keys.val_share is None and not parent and not (dataset.given_splits == "val").any()
    if plan.head.closed_form and is_drawn and has_small_validation_set(dataset):
        dataset = replace(dataset, splits=np.where(dataset.splits == "val", "train", dataset.splits))
    return Setup(plan, dataset, parent)


def has_small_validation_set(dataset: Dataset) -> bool:
    """Whether a closed-form model is better calibrated on its training images, each left out in turn."""
    return effective_count(dataset.units[dataset.graded("val")]) < _ENOUGH_VALIDATION_SUBJECTS


def decode_ahead(settings: TrainSettings) -> None:
    """Fill the image cache that `set_up` will open, if its image size can be known without torch."""
    if not (settings.init or settings.plugins or (settings.time_budget and not settings.image_size)):
        source = read_source(settings.dataset)
        plan = decide_plan(settings, outline_of(source, settings.dataset), None, Machine())
        open_training_cache(source.root, sorted(source.table["path"]), preprocessing_of(plan, None))


def outline_of(source: Source, keys: DatasetSettings) -> Outline:
    """What a plan needs to know of a source. The images' shape is measured only if it is asked for."""

    @cache
    def aspect() -> float:
        width, height = keys.window if keys.window and len(keys.window) == 2 and all(keys.window) else (1, 1)
        return usual_aspect(source.root, source.table["path"].tolist()) * width / height

    splits = source.table["split"]
    share = 1 if (splits == "test").any() else 1 - keys.test_share
    share *= 1 if (splits == "val").any() else 1 - (VAL_SHARE if keys.val_share is None else keys.val_share)
    rows = source.table[~splits.isin(["val", "test"])]
    sizes = rows["case"].value_counts().clip(upper=MOST_TRAINED_OF_A_CASE) if "case" in rows and len(rows) else None
    images, case_size = (len(rows), 1.0) if sizes is None else (sizes.sum(), float(sizes.mean()))
    return Outline(max(1, round(share * images)), aspect, case_size)


def set_up_again(plan: Plan, spec: ModelSpec | None, splits: Sequence[dict[str, str]]) -> Setup:
    """Open the data of a stopped run with its stored split. `spec` is that of its last checkpoint, if it has one."""
    import_plugins(plan.plugins)
    parent, source = None if spec else load_parent(plan), read_source(plan.dataset)
    if plan.dataset.skip_bad:  # a file that was skipped then stays out, even if it can be read now
        source.table = source.table[source.table["path"].map(as_written).isin([row["path"] for row in splits])]
    known = parent.spec if parent else spec
    scales = spec.scales if spec else _inherited_scales(plan, known, source)
    dataset = load_dataset(source, plan.dataset, preprocessing_of(plan, known), scales)
    return Setup(plan, restore_split(dataset, splits), parent)


def load_parent(settings: TrainSettings) -> "Model | None":
    """The model that `init` names."""
    if not settings.init:
        return None
    from coral_lightning.runs.checkpoint import load_model

    return load_model(Path(settings.init))


def preprocessing_of(plan: Plan, known: ModelSpec | None) -> Preprocessing:
    """A model that exists already keeps its own preprocessing."""
    steps = known.preprocessing if known else preprocessing_for(plan.dataset, plan.size)
    return steps.with_white_level(plan.dataset.white_level)


def _inherited_scales(plan: Plan, parent: ModelSpec | None, source: Source) -> dict[str, Scale]:
    """New images may lack some of the parent's ranks. A few small numbers, though, are more likely a new scale."""
    scales = {}
    for name, rows in source.labels().items() if parent else ():
        if parent and (scale := parent.scales.get(name)) and not plan.dataset.ranks_of(name):
            labels = set(map(label_key, rows["label"].unique()))
            if labels <= set(values_by_label(scale)) and (not scale.is_numeric or 2 * len(labels) > len(scale)):
                scales[name] = scale
    return scales
