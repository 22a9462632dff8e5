"""The `best_model.pt` files of the CORAL paper's authors: bare ResNet-34 state dicts."""

from dataclasses import asdict
from pathlib import Path

from torch import Tensor

from coral_lightning.data.images.preprocessing import Size, preprocessing_for
from coral_lightning.data.provenance import Provenance
from coral_lightning.data.read.face_sets import FACE_SETS
from coral_lightning.errors import UserError
from coral_lightning.model.model import Model
from coral_lightning.model.network import OrdinalNetwork
from coral_lightning.model.spec import Architecture, ModelSpec, TargetSpec
from coral_lightning.ordinal.scale import Scale
from coral_lightning.runs.checkpoint import read_tensors
from coral_lightning.settings import DatasetSettings

_IMAGE_SIZE = Size(120, 120)
_HEAD_NAMES = {"fc.weight": "linear.weight", "fc.bias": "linear.bias", "linear_1_bias": "raw_bias"}


def from_authors(file: Path, dataset: DatasetSettings) -> Model:
    """The files say nothing of ages or preprocessing; the dataset supplies both."""
    if dataset.name not in FACE_SETS:
        raise UserError(f"Name the dataset that it was trained on: dataset={' or '.join(FACE_SETS)}.")
    scale = Scale(tuple(FACE_SETS[dataset.name].paper_ages))
    content = read_tensors(file)
    if not isinstance(content, dict) or not isinstance(content.get("fc.weight"), Tensor):
        raise UserError(f"{file} is not one of the authors' state dicts: it has no fc.weight.")

    is_coral = "linear_1_bias" in content
    outputs = len(content["linear_1_bias" if is_coral else "fc.weight"])
    heads = {len(scale) - 1: "coral"} if is_coral else {2 * (len(scale) - 1): "or_cnn", len(scale): "cross_entropy"}
    if outputs not in heads:
        raise UserError(f"{file} has {outputs} outputs, which do not fit {dataset.name}'s {scale}. Check dataset=.")
    architecture = Architecture("resnet34", heads[outputs], len(scale), _IMAGE_SIZE, ordered=False, normalize=False)
    network = OrdinalNetwork(architecture)
    try:
        network.head.load_state_dict(
            {ours: content.pop(theirs) for theirs, ours in _HEAD_NAMES.items() if theirs in content}
        )
        network.backbone.load_state_dict(content)
    except RuntimeError as error:
        raise UserError(f"{file} is not the authors' ResNet-34: {str(error)[:300]}") from error
    spec = ModelSpec(
        architecture, (TargetSpec("", scale),), preprocessing_for(dataset, _IMAGE_SIZE), framing=dataset.framing
    )
    return Model(spec, network.eval(), Provenance(asdict(dataset)))
