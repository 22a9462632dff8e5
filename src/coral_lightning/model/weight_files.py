"""Loading a user's file of backbone weights, whole or not at all."""

import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

from coral_lightning.errors import UserError, paste


def read_weight_file(file: Path) -> dict[str, Any]:
    from safetensors.torch import load_file

    try:
        is_safetensors = file.suffix.lower() == ".safetensors"
        content = dict(load_file(file) if is_safetensors else torch.load(file, "cpu", weights_only=True))
    except Exception as error:  # a foreign file can fail in any way
        raise UserError(f"{file} is not a state dict or a safetensors file ({type(error).__name__}).") from error
    if content.get("format") == "coral_lightning":
        raise UserError(
            f"{file} is a trained model. To start from it, drop backbone.pretrained and give {paste('init', str(file))}"
        )
    for wrapper in ("state_dict_ema", "model_ema", "state_dict", "model"):
        if isinstance(content.get(wrapper), dict):
            content = content[wrapper]
            break
    return {str(name).removeprefix("module."): value for name, value in content.items()}


def load_weight_file(backbone: Any, file: Path, name: str) -> None:
    """timm's own loader passes over missing keys, and would leave those weights random."""
    # timm's converters rename the keys of an original release, and resize position embeddings.
    family = sys.modules[type(backbone).__module__]
    convert = getattr(family, "checkpoint_filter_fn", None)
    advice = "Give that model's state dict, or choose the backbone that the file belongs to."
    weights = {} if file.suffix == ".npz" else read_weight_file(file)
    try:
        if file.suffix == ".npz":
            return backbone.load_pretrained(str(file))
        if convert:
            weights = convert(weights, backbone)
        elif convert := getattr(family, "_filter_fn", None):
            weights = convert(weights)
        missing, extra = backbone.load_state_dict(weights, strict=False)
    except Exception as error:
        raise UserError(f"{file} does not hold weights for {name} ({type(error).__name__}). {advice}") from error
    if missing:
        raise UserError(f"{file} is missing {len(missing):,} of the weights of {name}, such as {missing[0]}. {advice}")
    # A ResNet-34 holds every key of a ResNet-18. Only classifiers, which are dropped, may be left over.
    if extra := [key for key in extra if _lies_in_a_stage(key, backbone)]:
        raise UserError(f"{file} has {len(extra):,} weights that {name} lacks, such as {extra[0]}. {advice}")


def _lies_in_a_stage(key: str, backbone: nn.Module) -> bool:
    top = key.partition(".")[0]
    is_block = isinstance(getattr(backbone, top, None), nn.Sequential | nn.ModuleList)
    return is_block and top not in ("head", "classifier", "fc") and key.endswith(".weight")
