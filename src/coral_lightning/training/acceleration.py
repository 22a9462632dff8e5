"""Speeds up the training step with a CUDA graph or compilation, if the gradients agree with the plain network's."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn

from coral_lightning.errors import UserError, first_line, require_choice
from coral_lightning.system.progress import say
from coral_lightning.training.loss import TrainingLoss
from coral_lightning.training.module import OrdinalModule

Loss = Callable[..., Tensor]

# Compiling takes about half a minute and saves roughly 8 microseconds an image over a CUDA graph.
_IMAGES_TO_REPAY_COMPILING = 4_000_000
_CALLS_TO_RECORD = 3  # a compiled function warms up, then records its graph, and only then replays it
_LEAST_COSINE, _GREATEST_RATIO = 0.5, 2.0  # rounding in bf16 alone can bring the cosine down to 0.77

CAPTURES: dict[str, Callable[[nn.Module, tuple[Tensor, ...]], Any]] = {
    "graph": lambda module, sample: torch.cuda.make_graphed_callables(module, tuple(part.clone() for part in sample)),
    "compile": lambda module, sample: torch.compile(
        module, mode="reduce-overhead" if sample[0].is_cuda else None, dynamic=False
    ),
}


class Accelerate(Callback):
    """Captures the training step in `setup`, because that must happen before DDP wraps the module."""

    def __init__(
        self, requested: str, images: int, batch_size: int, dtype: torch.dtype | None, labels: tuple[Tensor, ...] = ()
    ) -> None:
        """`labels` are some rows of `Batch.labels`."""
        self.requested, self.images, self.batch_size, self.dtype = requested, images, batch_size, dtype
        self.labels = labels

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        device, module = trainer.strategy.root_device, cast(OrdinalModule, pl_module)
        methods = choose_methods(self.requested, device.type, self.images, trainer.accumulate_grad_batches > 1)
        spec = module.model.spec
        if spec.combine and self.requested in CAPTURES:
            raise UserError(f"acceleration={self.requested} needs batches of one size, and cases vary. Drop that key.")
        for method in methods if not spec.combine else ():
            size, count = spec.preprocessing.size, self.batch_size // trainer.world_size
            pixels, ranks = 255 * torch.rand(count, *size, 3), torch.randint(len(spec.scale), (count,))
            sample = pixels, *([part[torch.arange(count) % len(part)] for part in self.labels] or [ranks])
            try:
                loss = module.to(device).training_loss()
                module.fast_loss = accelerate(loss, method, tuple(part.to(device) for part in sample), self.dtype)
                return
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # capture fails in as many ways as there are backbones
                cause = first_line(error)
                if self.requested != "auto":
                    raise UserError(
                        f"acceleration={method} does not work here: {cause}. Use acceleration=auto."
                    ) from error
                say(f"Training without acceleration={method}: {cause}")


def choose_methods(requested: str, device_type: str, images: int, accumulates: bool) -> list[str]:
    """Return the methods to try, the fastest first."""
    require_choice("acceleration", requested, ["auto", "none", *CAPTURES])
    is_impossible = accumulates and device_type == "cuda"  # a replayed graph would overwrite the gradients so far
    if requested in CAPTURES:
        if is_impossible:
            raise UserError(f"acceleration={requested} cannot accumulate gradients. Use acceleration=auto.")
        return [requested]
    if requested == "none" or device_type != "cuda" or is_impossible:
        return []
    return ["compile", "graph"] if images >= _IMAGES_TO_REPAY_COMPILING else ["graph"]


class _Mixed(nn.Module):
    """Applies autocast to the forward pass only. In a captured backward pass it would round the head's gradients."""

    def __init__(self, loss: TrainingLoss, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.loss, self.dtype = loss, dtype

    def forward(self, pixels: Tensor, *labels: Tensor) -> Tensor:
        # A cache of cast weights would keep their values from the time of the capture.
        with torch.autocast(pixels.device.type, self.dtype, enabled=self.dtype is not None, cache_enabled=False):
            return self.loss(pixels, *labels)


def accelerate(loss: TrainingLoss, method: str, sample: tuple[Tensor, ...], dtype: torch.dtype | None) -> Loss:
    """Return a loss function that is fast for batches shaped like `sample`, or raise. The network is left unchanged."""
    device = sample[0].device

    def gradients(module: nn.Module) -> dict[str, Tensor]:
        torch.manual_seed(0)
        module.zero_grad()
        module(*sample).backward()
        weights = getattr(module, "_orig_mod", module).named_parameters()
        return {name: weight.grad.clone() for name, weight in weights if weight.grad is not None}

    state, stream = copy.deepcopy(loss.state_dict()), torch.cuda.current_stream() if sample[0].is_cuda else None
    try:
        # The reference runs on a copy, so that the capture is the first to touch the real gradients.
        reference = _Mixed(copy.deepcopy(loss), dtype)
        expected = gradients(reference)
        with _refusing_synchronisation(device), torch.no_grad():
            reference(*sample)  # a capture that fails can leave the GPU unusable, so find out beforehand
        with _as_at_the_capture(device):
            fast = CAPTURES[method](_Mixed(loss, dtype), sample)
            for _ in range(_CALLS_TO_RECORD):
                actual = gradients(fast)
        _require_agreement(expected, actual)
    finally:
        if stream:
            torch.cuda.set_stream(stream)
        loss.load_state_dict(state)
        loss.zero_grad()

    def forward(pixels: Tensor, *labels: Tensor) -> Tensor:
        if pixels.shape != sample[0].shape:
            return loss(pixels, *labels)
        with _as_at_the_capture(device):
            return fast(pixels.float(), *labels)

    return forward


def _as_at_the_capture(device: torch.device) -> torch.autocast:
    """Fix the autocast state. If any part of it changed, torch would compile again, and nothing would check that."""
    return torch.autocast(device.type, torch.bfloat16 if device.type == "cpu" else torch.float16, False, False)


@contextmanager
def _refusing_synchronisation(device: torch.device) -> Iterator[None]:
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")


def _require_agreement(expected: dict[str, Tensor], actual: dict[str, Tensor]) -> None:
    """Compare the gradients' directions and sizes. The head's are far larger, so the backbone is judged separately."""
    for part in ("backbone", "head"):
        names = [name for name in expected if name.startswith(f"loss.network.{part}.")]
        if not names:
            continue
        wanted, found = (
            [each.get(name, 0 * expected[name]).flatten() for name in names] for each in (expected, actual)
        )
        wanted_norms, found_norms = (torch.stack(torch._foreach_norm(each)) for each in (wanted, found))
        ratios = (found_norms / wanted_norms)[wanted_norms > 0.02 * wanted_norms.max()]
        cosine = torch.cosine_similarity(torch.cat(wanted), torch.cat(found), dim=0)
        if not (cosine > _LEAST_COSINE and (ratios.log().abs() < torch.tensor(_GREATEST_RATIO).log()).all()):
            raise RuntimeError(f"the {part}'s gradients differ from the plain network's")
