"""Quantises the encoders to INT8, and calibrates the models again for the quantised features."""

import logging
import math
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import torch
from onnxruntime import quantization
from torch import Tensor

from coral_lightning.data.images.preprocessing import Preprocessing
from coral_lightning.data.prepare import load_images
from coral_lightning.data.read.labels import label_values
from coral_lightning.errors import UserError
from coral_lightning.inference.evaluation import read_own_source
from coral_lightning.inference.onnx_backend import input_names, open_session
from coral_lightning.inference.torch_backend import TorchBackend
from coral_lightning.model.calibration.fitting import calibrate
from coral_lightning.model.decoder import Decoder
from coral_lightning.model.model import Model
from coral_lightning.settings import DatasetSettings
from coral_lightning.shipping.onnx_export import encoded_names
from coral_lightning.system.parallel import usable_threads

_RANGE_IMAGES, _RANGE_BATCH = 256, 8
_TOLERATED_LOSS, _GREATEST_LOSS = 0.02, 0.25  # shares of the MAE


@dataclass(frozen=True)
class Quantised:
    encoders: onnx.ModelProto
    models: list[Model]
    mae_before: float
    mae_after: float


@dataclass(frozen=True)
class _Images:
    """A model's own training and validation rows. `crops` gives any rows as each input of the file needs them."""

    train: pd.DataFrame
    val: pd.DataFrame
    crops: Callable[[np.ndarray], dict[str, np.ndarray]]


class _Feeds(quantization.CalibrationDataReader):
    def __init__(self, feeds: Iterator[dict[str, np.ndarray]]) -> None:
        self.feeds = feeds

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.feeds, None)


def quantise(encoders: onnx.ModelProto, backend: TorchBackend, moved: DatasetSettings) -> Quantised:
    """Quantise the encoders, or refuse if the result is clearly worse on the validation images."""
    names = input_names(backend.description)
    images = [_find_images(model, names, moved) for model in backend.models]
    sample = images[0].train["slot"].sample(frac=1, random_state=0).to_numpy()[:_RANGE_IMAGES]
    batches = np.array_split(sample, math.ceil(len(sample) / _RANGE_BATCH))
    quantised = _quantise_graph(encoders, _Feeds(map(images[0].crops, batches)))

    sessions = [open_session(graph.SerializeToString()) for graph in (encoders, quantised)]

    def encode(session: int, member: int, rows: np.ndarray) -> list[Tensor]:
        outputs = sessions[session].run(encoded_names(backend)[member], images[member].crops(rows))
        return list(map(torch.from_numpy, outputs))

    models, before, after = [], list[np.ndarray](), list[np.ndarray]()
    for member, (model, own) in enumerate(zip(backend.models, images, strict=True)):
        weights = torch.ones(len(model.spec.scale)) if model.refitted else None
        models.append(calibrate(model, partial(encode, 1, member), backend.batch_size, own.train, own.val, weights))
        plain = calibrate(model, partial(encode, 0, member), backend.batch_size, own.train[:2], own.val, None)
        for errors, version in ((before, plain), (after, models[-1])):
            assert version.validation
            errors.append(Decoder([version]).errors(version.validation).abs().numpy())
    mae_before, losses = np.concatenate(before).mean(), np.concatenate(after) - np.concatenate(before)
    is_beyond_noise = losses.mean() > 2 * losses.std() / math.sqrt(len(losses))
    is_ruinous = losses.mean() > _GREATEST_LOSS * mae_before and (losses > 0).sum() > 2
    if is_ruinous or (is_beyond_noise and losses.mean() > _TOLERATED_LOSS * mae_before):
        raise UserError(
            f"INT8 raises the validation MAE from {mae_before:.3f} to {mae_before + losses.mean():.3f}, so no file was "
            "written. Export with precision=fp32, or train a ResNet, which quantises well."
        )
    return Quantised(quantised, models, float(mae_before), float(mae_before + losses.mean()))


def _find_images(model: Model, names: dict[Preprocessing, str], moved: DatasetSettings) -> _Images:
    if not model.validation:
        raise UserError("INT8 is checked and calibrated on validation images, and this model has none.")
    source = read_own_source(model.provenance, moved)
    loaded = {steps: load_images(source.root, source.table, steps, skip_bad=True) for steps in names}
    table = loaded[model.spec.preprocessing][0]
    table["slot"] = range(len(table))
    is_trained, is_validated = (
        table["digest"].isin(digests)
        for digests in (model.provenance.training_images, model.provenance.validation_images)
    )
    table = table.assign(split=np.select([is_validated, is_trained], ["val", "train"], "")).query("split != ''")
    table["value"] = label_values(table, model.spec.scale, allow_other_numbers=True) if len(table) else 0.0
    table["rank"] = model.spec.scale.indices(table["value"].to_numpy())
    train, val = (table[table["split"] == name] for name in ("train", "val"))
    if train.empty or len(val) < len(model.validation.values):
        raise UserError(
            f"INT8 needs the model's training and validation images, and {source.root} lacks some. Set dataset.root."
        )

    def crops(rows: np.ndarray) -> dict[str, np.ndarray]:
        return {names[steps]: steps.centre(cache.pixels[cache.slots[rows]]) for steps, (_, cache) in loaded.items()}

    return _Images(train, val, crops)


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
