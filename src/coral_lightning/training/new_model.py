"""The model that a run starts from."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from coral_lightning.data.images.preprocessing import Preprocessing
from coral_lightning.data.prepare import PreparedData
from coral_lightning.data.provenance import Provenance
from coral_lightning.data.read.cost_file import read_cost_matrix
from coral_lightning.errors import UserError
from coral_lightning.faces.detector import FaceDetector
from coral_lightning.faces.framing import measure_framing
from coral_lightning.model.architecture import Architecture
from coral_lightning.model.model import Model
from coral_lightning.model.network import OrdinalNetwork
from coral_lightning.model.spec import ModelSpec
from coral_lightning.ordinal.costs import NAMED_COSTS
from coral_lightning.ordinal.scale import Scale
from coral_lightning.settings import TrainSettings


def architecture_of(settings: TrainSettings, num_ranks: int) -> Architecture:
    backbone, head = settings.backbone, settings.head
    assert backbone.name and settings.image_size
    return Architecture(
        backbone.name, head.name, num_ranks, settings.image_size, head.ordered, backbone.normalize, backbone.stages
    )


def provenance_for(settings: TrainSettings, data: PreparedData, before: Provenance | None) -> Provenance:
    dataset = asdict(settings.dataset) | {"root": str(data.root)}
    return Provenance.of(data.table, dataset, data.training_counts().tolist(), data.fingerprints, before)


def model_for_data(settings: TrainSettings, data: PreparedData, ancestor: Model | None) -> Model:
    provenance = provenance_for(settings, data, ancestor.provenance if ancestor else None)
    framing = _framing(settings, data) or (ancestor.spec.framing if ancestor else None)
    return new_model(settings, data.scale, data.preprocessing, provenance, ancestor, framing)


def new_model(
    settings: TrainSettings,
    scale: Scale,
    preprocessing: Preprocessing,
    provenance: Provenance,
    ancestor: Model | None = None,
    framing: dict[str, Any] | None = None,
) -> Model:
    architecture, backbone = architecture_of(settings, len(scale)), settings.backbone
    cost = settings.cost if settings.cost in NAMED_COSTS else read_cost_matrix(Path(settings.cost), scale).tolist()
    spec = ModelSpec(architecture, scale, preprocessing, cost, settings.decoding, framing)
    torch.manual_seed(settings.seed)
    network = OrdinalNetwork(architecture, not ancestor and backbone.pretrained, backbone.zero_init_residual)
    if settings.head.start_from_labels and provenance.training_counts:
        network.head.start_from(provenance.training_counts)
    if ancestor:
        network.backbone.load_state_dict(ancestor.network.backbone.state_dict())
        if (ancestor.spec.scale, ancestor.spec.architecture) == (scale, architecture):
            network.head.load_state_dict(ancestor.network.head.state_dict())
    return Model(spec, network, provenance)


def _framing(settings: TrainSettings, data: PreparedData) -> dict[str, Any] | None:
    if settings.dataset.framing or not settings.dataset.faces:
        return settings.dataset.framing
    try:
        return measure_framing([data.root / path for path in data.split("train")["path"]], FaceDetector())
    except UserError:  # optional here; predict asks for example images if the model has no framing
        return None
