"""Cropping and augmenting a whole batch on its device, each image with its own draw."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from coral_lightning.settings import AugmentSettings

DRAWS_PER_IMAGE = 14
_GREY = (0.299, 0.587, 0.114)


def augment(pixels: Tensor, draws: Tensor, size: int, settings: AugmentSettings) -> Tensor:
    """From uint8 (batch, stored, stored, 3) to (batch, size, size, 3) in 0..255.

    `draws` is (batch, DRAWS_PER_IMAGE), uniform in [0, 1). Taking it as an argument keeps this a pure function,
    so a resumed or a distributed run sees the same images.
    """
    place, flips, pose, colour, patch = draws.split([2, 2, 2, 3, 5], dim=1)
    mirrored = torch.stack([(flips[:, 0] < 0.5) & settings.flip, (flips[:, 1] < 0.5) & settings.flip_vertical], 1)
    if settings.shift or settings.rotation or settings.min_scale < 1:
        pixels = _warp(pixels, place, mirrored, pose, size, settings)
    else:
        pixels = _crop(pixels, place, mirrored, size)
    if settings.colour:
        pixels = _recolour(pixels.float(), 1 + settings.colour * (2 * colour - 1))
    if settings.erase:
        pixels = _erase(pixels, patch, settings.erase)
    return pixels


def _crop(pixels: Tensor, place: Tensor, mirrored: Tensor, size: int) -> Tensor:
    """Crop and flip in one gather."""
    steps = torch.arange(size, device=pixels.device)
    corner = (place * (pixels.shape[1] - size + 1)).long()
    columns, rows = (corner[..., None] + torch.where(mirrored[..., None], steps.flip(0), steps)).unbind(1)
    images = torch.arange(len(pixels), device=pixels.device)
    return pixels[images[:, None, None], rows[:, :, None], columns[:, None, :]]


def _warp(
    pixels: Tensor, place: Tensor, mirrored: Tensor, pose: Tensor, size: int, settings: AugmentSettings
) -> Tensor:
    """Crop, flip, zoom and rotate in one resampling. Coordinates run from -1 to 1."""
    low, high = (settings.min_scale, 1.0) if settings.min_scale < 1 else (size / pixels.shape[1],) * 2
    extent = low + pose[:, :1] * (high - low)
    centre = (2 * place - 1) * (1 - extent + 2 * settings.shift)
    angle = math.radians(settings.rotation) * (2 * pose[:, 1] - 1)
    turn = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 1).view(-1, 2, 2)
    axes = turn * (extent * (1 - 2 * mirrored.float()))[:, None, :]
    grid = functional.affine_grid(torch.cat([axes, centre[..., None]], 2), [len(pixels), 3, size, size], False)
    images = functional.grid_sample(pixels.permute(0, 3, 1, 2).float(), grid, "bilinear", "border", False)
    return images.permute(0, 2, 3, 1).contiguous()


def _recolour(pixels: Tensor, factors: Tensor) -> Tensor:
    brightness, contrast, saturation = factors[:, :, None, None, None].unbind(1)
    grey = torch.stack([weight * pixels[..., channel] for channel, weight in enumerate(_GREY)]).sum(0)[..., None]
    pixels = torch.lerp(grey, pixels, saturation)
    pixels = torch.lerp(grey.mean((1, 2), keepdim=True), pixels, contrast)
    return (pixels * brightness).clamp(0, 255)


def _erase(pixels: Tensor, draws: Tensor, chance: float) -> Tensor:
    positions = torch.linspace(0, 1, pixels.shape[1], device=pixels.device)
    extents = 0.15 + 0.25 * draws[:, 1:3, None]
    starts = draws[:, 3:5, None] * (1 - extents)
    columns, rows = ((positions >= starts) & (positions < starts + extents)).unbind(1)
    covered = rows[:, :, None] & columns[:, None, :] & (draws[:, 0, None, None] < chance)
    return pixels.masked_fill(covered[..., None], 128)
