"""A model in memory: what it is, its weights, where they came from, and how far to trust them."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from coral_lightning.data.provenance import Provenance
from coral_lightning.model.calibration.intervals import Intervals
from coral_lightning.model.calibration.unfamiliar import UnfamiliarCheck
from coral_lightning.model.network import OrdinalNetwork
from coral_lightning.model.spec import ModelSpec


class Validation(NamedTuple):
    """The model's outputs on the validation images or cases. Intervals of any level are computed from them."""

    logits: Tensor
    values: Tensor  # the labels, in the scale's units
    subjects: Tensor  # a number that the images of one subject share


@dataclass(frozen=True)
class TargetCalibration:
    """What is fitted for one target after the weights have been trained."""

    validation: Validation | None = None
    refitted: bool | None = None  # whether the head has refitted biases; None until the model has been calibrated
    site_intervals: Intervals | None = None  # from a new site's images, which then take the place of `validation`


@dataclass(frozen=True)
class Calibration:
    """What is fitted after the weights have been trained. `calibration.fitting.calibrate` fits all of it."""

    targets: tuple[TargetCalibration, ...] = ()
    unfamiliar: UnfamiliarCheck | None = None
    left_out: bool = False  # whether the validation outputs are of training images, each from a fit without it

    def of(self, target: int) -> TargetCalibration:
        return self.targets[target] if self.targets else TargetCalibration()


@dataclass(frozen=True)
class Model:
    """Everything that a checkpoint holds for prediction."""

    spec: ModelSpec
    network: OrdinalNetwork
    provenance: Provenance = field(default_factory=Provenance)
    calibration: Calibration = field(default_factory=Calibration)
    epoch: int = 0
    val_mae: float | None = None  # at the end of that epoch, before any refit
