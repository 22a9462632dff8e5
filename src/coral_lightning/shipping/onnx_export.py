"""Builds one ONNX file that goes from uint8 pixels to a decoded prediction.

The encoders and the decoder are exported separately and then joined, so that the encoders alone can be quantised.
"""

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
from coral_lightning.inference.onnx_backend import input_names, open_session, run_session
from coral_lightning.inference.predictor import Predictor
from coral_lightning.inference.torch_backend import TorchBackend
from coral_lightning.model.calibration.intervals import interval_bounds
from coral_lightning.model.decoder import Constants
from coral_lightning.ordinal.operating_point import decide
from coral_lightning.shipping.onnx_file import computed_outputs, constants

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

    def __init__(self, backend: TorchBackend) -> None:
        super().__init__()
        self.decoders, self.counts = nn.ModuleList(backend.decoders), [len(names) for names in encoded_names(backend)]
        self.values = [torch.tensor(decoder.scale.values, dtype=torch.float32) for decoder in backend.decoders]
        self.outputs = computed_outputs(backend.description)

    def forward(self, batches: Sequence[Tensor], fixed: Sequence[Tensor]) -> list[Tensor]:
        parts, results, count = iter(batches), [], len(fixed) // len(self.values)
        encoded, cases = [list(islice(parts, count)) for count in self.counts], next(parts, None)
        for number, (decoder, values) in enumerate(zip(self.decoders, self.values, strict=True)):
            *own, cutoffs, counted_ranks, thresholds = fixed[number * count : (number + 1) * count]
            outputs = decoder(encoded, cases, Constants(*own))
            rank, probabilities, flags = (outputs[name] for name in ("rank", "probabilities", "unfamiliar"))
            bounds = interval_bounds(probabilities, rank, flags, cutoffs, torch)
            labels = {"prediction": rank, "lower": bounds[:, 0], "upper": bounds[:, 1]}
            outputs |= {"bounds": bounds, "decision": decide(probabilities, flags, counted_ranks, thresholds, torch)}
            results.append(outputs | {name: values[index] for name, index in labels.items()})
        return [results[number][kind] for number, kind in self.outputs.values()]


def encoded_names(backend: TorchBackend) -> list[list[str]]:
    """Name the tensors that pass from each model's encoder to the decoder."""
    return [
        [f"encoded_{member}_{part}" for part in range(2 + len(encoder.stages))]
        for member, encoder in enumerate(backend.encoders)
    ]


def export_encoders(backend: TorchBackend) -> onnx.ModelProto:
    module = _Encoders(backend).to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    pixels = [torch.from_numpy(batch[:2]) for batch in probe_images(backend.description).values()]
    names = list(input_names(backend.description).values())
    return _export(module, pixels, names, list(chain(*encoded_names(backend))), "encoder/")


def join_decoder(encoders: onnx.ModelProto, backend: TorchBackend) -> onnx.ModelProto:
    """Return the whole graph. What a calibration sets is still among its inputs."""
    description, names, module = backend.description, list(chain(*encoded_names(backend))), _Answers(backend)
    with torch.no_grad():
        encoded = _Encoders(backend)([torch.from_numpy(batch[:2]) for batch in probe_images(description).values()])
    cases = {"cases": torch.zeros(2, dtype=torch.int64)} if description.specs[0].combine else {}
    fixed = {
        name: torch.tensor(value)
        for own in constants(description, [None] * len(backend.decoders))
        for name, value in own.items()
    }
    inputs = [*names, *cases, *fixed]
    decoder = _export(
        module, [*encoded, *cases.values()], inputs, list(module.outputs), "decoder/", list(fixed.values())
    )
    # Older runtimes refuse a newer format version, even if the file uses nothing new.
    decoder.ir_version = encoders.ir_version = onnx.helper.find_min_ir_version_for(decoder.opset_import)
    return onnx.compose.merge_models(encoders, decoder, [(name, name) for name in names], outputs=list(module.outputs))


def difference_from_torch(content: bytes, predictor: Predictor, level: float) -> float:
    """Return the largest difference in any probability, or refuse the file if it disagrees with PyTorch."""
    session, description, differences = open_session(content), predictor.description, []
    for cases in (np.array([0, 0, 0, 3, 3]), np.array([0])):
        crops = {steps: batch[: len(cases)] for steps, batch in probe_images(description).items()}
        cases = cases if description.specs[0].combine else np.arange(len(cases))
        results = run_session(session, description, crops, cases, ["rank", "probabilities", "bounds", "decision"])
        expected = predictor.infer(list(crops.values()), predictor.cutoffs(level), cases.astype(object), cases)
        for outputs, wanted in zip(results, expected, strict=True):
            found = {name: part[np.unique(cases)] for name, part in outputs.items()}
            differences.append(float(np.abs(wanted.probabilities - found["probabilities"]).max()))
            pairs = {"rank": wanted.predicted, "bounds": wanted.bounds, "decision": wanted.decisions}.items()
            wrong = [(found[name] != part).reshape(len(wanted), -1).any(1) for name, part in pairs if part is not None]
            if (
                differences[-1] <= TOLERANCE and np.any(wrong, 0).sum() <= 1
            ):  # a probe on a threshold may round either way
                continue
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


def _export(
    module: nn.Module, batches: list[Tensor], inputs: list[str], outputs: list[str], prefix: str, *fixed: list[Tensor]
) -> Any:
    """Export a module that takes batches, and then any `fixed` values. Inner names get `prefix`."""
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module.eval(),
                (batches, *fixed),
                dynamo=True,
                input_names=inputs,
                output_names=outputs,
                dynamic_shapes=[
                    [{0: torch.export.Dim("batch")}] * len(batches),
                    *([None] * len(part) for part in fixed),
                ],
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
