"""Feature extractors: any timm model, and a tiny one for demos and tests."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from coral_lightning.errors import UserError

TINY = "tiny"


class Backbone(NamedTuple):
    module: nn.Module
    width: int
    mean: tuple[float, ...]
    std: tuple[float, ...]


def create_backbone(
    name: str, image_size: int, pretrained: bool | str = False, zero_init_residual: bool = True
) -> Backbone:
    """`pretrained` is a switch for the hub's weights, or the path of a local file."""
    if isinstance(pretrained, str) and not Path(pretrained).is_file():
        raise UserError(f"backbone.pretrained={pretrained} is not true, false or an existing weights file.")
    if name == TINY:
        return _tiny(pretrained)
    return _from_timm(name, image_size, pretrained, zero_init_residual)


def _tiny(pretrained: bool | str) -> Backbone:
    if pretrained is True:
        raise UserError("backbone=tiny has no published weights. Use backbone.pretrained=false or a file.")
    layers: list[nn.Module] = []
    channels = 3
    for width, stride in [(16, 2), (32, 2), (32, 1), (64, 2), (64, 1), (128, 2)]:
        layers += [nn.Conv2d(channels, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU()]
        channels = width
    module = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    if isinstance(pretrained, str):
        try:
            module.load_state_dict(torch.load(pretrained, map_location="cpu", weights_only=True))
        except Exception as error:
            raise _unfit_weights(pretrained, TINY, error) from error
    return Backbone(module, channels, (0.5, 0.5, 0.5), (0.25, 0.25, 0.25))


def _from_timm(name: str, image_size: int, pretrained: bool | str, zero_init_residual: bool) -> Backbone:
    import timm  # takes seconds, which the tiny backbone need not pay

    # Only built-in names: "hf-hub:" and the like would make a checkpoint depend on the network.
    try:
        defaults = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    except RuntimeError:
        defaults = None
    if defaults is None:
        raise UserError(f"timm has no model {name!r}. timm.list_pretrained() gives the values of backbone.name.")

    options: dict[str, Any] = {}
    if defaults.fixed_input_size:
        options["img_size"] = image_size
    if timm.models.is_model_in_modules(name, ["resnet"]):
        options["zero_init_last"] = zero_init_residual
    if isinstance(pretrained, str):
        options["pretrained_cfg_overlay"] = {"file": pretrained}
    try:
        module: Any = timm.create_model(name, pretrained=bool(pretrained), num_classes=0, **options)
    except Exception as error:  # the hub and the weight loaders share no exception type
        if isinstance(pretrained, str):
            raise _unfit_weights(pretrained, name, error) from error
        if not pretrained:
            raise
        raise UserError(
            f"Cannot get pretrained weights for {name} ({type(error).__name__}). Connect to huggingface.co, "
            "give a local file with backbone.pretrained=FILE, or train with backbone.pretrained=false."
        ) from error
    width = getattr(module, "head_hidden_size", module.num_features)  # they differ for VGG
    return Backbone(module, width, tuple(defaults.mean), tuple(defaults.std))


def _unfit_weights(file: str, name: str, error: Exception) -> UserError:
    return UserError(
        f"{file} does not hold weights for {name} ({type(error).__name__}). "
        "Give that model's state dict, or choose the backbone that the file belongs to."
    )
