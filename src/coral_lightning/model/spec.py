"""What a model is, apart from its weights. Checkpoints and ONNX files both hold this. Imports no torch."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from coral_lightning.data.images.preprocessing import Preprocessing, Size
from coral_lightning.errors import UserError, require_choice
from coral_lightning.ordinal.costs import named_cost
from coral_lightning.ordinal.scale import Scale


@dataclass(frozen=True)
class Architecture:
    """All that it takes to rebuild a network for its stored weights."""

    backbone: str
    head: str
    num_ranks: int
    image_size: Size
    ordered: bool = True
    normalize: bool = True
    stages: int | None = None  # how many of the backbone's stages are kept, if not all
    pooling: str = "last"  # "stages" gives the head a score that is computed from several stages


@dataclass(frozen=True)
class ModelSpec:
    """A model's network, its scale, and the steps before and after the network."""

    architecture: Architecture
    scale: Scale
    preprocessing: Preprocessing
    cost: str | list[list[float]] = "absolute"  # a name, or a user's matrix
    decoding: str = "head"
    framing: dict[str, Any] | None = None  # where the landmarks lie in a face model's training images

    def __post_init__(self) -> None:
        require_choice("decoding", self.decoding, ["head", "least_cost"])

    @property
    def cost_name(self) -> str:
        return self.cost if isinstance(self.cost, str) else "file"

    def cost_matrix(self) -> np.ndarray:
        return named_cost(self.cost, self.scale) if isinstance(self.cost, str) else np.array(self.cost)

    def to_dict(self) -> dict[str, Any]:
        """As plain values, in the stored format."""
        network, steps = self.architecture, self.preprocessing
        target = {"name": "", "ranks": list(self.scale.ranks), "head": network.head, "ordered": network.ordered}
        return {
            "backbone": {"name": network.backbone, "stages": network.stages, "normalize": network.normalize}
            | {"pooling": network.pooling},
            "preprocessing": asdict(steps) | {"size": list(steps.size), "stored": list(steps.stored)},
            "targets": [target | {"cost": self.cost, "decoding": self.decoding}],
            "combine": None,
            "framing": self.framing,
        }

    @staticmethod
    def from_dict(content: dict[str, Any]) -> "ModelSpec":
        """The reverse of `to_dict`."""
        backbone, steps, target = content["backbone"], content["preprocessing"], content["targets"][0]
        size, scale = Size(*steps["size"]), Scale(tuple(target["ranks"]))
        if len(content["targets"]) > 1 or content["combine"]:
            raise UserError("This model needs a newer release. Upgrade coral-lightning.")
        shapes = {"size": size, "stored": Size(*steps["stored"]), "window": steps["window"] and tuple(steps["window"])}
        flags = target["ordered"], backbone["normalize"]
        architecture = Architecture(
            backbone["name"], target["head"], len(scale), size, *flags, backbone["stages"], backbone["pooling"]
        )
        preprocessing = Preprocessing(**steps | shapes)
        return ModelSpec(architecture, scale, preprocessing, target["cost"], target["decoding"], content["framing"])
