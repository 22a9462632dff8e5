import pytest
import torch
from helpers import same_weights
from pytorch_lightning.plugins import MixedPrecision

from coral_lightning import UserError
from coral_lightning.data.images.preprocessing import Size
from coral_lightning.model.network import OrdinalNetwork
from coral_lightning.model.spec import Architecture
from coral_lightning.training import acceleration
from coral_lightning.training.module import TrainingLoss


def example():
    torch.manual_seed(0)
    loss = TrainingLoss(OrdinalNetwork(Architecture("tiny", "coral", 5, Size.of(16))), torch.ones(4), torch.ones(5))
    return loss, (255 * torch.rand(8, 16, 16, 3), torch.arange(8) % 5)


def scaling(part, factor):
    """A capture that gets the gradients of some weights wrong."""

    def capture(module, sample):
        for name, weight in module.named_parameters():
            if part in name:
                weight.register_hook(lambda gradient: factor * gradient)
        return module

    return capture


@pytest.mark.parametrize(
    ("part", "factor"), [("backbone", 0), ("backbone", 0.1), ("backbone.6", 0), ("backbone", -1), ("head", -1)]
)
def test_a_capture_with_wrong_gradients_is_refused_and_leaves_no_trace(monkeypatch, part, factor):
    loss, sample = example()
    before = {name: tensor.clone() for name, tensor in loss.state_dict().items()}
    monkeypatch.setitem(acceleration.CAPTURES, "graph", scaling(part, factor))
    with pytest.raises(RuntimeError, match="gradients differ"):
        acceleration.accelerate(loss, "graph", sample, None)
    torch.testing.assert_close(loss.state_dict(), before)
    assert all(parameter.grad is None for parameter in loss.parameters())


@pytest.mark.slow
def test_a_captured_step_trains_like_the_plain_one_with_a_short_last_batch(train, monkeypatch):
    calls = []

    def capture(module, sample):
        module.register_forward_pre_hook(
            lambda _, inputs: calls.append((len(inputs[0]), torch.is_autocast_enabled("cpu")))
        )
        return module

    monkeypatch.setitem(acceleration.CAPTURES, "graph", capture)
    keys = ["fill_last_batch=false", "dataset.count=100", "trainer.accelerator=cpu"]
    assert same_weights(train(*keys, name="plain"), train(*keys, "acceleration=graph"))
    assert calls == [(16, False)] * (3 + 8)


@pytest.mark.slow
def test_a_compiled_network_computes_the_plain_function():
    loss, (pixels, ranks) = example()
    fast = acceleration.accelerate(loss, "compile", (pixels.flip(0), ranks), None)
    loss.network.head.linear.weight.data.mul_(2)
    with torch.compiler.set_stance("fail_on_recompile"), MixedPrecision("bf16-mixed", "cpu").forward_context():
        fast(pixels, ranks)
    for count in (8, 3):
        torch.testing.assert_close(
            fast(pixels[:count], ranks[:count]), loss(pixels[:count], ranks[:count]), atol=1e-3, rtol=1e-3
        )


def test_compilation_is_chosen_only_for_long_gpu_runs_and_falls_back_to_a_graph():
    cases = [("cuda", 100_000, False), ("cuda", 10**7, False), ("cuda", 10**7, True), ("cpu", 10**7, False)]
    assert [acceleration.choose_methods("auto", *case) for case in cases] == [["graph"], ["compile", "graph"], [], []]
    with pytest.raises(UserError, match="cannot accumulate"):
        acceleration.choose_methods("graph", "cuda", 1, True)


@pytest.mark.slow
def test_vggs_pooling_is_replaced_by_the_same_function(monkeypatch):
    vgg, maps = (
        OrdinalNetwork(Architecture("vgg11", "coral", 2, Size.of(32))).backbone.pre_logits,
        torch.rand(1, 512, 3, 3),
    )
    expected, pooled = torch.nn.functional.adaptive_avg_pool2d(maps, 7), []
    monkeypatch.delattr(torch.nn.functional, "adaptive_avg_pool2d")  # its gradient is not deterministic on a GPU
    vgg.fc1.register_forward_pre_hook(lambda _, inputs: pooled.extend(inputs))
    vgg(maps)
    torch.testing.assert_close(pooled, [expected])
