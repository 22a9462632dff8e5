"""The features of a frozen backbone, computed once for each image and kept beside its cached pixels."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor

from coral_lightning.data.dataset import Images
from coral_lightning.model.calibration.unfamiliar import plain_lines, watched_stages
from coral_lightning.model.decoder import mean_magnitude
from coral_lightning.model.devices import explaining_memory, true_fp32
from coral_lightning.model.network import OrdinalNetwork
from coral_lightning.system.digests import digest
from coral_lightning.system.files import replacing
from coral_lightning.system.parallel import chunks
from coral_lightning.system.progress import progress_bar

_BATCH, _GPU_BATCH = 16, 128


class Features(NamedTuple):
    """Each tensor has one row for each image."""

    statistics: Tensor
    activations: list[Tensor]  # what the check for unfamiliar images watches


@torch.no_grad()
def features_of(network: OrdinalNetwork, crops: np.ndarray) -> Features:
    """Run the backbone on a uint8 batch, on the device where the network is."""
    stages, size = watched_stages(network.backbone), network.architecture.image_size
    with (
        explaining_memory("Use trainer.accelerator=cpu, or free the GPU."),
        true_fp32(),
        network.recording(stages, lambda output: mean_magnitude(output, size).cpu()) as means,
    ):
        pixels = torch.from_numpy(np.ascontiguousarray(crops)).to(network.mean.device)
        statistics = network.statistics(pixels)
    return Features(statistics.cpu(), [*(means[name] for name in stages), plain_lines(pixels).cpu()])


class FeatureStore:
    """The features of a dataset's images. Only those that this backbone has not seen before are computed."""

    def __init__(self, network: OrdinalNetwork, images: Images) -> None:
        self.network, self.images, self.file = network, images, images.cache.folder / "features.npz"
        weights = digest(b"".join(part.cpu().numpy().tobytes() for part in network.backbone.state_dict().values()))
        self._identity = digest(repr((weights, network.architecture.backbone, network.architecture.normalize)).encode())
        self._known: dict[int, Sequence[np.ndarray]] = {}  # by the digest of the pixels
        with suppress(OSError, ValueError, KeyError, EOFError, BadZipFile), np.load(self.file) as stored:
            if stored["identity"] == self._identity:
                parts = zip(*(stored[name] for name in stored if name.startswith("arr_")), strict=True)
                self._known = dict(zip(stored["digests"].tolist(), parts, strict=True))
        self._saved = len(self._known)

    def has(self, rows: np.ndarray) -> np.ndarray:
        """Whether each of these images has been seen."""
        return np.array([number in self._known for number in self.images.digests[rows].tolist()], dtype=bool)

    def get(self, rows: np.ndarray) -> Features:
        new = rows[~self.has(rows)]
        with progress_bar("Computing features", len(new)) as progress:
            for batch in map(np.array, chunks(new, _GPU_BATCH if self.network.mean.is_cuda else _BATCH)):
                statistics, activations = features_of(self.network, self.images.crops(batch))
                parts = zip(*(part.numpy() for part in (statistics, *activations)), strict=True)
                self._known.update(zip(self.images.digests[batch].tolist(), parts, strict=True))
                progress.update(len(batch))
        statistics, *activations = map(torch.from_numpy, self._stacked(self.images.digests[rows].tolist()))
        return Features(statistics, activations)

    def save(self) -> None:
        """Keep them for later runs. Those of images that have gone are dropped."""
        if len(self._known) > self._saved:
            digests, self._saved = list(self._known.keys() & set(self.images.digests.tolist())), len(self._known)
            with replacing(self.file, private=True) as partial, partial.open("wb") as stream:
                np.savez(stream, *self._stacked(digests), identity=self._identity, digests=digests)

    def _stacked(self, digests: list[int]) -> list[np.ndarray]:
        return [np.stack(parts) for parts in zip(*map(self._known.__getitem__, digests), strict=True)]
