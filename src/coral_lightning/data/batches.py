"""Batches cut straight from the cache, with no per-image Python and no worker processes."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from coral_lightning.data.augment import DRAWS_PER_IMAGE, augment, mirrors_drawn
from coral_lightning.data.images.preprocessing import Preprocessing, Size
from coral_lightning.settings import MOST_TRAINED_OF_A_CASE, AugmentSettings

_GPU_SHARE = 0.3  # of the free memory; the rest is for the model
_UPLOAD_BYTES = 64_000_000
_PIXELS_AUGMENTED_AT_ONCE = 1024 * 120**2  # on a GPU, where launching the work costs more than doing it


class Batch(NamedTuple):
    """The one shape of a batch, in every stage."""

    pixels: Tensor  # (n, height, width, 3), from 0 to 255
    target: Tensor  # (n,) rank indices
    index: Tensor  # type: ignore[assignment]  # (n,) rows of the dataset's table, or -1 for a user's own loader
    views: Tensor | None = None  # (n,) a number that is equal for equal pixels, if mirrors are the only augmentation
    # Empty if `target` says it all. Otherwise ranks and their shares, each as (n, targets, ratings), and with cases
    # also the place of the first image of each image's case.
    labels: tuple[Tensor, ...] = ()


def derived_seed(*parts: int) -> int:
    return int(np.random.SeedSequence([part % 2**64 for part in parts]).generate_state(1)[0])


class PixelStore:
    """The cache on the GPU when it fits there, else streamed from the memory map one batch ahead."""

    def __init__(self, pixels: np.ndarray, device: torch.device) -> None:
        self.pixels, self.device = pixels, device
        self._resident: Tensor | None = None
        if device.type == "cuda" and pixels.nbytes < _GPU_SHARE * torch.cuda.mem_get_info(device)[0]:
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


class Rows(NamedTuple):
    """The images of one split."""

    slots: Tensor
    ranks: Tensor
    numbers: Tensor  # in the dataset's table


@dataclass
class TrainingBatches:
    """Order and augmentation depend on the seed and the epoch alone. With cases, `sizes` counts cases."""

    store: PixelStore
    rows: Rows
    sizes: list[int]
    shard: Shard
    image_size: Size
    augmentation: AugmentSettings
    seed: int
    epoch: Callable[[], int]
    labels: tuple[Tensor, ...] = ()  # the first two of `Batch.labels`, for all the rows
    cases: Sequence[Tensor] | None = None  # the places of each case's images among the rows

    def __len__(self) -> int:
        return len(self.sizes)

    def __iter__(self) -> Iterator[Batch]:
        random, device = torch.Generator().manual_seed(derived_seed(self.seed, self.epoch())), self.store.device
        order, sizes = self.shard.take(torch.randperm(len(self.cases or self.rows.slots), generator=random), self.sizes)
        firsts: list[Tensor] = []
        if self.cases:
            order, sizes, firsts = _images_of([self.cases[case] for case in order.tolist()], sizes, random)
        draws = torch.rand(sum(sizes) * self.shard.count, DRAWS_PER_IMAGE, generator=random)
        draws = draws[self.shard.index :: self.shard.count]
        at_once = max(1, _PIXELS_AUGMENTED_AT_ONCE // self.image_size.area // sizes[0]) if device.type == "cuda" else 1
        runs = [sizes[start : start + at_once] for start in range(0, len(sizes), at_once)]
        totals = list(map(sum, runs))
        mirrored = (mirrors_drawn(draws, self.augmentation) * torch.tensor([1, 2])).sum(1)
        views = (4 * self.rows.numbers[order] + mirrored).split(sizes) if self._only_mirrors else [None] * len(sizes)
        # One transfer per epoch: a copy per step would make the CPU wait for the GPU.
        columns = [*(part[order] for part in (self.rows.ranks, self.rows.numbers, *self.labels)), *firsts]
        parts = zip(*(column.to(device).split(sizes) for column in columns), strict=True)
        fetched = zip(
            runs, self.store.fetch(self.rows.slots[order], totals), draws.to(device).split(totals), strict=True
        )
        batches = (
            batch
            for run, pixels, own in fetched
            for batch in augment(pixels, own, self.image_size, self.augmentation).split(run)
        )
        for pixels, (ranks, index, *labels), own_views in zip(batches, parts, views, strict=True):
            yield Batch(pixels, ranks, index, own_views, (*labels,))

    @property
    def _only_mirrors(self) -> bool:
        rest = replace(self.augmentation, flip=False, flip_vertical=False)
        return (
            self.store.device.type == "cpu"
            and rest == AugmentSettings()
            and self.store.pixels.shape[1:3] == self.image_size
        )


def _images_of(
    cases: list[Tensor], sizes: list[int], random: torch.Generator
) -> tuple[Tensor, list[int], list[Tensor]]:
    """The images of some batches of cases, their number in each batch, and where each one's case starts there."""
    cases = [images[torch.randperm(len(images), generator=random)[:MOST_TRAINED_OF_A_CASE]] for images in cases]
    lengths = torch.tensor(list(map(len, cases))).split(sizes)
    firsts = torch.cat([(own.cumsum(0) - own).repeat_interleave(own) for own in lengths])
    return torch.cat(cases), [int(own.sum()) for own in lengths], [firsts]


@dataclass
class EvaluationBatches:
    """Centre crops. Shards repeat images to stay in step; `Batch.index` reveals which."""

    store: PixelStore
    rows: Rows
    batch_size: int
    preprocessing: Preprocessing
    shard: Shard = Shard()
    shuffled: bool = False  # in a fixed order, so that the first batches alone are a fair sample

    def __len__(self) -> int:
        return math.ceil(len(self.rows.slots) / self.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        count = len(self.rows.slots)
        order = (
            torch.randperm(count, generator=torch.Generator().manual_seed(0)) if self.shuffled else torch.arange(count)
        )
        order, sizes = self.shard.take(order, batch_sizes(count, self.batch_size, self.shard.count, smallest=1))
        crops = map(self.preprocessing.centre, self.store.fetch(self.rows.slots[order], sizes))
        return map(Batch, crops, *(part[order].to(self.store.device).split(sizes) for part in self.rows[1:]))
