"""CUDA graphs and compilation for the training step, kept only if they agree with the plain network."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from coral_lightning.errors import require_choice
from coral_lightning.progress import say

Forward = Callable[[Tensor], Tensor]

# Compiling takes about half a minute and saves roughly 8 microseconds an image over a CUDA graph.
_IMAGES_TO_REPAY_COMPILING = 4_000_000


CAPTURES: dict[str, Callable[[nn.Module, Tensor], Any]] = {
    "graph": lambda module, sample: torch.cuda.make_graphed_callables(module, (sample.clone(),)),
    "compile": lambda module, sample: torch.compile(
        module, mode="reduce-overhead" if sample.is_cuda else None, dynamic=False
    ),
}


def choose_acceleration(requested: str, device_type: str, images: int, accumulates: bool) -> str:
    require_choice("acceleration", requested, ["auto", "none", *CAPTURES])
    if accumulates and device_type == "cuda":
        return "none"  # a replayed graph would overwrite the gradients gathered so far
    if requested != "auto":
        return requested
    if device_type != "cuda":
        return "none"
    return "compile" if images >= _IMAGES_TO_REPAY_COMPILING else "graph"


def accelerate(network: nn.Module, method: str, sample: Tensor, dtype: torch.dtype | None) -> Forward:
    """A training forward pass that is fast for batches shaped like `sample`. Leaves the network as it was."""
    if method == "none":
        return network

    def mixed() -> torch.autocast:
        # The same state at capture and at replay, and no cache of cast weights, which would go stale.
        return torch.autocast(sample.device.type, dtype, enabled=dtype is not None, cache_enabled=False)

    def gradient(module: nn.Module) -> Tensor:
        torch.manual_seed(0)
        module.zero_grad()
        with mixed():
            logits = module(sample)
        logits.sum().backward()
        return torch.cat([weight.grad.flatten() for weight in module.parameters() if weight.grad is not None])

    state = copy.deepcopy(network.state_dict())
    try:
        # The reference runs on a copy, so that the capture is the first to touch the real gradients.
        expected = gradient(copy.deepcopy(network))
        with mixed():
            fast = CAPTURES[method](nn.Sequential(network), sample)  # a wrapper, as capturing patches its module
        if not torch.cosine_similarity(expected, gradient(fast), dim=0) > 0.9:
            raise RuntimeError("its gradients differ from the plain network's")
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # capture fails in as many ways as there are backbones
        say(f"Training without acceleration={method}: {str(error).strip().partition(chr(10))[0]}")
        return network
    finally:
        network.load_state_dict(state)
        network.zero_grad()

    def forward(pixels: Tensor) -> Tensor:
        with mixed():
            return fast(pixels.float()) if pixels.shape == sample.shape else network(pixels)

    return forward
