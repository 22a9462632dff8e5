"""The keys that several commands share."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from omegaconf import MISSING

from coral_lightning.settings import as_list

if TYPE_CHECKING:
    from coral_lightning.inference.predictor import Predictor


@dataclass
class CommandOptions:
    overwrite: bool = False
    plugins: list[str] = field(default_factory=list)


@dataclass
class ModelOptions(CommandOptions):
    model: Any = MISSING  # a run directory, a checkpoint, a list of them, or an ONNX file
    precision: str = "fp32"
    flip: bool = False
    decoding: str | None = None
    level: float = 0.9
    intervals: str = "overall"

    @property
    def models(self) -> list[str]:
        return list(map(str, as_list(self.model)))


@dataclass
class InferenceOptions(ModelOptions):
    device: str = "auto"
    white_level: float | None = None

    def load(self) -> "Predictor":
        from coral_lightning.inference.loading import load

        return load(
            self.models, self.device, self.precision, self.flip, self.decoding, self.intervals, self.white_level
        )
