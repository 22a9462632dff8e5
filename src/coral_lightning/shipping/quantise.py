"""Quantises the encoders to INT8, and calibrates the models again for the quantised features."""

import logging
import math
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import torch
from onnxruntime import quantization
from torch import Tensor

from coral_lightning.data.dataset import Dataset
from coral_lightning.errors import UserError
from coral_lightning.inference.onnx_backend import input_names, open_session
from coral_lightning.inference.own_data import own_training_set
from coral_lightning.inference.torch_backend import TorchBackend
from coral_lightning.model.calibration.fitting import calibrate, validation_errors
from coral_lightning.model.decoder import Decoder
from coral_lightning.model.model import Model
from coral_lightning.scoring.operating_points import choose_operating_point
from coral_lightning.settings import DatasetSettings
from coral_lightning.shipping.onnx_export import encoded_names
from coral_lightning.system.parallel import usable_threads

_RANGE_IMAGES, _RANGE_BATCH = 256, 8
_TOLERATED_LOSS, _GREATEST_LOSS = 0.02, 0.25  # shares of the MAE


@dataclass(frozen=True)
class Quantised:
    encoders: onnx.ModelProto
    models: list[Model]
    verdict: str  # the validation MAE before and after


class _Feeds(quantization.CalibrationDataReader):
    def __init__(self, feeds: Iterator[dict[str, np.ndarray]]) -> None:
        self.feeds = feeds

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.feeds, None)


def quantise(encoders: onnx.ModelProto, backend: TorchBackend, moved: DatasetSettings) -> Quantised:
    """Quantise the encoders, or refuse if the result is clearly worse on the validation images."""
    names = input_names(backend.description)
    datasets = [_own_images(model, moved) for model in backend.models]
    images = [{name: dataset.images.prepared_as(steps) for steps, name in names.items()} for dataset in datasets]

    def feed(member: int, rows: np.ndarray) -> dict[str, np.ndarray]:
        return {name: part.crops(rows) for name, part in images[member].items()}

    def encode(session: int, member: int, rows: np.ndarray) -> list[Tensor]:
        return list(map(torch.from_numpy, sessions[session].run(encoded_names(backend)[member], feed(member, rows))))

    sample = np.random.RandomState(0).permutation(datasets[0].rows("train"))[:_RANGE_IMAGES]
    batches = np.array_split(sample, math.ceil(len(sample) / _RANGE_BATCH))
    quantised = _quantise_graph(encoders, _Feeds(feed(0, rows) for rows in batches))
    sessions = [open_session(graph.SerializeToString()) for graph in (encoders, quantised)]

    models, pairs = [], []
    for member, (model, dataset) in enumerate(zip(backend.models, datasets, strict=True)):
        fit, parts = partial(calibrate, model, dataset, batch_size=backend.batch_size), model.calibration.targets
        nothing = [torch.zeros(1)] * len(parts) if model.calibration.left_out else None
        plain = fit(partial(encode, 0, member), class_weights=[None] * len(parts), training_images=2, left_out=nothing)
        # Leaving an image out moves its logits by as much in INT8 as it did before.
        left_out = nothing and [before - now for before, now in zip(_logits(model), _logits(plain), strict=True)]
        weights = [
            torch.ones(len(spec.scale)) if part.refitted else None
            for spec, part in zip(model.spec.targets, parts, strict=True)
        ]
        models.append(_with_operating_points(fit(partial(encode, 1, member), class_weights=weights, left_out=left_out)))
        pairs.append((model if nothing else plain, models[-1]))
    return Quantised(
        quantised, models, " ".join(_verdict(pairs, target) for target in range(len(backend.decoders))).strip()
    )


