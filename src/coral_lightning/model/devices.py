"""Finds a device that works, and the number formats that are fast on it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from coral_lightning.errors import UserError, first_line
from coral_lightning.system.progress import say


def choose_device(name: str) -> torch.device:
    """Try the device out, because a GPU can be visible and yet unusable, as with an old driver."""
    wanted = ("cuda" if torch.cuda.device_count() else "cpu") if name == "auto" else name
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.ones(1, device=wanted).add(1).device
    except (RuntimeError, AssertionError) as error:
        cause, remedy = first_line(error), ""
        if "no kernel image" in cause:
            remedy = (
                f" PyTorch {torch.__version__} was not built for this GPU. For an old card, install a build for an "
                "older CUDA version from https://pytorch.org/get-started/previous-versions/"
            )
        if name != "auto":
            raise UserError(f"The device {name} is not available here ({cause}). Use auto or cpu.{remedy}") from error
        say(f"Using the CPU, since the GPU does not work ({cause}).{remedy}")
        return torch.device("cpu")


@contextmanager
def explaining_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError(f"The GPU ran out of memory. {remedy}") from error


def has_fast_bf16(device: torch.device | str) -> bool:
    """Only native support counts, because emulated bf16 is slower than fp32. NVIDIA's cards have it from Ampere on."""
    if torch.device(device).type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.device(device).type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def has_fast_fp16(device: torch.device) -> bool:
    """Only tensor cores make fp16 fast. NVIDIA's cards have them from Volta on."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0)


@contextmanager
def true_fp32() -> Iterator[None]:
    """Keep cuDNN from running fp32 convolutions in TF32, so that a GPU and a CPU agree."""
    cudnn: Any = torch.backends.cudnn
    before = cudnn.conv.fp32_precision
    cudnn.conv.fp32_precision = "ieee"
    try:
        yield
    finally:
        cudnn.conv.fp32_precision = before
