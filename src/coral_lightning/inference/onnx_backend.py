"""Runs an exported file in ONNX Runtime, and reads and writes the model's description in it. Imports no torch."""

import base64
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from coral_lightning.data.images.preprocessing import Preprocessing
from coral_lightning.data.provenance import Provenance
from coral_lightning.errors import UserError
from coral_lightning.inference.backend import Description, inference_batch_size
from coral_lightning.model.calibration.intervals import Intervals
from coral_lightning.model.spec import ModelSpec
from coral_lightning.ordinal.predictions import OUTPUTS, column_name
from coral_lightning.runs.locations import with_location
from coral_lightning.runs.migrations import FORMAT_VERSION, migrate_onnx_description
from coral_lightning.system.parallel import usable_threads

METADATA_KEY = "coral_lightning"


class OnnxBackend:
    """A `Backend` for an exported file."""

    def __init__(self, file: Path) -> None:
        if not file.is_file():
            raise UserError(f"There is no model at {file}.")
        try:
            self._session = open_session(file)
        except Exception as error:  # ONNX Runtime's exceptions share no base
            raise UserError(f"{file} is truncated, damaged, or not an ONNX file. Export it again.") from error
        metadata = self._session.get_modelmeta().custom_metadata_map
        if METADATA_KEY not in metadata:
            raise UserError(f"{file} lacks the description that this release's export writes. Export it again.")
        content = migrate_onnx_description(json.loads(metadata[METADATA_KEY], object_hook=_array_from_json), file)
        self.file, self.flip = file, bool(content["flip"])
        # Those of the file's own outputs `lower` and `upper`.
        self.level, self.intervals = (json.loads(metadata.get(key, "null")) for key in ("level", "intervals"))
        self.description = Description(
            [ModelSpec.from_dict(spec) for spec in content["specs"]],
            [with_location(Provenance(**provenance), file) for provenance in content["provenances"]],
            [part and Intervals(**part) for part in content["intervals"]],
            content["flags_unfamiliar"],
            content["validation_maes"],
        )
        self.batch_size = inference_batch_size("cpu", max(steps.size.area for steps in self.description.preprocessings))

    def run(self, crops: Mapping[Preprocessing, np.ndarray], cases: np.ndarray) -> list[dict[str, np.ndarray]]:
        return run_session(self._session, self.description, crops, cases)

    def validation_predictions(self, target: int) -> None:
        """The file keeps only the scores that its intervals need."""


def run_session(
    session: onnxruntime.InferenceSession,
    description: Description,
    crops: Mapping[Preprocessing, np.ndarray],
    cases: np.ndarray,
    wanted: Sequence[str] = (*OUTPUTS, "deciding"),
) -> list[dict[str, np.ndarray]]:
    """For each target, those of the `wanted` outputs that the file has."""
    feed = {name: crops[steps] for steps, name in input_names(description).items()}
    feed |= {"cases": cases.astype(np.int64)} if description.specs[0].combine else {}
    present = {output.name for output in session.get_outputs()}
    names = [{name: output_name(target.name, name) for name in wanted} for target in description.targets]
    asked = list(present.intersection(full for own in names for full in own.values()))
    found = dict(zip(asked, session.run(asked, feed), strict=True))
    return [{name: found[full] for name, full in own.items() if full in found} for own in names]


def output_name(target: str, output: str) -> str:
    """All the targets share the outputs that concern only the image."""
    return output if output in ("unfamiliar", "distance") else column_name(target, output)


def open_session(model: Path | bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = usable_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # between batches the cores decode images
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def input_names(description: Description) -> dict[Preprocessing, str]:
    return {steps: f"pixels_{index}" if index else "pixels" for index, steps in enumerate(description.preprocessings)}


def description_to_json(description: Description, flip: bool) -> str:
    provenances = [replace(part.without_locations(), sketches=part.sketches[:0]) for part in description.provenances]
    content = {
        "format_version": FORMAT_VERSION,
        "specs": [spec.to_dict() for spec in description.specs],
        "provenances": list(map(vars, provenances)),
        "intervals": [part and vars(part) for part in description.intervals],
        "flags_unfamiliar": description.flags_unfamiliar,
        "validation_maes": description.validation_maes,
        "flip": flip,
    }
    return json.dumps(content, default=lambda array: {"dtype": array.dtype.str, "base64": _base64(array)})


def _base64(array: np.ndarray) -> str:
    return base64.b64encode(array.tobytes()).decode()


def _array_from_json(content: dict[str, Any]) -> Any:
    is_array = content.keys() == {"dtype", "base64"}
    return np.frombuffer(base64.b64decode(content["base64"]), content["dtype"]) if is_array else content
