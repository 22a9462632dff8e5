"""Feature extractors: any timm model, a user's registered one, and a tiny one for demos and tests."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from coral_lightning.errors import UserError
from coral_lightning.model.spec import Architecture
from coral_lightning.model.weight_files import load_weight_file
from coral_lightning.plugins import BACKBONES

_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def create_backbone(architecture: Architecture, pretrained: bool | str, zero_init_residual: bool) -> nn.Module:
    """`pretrained` is a switch for the published weights, or the path of a local file."""
    name, size = architecture.backbone, architecture.image_size.key
    if isinstance(pretrained, str) and not Path(pretrained).is_file():
        raise UserError(f"backbone.pretrained={pretrained} is not true, false or an existing weights file.")
    if name in BACKBONES:
        module = BACKBONES[name](size, pretrained is True)
    else:
        module = _from_timm(name, size, pretrained is True, zero_init_residual)
    if isinstance(pretrained, str):
        load_weight_file(module, Path(pretrained), name)
    if architecture.stages is not None:
        if not hasattr(module, "prune_intermediate_layers") or not 0 < architecture.stages <= len(stage_names(module)):
            raise UserError(f"{name} cannot be cut to backbone.stages={architecture.stages}. Drop that key.")
        count = len(module.feature_info) - len(stage_names(module)) + architecture.stages
        module.prune_intermediate_layers([count - 1], prune_head=False)
        module.reset_classifier(0, "avg")
        module.feature_info = module.feature_info[:count]
    return module


def input_statistics(backbone: nn.Module) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and the standard deviation of each colour, as timm records them."""
    known = _IMAGENET | dict(getattr(backbone, "pretrained_cfg", None) or {})
    return known["mean"], known["std"]


def weights_licence(backbone: nn.Module) -> str | None:
    """The licence of a backbone's published weights, as timm records it."""
    return (getattr(backbone, "pretrained_cfg", None) or {}).get("license")


def stage_names(backbone: nn.Module, prefix: str = "") -> list[str]:
    """The submodules whose outputs mark the backbone's progress, from early to late. A stem is no stage."""
    if listed := getattr(backbone, "feature_info", None):
        stages = [stage["module"] for stage in listed if stage.get("reduction", 4) > 2]
        return [name for name in stages if name in dict(backbone.named_modules())]
    children = dict(backbone.named_children())
    with_weights = [name for name, child in children.items() if next(child.parameters(), None) is not None]
    if len(with_weights) == 1 and next(children[with_weights[0]].children(), None) is not None:
        return stage_names(children[with_weights[0]], f"{prefix}{with_weights[0]}.")
    activations = [name for name, child in children.items() if isinstance(child, nn.ReLU | nn.GELU | nn.SiLU)]
    return [prefix + name for name in (activations if len(activations) > 1 else with_weights)]


def _tiny(image_size: int | list[int], pretrained: bool) -> nn.Module:
    if pretrained:
        raise UserError("backbone=tiny has no published weights. Use backbone.pretrained=false or a file.")
    layers: list[nn.Module] = []
    channels = 3
    for width, stride in [(16, 2), (32, 2), (32, 1), (64, 2), (64, 1), (128, 2)]:
        layers += [nn.Conv2d(channels, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU()]
        channels = width
    module: Any = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
    module.pretrained_cfg = {"mean": (0.5,) * 3, "std": (0.25,) * 3}
    return module


BACKBONES["tiny"] = _tiny


def _from_timm(name: str, image_size: int | list[int], pretrained: bool, zero_init_residual: bool) -> Any:
    import timm  # takes seconds, which the tiny backbone need not pay

    # Only registered names: "hf-hub:" and the like would make a checkpoint depend on the network.
    try:
        is_known, defaults = timm.is_model(name), timm.get_pretrained_cfg(name)
    except RuntimeError:
        is_known = False
    if not is_known:
        raise UserError(
            f"timm has no model {name!r}. timm.list_pretrained() gives the values of backbone.name. If your own "
            "module registers it, add plugins=[module], or import that module first."
        )
    options: dict[str, Any] = {}
    if defaults and defaults.fixed_input_size:
        options["img_size"] = image_size if isinstance(image_size, int) else tuple(image_size)
    if timm.models.is_model_in_modules(name, ["resnet"]):
        options["zero_init_last"] = zero_init_residual
    try:
        if pretrained and defaults and defaults.hf_hub_id:
            options["pretrained_cfg_overlay"] = _locate_weights(defaults.hf_hub_id)
        module: Any = timm.create_model(name, pretrained=pretrained, num_classes=0, **options)
    except Exception as error:  # the hub's client has no one exception type
        if not pretrained:
            raise
        raise UserError(
            f"Cannot get pretrained weights for {name} ({type(error).__name__}). Connect to huggingface.co, "
            "give a local file with backbone.pretrained=FILE, or train with backbone.pretrained=false."
        ) from error
    if timm.models.is_model_in_modules(name, ["vgg"]):
        module.pre_logits.register_forward_pre_hook(_enlarge_to_seven)
    return module


def _locate_weights(repository: str) -> dict[str, Any]:
    """Point timm to downloaded weights, or it would ask the hub at every run. Else get ready to download them."""
    from huggingface_hub import constants, try_to_load_from_cache

    if isinstance(file := try_to_load_from_cache(repository, "model.safetensors"), str):
        return {"file": file, "custom_load": False}
    # A timeout of years, set to mean "never", overflows in the hub's client.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 3600)
    return {}


def _enlarge_to_seven(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """VGG's own adaptive pooling as two products, since on a GPU the pooling has no deterministic gradient."""
    (maps,) = inputs
    if min(maps.shape[-2:]) >= 7:
        return maps
    eyes = (torch.eye(side, device=maps.device) for side in maps.shape[-2:])
    rows, columns = (functional.adaptive_avg_pool1d(eye, max(7, len(eye))).to(maps.dtype) for eye in eyes)
    return rows.T @ maps @ columns
