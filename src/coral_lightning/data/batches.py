"""Batches cut straight from the cache, with no per-image Python and no worker processes."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from coral_lightning.data.augment import DRAWS_PER_IMAGE, augment
from coral_lightning.data.images import Preprocessing
from coral_lightning.settings import AugmentSettings

_GPU_SHARE = 0.3  # of the free memory; the rest is for the model
_UPLOAD_BYTES = 64_000_000


def derived_seed(*parts: int) -> int:
    return int(np.random.SeedSequence([part % 2**64 for part in parts]).generate_state(1)[0])


class PixelStore:
    """The cache on the GPU when it fits there, else streamed from the memory map one batch ahead."""

    def __init__(self, pixels: np.ndarray, device: torch.device, may_upload: bool = True) -> None:
        self.pixels, self.device = pixels, device
        self._resident: Tensor | None = None
        if may_upload and device.type == "cuda" and pixels.nbytes < _GPU_SHARE * torch.cuda.mem_get_info(device)[0]:
            self._resident = torch.empty(pixels.shape, dtype=torch.uint8, device=device)
            step = max(1, _UPLOAD_BYTES // pixels[0].nbytes)
            for start in range(0, len(pixels), step):
                self._resident[start : start + step] = torch.from_numpy(pixels[start : start + step].copy())

    def fetch(self, slots: Tensor, sizes: int | list[int]) -> Iterator[Tensor]:
        """The images at `slots`, on the device, in batches of `sizes`."""
        if self._resident is not None:
            return (self._resident[batch] for batch in slots.to(self.device).split(sizes))
        return self._stream(slots.split(sizes))

    def _stream(self, batches: Iterable[Tensor]) -> Iterator[Tensor]:
        with ThreadPoolExecutor(1) as reader:
            ahead = None
            for slots in batches:
                current, ahead = ahead, reader.submit(self._read, slots)
                if current:
                    yield current.result().to(self.device, non_blocking=self.device.type == "cuda")
            if ahead:
                yield ahead.result().to(self.device)

    def _read(self, slots: Tensor) -> Tensor:
        batch = torch.from_numpy(self.pixels[slots.numpy()])
        if self.device.type != "cuda":
            return batch
        with torch.cuda.device(self.device):  # a new thread starts on GPU 0
            return batch.pin_memory()


@dataclass(frozen=True)
class Shard:
    """This process's place among those that share each batch."""

    index: int = 0
    count: int = 1

    def take(self, order: Tensor, sizes: Sequence[int]) -> tuple[Tensor, list[int]]:
        """Its part of `order`, repeated as needed to fill the batches, and its own batch sizes."""
        filled = order[torch.arange(sum(sizes)) % len(order)]
        return filled[self.index :: self.count], [size // self.count for size in sizes]


def batch_sizes(images: int, batch_size: int, shards: int, smallest: int) -> list[int]:
    """Whole batches, then the rest, rounded up to at least `smallest` and to a multiple of `shards`.

    >>> batch_sizes(17, 8, shards=2, smallest=4)
    [8, 8, 4]
    """
    whole, rest = divmod(images, batch_size)
    return [batch_size] * whole + ([shards * math.ceil(max(rest, smallest) / shards)] if rest else [])


@dataclass
class TrainingBatches:
    """(pixels, ranks). Order and augmentation depend on the seed and the epoch alone."""

    store: PixelStore
    slots: Tensor
    ranks: Tensor
    sizes: list[int]
    shard: Shard
    image_size: int
    augmentation: AugmentSettings
    seed: int
    epoch: Callable[[], int]

    def __len__(self) -> int:
        return len(self.sizes)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        random = torch.Generator().manual_seed(derived_seed(self.seed, self.epoch()))
        rows, sizes = self.shard.take(torch.randperm(len(self.slots), generator=random), self.sizes)
        draws = torch.rand(sum(self.sizes), DRAWS_PER_IMAGE, generator=random)[self.shard.index :: self.shard.count]
        # One transfer per epoch: a copy per step would make the CPU wait for the GPU.
        device = self.store.device
        for pixels, ranks, batch_draws in zip(
            self.store.fetch(self.slots[rows], sizes),
            self.ranks[rows].to(device).split(sizes),
            draws.to(device).split(sizes),
            strict=True,
        ):
            yield augment(pixels, batch_draws, self.image_size, self.augmentation), ranks


@dataclass
class EvaluationBatches:
    """(centre crops, positions in `slots`). Shards repeat images to stay in step; positions reveal which."""

    store: PixelStore
    slots: Tensor
    batch_size: int
    preprocessing: Preprocessing
    shard: Shard = Shard()
    shuffled: bool = False  # in a fixed order, so that the first batches alone are a fair sample

    def __len__(self) -> int:
        return math.ceil(len(self.slots) / self.batch_size)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        sizes = batch_sizes(len(self.slots), self.batch_size, self.shard.count, smallest=1)
        count = len(self.slots)
        order = (
            torch.randperm(count, generator=torch.Generator().manual_seed(0)) if self.shuffled else torch.arange(count)
        )
        positions, sizes = self.shard.take(order, sizes)
        centre = self.preprocessing.centre
        for pixels, batch in zip(self.store.fetch(self.slots[positions], sizes), positions.split(sizes), strict=True):
            yield pixels[:, centre, centre], batch
