"""Filling in the keys that the user left open. The choices depend on the data, never on the hardware."""

import math
from copy import deepcopy
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from coral_lightning.configuration.overrides import CONF
from coral_lightning.errors import UserError
from coral_lightning.model.spec import ModelSpec
from coral_lightning.model.weight_files import read_weight_file
from coral_lightning.settings import FACE_SET_NAMES, TrainSettings
from coral_lightning.training.plan import power_of_two_batch

AUTO = "auto"
TUNED_KEYS = ("frozen", "frozen_depthwise", "lr", "head_lr_factor")  # how each backbone is best trained
_LENGTH, _LITE_LENGTH = (10, 300), (6, 200)  # epochs, and the fewest steps
_LITE_IMAGES_PER_SQUARED_BATCH = 16
_PIXELS_IN_A_LAPTOPS_BATCH = 128 * 120**2
_INIT_SHARE = 0.2  # of the usual length
_LONG_RUN = 4  # epochs; a shorter one repays neither strong augmentation nor averaging
_AVERAGE = 0.99


def complete(settings: TrainSettings, images: int, ancestor: ModelSpec | None = None) -> TrainSettings:
    """A copy with no open key. `images` is about how many there are to train on. Completing twice changes nothing."""
    settings = deepcopy(settings)
    backbone, optimizer = settings.backbone, settings.optimizer
    if not isinstance(backbone.pretrained, bool | str):
        raise UserError(f"backbone.pretrained={backbone.pretrained} must be true, false or a weights file.")
    if ancestor:
        _follow(settings, ancestor)
    if not backbone.name:
        raise UserError("backbone=timm needs a model, such as backbone.name=convnext_tiny.fb_in22k.")
    if backbone.name == AUTO:
        use_backbone(settings, _default_backbone(settings))
    settings.image_size = settings.image_size or backbone.image_size or 120
    if None not in (optimizer.epochs, optimizer.min_steps, settings.augment):  # as in every stored run
        return settings

    is_lite = bool(backbone.pretrained and (backbone.stages or backbone.frozen_depthwise))
    share, (usual_epochs, usual_steps) = _INIT_SHARE if ancestor else 1, _LITE_LENGTH if is_lite else _LENGTH
    if optimizer.epochs is None:
        optimizer.epochs = math.ceil(share * usual_epochs)
    if optimizer.min_steps is None:
        optimizer.min_steps = math.ceil(share * usual_steps)
    epochs = max(0, settings.trainer.get("max_epochs") or 0) or optimizer.epochs
    if settings.batch_size is None:
        # A lite backbone learns most from many small steps.
        wanted = math.sqrt(epochs * images / _LITE_IMAGES_PER_SQUARED_BATCH) if is_lite else images / 32
        settings.batch_size = power_of_two_batch(min(wanted, _PIXELS_IN_A_LAPTOPS_BATCH / settings.image_size**2))
    if settings.augment is None:
        settings.augment = "light" if is_lite and settings.dataset.faces and epochs < _LONG_RUN else True
    if optimizer.average is None and not settings.is_given("optimizer.average"):
        # A small validation set often prefers an early epoch by chance, and averaged weights are good even then.
        optimizer.average = _AVERAGE if is_lite and epochs >= _LONG_RUN else 0.0
    return settings


def use_backbone(settings: TrainSettings, choice: str) -> None:
    """As `backbone=CHOICE` would, but keys that are already set win."""
    for key, value in _backbone_file(choice).items():
        if getattr(settings.backbone, key) in (None, AUTO):
            setattr(settings.backbone, key, value)


def _backbone_file(choice: str) -> Any:
    return OmegaConf.to_container(OmegaConf.load(CONF / "backbone" / f"{choice}.yaml"))


def _default_backbone(settings: TrainSettings) -> str:
    weights = settings.backbone.pretrained
    if isinstance(weights, str) and Path(weights).is_file():
        names = read_weight_file(Path(weights))
        if "conv1.weight" not in names:
            return "convnext_atto"
        return "resnet34" if "layer1.2.conv1.weight" in names else "resnet18_lite"
    return "convnext_atto" if weights and settings.dataset.name not in FACE_SET_NAMES else "resnet34"


def _follow(settings: TrainSettings, ancestor: ModelSpec) -> None:
    """`init` fixes the backbone and the image size. The latter is also how its training images are recognised."""
    before, backbone = ancestor.architecture, settings.backbone
    kept = {
        ("backbone", "backbone.name"): (backbone.name, before.backbone),
        ("image_size", "backbone.image_size"): (settings.image_size, before.image_size),
        ("backbone.pretrained",): (isinstance(backbone.pretrained, str), False),
    }
    for keys, (given, needed) in kept.items():
        if settings.is_given(*keys) and given not in (needed, AUTO):
            raise UserError(f"init brings its own backbone, weights and image size, so drop {keys[0]}.")
    if (backbone.name, backbone.stages) != (before.backbone, before.stages):
        for key in TUNED_KEYS:
            if not settings.is_given(f"backbone.{key}"):
                setattr(backbone, key, None)
        for file in sorted((CONF / "backbone").glob("*.yaml")):
            if list(map(_backbone_file(file.stem).get, ("name", "stages"))) == [before.backbone, before.stages]:
                use_backbone(settings, file.stem)
    backbone.name, backbone.stages, backbone.normalize = before.backbone, before.stages, before.normalize
    settings.image_size = before.image_size
    if not settings.is_given("head", "head.name", "head.ordered"):
        settings.head.name, settings.head.ordered = before.head, before.ordered
