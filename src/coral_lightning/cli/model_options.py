"""The keys that `predict` and `evaluate` share."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from omegaconf import MISSING

if TYPE_CHECKING:
    from coral_lightning.inference.predictor import Predictor


@dataclass
class ModelOptions:
    model: Any = MISSING  # a run directory, a checkpoint, or a list of them
    device: str = "auto"
    precision: str = "fp32"
    flip: bool = False
    decoding: str | None = None
    level: float = 0.9

    def load(self) -> "Predictor":
        from coral_lightning.inference.predictor import load

        paths = self.model if isinstance(self.model, list) else [self.model]
        return load([str(path) for path in paths], self.device, self.precision, self.flip, self.decoding)
