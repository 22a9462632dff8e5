"""Spending `time_budget`: which backbone, image size and length this machine can finish."""

import math
import time
from collections.abc import Callable
from copy import deepcopy
from typing import NamedTuple

import torch

from coral_lightning.errors import UserError
from coral_lightning.model.network import OrdinalNetwork
from coral_lightning.model.spec import ModelSpec
from coral_lightning.settings import FACE_SET_NAMES, TrainSettings
from coral_lightning.system.parallel import usable_cores
from coral_lightning.training.new_model import architecture_of
from coral_lightning.training.plan import make_schedule
from coral_lightning.training.recipes import AUTO, complete, use_backbone
from coral_lightning.training.trainer import Hardware


class _Choice(NamedTuple):
    backbone: str
    image_size: int
    cost: float  # of a pixel, against that of the ladder's first backbone
    # It beats the choice before it once the budget pays for this many epochs, and this many images in all.
    epochs: float
    images: int


_LADDER = [
    _Choice("convnext_atto", 64, 1, 0, 0),
    _Choice("convnext_atto", 96, 1, 0, 2000),
    _Choice("convnext_atto", 128, 1, 2, 2500),
    _Choice("convnext_atto", 160, 1, 4, 2500),
    _Choice("convnext_atto", 224, 1, 6, 3000),
    _Choice("convnext_tiny", 192, 4, 5, 3000),
]
# A short run on the face sets gains more from steps than from pixels.
_FACE_LADDER = [
    _Choice("resnet18_lite", 64, 1, 0, 0),
    _Choice("resnet18_lite", 80, 1, 0, 4000),
    _Choice("resnet18_lite", 96, 1, 0, 6000),
    _Choice("convnext_tiny", 96, 5, 1.5, 5000),
    _Choice("convnext_tiny", 128, 5, 4, 10_000),
]
# First guesses at the rest of the work. The run measures itself, and corrects its length as it goes.
CLOSING_SECONDS = 1.5  # the refit, the statistics, the report and the exit
_DECODING_SECONDS = 0.001  # of one core, for each training image
_SCORING_SHARE = 0.35  # of an epoch's cost


def fit_to_budget(
    settings: TrainSettings, images: int, ancestor: ModelSpec | None, hardware: Hardware, deadline: float
) -> TrainSettings:
    """Completed settings with a provisional `trainer.max_steps`. Keys that the user gave stay."""
    if hardware.world_size > 1:
        raise UserError("time_budget measures one device. Drop it, or set trainer.devices=1.")
    settings = deepcopy(settings)
    is_open = settings.backbone.name == AUTO and settings.backbone.pretrained is True and not ancestor
    ladder = _FACE_LADDER if settings.dataset.name in FACE_SET_NAMES else _LADDER
    probed = deepcopy(settings)
    if is_open:
        use_backbone(probed, ladder[0].backbone)
        probed.image_size = probed.image_size or 96
    probed = complete(probed, images, ancestor)
    assert probed.image_size
    seconds = _seconds_per_image(probed, hardware)
    available = deadline - time.time() - CLOSING_SECONDS - _DECODING_SECONDS * images / usable_cores()

    def affordable(size: int, cost: float) -> float:
        assert probed.image_size
        return max(1.0, available / (seconds * cost * (size / probed.image_size) ** 2) - _SCORING_SHARE * images)

    seen = affordable(probed.image_size, 1)
    if is_open:
        for choice in ladder:
            count = affordable(settings.image_size or choice.image_size, choice.cost)
            if choice is ladder[0] or count >= (
                _given_images(probed, images) or max(choice.epochs * images, choice.images)
            ):
                chosen, seen = choice, count
        use_backbone(settings, chosen.backbone)
        settings.image_size = settings.image_size or chosen.image_size
    if has_given_length(settings):
        return complete(settings, images, ancestor)
    settings.optimizer.epochs = max(1, round(seen / images))
    settings = complete(settings, images, ancestor)
    settings.trainer["max_steps"] = max(10, round(seen / min(images, settings.batch_size or 32)))
    return settings


def has_given_length(settings: TrainSettings) -> bool:
    limits = (settings.trainer.get(key) for key in ("max_epochs", "max_steps"))
    return any(limit not in (None, -1) for limit in limits) or settings.is_given("optimizer.epochs")


def _given_images(settings: TrainSettings, images: int) -> int:
    """How many images a length that the user gave will train on, or 0."""
    batch = settings.batch_size or 32
    return make_schedule(settings, math.ceil(images / batch)).steps * batch if has_given_length(settings) else 0


def fastest_of(work: Callable[[], object]) -> float:
    """In seconds, after one call to warm up."""
    times = []
    for _ in range(3):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times[1:])


def _seconds_per_image(settings: TrainSettings, hardware: Hardware) -> float:
    architecture = architecture_of(settings, num_ranks=2)
    size, device = architecture.image_size, hardware.first_device
    network = OrdinalNetwork(architecture).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    network.freeze(settings.backbone.frozen or 0, bool(settings.backbone.frozen_depthwise))
    pixels = 255 * torch.rand(16 if device.type == "cpu" else 128, size, size, 3, device=device)

    def step() -> float:
        with torch.autocast(device.type, hardware.autocast_type, enabled=hardware.autocast_type is not None):
            loss = network(pixels).sum()
        loss.backward()
        return loss.item()

    return fastest_of(step) / len(pixels)
