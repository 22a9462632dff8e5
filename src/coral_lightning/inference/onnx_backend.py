"""Runs an exported file in ONNX Runtime, and reads and writes the model's description in it. Imports no torch."""

import base64
import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from coral_lightning.data.images.preprocessing import Preprocessing
from coral_lightning.data.provenance import Provenance
from coral_lightning.errors import UserError
from coral_lightning.inference.backend import Description, inference_batch_size
from coral_lightning.model.calibration.intervals import Calibration
from coral_lightning.model.spec import FORMAT_VERSION, ModelSpec, refuse_newer_format
from coral_lightning.ordinal.outputs import Outputs
from coral_lightning.system.parallel import usable_threads

METADATA_KEY = "coral_lightning"
_PRIVATE_KEYS = ("root", "file", "splits")  # the file gets shipped; the paths on the machine that trained it do not


class OnnxBackend:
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
        content = json.loads(metadata[METADATA_KEY], object_hook=_array_from_json)
        refuse_newer_format(content["format_version"], file)
        self.flip: bool = content["flip"]
        self.description = Description(
            [ModelSpec.from_dict(spec) for spec in content["specs"]],
            [Provenance(**provenance) for provenance in content["provenances"]],
            content["calibration"] and Calibration(**content["calibration"]),
            content["flags_unfamiliar"],
        )
        self.batch_size = inference_batch_size("cpu", max(steps.size for steps in self.description.preprocessings))

    def run(self, crops: Mapping[Preprocessing, np.ndarray], thresholds: np.ndarray) -> Outputs:
        feed = {name: crops[steps] for steps, name in input_names(self.description).items()}
        outputs = Outputs(*self._session.run(Outputs._fields, feed))
        return outputs._replace(bounds=_bounds(outputs, thresholds))


def _bounds(outputs: Outputs, thresholds: np.ndarray) -> np.ndarray:
    """Compute `plausibility.interval` in NumPy, because the file's own bounds are for one level only."""
    ranks, predicted = np.arange(len(thresholds), dtype=np.float32), outputs.rank[:, None].astype(np.float32)
    deviations = ranks - (outputs.probabilities * ranks).sum(1, keepdims=True)
    spread = np.sqrt((outputs.probabilities * deviations**2).sum(1, keepdims=True).clip(min=1e-6))
    plausibility = 1 / (1 + (deviations * np.sign(ranks - predicted) / spread).clip(min=0))
    kept = np.where((plausibility >= thresholds) | outputs.unfamiliar[:, None], ranks, predicted)
    return np.stack([kept.min(1), kept.max(1)], axis=1).astype(np.int64)


def open_session(model: Path | bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = usable_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # between batches the cores decode images
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def input_names(description: Description) -> dict[Preprocessing, str]:
    return {steps: f"pixels_{index}" if index else "pixels" for index, steps in enumerate(description.preprocessings)}


def description_to_json(description: Description, flip: bool) -> str:
    provenances = [
        replace(part, dataset=part.dataset | dict.fromkeys(_PRIVATE_KEYS), sketches=part.sketches[:0])
        for part in description.provenances
    ]
    content = {
        "format_version": FORMAT_VERSION,
        "specs": [spec.to_dict() for spec in description.specs],
        "provenances": list(map(vars, provenances)),
        "calibration": description.calibration and vars(description.calibration),
        "flags_unfamiliar": description.flags_unfamiliar,
        "flip": flip,
    }
    return json.dumps(content, default=lambda array: {"dtype": array.dtype.str, "base64": _base64(array)})


def _base64(array: np.ndarray) -> str:
    return base64.b64encode(array.tobytes()).decode()


def _array_from_json(content: dict[str, Any]) -> Any:
    is_array = content.keys() == {"dtype", "base64"}
    return np.frombuffer(base64.b64decode(content["base64"]), content["dtype"]) if is_array else content
