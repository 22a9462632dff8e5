"""The whole model as a plain module: pixels, normalisation, backbone, head."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from coral_lightning.data.images.preprocessing import Size
from coral_lightning.errors import UserError
from coral_lightning.model.backbones import create_backbone, input_statistics, stage_names
from coral_lightning.model.heads import OrdinalHead
from coral_lightning.model.spec import Architecture
from coral_lightning.plugins import HEADS


class OrdinalNetwork(nn.Module):
    mean: Tensor
    std: Tensor
    _frozen: Sequence[str] = ()

    def __init__(
        self, architecture: Architecture, pretrained: bool | str = False, zero_init_residual: bool = True
    ) -> None:
        super().__init__()
        self.architecture, head_type = architecture, HEADS[architecture.head]
        self.backbone = create_backbone(architecture, pretrained, zero_init_residual)
        mean, std = input_statistics(self.backbone) if architecture.normalize else ((0.0,) * 3, (1.0,) * 3)
        self.register_buffer("mean", 255 * torch.tensor(mean).view(3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(std).view(3, 1, 1))
        width, sizes = self._width(), (architecture.num_ranks, *architecture.more_ranks)
        self.projection = nn.Linear(width, len(sizes)) if architecture.pooling == "stages" else None
        first, *more = (
            head_type.create(len(sizes) if self.projection else width, size, architecture.ordered) for size in sizes
        )
        self.head: OrdinalHead = first
        self.more_heads = nn.ModuleList(more)

    @property
    def heads(self) -> list[OrdinalHead]:
        """One for each target."""
        return [self.head, *cast(Sequence[OrdinalHead], self.more_heads)]

    def with_heads(self, heads: Sequence[OrdinalHead]) -> Self:
        """A network that shares this one's backbone."""
        network = copy.copy(self)
        network._modules = {**self._modules, "head": heads[0], "more_heads": nn.ModuleList(heads[1:])}
        return network

    def forward(self, pixels: Tensor) -> Tensor:
        """From (batch, height, width, 3) in 0..255 to the logits of the first target."""
        return self.head(self.features(pixels))

    def logits(self, pixels: Tensor) -> list[Tensor]:
        """The logits of each target."""
        features = self.features(pixels)
        return [head(features) for head in self.heads]

    def features(self, pixels: Tensor) -> Tensor:
        """What the head sees: the backbone's own pooled output, or a projection of `statistics`."""
        return self._run_backbone(pixels) if self.projection is None else self.project(self.statistics(pixels))

    def project(self, statistics: Tensor) -> Tensor:
        """The scores of a closed-form model, one for each target."""
        assert self.projection
        # Not a matrix product, which bf16 and INT8 would round. The statistics differ in size a thousandfold.
        return (statistics[:, None] * self.projection.weight).sum(2) + self.projection.bias

    def statistics(self, pixels: Tensor) -> Tensor:
        """The mean and the spread of each channel at up to four depths. Early stages still show colour and texture."""

        def pool(output: Tensor) -> Tensor:
            grid = as_grid(output, self.architecture.image_size).float()
            locations = tuple(range(2, grid.ndim))
            mean = grid.mean(locations, keepdim=True)
            return torch.cat([mean.flatten(1), (grid - mean).square().mean(locations).clamp(min=1e-8).sqrt()], 1)

        names = stage_names(self.backbone) or [""]
        stages = list(dict.fromkeys(names[math.ceil(len(names) * quarter / 4) - 1] for quarter in range(1, 5)))
        with self.recording(stages, pool) as pooled:
            self._run_backbone(pixels)
        return torch.cat([pooled[name] for name in stages], 1)

    def _run_backbone(self, pixels: Tensor) -> Tensor:
        images = pixels.permute(0, 3, 1, 2).to(self.mean.dtype)  # channels-last without a copy
        # As whole rows: ONNX Runtime would spend a fifth of a small INT8 model's time on three colours at a time.
        mean, std = (part.expand(3, 1, images.shape[-1]) for part in (self.mean, self.std))
        return self.backbone((images - mean) / std)

    @contextmanager
    def recording(self, stages: Sequence[str], keep: Callable[[Tensor], Tensor]) -> Iterator[dict[str, Tensor]]:
        """While this is open, each forward pass leaves `keep` of the stages' outputs here."""
        kept: dict[str, Tensor] = {}

        def record(name: str, _: nn.Module, __: Any, output: Any) -> None:
            kept[name] = keep(output if isinstance(output, Tensor) else output[0])

        with ExitStack() as hooks:
            for name in stages:
                hooks.enter_context(self.backbone.get_submodule(name).register_forward_hook(partial(record, name)))
            yield kept

    def freeze(self, stages: int, depthwise: bool = False) -> None:
        """Stop training the stem and the first stages, or the depthwise filters, which saves their gradients."""
        for part in self.backbone.modules():
            if depthwise and isinstance(part, nn.Conv2d) and 1 < part.groups == part.in_channels:
                part.requires_grad_(False)
        names = stage_names(self.backbone)
        if not 0 <= stages <= len(names):
            raise UserError(f"backbone.frozen={stages}, but {self.architecture.backbone} has {len(names)} stages.")
        if stages:
            modules = dict(self.backbone.named_modules())
            last = max(place for place, name in enumerate(modules) if f"{name}.".startswith(f"{names[stages - 1]}."))
            self._frozen = list(modules)[1 : last + 1]
            for name in self._frozen:
                for parameter in modules[name].parameters(recurse=False):
                    parameter.requires_grad_(False)
            self.train(self.training)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for name in self._frozen:  # their batch statistics stay frozen too
            self.backbone.get_submodule(name).training = False
        return self

    @torch.no_grad()
    def _width(self) -> int:
        name, size = self.architecture.backbone, self.architecture.image_size
        try:
            features = self.backbone.eval()(torch.zeros(1, 3, *size))
        except (RuntimeError, AssertionError) as error:
            raise UserError(f"{name} cannot take image_size={size} ({error}). Choose another size.") from error
        if features.ndim != 2:
            raise UserError(f"{name} gives features of the shape {tuple(features.shape)}. Pool them to (images, m).")
        if self.architecture.pooling == "stages":
            features = self.statistics(torch.zeros(1, *size, 3))
        self.backbone.train()
        return features.shape[1]


def as_grid(output: Tensor, size: Size) -> Tensor:
    """A stage's output as (batch, channels, ...), whichever layout it has. The rest are its locations.

    In a grid of locations, the rows and columns are the two dimensions that are shaped most like the image.
    """
    if output.ndim != 4:
        return output.transpose(1, 2) if output.ndim == 3 else output.flatten(1)[..., None]
    first, last = (
        abs(math.log(output.shape[axis] * size.width / (output.shape[axis + 1] * size.height))) for axis in (1, 2)
    )
    return output.permute(0, 3, 1, 2) if first < last else output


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
