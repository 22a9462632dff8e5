"""The parts of an exported file that follow from its calibration: constants, outputs and metadata. Imports no torch."""

import json
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import TensorProto

from coral_lightning.errors import UserError
from coral_lightning.inference.backend import Description
from coral_lightning.inference.onnx_backend import METADATA_KEY, description_to_json, input_names, output_name
from coral_lightning.inference.predictor import Predictor
from coral_lightning.model.spec import decoder_constants
from coral_lightning.ordinal.operating_point import DECISIONS, OperatingPoint
from coral_lightning.ordinal.predictions import column_name

_CONSTANTS = ("is_adjusted", "slope", "shifts", "unfamiliar_limit", "cutoffs", "counted_ranks", "thresholds")
_TYPES = {
    "prediction": TensorProto.FLOAT,
    "rank": TensorProto.INT64,
    "probabilities": TensorProto.FLOAT,
    "lower": TensorProto.FLOAT,
    "upper": TensorProto.FLOAT,
    "bounds": TensorProto.INT64,
    "unfamiliar": TensorProto.BOOL,
    "expected_error": TensorProto.FLOAT,
    "inconsistencies": TensorProto.INT64,
    "distance": TensorProto.FLOAT,
    "decision": TensorProto.INT64,
    "deciding": TensorProto.BOOL,
}


def constants(description: Description, cutoffs: Sequence[np.ndarray | None]) -> list[dict[str, np.ndarray]]:
    """For each target, the values that a calibration sets, by their names in the graph."""
    found = []
    for number, (target, own) in enumerate(zip(description.targets, cutoffs, strict=True)):
        count, point = len(target.scale), target.operating_point or OperatingPoint(1, 0.5, 0.5)
        values = [
            *decoder_constants(description.specs, number),
            np.zeros(count, np.float32) if own is None else own,
            point.counted_ranks(count),
            np.array([point.no_below, point.yes_from], np.float32),
        ]
        found.append({f"constants/{number}/{name}": value for name, value in zip(_CONSTANTS, values, strict=True)})
    return found


def computed_outputs(description: Description) -> dict[str, tuple[int, str]]:
    """Every output that the graph computes, with its target and its kind. A file shows only those that apply."""
    kinds = [kind for kind in _TYPES if kind != "deciding" or description.specs[0].combine == "max"]
    pairs = [(number, target, kind) for number, target in enumerate(description.targets) for kind in kinds]
    return {output_name(target.name, kind): (number, kind) for number, target, kind in pairs}


def calibrated_file(model: onnx.ModelProto, predictor: Predictor, level: float, flip: bool) -> bytes:
    """Write what the predictor knows into the model, and return the whole file."""
    description, cutoffs, graph = predictor.description, predictor.cutoffs(level), model.graph
    values = {name: value for own in constants(description, cutoffs) for name, value in own.items()}
    # They are no inputs with defaults, because onnxruntime-web has none.
    present = [(part, entry) for part in (graph.input, graph.initializer) for entry in part if entry.name in values]
    if len(present) < len(values):
        raise UserError("This file was exported by an earlier release. Export it again, and calibrate the new file.")
    for part, entry in present:
        part.remove(entry)
    graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in values.items())
    del graph.output[:]
    for name, (number, kind) in computed_outputs(description).items():
        target = description.targets[number]
        is_unknown = {
            "lower": cutoffs[number] is None,
            "upper": cutoffs[number] is None,
            "decision": not target.operating_point,
        }
        if not is_unknown.get(kind):
            shape = ["batch", *{"probabilities": [len(target.scale)], "bounds": [2]}.get(kind, [])]
            graph.output.append(onnx.helper.make_tensor_value_info(name, _TYPES[kind], shape))  # type: ignore[arg-type]
    plain = _plain_metadata(description) | {"intervals": predictor.intervals}
    plain["level"] = None if all(own is None for own in cutoffs) else level
    metadata = {name: json.dumps(value) for name, value in plain.items()}
    onnx.helper.set_model_props(model, metadata | {METADATA_KEY: description_to_json(description, flip)})
    return model.SerializeToString()


def _plain_metadata(description: Description) -> dict[str, object]:
    """Describe the labels and the preprocessing for programs that run the file without this package."""
    spec = description.specs[0]
    entries: dict[str, object] = {"framing": spec.framing, "combine": spec.combine, "decisions": DECISIONS}
    entries |= {column_name(name, "ranks"): scale.ranks for name, scale in spec.scales.items()}
    for steps, name in input_names(description).items():
        entries[name.replace("pixels", "preprocessing")] = {
            "layout": "uint8 RGB, (batch, height, width, 3), upright",
            "window": steps.window,
            "resize": steps.stored[::-1],  # the width first, as Pillow takes it
            "interpolation": "Pillow bilinear",
            "centre_crop": steps.size[::-1],
            "white_level": steps.white_level,
            "background": "white",
            "convert_to_srgb": steps.colour_profiles,
        }
    return entries
