"""The checkpoint format: tensors and plain values only. docs/architecture.md describes it."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from coral_lightning.data.provenance import Provenance
from coral_lightning.errors import UserError
from coral_lightning.model.calibration.unfamiliar import Familiarity
from coral_lightning.model.model import Model, Validation
from coral_lightning.model.network import restore_network
from coral_lightning.model.spec import FORMAT_VERSION, ModelSpec, refuse_newer_format
from coral_lightning.runs.directory import BEST
from coral_lightning.runs.migrations import from_version_1
from coral_lightning.system.files import replacing

FORMAT = "coral_lightning"


def pack(model: Model) -> dict[str, Any]:
    provenance = vars(model.provenance).items()
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "spec": model.spec.to_dict(),
        "weights": model.network.state_dict(),
        "provenance": {name: torch.tensor(part) if isinstance(part, np.ndarray) else part for name, part in provenance},
        "validation": model.validation and model.validation._asdict(),
        "familiarity": model.familiarity and dict(vars(model.familiarity)),
        "selection": {"refitted": model.refitted, "epoch": model.epoch, "val_mae": model.val_mae},
    }


def unpack(content: dict[str, Any], file: object) -> Model:
    try:
        spec = ModelSpec.from_dict(content["spec"])
        return Model(
            spec,
            restore_network(spec.architecture, content["weights"]).eval(),
            provenance_of(content),
            content["validation"] and Validation(**content["validation"]),
            content["familiarity"] and Familiarity(**content["familiarity"]),
            **content["selection"],
        )
    except (KeyError, TypeError, RuntimeError) as error:
        raise UserError(f"{file} is incomplete, or its weights do not fit the installed timm: {error}") from error


def provenance_of(content: dict[str, Any]) -> Provenance:
    stored = content["provenance"].items()
    parts: dict[str, Any] = {name: part.numpy() if isinstance(part, Tensor) else part for name, part in stored}
    return Provenance(**parts)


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
    """In the current format, whichever it was stored in."""
    content = read_tensors(file)
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise UserError(
            f"{file} is not a coral_lightning checkpoint. For one from the CORAL paper's authors, "
            "see: coral-lightning convert --help"
        )
    refuse_newer_format(content.get("format_version"), file)
    return from_version_1(content) if content["format_version"] == 1 else content


def load_model(path: Path) -> Model:
    """From a checkpoint file, or a run directory's best one."""
    if not path.exists():
        raise UserError(f"There is no model at {path}. Give a run directory or a checkpoint file.")
    if path.is_dir() and not (path / BEST).exists():
        raise UserError(f"{path} holds no {BEST}. Give one run's directory, once it has finished an epoch.")
    return unpack(read_checkpoint(path / BEST if path.is_dir() else path), path)
