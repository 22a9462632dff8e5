"""The model that a run starts from, and what it ends with."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from coral_lightning.data.dataset import Dataset
from coral_lightning.data.images.preprocessing import Preprocessing
from coral_lightning.data.provenance import Provenance
from coral_lightning.data.read.cost_file import read_cost
from coral_lightning.errors import UserError
from coral_lightning.faces.detector import FaceDetector
from coral_lightning.faces.framing import measure_framing
from coral_lightning.model.model import Model
from coral_lightning.model.network import OrdinalNetwork
from coral_lightning.model.spec import ModelSpec
from coral_lightning.ordinal.scale import Scale
from coral_lightning.runs.locations import remember_location
from coral_lightning.training.plan import Plan
from coral_lightning.training.setup import Setup


class Trained(NamedTuple):
    """What a run has made, by either way of fitting."""

    model: Model
    device: str
    facts: dict[str, Any]  # for the section `training` of metrics.json
    loggers: Sequence[Any]


def provenance_for(plan: Plan, dataset: Dataset, parent: Provenance | None) -> Provenance:
    """Describe the data that a model is about to be trained on, and remember where it lies."""
    provenance = Provenance.of(dataset, asdict(plan.dataset), parent)
    remember_location(provenance)
    return provenance


def model_for_data(setup: Setup) -> Model:
    """A new model for a dataset."""
    plan, dataset, parent = setup.plan, setup.dataset, setup.parent
    provenance = provenance_for(plan, dataset, parent.provenance if parent else None)
    model = new_model(plan, dataset.target.scale, dataset.images.preprocessing, provenance, parent)
    framing = plan.dataset.framing
    if plan.dataset.faces and not framing:
        files = [Path(dataset.images.root, path) for path in dataset.images.paths[dataset.rows("train")]]
        with suppress(UserError):  # predict asks for example images if the model has no framing
            framing = measure_framing(files, FaceDetector())
    return replace(model, spec=replace(model.spec, framing=framing or (parent.spec.framing if parent else None)))


def new_model(plan: Plan, scale: Scale, steps: Preprocessing, provenance: Provenance, parent: Model | None) -> Model:
    """It takes the parent's backbone if there is one, and also its head if that is for the same scale."""
    architecture, backbone = plan.architecture(len(scale)), plan.backbone
    spec = ModelSpec(architecture, scale, steps, read_cost(plan.cost, scale), plan.decoding)
    torch.manual_seed(plan.seed)
    network = OrdinalNetwork(architecture, not parent and backbone.pretrained, backbone.zero_init_residual)
    if plan.head.start_from_labels and provenance.training_counts:
        network.head.start_from(provenance.training_counts)
    if parent:
        network.backbone.load_state_dict(parent.network.backbone.state_dict())
        if has_same_head(parent.spec, spec):
            network.head.load_state_dict(parent.network.head.state_dict())
    return Model(spec, network, provenance)


def has_same_head(first: ModelSpec, second: ModelSpec) -> bool:
    """A closed-form head is always fitted anew."""
    is_same = (first.scale, first.architecture) == (second.scale, second.architecture)
    return is_same and first.architecture.pooling == "last"
