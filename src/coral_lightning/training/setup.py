"""Everything that is settled before training starts: the plan, the dataset and its split.

`train`, `check` and `OrdinalDataModule` all begin here. Torch is imported only to open a parent model.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from coral_lightning.data.dataset import Dataset
from coral_lightning.data.findings import split_problems
from coral_lightning.data.images.preprocessing import Preprocessing, preprocessing_for
from coral_lightning.data.prepare import draw_split, load_dataset, restore_split
from coral_lightning.data.read.labels import label_key
from coral_lightning.data.read.readers import read_source
from coral_lightning.data.split.assignment import VAL_SHARE
from coral_lightning.model.spec import ModelSpec
from coral_lightning.ordinal.scale import Scale
from coral_lightning.plugins import import_plugins
from coral_lightning.settings import TrainSettings
from coral_lightning.system.files import as_written
from coral_lightning.training.plan import Machine, Plan, decide_plan

if TYPE_CHECKING:
    from coral_lightning.model.model import Model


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


def set_up(settings: TrainSettings, machine: Machine, frame: pd.DataFrame | None = None) -> Setup:
    """Read the data, decide the plan, and split the data. A `frame` takes the place of `dataset.file`."""
    import_plugins(settings.plugins)
    keys, parent = settings.dataset, load_parent(settings)
    source = read_source(keys, frame)
    share = (1 - keys.test_share) * (1 - (VAL_SHARE if keys.val_share is None else keys.val_share))
    spec = parent.spec if parent else None
    plan = decide_plan(settings, max(1, round(share * len(source.table))), spec, machine)
    dataset = load_dataset(source, keys, preprocessing_of(plan, spec), _inherited_scale(plan, spec, source.table))
    return Setup(plan, draw_split(dataset, source, keys, parent.provenance if parent else None), parent)


def set_up_again(plan: Plan, spec: ModelSpec | None, splits: Sequence[dict[str, str]]) -> Setup:
    """Open the data of a stopped run with its stored split. `spec` is that of its last checkpoint, if it has one."""
    import_plugins(plan.plugins)
    parent, source = None if spec else load_parent(plan), read_source(plan.dataset)
    if plan.dataset.skip_bad:  # a file that was skipped then stays out, even if it can be read now
        source.table = source.table[source.table["path"].map(as_written).isin([row["path"] for row in splits])]
    known = parent.spec if parent else spec
    scale = spec.scale if spec else _inherited_scale(plan, known, source.table)
    dataset = load_dataset(source, plan.dataset, preprocessing_of(plan, known), scale)
    return Setup(plan, restore_split(dataset, splits), parent)


def load_parent(settings: TrainSettings) -> "Model | None":
    """The model that `init` names."""
    if not settings.init:
        return None
    from coral_lightning.runs.checkpoint import load_model

    return load_model(Path(settings.init))


def preprocessing_of(plan: Plan, known: ModelSpec | None) -> Preprocessing:
    """A model that exists already keeps its own preprocessing."""
    steps = known.preprocessing if known else preprocessing_for(plan.dataset, plan.image_size)
    return steps.with_white_level(plan.dataset.white_level)


def _inherited_scale(plan: Plan, parent: ModelSpec | None, table: pd.DataFrame) -> Scale | None:
    """New images may lack some of the parent's ranks. A few small numbers, though, are more likely a new scale."""
    if parent is None or plan.dataset.ranks is not None:
        return None
    labels, ranks = set(map(label_key, table["label"].unique())), {label_key(str(rank)) for rank in parent.scale.ranks}
    return parent.scale if labels <= ranks and (not parent.scale.is_numeric or 2 * len(labels) > len(ranks)) else None
