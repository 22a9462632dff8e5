"""What a model is, apart from its weights. Checkpoints and ONNX files both hold this. Imports no torch."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from coral_lightning.data.images.preprocessing import Preprocessing, Size
from coral_lightning.errors import require_choice
from coral_lightning.ordinal.adjustment import Adjustment
from coral_lightning.ordinal.costs import named_cost
from coral_lightning.ordinal.operating_point import OperatingPoint
from coral_lightning.ordinal.scale import Scale

_PLAIN_FIELDS = ("framing", "combine", "unfamiliar_limit")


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
    more_ranks: tuple[int, ...] = ()  # the number of ranks of each target after the first


@dataclass(frozen=True)
class TargetSpec:
    """One thing that a model predicts, and the steps from its head's distribution to the answer."""

    name: str  # "" unless `dataset.targets` names it
    scale: Scale
    cost: str | list[list[float]] = "absolute"  # a name, or a user's matrix
    decoding: str = "head"
    adjustment: Adjustment | None = None
    operating_point: OperatingPoint | None = None

    def __post_init__(self) -> None:
        require_choice("decoding", self.decoding, ["head", "least_cost"])

    @property
    def cost_name(self) -> str:
        return self.cost if isinstance(self.cost, str) else "file"

    def cost_matrix(self) -> np.ndarray:
        return named_cost(self.cost, self.scale) if isinstance(self.cost, str) else np.array(self.cost)

    def to_dict(self) -> dict[str, Any]:
        moved, point = self.adjustment, self.operating_point
        return {"name": self.name, "ranks": list(self.scale.ranks), "cost": self.cost, "decoding": self.decoding} | {
            "adjustment": moved and {"slope": moved.slope, "shifts": list(moved.shifts)},
            "operating_point": point and point._asdict(),
        }

    @staticmethod
    def from_dict(content: dict[str, Any]) -> "TargetSpec":
        moved, point, scale = content["adjustment"], content["operating_point"], Scale(tuple(content["ranks"]))
        fitted = moved and Adjustment(moved["slope"], tuple(moved["shifts"])), point and OperatingPoint(**point)
        return TargetSpec(content["name"], scale, content["cost"], content["decoding"], *fitted)


@dataclass(frozen=True)
class ModelSpec:
    """A model's network, its targets, and the steps before the network."""

    architecture: Architecture
    targets: tuple[TargetSpec, ...]
    preprocessing: Preprocessing
    framing: dict[str, Any] | None = None  # where the landmarks lie in a face model's training images
    combine: str | None = None  # how the images of a case are joined, if the model grades cases
    unfamiliar_limit: float = 1.0  # a new site may raise the distance beyond which an image is unfamiliar

    @property
    def scale(self) -> Scale:
        """That of the first target."""
        return self.targets[0].scale

    @property
    def scales(self) -> dict[str, Scale]:
        return {target.name: target.scale for target in self.targets}

    def with_targets(self, **changes: Any) -> "ModelSpec":
        """With the same change to every target."""
        return replace(self, targets=tuple(replace(target, **changes) for target in self.targets))

    def to_dict(self) -> dict[str, Any]:
        """As plain values, in the stored format."""
        network, steps = self.architecture, self.preprocessing
        layers = {key: getattr(network, key) for key in ("stages", "normalize", "pooling")}
        return {
            "backbone": {"name": network.backbone} | layers,
            "head": {"name": network.head, "ordered": network.ordered},
            "preprocessing": asdict(steps) | {"size": list(steps.size), "stored": list(steps.stored)},
            "targets": [target.to_dict() for target in self.targets],
        } | {key: getattr(self, key) for key in _PLAIN_FIELDS}

    @staticmethod
    def from_dict(content: dict[str, Any]) -> "ModelSpec":
        """The reverse of `to_dict`."""
        layers, head, steps = dict(content["backbone"]), content["head"], content["preprocessing"]
        size, targets = Size(*steps["size"]), tuple(map(TargetSpec.from_dict, content["targets"]))
        shapes = {"size": size, "stored": Size(*steps["stored"]), "window": steps["window"] and tuple(steps["window"])}
        first, *more = (len(target.scale) for target in targets)
        architecture = Architecture(
            layers.pop("name"), head["name"], first, size, head["ordered"], **layers, more_ranks=(*more,)
        )
        plain = {key: content[key] for key in _PLAIN_FIELDS}
        return ModelSpec(architecture, targets, Preprocessing(**steps | shapes), **plain)


def decoder_constants(specs: Sequence[ModelSpec], target: int) -> list[np.ndarray]:
    """Whether a target is adjusted, its slope, its shifts, and the limit for unfamiliar images.

    An ensemble is adjusted only as an exported whole, and keeps that adjustment with its first member.
    """
    moved = specs[0].targets[target].adjustment
    slope, shifts = moved or Adjustment.none(len(specs[0].targets[target].scale))
    numbers = [slope], shifts, [np.mean([spec.unfamiliar_limit for spec in specs])]
    return [np.array([moved is not None]), *(np.array(part, np.float32) for part in numbers)]
