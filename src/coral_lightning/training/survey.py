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
from coral_lightning.data.targets import Target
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
        error = differences.std(ddof=1) / math.sqrt(len(differences)) if len(differences) > 1 else math.inf
        return _Gap(differences.mean() if len(differences) else 0, error)


class _QuickModel:
    """The closed-form fit of one target.

    Its errors are in the scale's units, each with the image's subject left out.
    """

    def __init__(self, target: Target, rows: np.ndarray, units: np.ndarray, statistics: Tensor) -> None:
        self.name, self.known = target.name, np.flatnonzero(target.is_known[rows])
        self.values = torch.tensor(target.values[rows[self.known]])
        self.ridge = Ridge.fit(statistics[self.known], self.values, units[self.known])
        self.errors = self.errors_on(statistics)
        self.constant = (self.values - self.values.mean()).abs().numpy()
        self.gain = _Gap.of(self.constant - self.errors)
        self.is_weak = self.gain.mean < max(1.65 * self.gain.error, _LEAST_GAIN * self.constant.mean())

    def errors_on(self, statistics: Tensor) -> np.ndarray:
        scores = self.ridge.left_out(statistics[self.known]).clamp(self.values.min(), self.values.max())
        return (scores - self.values).abs().numpy()

    def judge_mirror(self, mirrored: Tensor) -> tuple[bool, str]:
        """Whether a mirror is safe, and the evidence. Only the first rows of `mirrored` are of mirrored images."""
        before, after = (errors[self.known < _MIRRORED] for errors in (self.errors, self.errors_on(mirrored)))
        harm = _Gap.of(after - before)
        is_surely_small = harm.mean + 1.65 * harm.error < _LARGE_HARM * self.gain.mean
        is_unchanged = harm.mean < max(2 * harm.error, _NEGLIGIBLE_HARM * self.gain.mean)
        evidence = (
            f"it takes {self} from {before.sum() / max(1, len(before)):.3g} to {after.sum() / max(1, len(after)):.3g}"
        )
        return bool(is_surely_small and is_unchanged), evidence

    def __str__(self) -> str:
        return "a quick model's error" + f" on {self.name}" * bool(self.name)


def survey(plan: Plan, dataset: Dataset, parent: Model | None, device: str) -> Survey:
    """Try the mirrors and the larger image size that the plan has left open. Only training images are used."""
    train, images = dataset.rows("train"), dataset.images
    rows = train[np.argsort(images.digests[train], kind="stable")[:_SAMPLE]]  # at random, but always the same
    units, larger = dataset.units[rows], Size.of(plan.backbone.detailed_size) if plan.backbone.detailed_size else None
    judged = [
        target
        for target in dataset.targets
        if len(np.unique(units[known := target.is_known[rows]])) >= _FEWEST_SUBJECTS
        and np.ptp(target.values[rows][known])
    ]
    models, doubt = [], "a quick model has too few labelled subjects" * (len(judged) < len(dataset.targets))
    if judged:
        network = parent.network if parent else OrdinalNetwork(plan.architecture(2), plan.backbone.pretrained)
        use_quickest_kernels(network).eval().to(choose_device(device), memory_format=torch.channels_last)  # type: ignore[call-overload]
        plain = _statistics(network, images, rows)
        models = [_QuickModel(target, rows, units, plain) for target in judged]
    for model in (model for model in models if model.is_weak):
        doubt = f"{model} is {model.errors.mean():.3g}, and that of a constant guess {model.constant.mean():.3g}"

    safe, reasons = [], {}
    for key in plan.open_mirrors:  # a mirror must be safe for every target
        axis, direction = _MIRRORS[key]
        if doubt:
            reasons[f"dataset.augment.{key}"] = f"Mirrors are off, because nothing shows that they are safe: {doubt}."
            continue
        mirrored = torch.cat([_statistics(network, images, rows[:_MIRRORED], axis), plain[_MIRRORED:]])
        is_safe, evidence = min((model.judge_mirror(mirrored) for model in models), key=lambda verdict: verdict[0])
        safe += [key] * is_safe
        reasons[f"dataset.augment.{key}"] = (
            f"Mirroring {direction} is {'on' if is_safe else 'off'}: {evidence} (dataset.augment.{key})."
        )

    strong = [(target, model) for target, model in zip(judged, models, strict=True) if not model.is_weak]
    needs_detail = bool(larger)  # what a quick model cannot see may lie in fine detail
    if larger and strong:
        steps, paths = resized(images.preprocessing, larger, plan.dataset.margin), images.paths[rows]
        enlarged = replace(images, paths=paths, preprocessing=steps, cache=open_cache(images.root, [*paths], steps))
        detailed, gains = _statistics(network, enlarged, np.arange(len(rows))), np.zeros(len(rows))
        for target, model in strong:  # as shares of each target's error
            gains[model.known] += (model.errors - _QuickModel(target, rows, units, detailed).errors) / (
                model.errors.mean() + 1e-9
            )
        benefit = _Gap.of(gains / sum(len(model.known) / len(rows) for _, model in strong))
        needs_detail = bool(benefit.mean > max(_CLEAR_GAIN, benefit.error))
        doubt = f"going from {plan.size} to {larger} pixels changes a quick model's error by {-benefit.mean:+.0%}"
    if larger:
        reasons["image_size"] = f"image_size={larger if needs_detail else plan.size} was chosen: {doubt}."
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
