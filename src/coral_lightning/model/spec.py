"""What a model is, apart from its weights. It is the same JSON in a checkpoint and an ONNX file. Imports no torch."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from coral_lightning.data.images.preprocessing import Preprocessing
from coral_lightning.errors import UserError, require_choice
from coral_lightning.model.architecture import Architecture
from coral_lightning.ordinal.costs import named_cost
from coral_lightning.ordinal.scale import Scale
from coral_lightning.runs.migrations import EARLIER_PREPROCESSING

FORMAT_VERSION = 2


@dataclass(frozen=True)
class ModelSpec:
    architecture: Architecture
    scale: Scale
    preprocessing: Preprocessing
    cost: str | list[list[float]] = "absolute"  # a name, or a user's matrix
    decoding: str = "head"
    framing: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        require_choice("decoding", self.decoding, ["head", "least_cost"])

    @property
    def cost_name(self) -> str:
        return self.cost if isinstance(self.cost, str) else "file"

    def cost_matrix(self) -> np.ndarray:
        return named_cost(self.cost, self.scale) if isinstance(self.cost, str) else np.array(self.cost)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"scale": list(self.scale.ranks)}

    @staticmethod
    def from_dict(content: dict[str, Any]) -> "ModelSpec":
        steps = EARLIER_PREPROCESSING | content["preprocessing"]
        window = steps["window"]
        parts: dict[str, Any] = {
            "architecture": Architecture(**content["architecture"]),
            "scale": Scale(tuple(content["scale"])),
            "preprocessing": Preprocessing(**steps | {"window": window and tuple(window)}),
        }
        return ModelSpec(**content | parts)


def refuse_newer_format(version: Any, file: object) -> None:
    if version not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"{file} has format version {version}, newer than this release reads ({FORMAT_VERSION}). "
            "Upgrade coral-lightning."
        )
