"""Batches from a user's own DataLoader, in the form that the module takes."""

from typing import Any

import torch
from torch import Tensor

from coral_lightning.data.batches import Batch
from coral_lightning.errors import UserError
from coral_lightning.model.spec import ModelSpec


def as_batch(batch: Any, spec: ModelSpec) -> Batch:
    """From (images, ranks) or images alone. Images are uint8, or floats from 0 to 1 as torchvision gives them."""
    if isinstance(batch, Batch):
        return batch
    if len(spec.targets) > 1 or spec.combine:
        raise UserError("A model with several targets or with cases takes its batches from an OrdinalDataModule.")
    images, *rest = [batch] if isinstance(batch, Tensor) else batch
    size, count = spec.preprocessing.size, len(spec.scale)
    shape = tuple(images.shape[1:]) if isinstance(images, Tensor) else None
    if shape not in ((3, *size), (*size, 3)):
        raise UserError(
            f"Each image must be a tensor of {(3, *size)}, but one is {shape}. Resize it, or set image_size."
        )
    if images.is_floating_point():
        if images.min() < -0.01 or images.max() > 1.01:
            raise UserError("Give images as uint8 or from 0 to 1, and not normalised: the model does that itself.")
        images = 255 * images
    ranks = torch.as_tensor(rest[0] if rest else [0] * len(images), device=images.device)
    if ranks.ndim != 1 or ((ranks < 0) | (ranks >= count) | (ranks != ranks.long())).any():
        raise UserError(
            f"Ranks must be indices from 0 to {count - 1}, one for each image, not labels in their own units."
        )
    pixels = images.permute(0, 2, 3, 1).contiguous() if shape == (3, *size) else images
    return Batch(pixels, ranks.long(), torch.full_like(ranks.long(), -1))
