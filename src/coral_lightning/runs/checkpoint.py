"""The checkpoint format: tensors and plain values only. docs/architecture.md describes it."""

import zipfile
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from coral_lightning.data.images import Preprocessing
from coral_lightning.errors import UserError, require_choice
from coral_lightning.files import replacing
from coral_lightning.models.network import Architecture, OrdinalNetwork, restore_network
from coral_lightning.ordinal.outputs import read_logits
from coral_lightning.ordinal.scale import Scale
from coral_lightning.runs.directory import BEST

FORMAT = "coral_lightning"
FORMAT_VERSION = 1


def _no_digests() -> Tensor:
    return torch.zeros(0, dtype=torch.int64)


@dataclass
class ModelCard:
    """Everything about a model but its weights. It holds digests of images, never their names or pixels."""

    architecture: Architecture
    scale: Scale
    preprocessing: Preprocessing
    cost_name: str  # absolute, classification or file
    cost: Tensor
    decoding: str
    dataset: dict[str, Any]  # the DatasetSettings that it was trained with
    framing: dict[str, Any] | None = None
    training_counts: list[int] | None = None
    training_images: Tensor = field(default_factory=_no_digests)
    test_paths: Tensor = field(default_factory=_no_digests)
    test_images: Tensor = field(default_factory=_no_digests)
    fingerprints: dict[str, int] = field(default_factory=dict)
    validation: dict[str, Tensor] | None = None  # logits, ranks and images: intervals are calibrated on these
    refitted: bool | None = None  # whether refitting the biases was kept; None until it has been tried
    history: list[dict[str, Any]] = field(default_factory=list)  # one entry per epoch up to these weights

    def decoding_cost(self, decoding: str | None = None) -> Tensor | None:
        """The matrix to decode with, or None for the head's own rule."""
        require_choice("decoding", decoding or self.decoding, ["head", "least_cost"])
        return self.cost if (decoding or self.decoding) == "least_cost" else None


@dataclass
class Model:
    card: ModelCard
    network: OrdinalNetwork

    def validation_mae(self) -> float | None:
        card = self.card
        if card.validation is None:
            return None
        predicted = read_logits(self.network.head, card.validation["logits"], card.decoding_cost()).predicted
        values = torch.tensor(card.scale.values)
        return (values[predicted] - values[card.validation["ranks"]]).abs().mean().item()


def pack(model: Model) -> dict[str, Any]:
    card = {part.name: getattr(model.card, part.name) for part in fields(ModelCard)}
    card["architecture"] = asdict(model.card.architecture)
    card["preprocessing"] = asdict(model.card.preprocessing)
    card["scale"] = list(model.card.scale.ranks)
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "card": card,
        "weights": model.network.state_dict(),
    }


def write_checkpoint(content: dict[str, Any], file: Path) -> None:
    with replacing(file) as partial, partial.open("wb") as stream:
        try:
            torch.save(content, stream)
        except RuntimeError as error:
            # torch hides a full disk behind a complaint about its zip writer.
            raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None


def read_tensors(file: Path) -> Any:
    """The content of any torch file, without running code from it."""
    if not file.is_file():
        raise UserError(f"There is no file {file}.")
    try:
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                if archive.testzip():  # torch itself would load flipped bits without a word
                    raise zipfile.BadZipFile("wrong checksum")
        return torch.load(file, map_location="cpu", weights_only=True)
    except PermissionError:
        raise
    except Exception as error:  # a damaged file can fail in any way
        raise UserError(
            f"{file} is truncated, damaged, or not a checkpoint of plain weights. Copy it again from its run."
        ) from error


def read_checkpoint(file: Path) -> dict[str, Any]:
    content = read_tensors(file)
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise UserError(
            f"{file} is not a coral_lightning checkpoint. For one from the CORAL paper's authors, "
            "see: coral-lightning convert --help"
        )
    if content.get("format_version") != FORMAT_VERSION:
        raise UserError(
            f"{file} has format version {content.get('format_version')}, newer than this release reads "
            f"({FORMAT_VERSION}). Upgrade coral-lightning."
        )
    return content


def card_of(content: dict[str, Any]) -> ModelCard:
    card = dict(content["card"])
    card["architecture"] = Architecture(**card["architecture"])
    card["preprocessing"] = Preprocessing(**card["preprocessing"])
    card["scale"] = Scale(tuple(card["scale"]))
    return ModelCard(**card)


def load_model(path: Path) -> Model:
    """From a checkpoint file, or a run directory's best one."""
    if not path.exists():
        raise UserError(f"There is no model at {path}. Give a run directory or a checkpoint file.")
    if path.is_dir() and not (path / BEST).exists():
        raise UserError(f"{path} holds no {BEST}. Give one run's directory, once it has finished an epoch.")
    content = read_checkpoint(path / BEST if path.is_dir() else path)
    try:
        card = card_of(content)
        network = restore_network(card.architecture, content["weights"])
    except (KeyError, TypeError, RuntimeError) as error:
        raise UserError(f"{path} is incomplete, or its weights do not fit the installed timm: {error}") from error
    return Model(card, network.eval())
