"""The features of a frozen backbone, computed once for each image and kept beside its cached pixels."""

from contextlib import suppress
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor

from coral_lightning.data.dataset import Images
from coral_lightning.model.calibration.unfamiliar import watched_stages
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
    activations: list[Tensor]  # of the stages that the check for unfamiliar images watches


@torch.no_grad()
def features_of(network: OrdinalNetwork, crops: np.ndarray) -> Features:
    """Run the backbone on a uint8 batch, on the device where the network is."""
    stages, size = watched_stages(network.backbone), network.architecture.image_size
    with (
        explaining_memory("Use trainer.accelerator=cpu, or free the GPU."),
        true_fp32(),
        network.recording(stages, lambda output: mean_magnitude(output, size).cpu()) as means,
    ):
        statistics = network.statistics(torch.from_numpy(np.ascontiguousarray(crops)).to(network.mean.device))
    return Features(statistics.cpu(), [means[name] for name in stages])


def kept_features(network: OrdinalNetwork, images: Images, rows: np.ndarray) -> Features:
    """The features of some images. Only those that this backbone has not seen before are computed."""
    weights = digest(b"".join(part.cpu().numpy().tobytes() for part in network.backbone.state_dict().values()))
    identity = digest(repr((weights, network.architecture.backbone, network.architecture.normalize)).encode())
    file, digests, parts = images.cache.folder / "features.npz", np.zeros(0, np.int64), []
    with suppress(OSError, ValueError, KeyError, EOFError, BadZipFile), np.load(file) as stored:
        if stored["identity"] == identity:
            digests, parts = stored["digests"], [[stored[name] for name in stored if name.startswith("arr_")]]
    new = rows[~np.isin(images.digests[rows], digests)]
    with progress_bar("Computing features", len(new)) as progress:
        for batch in chunks(new, _GPU_BATCH if network.mean.is_cuda else _BATCH):
            statistics, activations = features_of(network, images.crops(np.array(batch)))
            parts.append([part.numpy() for part in (statistics, *activations)])
            progress.update(len(batch))
    digests, arrays = np.r_[digests, images.digests[new]], [np.concatenate(part) for part in zip(*parts, strict=True)]
    if len(new):
        is_current = np.isin(digests, images.digests)
        with replacing(file, private=True) as partial, partial.open("wb") as stream:
            np.savez(stream, *(part[is_current] for part in arrays), identity=identity, digests=digests[is_current])
    order = np.argsort(digests, kind="stable")
    places = order[np.searchsorted(digests, images.digests[rows], sorter=order)]
    statistics, *activations = (torch.from_numpy(part[places]) for part in arrays)
    return Features(statistics, activations)
