"""A quick look at the training images, to learn whether mirrors are safe and whether larger images would help.

It fits the closed-form model of `experiment=instant` to a sample, and compares the errors of images that are left out.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from coral_lightning.data.dataset import Dataset, Images
from coral_lightning.data.images.cache import open_cache
from coral_lightning.data.images.preprocessing import Size, resized
from coral_lightning.model.devices import choose_device, explaining_memory, has_fast_bf16
from coral_lightning.model.model import Model
from coral_lightning.model.network import OrdinalNetwork
from coral_lightning.model.ridge import Ridge
from coral_lightning.model.shortcuts import use_quickest_kernels
from coral_lightning.system.parallel import chunks
from coral_lightning.training.plan import Plan, Survey

_MIRRORS = {"flip": (2, "left to right"), "flip_vertical": (1, "top to bottom")}
_SAMPLE, _MIRRORED, _BATCH, _FEWEST_SUBJECTS = 256, 96, 16, 3
_LEAST_GAIN = 0.1  # of the constant guess's error, for the model to be worth asking
_NEGLIGIBLE_HARM, _LARGE_HARM = 0.1, 0.5  # of a mirror, as shares of the model's gain over the constant guess
_CLEAR_GAIN = 0.04  # of the error, for larger images to be worth their time


class _Gap(NamedTuple):
    """The mean of paired differences, and its standard error."""

    mean: float
    error: float

    @staticmethod
    def of(differences: np.ndarray) -> "_Gap":
        return _Gap(differences.mean(), differences.std(ddof=1) / math.sqrt(len(differences)))


def survey(plan: Plan, dataset: Dataset, parent: Model | None, device: str) -> Survey:
    """Try the mirrors and the larger image size that the plan has left open. Only training images are used."""
    train, images = dataset.rows("train"), dataset.images
    rows = train[np.argsort(images.digests[train], kind="stable")[:_SAMPLE]]  # at random, but always the same
    values, units = torch.tensor(dataset.target.values[rows]), dataset.units[rows]
    larger = Size.of(plan.backbone.detailed_size) if plan.backbone.detailed_size else None

    def undecided(reason: str) -> Survey:
        """What a quick model cannot see may lie in fine detail."""
        keys = [f"dataset.augment.{key}" for key in plan.open_mirrors] + ["image_size"] * bool(larger)
        decided = ["mirrors are off"] * bool(plan.open_mirrors) + [f"image_size={larger}"] * bool(larger)
        sentence = f"{reason}, so it cannot judge the images. To be safe, {' and '.join(decided)}."
        return Survey((), bool(larger), tuple((key, sentence) for key in keys))

    if len(np.unique(units)) < _FEWEST_SUBJECTS or values.min() == values.max():
        return undecided("A quick model has too few subjects")
    network = parent.network if parent else OrdinalNetwork(plan.architecture(2), plan.backbone.pretrained)
    use_quickest_kernels(network).eval().to(choose_device(device), memory_format=torch.channels_last)  # type: ignore[call-overload]

    def errors_of(ridge: Ridge, features: Tensor) -> np.ndarray:
        return (ridge.left_out(features).clamp(values.min(), values.max()) - values).abs().numpy()

    plain = _statistics(network, images, rows)
    ridge = Ridge.fit(plain, values, units)
    errors, constant = errors_of(ridge, plain), (values - values.median()).abs().numpy()
    gain, safe, reasons = _Gap.of(constant - errors), [], {}
    if gain.mean < max(1.65 * gain.error, _LEAST_GAIN * constant.mean()):
        return undecided(f"A quick model's error is {errors.mean():.3g}, and a constant guess's {constant.mean():.3g}")
    for key in plan.open_mirrors:
        axis, direction = _MIRRORS[key]
        mirrored = torch.cat([_statistics(network, images, rows[:_MIRRORED], axis), plain[_MIRRORED:]])
        before, after = errors[:_MIRRORED], errors_of(ridge, mirrored)[:_MIRRORED]
        harm = _Gap.of(after - before)
        is_surely_small = harm.mean + 1.65 * harm.error < _LARGE_HARM * gain.mean
        is_unchanged = harm.mean < max(2 * harm.error, _NEGLIGIBLE_HARM * gain.mean)
        safe += [key] * bool(is_surely_small and is_unchanged)
        reasons[f"dataset.augment.{key}"] = (
            f"Mirroring {direction} is {'on' if key in safe else 'off'}: it takes a quick model's error from "
            f"{before.mean():.3g} to {after.mean():.3g} (dataset.augment.{key})."
        )
    if not larger:
        return Survey((*safe,), False, (*reasons.items(),))

    steps, paths = resized(images.preprocessing, larger, plan.dataset.margin), images.paths[rows]
    enlarged = replace(images, paths=paths, preprocessing=steps, cache=open_cache(images.root, [*paths], steps))
    detailed = _statistics(network, enlarged, np.arange(len(rows)))
    benefit = _Gap.of(errors - errors_of(Ridge.fit(detailed, values, units), detailed))
    needs_detail = bool(benefit.mean > max(_CLEAR_GAIN * errors.mean(), benefit.error))
    reasons["image_size"] = (
        f"image_size={larger if needs_detail else plan.size} was chosen: a quick model's error is {errors.mean():.3g} "
        f"at {plan.size} pixels, and {errors.mean() - benefit.mean:.3g} at {larger}."
    )
    return Survey((*safe,), needs_detail, (*reasons.items(),))


@torch.no_grad()
def _statistics(network: OrdinalNetwork, images: Images, rows: np.ndarray, mirrored_axis: int | None = None) -> Tensor:
    device = network.mean.device
    batches = (torch.tensor(images.crops(np.array(batch))).to(device) for batch in chunks(rows, _BATCH))
    with (
        explaining_memory("Start again with a lower image_size."),
        torch.autocast(device.type, torch.bfloat16, enabled=has_fast_bf16(device)),
    ):
        return torch.cat([network.statistics(part.flip(mirrored_axis or ())).cpu() for part in batches])
