"""The untrained model for a dataset: its network, and the card that will travel with the weights."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from coral_lightning.data.cache import path_digests
from coral_lightning.data.cost_file import read_cost_matrix
from coral_lightning.data.prepare import PreparedData
from coral_lightning.errors import UserError
from coral_lightning.faces.detector import FaceDetector
from coral_lightning.faces.framing import measure_framing
from coral_lightning.models.network import Architecture, OrdinalNetwork
from coral_lightning.ordinal.costs import NAMED_COSTS, named_cost, rows_not_v_shaped
from coral_lightning.runs.checkpoint import Model, ModelCard
from coral_lightning.settings import TrainSettings


def new_model(settings: TrainSettings, data: PreparedData, is_resumed: bool) -> Model:
    """A resumed run skips downloads and measurements, since its checkpoint is about to replace them."""
    backbone, head = settings.backbone, settings.head
    if not backbone.name:
        raise UserError("backbone=timm needs a model, such as backbone.name=convnext_tiny.fb_in22k.")
    if not isinstance(backbone.pretrained, bool | str):
        raise UserError(f"backbone.pretrained={backbone.pretrained} must be true, false or a weights file.")
    architecture = Architecture(
        backbone.name, head.name, len(data.scale), settings.image_size, head.ordered, backbone.normalize
    )
    test = data.side("test")
    card = ModelCard(
        architecture=architecture,
        scale=data.scale,
        preprocessing=data.preprocessing,
        cost_name=settings.cost if settings.cost in NAMED_COSTS else "file",
        cost=torch.tensor(_cost_matrix(settings.cost, data)),
        decoding=settings.decoding,
        dataset=asdict(settings.dataset) | {"root": str(data.root)},
        framing=None if is_resumed else _framing(settings, data),
        training_counts=data.training_counts().tolist(),
        training_images=torch.tensor(np.unique(data.side("train")["digest"])),
        test_paths=torch.tensor(path_digests(test["path"].tolist())),
        test_images=torch.tensor(test["digest"].to_numpy()),
        fingerprints=data.fingerprints,
    )
    card.decoding_cost()  # refuses an unknown rule before training, not after
    torch.manual_seed(settings.seed)
    network = OrdinalNetwork(architecture, not is_resumed and backbone.pretrained, backbone.zero_init_residual)
    network.check_image_size()
    if head.start_from_labels:
        network.head.start_from(data.training_counts().tolist())
    return Model(card, network)


def _cost_matrix(name: str, data: PreparedData) -> np.ndarray:
    if name in NAMED_COSTS:
        return named_cost(name, data.scale)
    cost = read_cost_matrix(Path(name), data.scale)
    if rows := data.scale.labels(rows_not_v_shaped(cost)):
        data.notes.append(f"The cost matrix is not V-shaped in the rows {rows}: a farther miss costs less there.")
    return cost


def _framing(settings: TrainSettings, data: PreparedData) -> dict[str, Any] | None:
    if settings.dataset.framing or not settings.dataset.faces:
        return settings.dataset.framing
    try:
        return measure_framing([data.root / path for path in data.side("train")["path"]], FaceDetector())
    except UserError:  # optional here; predict asks for example images if the card has no framing
        return None
