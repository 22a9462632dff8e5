"""The whole model as a plain module: pixels, normalisation, backbone, head."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from coral_lightning.errors import UserError, require_choice
from coral_lightning.models.backbones import create_backbone
from coral_lightning.ordinal.heads import HEADS, CoralHead, OrdinalHead


@dataclass(frozen=True)
class Architecture:
    """All that it takes to rebuild a network for its stored weights."""

    backbone: str
    head: str
    num_ranks: int
    image_size: int
    ordered: bool = True
    normalize: bool = True


class OrdinalNetwork(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(
        self, architecture: Architecture, pretrained: bool | str = False, zero_init_residual: bool = True
    ) -> None:
        super().__init__()
        self.architecture = architecture
        backbone = create_backbone(architecture.backbone, architecture.image_size, pretrained, zero_init_residual)
        self.backbone = backbone.module
        self.head = _create_head(architecture, backbone.width)
        mean, std = (backbone.mean, backbone.std) if architecture.normalize else ((0.0,) * 3, (1.0,) * 3)
        self.register_buffer("mean", 255 * torch.tensor(mean).view(3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(std).view(3, 1, 1))

    def forward(self, pixels: Tensor) -> Tensor:
        """From (batch, height, width, 3) in 0..255 to the head's logits."""
        return self.head(self.features(pixels))

    def features(self, pixels: Tensor) -> Tensor:
        images = pixels.permute(0, 3, 1, 2).to(self.mean.dtype)  # channels-last without a copy
        return self.backbone((images - self.mean) / self.std)

    @torch.no_grad()
    def check_image_size(self) -> None:
        size, was_training = self.architecture.image_size, self.training
        try:
            self.eval()(torch.zeros(1, size, size, 3))
        except (RuntimeError, AssertionError) as error:
            raise UserError(
                f"{self.architecture.backbone} cannot take image_size={size} ({error}). Choose another size."
            ) from error
        finally:
            self.train(was_training)


def restore_network(architecture: Architecture, weights: dict[str, Tensor]) -> OrdinalNetwork:
    """A network that takes over `weights`, without first drawing random ones."""
    with _SkipRandomStart():
        network = OrdinalNetwork(architecture)
    network.load_state_dict(weights, assign=True)
    return network.float()


class _SkipRandomStart(TorchFunctionMode):
    """Building on the meta device would also drop the buffers that many timm models do not store."""

    _DRAWS = frozenset([Tensor.normal_, Tensor.uniform_, nn.init.normal_, nn.init.uniform_, nn.init.kaiming_uniform_])

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._DRAWS:
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs or {}))


def _create_head(architecture: Architecture, width: int) -> OrdinalHead:
    require_choice("head", architecture.head, list(HEADS))
    if architecture.head == "coral":
        return CoralHead(width, architecture.num_ranks, architecture.ordered)
    return HEADS[architecture.head](width, architecture.num_ranks)
