"""Which number formats the hardware gains from."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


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
