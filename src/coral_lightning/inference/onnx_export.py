"""One ONNX file that goes from uint8 pixels to a decoded prediction."""

import json
import logging
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn

from coral_lightning.errors import UserError
from coral_lightning.files import replacing
from coral_lightning.inference.predictor import Predictor
from coral_lightning.ordinal.intervals import interval
from coral_lightning.ordinal.outputs import read_logits

_TOLERANCE = 1e-3


class _Decoder(nn.Module):
    """Logits to the file's outputs. Word labels come out as their steps on the scale."""

    values: Tensor
    cost: Tensor | None

    def __init__(self, predictor: Predictor, level: float) -> None:
        super().__init__()
        self.network = predictor.models[0].network
        self.threshold = predictor.threshold(level)
        self.register_buffer("values", torch.tensor(predictor.scale.values, dtype=torch.float32))
        self.register_buffer("cost", None if predictor.cost is None else predictor.cost.float())
        self.names = ["prediction", "rank", "probabilities"] + ["lower", "upper"] * (self.threshold is not None)

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        rank, distribution, _ = read_logits(self.network.head, self.network(pixels), self.cost)
        bounds = () if self.threshold is None else interval(distribution, rank, self.threshold)
        return self.values[rank], rank, distribution, *(self.values[bound] for bound in bounds)


def export_onnx(predictor: Predictor, file: Path, level: float) -> float:
    """Keep the file only if onnxruntime agrees with PyTorch. Returns their largest difference in probability."""
    module = _Decoder(predictor, level).eval().to(memory_format=torch.contiguous_format)
    pixels = _probe_images(predictor.models[0].card.preprocessing.size)
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module,
                (pixels[:2],),
                dynamo=True,
                input_names=["pixels"],
                output_names=module.names,
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(f"PyTorch cannot export this backbone to ONNX: {cause}") from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of the machine that exported it
    program.model.metadata_props.update(_metadata(predictor, level if module.threshold is not None else None))
    with replacing(file) as partial:
        partial.write_bytes(program.model_proto.SerializeToString())
        session = onnxruntime.InferenceSession(partial, providers=["CPUExecutionProvider"])
        return max(_difference(session, module, batch) for batch in (pixels, pixels[:1]))


def _probe_images(size: int) -> Tensor:
    """Coarse blotches, which move a network's output more than white noise does."""
    coarse = torch.rand(5, 3, 6, 6, generator=torch.Generator().manual_seed(0))
    return (255 * nn.functional.interpolate(coarse, size, mode="bilinear")).permute(0, 2, 3, 1).byte().contiguous()


def _difference(session: onnxruntime.InferenceSession, module: _Decoder, pixels: Tensor) -> float:
    with torch.no_grad():
        expected = dict(zip(module.names, (output.numpy() for output in module(pixels)), strict=True))
    actual = dict(zip(module.names, session.run(module.names, {"pixels": pixels.numpy()}), strict=True))
    difference = float(np.abs(expected["probabilities"] - actual["probabilities"]).max())
    # One probe that sits on a threshold may round either way.
    mismatches = max(int((expected[name] != actual[name]).sum()) for name in expected if name != "probabilities")
    if not difference <= _TOLERANCE or mismatches > 1:
        raise UserError(
            f"The exported model disagrees with PyTorch (by {difference:.2g} in probability), so it was not kept. "
            "Upgrade onnxscript and onnxruntime, or choose another backbone."
        )
    return difference


def _metadata(predictor: Predictor, level: float | None) -> dict[str, str]:
    card = predictor.models[0].card
    steps = card.preprocessing
    preprocessing = {
        "layout": "uint8 RGB, (batch, height, width, 3), upright",
        "window": steps.window,
        "resize": [steps.stored, steps.stored],
        "interpolation": "Pillow bilinear",
        "centre_crop": [steps.size, steps.size],
        "white_level": steps.white_level,
        "background": "white",
    }
    entries = {
        "ranks": card.scale.ranks,
        "preprocessing": preprocessing,
        "level": level,
        "framing": card.framing,
    }
    return {name: json.dumps(value) for name, value in entries.items()}
