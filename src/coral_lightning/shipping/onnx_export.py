"""Builds one ONNX file that goes from uint8 pixels to a decoded prediction.

The encoders and the decoder are exported separately and then joined, so that the encoders alone can be quantised.
"""

import json
import logging
import warnings
from collections.abc import Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from coral_lightning.errors import UserError, first_line
from coral_lightning.inference.backend import Description
from coral_lightning.inference.onnx_backend import METADATA_KEY, description_to_json, input_names, open_session
from coral_lightning.inference.predictor import Predictor
from coral_lightning.inference.torch_backend import TorchBackend
from coral_lightning.model.calibration.intervals import interval_bounds
from coral_lightning.ordinal.predictions import OUTPUTS

TOLERANCE = 1e-3


class _Encoders(nn.Module):
    def __init__(self, backend: TorchBackend) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(backend.encoders)
        self.inputs = [backend.description.preprocessings.index(model.spec.preprocessing) for model in backend.models]

    def forward(self, pixels: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(self.encoders, self.inputs, strict=True)
        return [part for encoder, index in pairs for part in encoder(pixels[index])]


class _Answers(nn.Module):
    """Computes the file's outputs. A label that is a word comes out as its index on the scale."""

    def __init__(self, backend: TorchBackend, cutoffs: np.ndarray | None) -> None:
        super().__init__()
        self.cutoffs = torch.zeros(len(backend.decoder.scale)) if cutoffs is None else torch.tensor(cutoffs)
        self.decoder, self.counts = backend.decoder, [len(names) for names in encoded_names(backend)]
        self.values = torch.tensor(self.decoder.scale.values, dtype=torch.float32)
        self.names = ["prediction", *OUTPUTS[:2], *["lower", "upper"] * (cutoffs is not None), "bounds", *OUTPUTS[2:]]

    def forward(self, encoded: Sequence[Tensor]) -> list[Tensor]:
        parts = iter(encoded)
        outputs = self.decoder([list(islice(parts, count)) for count in self.counts])
        rank = outputs["rank"]
        bounds = interval_bounds(outputs["probabilities"], rank, outputs["unfamiliar"], self.cutoffs, torch)
        labels = {"prediction": rank, "lower": bounds[:, 0], "upper": bounds[:, 1]}
        outputs |= {"bounds": bounds} | {name: self.values[index] for name, index in labels.items()}
        return [outputs[name] for name in self.names]


def encoded_names(backend: TorchBackend) -> list[list[str]]:
    """Name the tensors that pass from each model's encoder to the decoder."""
    return [
        [f"encoded_{member}_{part}" for part in range(1 + len(encoder.stages))]
        for member, encoder in enumerate(backend.encoders)
    ]


def export_encoders(backend: TorchBackend) -> onnx.ModelProto:
    module = _Encoders(backend).to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    pixels = [torch.from_numpy(batch[:2]) for batch in probe_images(backend.description).values()]
    names = list(input_names(backend.description).values())
    return _export(module, pixels, names, list(chain(*encoded_names(backend))), "encoder/")


def join_decoder(encoders: onnx.ModelProto, backend: TorchBackend, cutoffs: np.ndarray | None, level: float) -> bytes:
    """Return the whole file. The cutoffs are constants, because onnxruntime-web has no inputs with defaults."""
    description, names = backend.description, list(chain(*encoded_names(backend)))
    module = _Answers(backend, cutoffs)
    with torch.no_grad():
        encoded = _Encoders(backend)([torch.from_numpy(batch[:2]) for batch in probe_images(description).values()])
    decoder = _export(module, encoded, names, module.names, "decoder/")
    # Older runtimes refuse a newer format version, even if the file uses nothing new.
    decoder.ir_version = encoders.ir_version = onnx.helper.find_min_ir_version_for(decoder.opset_import)
    whole = onnx.compose.merge_models(encoders, decoder, [(name, name) for name in names], outputs=module.names)
    metadata = _plain_metadata(description, None if cutoffs is None else level)
    onnx.helper.set_model_props(
        whole, metadata | {METADATA_KEY: description_to_json(description, backend.encoders[0].flip)}
    )
    return whole.SerializeToString()


def difference_from_torch(content: bytes, backend: TorchBackend, cutoffs: np.ndarray | None) -> float:
    """Return the largest difference in any probability, or refuse the file if it disagrees with PyTorch."""
    session, description, differences = open_session(content), backend.description, []
    for count in (5, 1):
        crops = {steps: batch[:count] for steps, batch in probe_images(description).items()}
        feed = {name: crops[steps] for steps, name in input_names(description).items()}
        rank, probabilities, bounds = session.run(["rank", "probabilities", "bounds"], feed)
        expected = Predictor(backend).infer(list(crops.values()), cutoffs)
        differences.append(float(np.abs(expected.probabilities - probabilities).max()))
        # One probe that sits on a threshold may round either way.
        mismatches = (expected.predicted != rank) | (cutoffs is not None and (expected.bounds != bounds).any(1))
        if not differences[-1] <= TOLERANCE or mismatches.sum() > 1:
            raise UserError(
                f"The exported model disagrees with PyTorch (by {differences[-1]:.2g} in probability), so it was not "
                "kept. Upgrade onnxscript and onnxruntime, or choose another backbone."
            )
    return max(differences)


def probe_images(description: Description) -> dict[Any, np.ndarray]:
    """Make images of coarse blotches, which vary a network's output more than white noise does."""
    coarse = 255 * torch.rand(5, 3, 6, 6, generator=torch.Generator().manual_seed(0))
    resized = {
        steps: nn.functional.interpolate(coarse, steps.size, mode="bilinear") for steps in description.preprocessings
    }
    return {steps: batch.permute(0, 2, 3, 1).byte().contiguous().numpy() for steps, batch in resized.items()}


def _export(module: nn.Module, batches: list[Tensor], inputs: list[str], outputs: list[str], prefix: str) -> Any:
    """Export a module that takes a list of batches. Inner names get `prefix`, so that two graphs can be joined."""
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module.eval(),
                (batches,),
                dynamo=True,
                input_names=inputs,
                output_names=outputs,
                dynamic_shapes=[[{0: torch.export.Dim("batch")}] * len(batches)],
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = first_line(error.__cause__ or error)
        raise UserError(f"PyTorch cannot export this model to ONNX: {cause}") from error
    assert program is not None
    graph = program.model.graph
    for node in graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of the machine that exported it
        node.name = f"{prefix}{node.name}"
    for value in [*graph.initializers.values(), *(value for node in graph.all_nodes() for value in node.outputs)]:
        if value.name not in outputs:
            value.name = f"{prefix}{value.name}"
    return program.model_proto


def _plain_metadata(description: Description, level: float | None) -> dict[str, str]:
    """Describe the labels and the preprocessing for programs that run the file without this package."""
    spec = description.specs[0]
    entries = {"ranks": spec.scale.ranks, "level": level, "framing": spec.framing}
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
    return {name: json.dumps(value) for name, value in entries.items()}
