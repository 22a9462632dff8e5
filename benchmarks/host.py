"""The host's own work in a training step, which bounds a GPU's rate. It needs no GPU.

The network has ResNet-34's tensors at next to no size, and a stub stands in for replaying the graph.
"""

import statistics
import tempfile
import time

import timm
import torch
from pytorch_lightning.callbacks import LambdaCallback

from benchmarks.measuring import print_hardware, print_table
from coral_lightning import fit, register_backbone
from coral_lightning.training.acceleration import CAPTURES


@register_backbone("thin_resnet34")
def thin_resnet34(image_size, pretrained):
    return timm.create_model("resnet34", num_classes=0, channels=(2, 2, 2, 2), stem_width=2, stem_type="deep")


def replaying(module, sample):
    weights = list(module.parameters())
    torch.manual_seed(0)
    loss = module(*sample)
    gradients = torch.autograd.grad(loss, weights)

    class Replay(torch.autograd.Function):
        forward = staticmethod(lambda context, *_: loss.detach())
        backward = staticmethod(lambda context, _: tuple(gradient.detach() for gradient in gradients))

    module.forward = lambda *_: Replay.apply(*weights)
    return module


def milliseconds(*keys: str) -> float:
    times: list[float] = []
    clock = LambdaCallback(on_train_batch_end=lambda *_: times.append(time.perf_counter()))
    small = [
        "backbone=thin_resnet34",
        "image_size=16",
        "batch_size=2",
        "augment=false",
        "optimizer.lr=1e-9",
        "trainer.precision=32",
    ]
    with tempfile.TemporaryDirectory() as run:
        fit(
            "dataset=synthetic",
            *small,
            "acceleration=graph",
            "trainer.max_epochs=1",
            *keys,
            output=run,
            callbacks=[clock],
        )
    return 1000 * statistics.mean(torch.tensor(times[20:], dtype=torch.float64).diff().tolist())


if __name__ == "__main__":
    CAPTURES["graph"] = replaying
    torch.set_num_threads(1)
    rows = [
        [name, f"{milliseconds(*keys):.2f}"]
        for name, keys in (("plain", []), ("averaging", ["optimizer.average=0.99"]))
    ]
    print_hardware()
    print_table(["Host's work", "ms a step"], rows)
