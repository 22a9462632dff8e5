"""The plan of a run: every key that the user left open, decided once. Imports no torch.

Unless there is a time budget, a plan depends on the keys and the data alone, and never on the speed of the machine.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from omegaconf import OmegaConf

from coral_lightning.configuration.overrides import CONF
from coral_lightning.data.images.preprocessing import Size
from coral_lightning.errors import UserError, require_choice
from coral_lightning.model.spec import Architecture, ModelSpec
from coral_lightning.settings import FACE_SET_NAMES, MIRRORS, AugmentSettings, TrainSettings
from coral_lightning.training.budget import FACE_LADDER, LADDER, affordable_images
from coral_lightning.training.key_checks import check_keys
from coral_lightning.training.schedule import Schedule, make_schedule

LARGEST_BATCH, _SMALLEST_BATCH = 256, 16
_FEWEST_CASES = 4  # in a batch
_AUTO = "auto"
_LENGTH, _LITE_LENGTH = (10, 300), (6, 200)  # epochs, and the fewest steps
_STEPS_PER_EPOCH, _LITE_IMAGES_PER_SQUARED_BATCH = 32, 16
_PIXELS_IN_A_LAPTOPS_BATCH = 128 * 120**2
_INIT_SHARE = 0.2  # of the usual length
_LONG_RUN = 4  # epochs; a shorter run gains nothing from strong augmentation or from averaging
_AVERAGE = 0.99
_IMAGES_TO_REPAY_A_SURVEY = 2000  # a time budget that trains on fewer is better spent on training
_EPOCHS_TO_REPAY_MIRRORS = 2.5
_STRIDE = 32  # of the backbones that keep an image's shape
Settings = TypeVar("Settings")


@dataclass(frozen=True)
class Plan(TrainSettings):
    """Settings with no open key. A run stores its plan as config.yaml, and reads it back to resume."""

    batch_size: int = field(kw_only=True)

    @property
    def size(self) -> Size:
        return Size.of(self.image_size)

    @property
    def open_mirrors(self) -> list[str]:
        """The mirrors that a survey of the images must still decide."""
        return [key for key in MIRRORS if getattr(self.dataset.augment, key) == _AUTO]

    def after(self, survey: "Survey") -> "Plan":
        """With the last open keys decided. Without evidence, mirrors stay off and the images stay small."""
        augment = replace(self.dataset.augment, **{key: key in survey.safe_mirrors for key in self.open_mirrors})
        return replace(
            self,
            dataset=replace(self.dataset, augment=augment),
            backbone=replace(self.backbone, detailed_size=None),
            image_size=self.backbone.detailed_size if survey.needs_detail else self.image_size,
            reasons=dict(survey.reasons),
        )

    @property
    def augmentation(self) -> AugmentSettings:
        """`light` keeps the mirrors and the shift, which is all that helps in a run of an epoch or two."""
        full = self.dataset.augment
        if self.augment == "light":
            return AugmentSettings(full.flip, full.flip_vertical, full.shift)
        return full if self.augment else AugmentSettings()

    def architecture(self, num_ranks: int, *more_ranks: int) -> Architecture:
        """The network that this plan trains, for targets with these numbers of ranks."""
        backbone, head = self.backbone, self.head
        flags = bool(head.ordered), bool(backbone.normalize)
        layers = backbone.stages, "stages" if head.closed_form else "last"
        return Architecture(str(backbone.name), str(head.name), num_ranks, self.size, *flags, *layers, more_ranks)

    def batch_for(self, images: int, devices: int) -> int:
        """The total batch, cut to the number of images and rounded up to give each device two or more."""
        return devices * max(2, math.ceil(min(self.batch_size, images) / devices))

    def with_length(self, schedule: Schedule) -> "Plan":
        """The plan that repeats a run whose length was set by a time budget."""
        warmup = round(schedule.warmup_steps / schedule.steps, 9)
        optimizer = replace(self.optimizer, warmup=warmup, replans=list(schedule.replans) or None)
        trainer = self.trainer | {"max_steps": schedule.steps}
        return replace(self, trainer=trainer, optimizer=optimizer, estimated_steps=None)


class Survey(NamedTuple):
    """What a quick model has shown about the training images."""

    safe_mirrors: tuple[str, ...] = ()
    needs_detail: bool = False
    reasons: tuple[tuple[str, str], ...] = ()  # each a key and a sentence


class Outline(NamedTuple):
    """What is known about the data before it is decoded."""

    images: int  # about how many there are to train on
    aspect: Callable[[], float] = lambda: 1.0  # their usual width over their height
    case_size: float = 1.0  # the mean number of images that a case brings to a batch


class Machine(NamedTuple):
    """What a plan needs to know about the machine. Only a time budget measures its speed."""

    devices: int = 1
    seconds_left: Callable[[], float] = lambda: math.inf
    seconds_per_image: Callable[[Plan], float] | None = None


def decide_plan(settings: TrainSettings, data: Outline, parent: ModelSpec | None, machine: Machine) -> Plan:
    """Decide every open key, apart from those that `Plan.after` takes from a survey of the images.

    Args:
        settings: The user's keys.
        data: The number and the shape of the images.
        parent: The model that `init` names, if any.
        machine: The number of devices, and a way to measure their speed.
    """
    check_keys(settings, machine.devices)
    settings = _following(settings, parent) if parent else _with_recipes_backbone(settings)
    if settings.time_budget is None or machine.seconds_per_image is None or settings.head.closed_form:
        return _complete(settings, data, parent)

    is_open = settings.backbone.name == _AUTO and settings.backbone.pretrained in (None, True)
    ladder, images = FACE_LADDER if settings.dataset.name in FACE_SET_NAMES else LADDER, data.images

    def with_choice(backbone: str, image_size: int) -> TrainSettings:
        chosen = replace(settings, backbone=_filled(settings.backbone, _preset(backbone)))
        return (
            replace(chosen, unless_given=replace(chosen.unless_given, image_size=image_size)) if is_open else settings
        )

    probe = _complete(with_choice(ladder[0].backbone, 96), data, parent)
    seconds_per_pixel = machine.seconds_per_image(probe) / probe.size.area
    seconds, limits = machine.seconds_left(), (settings.trainer.get(key) for key in ("max_epochs", "max_steps"))
    has_length = settings.optimizer.epochs is not None or any(limit not in (None, -1) for limit in limits)
    per_step = probe.batch_size * data.case_size
    needed = make_schedule(probe, math.ceil(images / per_step)).steps * per_step * has_length
    chosen = ladder[0]
    seen = affordable_images(seconds, seconds_per_pixel * probe.size.area, images)
    for choice in ladder if is_open else ():
        cost = seconds_per_pixel * choice.cost * Size.of(settings.image_size or choice.image_size).area
        count = affordable_images(seconds, cost, images)
        if choice is ladder[0] or count >= (needed or max(choice.epochs * images, choice.images)):
            chosen, seen = choice, count
    settings = with_choice(chosen.backbone, chosen.image_size)
    if not has_length:
        settings = replace(settings, optimizer=replace(settings.optimizer, epochs=max(1, round(seen / images))))
    plan = _complete(settings, data, parent)
    steps = None if has_length else max(10, round(seen / min(images, plan.batch_size * data.case_size)))
    plan = replace(plan, backbone=replace(plan.backbone, detailed_size=None), estimated_steps=steps)
    return plan if seen >= max(_IMAGES_TO_REPAY_A_SURVEY, _EPOCHS_TO_REPAY_MIRRORS * images) else plan.after(Survey())


def _with_recipes_backbone(settings: TrainSettings) -> TrainSettings:
    recipe, backbone = settings.unless_given, settings.backbone
    if backbone.follows_recipe and recipe.backbone:
        backbone = _filled(backbone, _preset(recipe.backbone))
    return replace(settings, backbone=backbone)


def _following(settings: TrainSettings, parent: ModelSpec) -> TrainSettings:
    """A parent model fixes the backbone and the image size, and is the default for the head."""
    before, backbone = parent.architecture, settings.backbone
    kept = {
        "backbone": (backbone.name, before.backbone),
        "backbone.stages": (backbone.stages, before.stages),
        "backbone.normalize": (backbone.normalize, before.normalize),
        "backbone.pretrained": (isinstance(backbone.pretrained, str), False),
        "image_size": (settings.image_size and Size.of(settings.image_size), before.image_size),
    }
    for key, (given, needed) in kept.items():
        if given not in (needed, None, _AUTO):
            raise UserError(f"init brings its own backbone, weights and image size, so drop {key}.")
    backbone = replace(backbone, name=before.backbone, stages=before.stages, normalize=before.normalize)
    for preset in (_preset(file.stem) for file in sorted((CONF / "backbone").glob("*.yaml"))):
        if (preset["name"], preset.get("stages")) == (before.backbone, before.stages):
            backbone = _filled(backbone, preset)
    is_same_head = settings.head.name in (None, before.head)
    head = _filled(settings.head, {"name": before.head, "ordered": before.ordered if is_same_head else None})
    return replace(settings, backbone=backbone, head=head, image_size=before.image_size.key)


def _complete(settings: TrainSettings, data: Outline, parent: ModelSpec | None) -> Plan:
    recipe, backbone, images = settings.unless_given, settings.backbone, data.images
    if not backbone.name:
        raise UserError("backbone=timm needs a model, such as backbone.name=convnext_tiny.fb_in22k.")
    if backbone.name == _AUTO:
        backbone = _filled(backbone, _preset(_default_backbone(settings)))
    backbone = _filled(backbone, {"pretrained": True, "normalize": True})
    size, detailed = _sizes(replace(settings, backbone=backbone), data)
    backbone = replace(backbone, detailed_size=detailed and detailed.key)

    # A lite backbone leaves part of its pretrained weights as they are, and learns most from many small steps.
    is_lite = bool(backbone.pretrained and (backbone.stages or backbone.frozen_depthwise))
    usual_epochs, fewest_steps = _LITE_LENGTH if is_lite else _LENGTH
    share = _INIT_SHARE if parent and parent.architecture.pooling == "last" else 1  # an instant model has not trained
    lengths = (math.ceil(share * length) for length in ((is_lite and backbone.epochs) or usual_epochs, fewest_steps))
    optimizer = _filled(settings.optimizer, {"epochs": recipe.epochs, "min_steps": recipe.min_steps})
    optimizer = _filled(optimizer, dict(zip(("epochs", "min_steps"), lengths, strict=True)))
    epochs = max(0, settings.trainer.get("max_epochs") or 0) or optimizer.epochs or 1
    # A small validation set often prefers an early epoch by chance, and averaged weights are good even then.
    optimizer = _filled(optimizer, {"average": _AVERAGE if is_lite and epochs >= _LONG_RUN else 0.0})
    wanted = math.sqrt(epochs * images / _LITE_IMAGES_PER_SQUARED_BATCH) if is_lite else images / _STEPS_PER_EPOCH
    wanted = max(_SMALLEST_BATCH, min(wanted, _PIXELS_IN_A_LAPTOPS_BATCH / size.area, LARGEST_BATCH))
    wanted = max(_FEWEST_CASES, wanted / data.case_size)
    is_light = is_lite and settings.dataset.faces and epochs < _LONG_RUN
    decided: dict[str, Any] = {
        "backbone": backbone,
        "head": _filled(settings.head, {"name": "coral", "ordered": True}),
        "optimizer": optimizer,
        "image_size": size.key,
        "batch_size": settings.batch_size or recipe.batch_size or 2 ** int(math.log2(wanted)),
        "augment": ("light" if is_light else True) if settings.augment is None else settings.augment,
    }
    plan = Plan(**vars(settings) | decided)
    has_features = bool(parent or backbone.pretrained) and not settings.head.closed_form
    if not plan.augment:
        plan = replace(plan.after(Survey()), backbone=backbone)
    return plan if has_features else plan.after(Survey())


def _sizes(settings: TrainSettings, data: Outline) -> tuple[Size, Size | None]:
    """The image size, and the larger one that a survey may choose instead."""
    backbone, recipes = settings.backbone, settings.unless_given.image_size
    if settings.image_size:
        return Size.of(settings.image_size), None
    aspect = data.aspect() if backbone.keeps_shape and not settings.dataset.faces else 1.0
    detailed = None if recipes or not backbone.detailed_size else _shaped(backbone.detailed_size, aspect)
    return _shaped(recipes or backbone.image_size or 120, aspect), detailed


def _shaped(key: Any, aspect: float) -> Size:
    """An oblong with about the area of a square, if the images are oblong enough for that to matter.

    >>> _shaped(128, aspect=2).key, _shaped(128, aspect=4 / 3).key, _shaped(64, aspect=2).key
    ([96, 192], 128, 64)
    """
    if not isinstance(key, int) or 1 / 1.4 < aspect < 1.4:
        return Size.of(key)
    root = math.sqrt(min(max(aspect, 1 / 4), 4))
    shaped = Size(*(_STRIDE * round(side / _STRIDE) for side in (key / root, key * root)))
    return shaped if min(shaped) >= 2 * _STRIDE else Size.of(key)


def _default_backbone(settings: TrainSettings) -> str:
    weights = settings.backbone.pretrained
    if isinstance(weights, str) and Path(weights).is_file():
        from coral_lightning.model.weight_files import read_weight_file

        names = read_weight_file(Path(weights))
        if "conv1.weight" not in names:
            return "convnext_atto"
        return "resnet34" if "layer1.2.conv1.weight" in names else "resnet18_lite"
    return "resnet34" if weights is False or settings.dataset.name in FACE_SET_NAMES else "convnext_atto"


def _preset(name: str) -> Any:
    """The keys that `backbone=NAME` sets."""
    require_choice("unless_given.backbone", name, [file.stem for file in (CONF / "backbone").glob("*.yaml")])
    return OmegaConf.to_container(OmegaConf.load(CONF / "backbone" / f"{name}.yaml"))


def _filled(settings: Settings, defaults: dict[str, Any]) -> Settings:
    """A copy in which the open keys have their values from `defaults`."""
    chosen = {key: value for key, value in defaults.items() if getattr(settings, key) in (None, _AUTO)}
    return replace(settings, **chosen)  # type: ignore[type-var]
