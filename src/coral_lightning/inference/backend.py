"""What a predictor needs from whatever runs the model. Imports no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from coral_lightning.data.images.preprocessing import Preprocessing
from coral_lightning.data.provenance import Provenance
from coral_lightning.model.calibration.intervals import Intervals
from coral_lightning.model.spec import ModelSpec
from coral_lightning.ordinal.predictions import Predictions


@dataclass(frozen=True)
class Description:
    """What is known about one model or an ensemble. The lists have one entry for each member."""

    specs: list[ModelSpec]
    provenances: list[Provenance]
    intervals: Intervals | None
    flags_unfamiliar: bool

    @property
    def preprocessings(self) -> list[Preprocessing]:
        """The distinct preprocessings of the members."""
        return list(dict.fromkeys(spec.preprocessing for spec in self.specs))


class Backend(Protocol):
    """Runs a model on batches of pixels."""

    description: Description
    batch_size: int

    def run(self, crops: Mapping[Preprocessing, np.ndarray]) -> Sequence[np.ndarray]:
        """From one uint8 batch for each preprocessing to the arrays that `OUTPUTS` names."""

    def validation_predictions(self) -> Predictions | None:
        """The predictions for the validation images, if the model keeps them."""


def inference_batch_size(device_type: str, area: int) -> int:
    pixels_per_batch = (32 if device_type == "cpu" else 256) * 120**2
    return min(256, max(1, pixels_per_batch // area))