def _verdict(pairs: list[tuple[Model, Model]], target: int) -> str:
    """Compare the models before and after on one target, and refuse a clear loss."""
    before, after = (
        np.concatenate([validation_errors(model, target) for model in side]) for side in zip(*pairs, strict=True)
    )
    if not len(losses := after - before):
        return ""
    name = pairs[0][0].spec.targets[target].name
    is_beyond_noise = losses.mean() > 2 * losses.std() / math.sqrt(len(losses))
    is_ruinous = losses.mean() > _GREATEST_LOSS * before.mean() and (losses > 0).sum() > 2
    if is_ruinous or (is_beyond_noise and losses.mean() > _TOLERATED_LOSS * before.mean()):
        raise UserError(
            f"INT8 raises the validation MAE{f' of {name}' * bool(name)} from {before.mean():.3f} to "
            f"{after.mean():.3f}, "
            "so no file was written. Export with precision=fp32, or train a ResNet, which quantises well."
        )
    return f"Validation MAE{f' of {name}' * bool(name)}: {before.mean():.3f} before, {after.mean():.3f} in INT8."


def _logits(model: Model) -> list[Tensor]:
    return [part.validation.logits for part in model.calibration.targets if part.validation]


def _with_operating_points(model: Model) -> Model:
    """INT8 moves the scores, so each promise needs new thresholds."""
    targets = list(model.spec.targets)
    for number, spec in enumerate(targets):
        if (point := spec.operating_point) and (validation := Decoder([model], number).validation_predictions()):
            chosen = choose_operating_point(validation, point.at_least, point.sensitivity, point.specificity)
            targets[number] = replace(spec, operating_point=chosen)
    return replace(model, spec=replace(model.spec, targets=(*targets,)))


def _own_images(model: Model, moved: DatasetSettings) -> Dataset:
    if any(target.adjustment for target in model.spec.targets):
        raise UserError(
            "INT8 would undo this model's calibration. Export the run in INT8 first, and calibrate that file."
        )
    if not (validation := model.calibration.of(0).validation):
        raise UserError("INT8 is checked and calibrated on validation images, and this model has none.")
    dataset = own_training_set(model.provenance, moved, model.spec.preprocessing, model.spec.scales)
    train, val, needed = dataset.counts("train").sum(), dataset.counts("val").sum(), len(validation.values)
    if train != needed if model.calibration.left_out else not train or val < needed:
        raise UserError(
            f"INT8 needs the model's training and validation images, and {dataset.images.root} lacks some. "
            "Set dataset.root."
        )
    return dataset


def _quantise_graph(encoders: onnx.ModelProto, feeds: _Feeds) -> onnx.ModelProto:
    os.environ.setdefault("ORT_INTRA_OP_NUM_THREADS", str(usable_threads()))  # the quantiser takes no session options
    logging.disable(logging.WARNING)  # the quantiser writes advice to the root logger
    try:
        with tempfile.TemporaryDirectory() as folder:
            plain, quantised = Path(folder, "plain.onnx"), Path(folder, "int8.onnx")
            onnx.save(encoders, plain)
            quantization.quantize_static(
                plain,
                quantised,
                feeds,
                op_types_to_quantize=["Conv", "MatMul", "Gemm", "Add", "Relu", "MaxPool"],
                nodes_to_exclude=_sensitive_nodes(encoders.graph),
                per_channel=True,
                reduce_range=True,  # full-range weights saturate on CPUs without VNNI
                activation_type=quantization.QuantType.QUInt8,
                weight_type=quantization.QuantType.QInt8,
            )
            return onnx.load(quantised)
    finally:
        logging.disable(logging.NOTSET)


def _sensitive_nodes(graph: onnx.GraphProto) -> list[str]:
    """Name the nodes that stay in fp32. In a ConvNeXt they do little of the work but cause most of INT8's error.

    They are depthwise convolutions, convolutions that cut the image into patches, and additions with no ReLU after
    them. A ResNet has none of these, so all of it is quantised.
    """
    shapes = {weight.name: weight.dims for weight in graph.initializer}
    relu_inputs = {node.input[0] for node in graph.node if node.op_type == "Relu"}

    def is_sensitive(node: onnx.NodeProto) -> bool:
        if node.op_type == "Conv" and node.input[1] in shapes:
            _, channels_per_group, *kernel = shapes[node.input[1]]
            strides = next((list(item.ints) for item in node.attribute if item.name == "strides"), None)
            return channels_per_group == 1 or (kernel == strides and max(kernel) > 1)
        return node.op_type == "Add" and node.output[0] not in relu_inputs

    return [node.name for node in graph.node if is_sensitive(node)]
