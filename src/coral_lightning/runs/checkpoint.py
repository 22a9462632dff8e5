"""The checkpoint format: tensors and plain values only. docs/architecture.md describes it."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from coral_lightning.data.provenance import Provenance
from coral_lightning.errors import UserError
from coral_lightning.model.calibration.intervals import Intervals
from coral_lightning.model.calibration.unfamiliar import UnfamiliarCheck
from coral_lightning.model.model import Calibration, Model, TargetCalibration, Validation
from coral_lightning.model.network import restore_network
from coral_lightning.model.spec import ModelSpec
from coral_lightning.runs.directory import BEST
from coral_lightning.runs.locations import with_location
from coral_lightning.runs.migrations import FORMAT_VERSION, migrate_checkpoint
from coral_lightning.system.files import replacing

FORMAT = "coral_lightning"


def pack(model: Model) -> dict[str, Any]:
    """The content of a checkpoint. It holds no path of the user's machine."""
    calibration = model.calibration
    targets = [
        {
            "validation": part.validation and part.validation._asdict(),
            "refitted": part.refitted,
            "site_intervals": part.site_intervals and _with_tensors(vars(part.site_intervals)),
        }
        for part in calibration.targets
    ]
    unfamiliar = calibration.unfamiliar and dict(vars(calibration.unfamiliar))
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "spec": model.spec.to_dict(),
        "weights": model.network.state_dict(),
        "provenance": _with_tensors(vars(model.provenance.without_locations())),
        "calibration": {"targets": targets, "left_out": calibration.left_out, "unfamiliar": unfamiliar},
        "selection": {"epoch": model.epoch, "val_mae": model.val_mae},
    }


def unpack(content: dict[str, Any], file: Path) -> Model:
    """The reverse of `pack`. `file` is where the content came from."""
    try:
        spec, stored = ModelSpec.from_dict(content["spec"]), content["calibration"]
        targets = tuple(
            TargetCalibration(
                part["validation"] and Validation(**part["validation"]),
                part["refitted"],
                part["site_intervals"] and Intervals(**_with_arrays(part["site_intervals"])),
            )
            for part in stored["targets"]
        )
        return Model(
            spec,
            restore_network(spec.architecture, content["weights"]).eval(),
            with_location(Provenance(**_with_arrays(content["provenance"])), file),
            Calibration(targets, stored["unfamiliar"] and UnfamiliarCheck(**stored["unfamiliar"]), stored["left_out"]),
            **content["selection"],
        )
    except (KeyError, TypeError, RuntimeError) as error:
        raise UserError(f"{file} is incomplete, or its weights do not fit the installed timm: {error}") from error


def _with_tensors(parts: dict[str, Any]) -> dict[str, Any]:
    return {name: torch.tensor(part) if isinstance(part, np.ndarray) else part for name, part in parts.items()}


def _with_arrays(parts: dict[str, Any]) -> dict[str, Any]:
    return {name: part.numpy() if isinstance(part, Tensor) else part for name, part in parts.items()}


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
    """The content of a checkpoint in the current format, whichever format it was stored in."""
    content = read_tensors(file)
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise UserError(
            f"{file} is not a coral_lightning checkpoint. For one from the CORAL paper's authors, "
            "see: coral-lightning convert --help"
        )
    return migrate_checkpoint(content, file)


def load_model(path: Path) -> Model:
    """Open a checkpoint file, or the best checkpoint of a run directory."""
    if not path.exists():
        raise UserError(f"There is no model at {path}. Give a run directory or a checkpoint file.")
    if path.is_dir() and not (path / BEST).exists():
        raise UserError(f"{path} holds no {BEST}. Give one run's directory, once it has finished an epoch.")
    file = path / BEST if path.is_dir() else path
    return unpack(read_checkpoint(file), file)
