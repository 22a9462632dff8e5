"""A stand-in for CUDA: the numbers are the CPU's, but each storage knows which device it is said to be on.

It enforces the rules on mixing devices, counts what would stall a real GPU, and imitates a graph's fixed buffers.
It knows nothing of streams, autocast, compilation or NCCL, so passing here is no proof that a GPU run works.
"""

from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from unittest import mock

import pytorch_lightning  # noqa: F401 (imported before the patches)
import torch
import torch._dynamo
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")


def is_on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "on_gpu", False)


def placed(result, on_gpu=True):
    for leaf in tree_leaves(result):
        if isinstance(leaf, Tensor):
            leaf.untyped_storage().on_gpu = on_gpu
    return result


class Moves(TorchFunctionMode):
    """Answers questions about devices, and carries out moves between them."""

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (Tensor.to, Tensor.cpu, Tensor.cuda):
            wishes = {Tensor.cpu: [CPU], Tensor.cuda: [CUDA]}.get(func, args[1:])
            return self.move(args[0], list(wishes), kwargs)
        if func == Tensor.device.__get__ and is_on_gpu(args[0]):
            return CUDA
        if func == Tensor.is_cuda.__get__:
            return is_on_gpu(args[0])
        if func in (Tensor.numpy, Tensor.__array__) and is_on_gpu(args[0]):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if func is Tensor.__deepcopy__:
            return placed(func(*args), is_on_gpu(args[0]))
        if func is not torch._C._nn._parse_to and "cuda" in str(kwargs.get("device")):
            self.counts["transfers"] += func in (torch.tensor, torch.as_tensor)
            return placed(func(*args, **kwargs | {"device": CPU}).clone())
        return func(*args, **kwargs)

    def move(self, tensor, wishes, kwargs):
        if wishes and isinstance(wishes[0], Tensor):
            wishes[:1] = CUDA if is_on_gpu(wishes[0]) else CPU, wishes[0].dtype
        device, dtype, _, layout = torch._C._nn._parse_to(*wishes, **{k: v for k, v in kwargs.items() if k != "copy"})
        to_gpu = device.type == "cuda" if device else is_on_gpu(tensor)
        crosses = to_gpu != is_on_gpu(tensor)
        self.counts["transfers"] += crosses
        return placed(tensor.to(CPU, dtype, copy=crosses, memory_format=layout or torch.preserve_format), to_gpu)


class Operations(TorchDispatchMode):
    """Refuses an operation on two devices, and leaves each result where its operands are."""

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            name, result = func.overloadpacket.__name__, func(*args, **(kwargs or {}))
            operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
            if not any(map(is_on_gpu, operands)) or name in ("copy_", "set_"):
                return result
            self.counts["waits"] += name in ("_local_scalar_dense", "nonzero")
            strays = [operand for operand in operands if operand.ndim and operand.numel() and not is_on_gpu(operand)]
            # CUDA takes indices from the host, and autograd makes its own zeros on the real CPU.
            is_excused = (name == "index" and is_on_gpu(args[0])) or torch._C._current_graph_task_id() >= 0
            if strays and not is_excused:
                raise RuntimeError(f"Expected all tensors to be on the same device, but {func} found cuda:0 and cpu")
            return placed(result)


def graphed(counts, module, buffers):
    """As after make_graphed_callables: inputs, output and gradients reuse their memory, and weights must not move."""
    forward, weights = module.forward, [weight for weight in module.parameters() if weight.requires_grad]
    addresses, output = [weight.data_ptr() for weight in weights], forward(*buffers).detach()
    gradients = list(map(torch.zeros_like, weights))

    class Replay(torch.autograd.Function):
        @staticmethod
        def forward(context, *inputs):
            assert addresses == [weight.data_ptr() for weight in weights], "the weights moved after the capture"
            counts["replays"] += 1
            with torch.enable_grad():
                context.loss = forward(*(buffer.copy_(given) for buffer, given in zip(buffers, inputs, strict=False)))
            return output.copy_(context.loss.detach()).detach()

        @staticmethod
        def backward(context, gradient):
            found = torch.autograd.grad(context.loss, weights, gradient)
            return *[None] * len(buffers), *(
                kept.copy_(new).detach() for kept, new in zip(gradients, found, strict=True)
            )

    module.forward = lambda *inputs: Replay.apply(*inputs, *weights)
    return module


@contextmanager
def pretend_gpu(free_bytes=2**33, capabilities=((7, 5),)):
    """Yields the running counts of `transfers`, `waits` and graph `replays`. There is a card for each capability."""
    answers = {
        "is_available": True,
        "device_count": len(capabilities),
        "current_device": 0,
        "get_device_name": "Pretend GPU",
        "is_bf16_supported": False,
        "is_current_stream_capturing": False,
        "mem_get_info": (free_bytes, 2**33),
        "get_rng_state_all": [],
        "device": nullcontext(),
    } | dict.fromkeys(["set_device", "empty_cache", "current_stream", "set_sync_debug_mode"])
    counts = Counter()
    with ExitStack() as stack:
        stubs = {name: mock.Mock(return_value=answer) for name, answer in answers.items()}
        stubs["get_device_capability"] = lambda device=0: capabilities[getattr(device, "index", device) or 0]
        stack.enter_context(mock.patch.multiple(torch.cuda, make_graphed_callables=partial(graphed, counts), **stubs))
        stack.enter_context(mock.patch.object(Tensor, "pin_memory", lambda tensor: tensor))
        stack.enter_context(mock.patch.object(torch.accelerator, "current_accelerator", lambda **_: None))
        stack.enter_context(mock.patch.object(torch._C, "_cuda_clearCublasWorkspaces", create=True))
        stack.enter_context(Moves(counts))
        stack.enter_context(Operations(counts))
        yield counts
