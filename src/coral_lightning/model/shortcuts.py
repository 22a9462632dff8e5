"""Two ways to do less work on a CPU without changing what a network computes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from coral_lightning.data.batches import Batch
from coral_lightning.model.backbones import stage_names
from coral_lightning.model.network import OrdinalNetwork

_MEMORY_SHARE, _MOST_BYTES = 0.1, 1e9  # for the outputs of the frozen stages; the share is of the machine's memory
Network = TypeVar("Network", bound=nn.Module)


class _ConvAsProduct(nn.Conv2d):
    def forward(self, images: Tensor) -> Tensor:
        if not _is_bf16_on_cpu(images):
            return super().forward(images)
        return functional.linear(images.permute(0, 2, 3, 1), self.weight.flatten(1), self.bias).permute(0, 3, 1, 2)


class _ProductAsConv(nn.Linear):
    def forward(self, grid: Tensor) -> Tensor:
        if grid.ndim != 4 or not _is_bf16_on_cpu(grid):
            return super().forward(grid)
        return functional.conv2d(grid.permute(0, 3, 1, 2), self.weight[..., None, None], self.bias).permute(0, 2, 3, 1)


def _is_bf16_on_cpu(tensor: Tensor) -> bool:
    return tensor.is_cpu and torch.is_autocast_enabled("cpu")


def use_quickest_kernels(network: Network) -> Network:
    """A 1 x 1 convolution is a matrix product. In bf16, only CPUs with AMX are quicker at it in that form."""
    has_amx = torch.cpu._is_amx_tile_supported()
    for part in network.modules():
        if has_amx and type(part) is nn.Conv2d:
            if (part.kernel_size, part.stride, part.padding, part.groups) == ((1, 1), (1, 1), (0, 0), 1):
                part.__class__ = _ConvAsProduct
        elif not has_amx and type(part) is nn.Linear:
            part.__class__ = _ProductAsConv
    return network


class FrozenOutputs:
    """Keeps what the frozen stages gave for each view of an image, so that they see each view only once.

    It stops keeping new views when they fill their share of the memory.
    """

    def __init__(self, network: OrdinalNetwork, frozen_stages: int) -> None:
        self._stage = network.backbone.get_submodule(stage_names(network.backbone)[frozen_stages - 1])
        self._kept: dict[int, Tensor] = {}
        self._free_bytes = min(_MOST_BYTES, _MEMORY_SHARE * os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))

    @contextmanager
    def reusing(self, batch: Batch) -> Iterator[Tensor]:
        """Yield the images that the frozen stages must still see. The later stages get the whole batch all the same."""
        if batch.views is None:
            yield batch.pixels
            return
        views = batch.views.tolist()
        new = [index for index, view in enumerate(views) if view not in self._kept] or [0]

        def complete(_: nn.Module, __: Any, output: Tensor) -> Tensor:
            fresh = {views[index]: part for index, part in zip(new, output.movedim(1, -1), strict=True)}
            if views[new[0]] not in self._kept and self._free_bytes > output.nbytes:
                self._kept |= fresh
                self._free_bytes -= output.nbytes
            # The channels go last for stacking, so that the batch stays in the channels-last layout.
            return torch.stack([fresh[view] if view in fresh else self._kept[view] for view in views]).movedim(-1, 1)

        with self._stage.register_forward_hook(complete):
            yield batch.pixels[new]
