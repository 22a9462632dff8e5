"""Cropping and augmenting a whole batch on its device, each image with its own draw."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from coral_lightning.data.images.preprocessing import Size
from coral_lightning.settings import AugmentSettings

DRAWS_PER_IMAGE = 14
_GREY = (0.299, 0.587, 0.114)


def augment(pixels: Tensor, draws: Tensor, size: Size, settings: AugmentSettings) -> Tensor:
    """From stored uint8 images to (batch, height, width, 3) of `size`, from 0 to 255.

    `draws` is (batch, DRAWS_PER_IMAGE), uniform in [0, 1). Taking it as an argument keeps this a pure function,
    so a resumed or a distributed run sees the same images.
    """
    offset, _, pose, colour, patch = draws.split([2, 2, 2, 3, 5], dim=1)
    mirrored = mirrors_drawn(draws, settings)
    if settings.shift or settings.rotation or settings.min_scale < 1:
        pixels = _warp(pixels, offset, mirrored, pose, size, settings)
    else:
        pixels = _crop(pixels, offset, mirrored, size)
    if settings.colour:
        pixels = _recolour(pixels.float(), 1 + settings.colour * (2 * colour - 1))
    if settings.erase:
        pixels = _erase(pixels, patch, settings.erase)
    if settings.tint or settings.blur or settings.noise:
        # The later digits of the draws are as good as new ones, and leave the other changes as they were.
        pixels = _degrade(pixels.float(), (draws[:, :6] * 1024).frac(), settings)
    return pixels


def mirrors_drawn(draws: Tensor, settings: AugmentSettings) -> Tensor:
    """For each image, whether it is mirrored left to right, and whether top to bottom."""
    return torch.stack([(draws[:, 2] < 0.5) & settings.flip, (draws[:, 3] < 0.5) & settings.flip_vertical], 1)


def _crop(pixels: Tensor, offset: Tensor, mirrored: Tensor, size: Size) -> Tensor:
    """Crop and flip in one gather."""

    def taken(axis: int, stored: int, kept: int) -> Tensor:
        steps, start = torch.arange(kept, device=pixels.device), (offset[:, axis] * (stored - kept + 1)).long()
        return start[:, None] + torch.where(mirrored[:, axis, None], steps.flip(0), steps)

    columns, rows = taken(0, pixels.shape[2], size.width), taken(1, pixels.shape[1], size.height)
    images = torch.arange(len(pixels), device=pixels.device)
    return pixels[images[:, None, None], rows[:, :, None], columns[:, None, :]]


def _warp(
    pixels: Tensor, offset: Tensor, mirrored: Tensor, pose: Tensor, size: Size, settings: AugmentSettings
) -> Tensor:
    """Crop, flip, zoom and rotate in one resampling. Coordinates run from -1 to 1."""
    low, high = (settings.min_scale, 1.0) if settings.min_scale < 1 else (size.height / pixels.shape[1],) * 2
    extent = low + pose[:, :1] * (high - low)
    centre = (2 * offset - 1) * (1 - extent + 2 * settings.shift)
    angle = math.radians(settings.rotation) * (2 * pose[:, 1] - 1)
    aspect = size.width / size.height
    turn = torch.stack([angle.cos(), -angle.sin() / aspect, angle.sin() * aspect, angle.cos()], 1).view(-1, 2, 2)
    axes = turn * (extent * (1 - 2 * mirrored.float()))[:, None, :]
    grid = functional.affine_grid(torch.cat([axes, centre[..., None]], 2), [len(pixels), 3, *size], False)
    images = functional.grid_sample(pixels.permute(0, 3, 1, 2).float(), grid, "bilinear", "border", False)
    return images.permute(0, 2, 3, 1).contiguous()


def _recolour(pixels: Tensor, factors: Tensor) -> Tensor:
    brightness, contrast, saturation = factors[:, :, None, None, None].unbind(1)
    grey = torch.stack([weight * pixels[..., channel] for channel, weight in enumerate(_GREY)]).sum(0)[..., None]
    pixels = torch.lerp(grey, pixels, saturation)
    pixels = torch.lerp(grey.mean((1, 2), keepdim=True), pixels, contrast)
    return (pixels * brightness).clamp(0, 255)


def _degrade(pixels: Tensor, draws: Tensor, settings: AugmentSettings) -> Tensor:
    """A colour cast, blur and noise, as another camera would bring them."""
    tints, (chance, strength, level) = draws[:, None, None, :3], draws[:, 3:, None, None, None].unbind(1)
    pixels = pixels * (1 + settings.tint * (2 * tints - 1))
    if settings.blur:
        blurred = pixels.permute(0, 3, 1, 2)
        for _ in range(2):
            blurred = functional.avg_pool2d(blurred, 3, 1, 1, count_include_pad=False)
        pixels = torch.lerp(pixels, blurred.permute(0, 2, 3, 1), strength * (chance < settings.blur))
    if settings.noise:
        pixels = pixels + 255 * settings.noise * level * torch.randn_like(pixels)  # each epoch seeds torch
    return pixels.clamp(0, 255)


def _erase(pixels: Tensor, draws: Tensor, chance: float) -> Tensor:
    across, down = (torch.linspace(0, 1, pixels.shape[axis], device=pixels.device) for axis in (2, 1))
    extents = 0.15 + 0.25 * draws[:, 1:3, None]
    starts = draws[:, 3:5, None] * (1 - extents)
    ends = starts + extents
    columns, rows = ((line >= starts[:, axis]) & (line < ends[:, axis]) for axis, line in enumerate((across, down)))
    covered = rows[:, :, None] & columns[:, None, :] & (draws[:, 0, None, None] < chance)
    return pixels.masked_fill(covered[..., None], 128)
