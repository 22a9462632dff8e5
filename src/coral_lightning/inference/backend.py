"""What a predictor needs from whatever runs the model. Imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from coral_lightning.data.images.preprocessing import Preprocessing
from coral_lightning.data.provenance import Provenance
from coral_lightning.model.calibration.intervals import Calibration
from coral_lightning.model.spec import ModelSpec
from coral_lightning.ordinal.outputs import Outputs


@dataclass(frozen=True)
class Description:
    """Of one model or an ensemble. The lists have one entry per member."""

    specs: list[ModelSpec]
    provenances: list[Provenance]
    calibration: Calibration | None
    flags_unfamiliar: bool

    @property
    def preprocessings(self) -> list[Preprocessing]:
        """Each distinct one, once."""
        return list(dict.fromkeys(spec.preprocessing for spec in self.specs))


class Backend(Protocol):
    description: Description
    batch_size: int

    def run(self, crops: Mapping[Preprocessing, np.ndarray], thresholds: np.ndarray) -> Outputs:
        """From uint8 batches, one for each of the description's preprocessings."""


def inference_batch_size(device_type: str, image_size: int) -> int:
    pixels_per_batch = (32 if device_type == "cpu" else 256) * 120**2
    return min(256, max(1, pixels_per_batch // image_size**2))
