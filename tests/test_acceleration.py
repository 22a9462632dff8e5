import pytest
import torch
from helpers import same_weights

from coral_lightning.models.network import Architecture, OrdinalNetwork
from coral_lightning.training import acceleration


def refusing(module, sample):
    module(sample)
    raise RuntimeError("cannot capture")


class Negated(torch.nn.Sequential):
    def forward(self, pixels):
        return -super().forward(pixels)


@pytest.mark.parametrize("capture", [refusing, lambda module, sample: Negated(module)])
def test_a_failed_or_wrong_capture_falls_back_and_leaves_no_trace(monkeypatch, capture):
    network = OrdinalNetwork(Architecture("tiny", "coral", 5, 16))
    before = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    monkeypatch.setitem(acceleration.CAPTURES, "graph", capture)
    assert acceleration.accelerate(network, "graph", 255 * torch.rand(4, 16, 16, 3), None) is network
    torch.testing.assert_close(network.state_dict(), before)
    assert all(parameter.grad is None for parameter in network.parameters())


def test_a_captured_step_trains_like_the_plain_one_with_a_short_last_batch(train, monkeypatch):
    shapes = []

    def capture(module, sample):
        module.register_forward_pre_hook(lambda _, inputs: shapes.append(len(inputs[0])))
        return module

    monkeypatch.setitem(acceleration.CAPTURES, "graph", capture)
    keys = ["fill_last_batch=false", "dataset.count=100", "trainer.accelerator=cpu"]
    assert same_weights(train(*keys, name="plain"), train(*keys, "acceleration=graph"))
    assert shapes == [16] * 9


@pytest.mark.slow
def test_a_compiled_network_computes_the_plain_function():
    network, pixels = OrdinalNetwork(Architecture("tiny", "coral", 5, 16)), 255 * torch.rand(8, 16, 16, 3)
    fast = acceleration.accelerate(network, "compile", pixels.flip(0), None)
    assert fast is not network
    network.head.linear.weight.data.mul_(2)
    for batch in (pixels, pixels[:3]):
        torch.testing.assert_close(fast(batch), network(batch), atol=1e-3, rtol=1e-3)


def test_compilation_is_chosen_only_for_long_gpu_runs():
    cases = [("cuda", 100_000, False), ("cuda", 10**7, False), ("cuda", 10**7, True), ("cpu", 10**7, False)]
    assert [acceleration.choose_acceleration("auto", *case) for case in cases] == ["graph", "compile", "none", "none"]
