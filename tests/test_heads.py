import math

import pytest
import torch
from coral_pytorch import dataset as reference_data
from coral_pytorch import losses as reference
from hypothesis import given
from hypothesis import strategies as st

from coral_lightning import CoralHead, coral_loss
from coral_lightning.model.heads import HEADS, count_inconsistencies
from coral_lightning.model.losses import balanced_weights, importance_weights

FEATURES, RANKS = 16, 7


def example(tasks=RANKS - 1):
    random = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(12, tasks, generator=random, dtype=torch.float64)
    return logits.requires_grad_(), torch.randint(RANKS, (12,), generator=random)


def assert_same_loss(ours, theirs, logits):
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits)[0] for loss in (ours, theirs)))


def test_coral_loss_is_the_papers_equation():
    logits, ranks = example()
    weights = torch.linspace(0.5, 1, RANKS - 1, dtype=torch.float64)
    total = 0
    for row, rank in zip(logits, ranks, strict=True):
        for task, logit in enumerate(row):
            above = torch.sigmoid(logit)
            total = total - weights[task] * torch.log(above if rank > task else 1 - above)
    assert_same_loss(coral_loss(logits, ranks, weights), total / len(ranks), logits)


def test_coral_matches_coral_pytorch():
    logits, ranks = example()
    levels = reference_data.levels_from_labelbatch(ranks, RANKS, dtype=torch.float64)
    theirs = reference.coral_loss(logits, levels)
    assert_same_loss(CoralHead(FEATURES, RANKS).losses(logits, ranks).mean(), theirs, logits)


def test_corn_matches_coral_pytorch():
    logits, ranks = example()
    head = HEADS["corn"](FEATURES, RANKS)
    assert_same_loss(head.losses(logits, ranks).mean(), reference.corn_loss(logits, ranks, RANKS), logits)
    assert torch.equal(head.decode(logits), reference_data.corn_label_from_logits(logits))


def test_or_cnn_is_a_two_way_softmax_per_task():
    head, features = HEADS["or_cnn"](FEATURES, RANKS), torch.randn(5, FEATURES)
    torch.testing.assert_close(head.exceedance(head(features)), head.linear(features).view(5, -1, 2).softmax(2)[..., 1])


@pytest.mark.parametrize("ranks", [[21, 3], [-1, 0], [0.5, 1], [[0, 1]]])
def test_coral_loss_refuses_labels_that_are_not_indices(ranks):
    with pytest.raises(ValueError, match="ranks"):
        coral_loss(torch.zeros(2, 4), torch.tensor(ranks))


@pytest.mark.parametrize("ranks", [2, RANKS])
@pytest.mark.parametrize("name", HEADS.built_in)
def test_head_contract(name, ranks):
    torch.manual_seed(0)
    head = HEADS[name](FEATURES, ranks)
    parameters = {
        "coral": FEATURES + ranks - 1,
        "or_cnn": 2 * (FEATURES + 1) * (ranks - 1),
        "cross_entropy": (FEATURES + 1) * ranks,
        "corn": (FEATURES + 1) * (ranks - 1),
        "regression": FEATURES + 2,
        "soft_labels": (FEATURES + 1) * ranks,
    }
    assert sum(parameter.numel() for parameter in head.parameters()) == parameters[name]

    with torch.autocast("cpu", torch.bfloat16):
        logits = head(30 * torch.randn(64, FEATURES).bfloat16())
    distribution = head.distribution(logits)
    assert logits.dtype == torch.float32
    assert distribution.shape == (64, ranks) and (distribution >= 0).all()
    torch.testing.assert_close(distribution.sum(1), torch.ones(64))

    labels = torch.arange(70) % ranks
    features = labels[:, None] - labels.float().mean() + 0.05 * torch.randn(70, FEATURES)
    optimizer = torch.optim.Adam(head.parameters())
    for step in range(300):
        optimizer.param_groups[0]["lr"] = 0.1 * min(1, (300 - step) / 100)
        optimizer.zero_grad()
        head.losses(head(features), labels).mean().backward()
        optimizer.step()
    assert (head.decode(head(features)) == labels).float().mean() > 0.9
    assert torch.corrcoef(torch.stack([head.severity(head(features)), labels]))[0, 1] > 0.8


@pytest.mark.parametrize("name", HEADS.built_in)
def test_every_head_starts_at_the_training_labels_even_with_absent_ranks(name):
    head = HEADS[name](FEATURES, 6)
    head.start_from([0, 10, 0, 80, 10, 0])
    logits = head(torch.zeros(1, FEATURES))
    assert logits.isfinite().all() and head.decode(logits).item() == 3


@given(st.lists(st.floats(-60, 60), min_size=1, max_size=80), st.sampled_from([torch.float32, torch.bfloat16]))
def test_coral_is_consistent_whatever_its_parameters(raw, dtype):
    head = CoralHead(4, len(raw) + 1)
    head.raw_bias.data = torch.tensor(raw)
    logits = head.to(dtype)(torch.linspace(-50, 50, 40).view(10, 4))
    assert (logits.diff(dim=1) <= 0).all()


def test_or_cnn_inconsistencies_are_counted_before_the_repair():
    head, logits = HEADS["or_cnn"](FEATURES, 5), torch.tensor([[2.0, -1.0, 1.0, -3.0]])
    assert count_inconsistencies(head.exceedance(logits)).item() == 1
    assert head.decode(logits).item() == 2 and (head.distribution(logits) >= 0).all()


def test_weights_follow_their_formulas_when_a_rank_is_absent():
    counts = torch.tensor([1, 0, 6, 3])
    assert importance_weights(counts).tolist() == pytest.approx([1, 1, math.sqrt(7) / 3])
    assert (balanced_weights(counts) * counts).tolist() == pytest.approx([10 / 3, 0, 10 / 3, 10 / 3])
