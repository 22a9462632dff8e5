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
from coral_lightning.model.spec import ModelSpec, TargetSpec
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
    model = new_model(plan, dataset.scales, dataset.images.preprocessing, provenance, parent)
    framing = plan.dataset.framing
    if plan.dataset.faces and not framing:
        files = [Path(dataset.images.root, path) for path in dataset.images.paths[dataset.rows("train")]]
        with suppress(UserError):  # predict asks for example images if the model has no framing
            framing = measure_framing(files, FaceDetector())
    return replace(model, spec=replace(model.spec, framing=framing or (parent.spec.framing if parent else None)))


def new_model(
    plan: Plan, scales: dict[str, Scale], steps: Preprocessing, provenance: Provenance, parent: Model | None
) -> Model:
    """It takes the parent's backbone if there is one, and also its heads for the same targets and scales."""
    architecture, backbone = plan.architecture(*map(len, scales.values())), plan.backbone
    targets = tuple(
        TargetSpec(name, scale, read_cost(plan.cost, scale), plan.decoding) for name, scale in scales.items()
    )
    spec = ModelSpec(
        architecture, targets, steps, combine=None if plan.dataset.case_column is None else plan.dataset.combine
    )
    torch.manual_seed(plan.seed)
    network = OrdinalNetwork(architecture, not parent and backbone.pretrained, backbone.zero_init_residual)
    for head, counts in zip(network.heads, provenance.rank_counts * plan.head.start_from_labels, strict=False):
        head.start_from(counts)
    if parent:
        network.backbone.load_state_dict(parent.network.backbone.state_dict())
        for own, parents in inherited_heads(parent.spec, spec).items():
            network.heads[own].load_state_dict(parent.network.heads[parents].state_dict())
    return Model(spec, network, provenance)


def inherited_heads(parent: ModelSpec, child: ModelSpec) -> dict[int, int]:
    """For each target that keeps its parent's head, the number of that head. A closed-form head is never kept."""
    kinds = {(spec.architecture.head, spec.architecture.ordered, spec.architecture.pooling) for spec in (parent, child)}
    if len(kinds) > 1 or child.architecture.pooling != "last":
        return {}
    known = list(parent.scales.items())
    return {number: known.index(target) for number, target in enumerate(child.scales.items()) if target in known}
