"""A model in memory: what it is, its weights, where they came from, and how far to trust them."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from coral_lightning.data.provenance import Provenance
from coral_lightning.model.calibration.unfamiliar import Familiarity
from coral_lightning.model.network import OrdinalNetwork
from coral_lightning.model.spec import ModelSpec


class Validation(NamedTuple):
    """The model's outputs on the validation images, on which intervals are calibrated at any level."""

    logits: Tensor
    values: Tensor  # the labels, in the scale's units


@dataclass(frozen=True)
class Model:
    spec: ModelSpec
    network: OrdinalNetwork
    provenance: Provenance = field(default_factory=Provenance)
    validation: Validation | None = None
    familiarity: Familiarity | None = None
    refitted: bool | None = None  # whether refitting the biases was kept; None until the model has been calibrated
    epoch: int = 0
    val_mae: float | None = None  # at the end of that epoch, before any refit
