"""What a predictor needs from whatever runs the model. Imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from coral_lightning.data.images.preprocessing import Preprocessing
from coral_lightning.data.provenance import Provenance
from coral_lightning.model.calibration.intervals import Intervals
from coral_lightning.model.spec import ModelSpec, TargetSpec
from coral_lightning.ordinal.predictions import Predictions


@dataclass(frozen=True)
class Description:
    """What is known about one model or an ensemble. The first two lists have an entry for each member."""

    specs: list[ModelSpec]
    provenances: list[Provenance]
    intervals: list[Intervals | None]  # for each target
    flags_unfamiliar: bool
    validation_maes: list[float | None]  # for each target

    @property
    def targets(self) -> tuple[TargetSpec, ...]:
        return self.specs[0].targets

    @property
    def preprocessings(self) -> list[Preprocessing]:
        """The distinct preprocessings of the members."""
        return list(dict.fromkeys(spec.preprocessing for spec in self.specs))


class Backend(Protocol):
    """Runs a model on batches of pixels."""

    description: Description
    batch_size: int

    def run(self, crops: Mapping[Preprocessing, np.ndarray], cases: np.ndarray) -> list[dict[str, np.ndarray]]:
        """From one uint8 batch for each preprocessing to the arrays that `OUTPUTS` names, for each target.

        `cases` holds the place of the first image of each image's case.
        """

    def validation_predictions(self, target: int) -> Predictions | None:
        """The predictions for the validation images, if the model keeps them."""


def inference_batch_size(device_type: str, area: int) -> int:
    pixels_per_batch = (32 if device_type == "cpu" else 256) * 120**2
    return min(256, max(1, pixels_per_batch // area))
