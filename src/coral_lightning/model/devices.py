"""Which devices can be used, and which number formats they gain from."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from coral_lightning.errors import UserError, first_line
from coral_lightning.system.progress import say


def choose_device(name: str) -> torch.device:
    """A GPU can be visible and yet unusable, as with an old driver. Only trying it tells."""
    wanted = ("cuda" if torch.cuda.device_count() else "cpu") if name == "auto" else name
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.ones(1, device=wanted).add(1).device
    except (RuntimeError, AssertionError) as error:
        cause = first_line(error)
        if name != "auto":
            raise UserError(f"The device {name} is not available here ({cause}). Use auto or cpu.") from error
        say(f"Using the CPU, since the GPU does not work: {cause}")
        return torch.device("cpu")


@contextmanager
def explaining_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError(f"The GPU ran out of memory. {remedy}") from error


def has_fast_bf16(device_type: str) -> bool:
    """Emulated bf16 is slower than fp32, so only native support counts."""
    if device_type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device_type == "cpu" and torch.cpu._is_avx512_bf16_supported()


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
