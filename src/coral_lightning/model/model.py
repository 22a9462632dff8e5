"""A model in memory: what it is, its weights, where they came from, and how far to trust them."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from coral_lightning.data.provenance import Provenance
from coral_lightning.model.calibration.unfamiliar import UnfamiliarCheck
from coral_lightning.model.network import OrdinalNetwork
from coral_lightning.model.spec import ModelSpec


class Validation(NamedTuple):
    """The model's outputs on the validation images. Intervals of any level are computed from them."""

    logits: Tensor
    values: Tensor  # the labels, in the scale's units
    subjects: Tensor  # a number that the images of one subject share


@dataclass(frozen=True)
class Calibration:
    """What is fitted after the weights have been trained. `calibration.fitting.calibrate` fits all of it."""

    validation: Validation | None = None
    unfamiliar: UnfamiliarCheck | None = None
    refitted: bool | None = None  # whether the head has refitted biases; None until the model has been calibrated
    left_out: bool = False  # whether `validation` is of the training images, each predicted by a fit without it


@dataclass(frozen=True)
class Model:
    """Everything that a checkpoint holds for prediction."""

    spec: ModelSpec
    network: OrdinalNetwork
    provenance: Provenance = field(default_factory=Provenance)
    calibration: Calibration = field(default_factory=Calibration)
    epoch: int = 0
    val_mae: float | None = None  # at the end of that epoch, before any refit
