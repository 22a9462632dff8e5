"""Where a model looks: each location's share in raising the grade.

The share is a late stage's activations times their gradient. Under average pooling and a linear head, as for CORAL on
a ResNet, the shares add up to the score exactly.
"""

import math
import os
from itertools import count
from pathlib import Path
from urllib.parse import quote

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from coral_lightning.errors import UserError
from coral_lightning.inference.inputs import Loaded, stacked_crops
from coral_lightning.inference.predictor import Predictor
from coral_lightning.inference.torch_backend import TorchBackend
from coral_lightning.model.backbones import stage_names
from coral_lightning.model.devices import true_fp32
from coral_lightning.model.network import OrdinalNetwork, as_grid
from coral_lightning.system.outputs import OutputGuard

_SHOWN_SIZE = 256
_RAISES, _LOWERS = np.array([255, 30, 0]), np.array([0, 110, 255])


def contributions(network: OrdinalNetwork, pixels: Tensor, target: int = 0) -> Tensor:
    """(batch, rows, columns), from the last stage whose locations still matter."""
    # VGG ends in a pooling, whose input gives the same shares at twice the resolution.
    modules = {name: network.backbone.get_submodule(name) for name in stage_names(network.backbone)}
    stages = [name for name, module in modules.items() if not isinstance(module, torch.nn.MaxPool2d)][-3:]
    with torch.enable_grad(), true_fp32(), network.recording(stages, lambda output: output) as outputs:
        features = network.features(pixels.float().requires_grad_())
        severity = network.heads[target].severity(network.heads[target](features.cpu())).sum()
        gradients = torch.autograd.grad(severity, [outputs[name] for name in stages]) if stages else ()
    size = network.architecture.image_size
    for name, gradient in zip(stages[::-1], gradients[::-1], strict=True):
        shares = as_grid(outputs[name].detach().cpu() * gradient.cpu(), size).sum(1)
        if shares.ndim == 2:
            # A transformer's class and register tokens come first. After its last block, only they have a gradient.
            grids = ((size.height // patch, size.width // patch) for patch in count(1))
            rows, columns = next(grid for grid in grids if math.prod(grid) <= shares.shape[1])
            shares = shares[:, shares.shape[1] - rows * columns :].unflatten(1, (rows, columns))
        if shares[0].numel() > 1 and shares.any():
            return shares
    if all(as_grid(gradient, size)[0, 0].numel() < 4 for gradient in gradients):
        raise UserError(f"{network.architecture.backbone} has no stage that keeps locations, so it gives no heat maps.")
    return torch.zeros(len(pixels), 1, 1)


def draw_heatmaps(predictor: Predictor, crops: list[np.ndarray], target: int = 0) -> list[Image.Image]:
    """From a batch for each preprocessing. Red raises the grade and blue lowers it, against the image's median."""
    backend = predictor.backend
    if not isinstance(backend, TorchBackend):
        raise UserError("Heat maps need gradients, which an ONNX file cannot give. Use the checkpoint.")
    heat, size = torch.zeros(()), predictor.preprocessings[0].size
    shown = [round(_SHOWN_SIZE * side / max(size)) for side in size]
    for model in backend.models:
        batch = crops[predictor.description.preprocessings.index(model.spec.preprocessing)]
        with backend.lock:
            shares = contributions(model.network, torch.tensor(batch).to(backend.device), target)
        shares = shares - shares.flatten(1).median(1).values[:, None, None]
        shares = shares / shares.abs().amax((1, 2), keepdim=True).clamp(min=1e-20)
        heat = heat + torch.nn.functional.interpolate(shares[:, None], shown, mode="bilinear")[:, 0]
    return [_overlay(crop, part) for crop, part in zip(crops[0], heat.numpy() / len(backend.models), strict=True)]


class HeatmapWriter:
    """Saves a picture for each image of a batch, under the image's path from the input's folder."""

    def __init__(self, predictor: Predictor, folder: Path, source: Path, overwrite: bool) -> None:
        source = source.expanduser().absolute()
        self.predictor, self.folder, self.overwrite = predictor, folder.expanduser(), overwrite
        self.base = next(above for above in (source, *source.parents) if above.is_dir())
        if source.is_dir() and self.folder.resolve().is_relative_to(source.resolve()):
            raise UserError("heatmaps must lie outside input, or they would be read as images the next time.")

    def __call__(self, items: list[Loaded]) -> None:
        for number, target in enumerate(self.predictor.scales):
            self._write(items, draw_heatmaps(self.predictor, stacked_crops(items), number), target)

    def _write(self, items: list[Loaded], pictures: list[Image.Image], target: str) -> None:
        for item, picture in zip(items, pictures, strict=True):
            path = Path(os.path.abspath(item.name))  # noqa: PTH100 (keeps links)
            name = str(path.relative_to(self.base if path.is_relative_to(self.base) else path.anchor))
            parts = [name.removesuffix(".png"), *(f"face{number}" for number in item.face[:1]), quote(target, safe=" ")]
            file = self.folder / ".".join([*filter(None, parts), "png"])
            with OutputGuard("predict", [file], [item.name], self.overwrite).writing(file) as partial:
                picture.save(partial, "PNG", compress_level=1)


def _overlay(crop: np.ndarray, heat: np.ndarray) -> Image.Image:
    grey = np.asarray(Image.fromarray(crop).convert("L").resize(heat.shape[::-1], Image.Resampling.BICUBIC))[..., None]
    opacity, colour = 0.6 * np.abs(heat)[..., None], np.where(heat[..., None] > 0, _RAISES, _LOWERS)
    return Image.fromarray(((1 - opacity) * grey + opacity * colour).astype(np.uint8))
