"""What a model says about a batch of images, in rank indices."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from coral_lightning.ordinal.costs import least_cost_rank
from coral_lightning.ordinal.heads import OrdinalHead, exceedance_of, median_rank

INCONSISTENCY_TOLERANCE = 1e-5


class Outputs(NamedTuple):
    predicted: Tensor  # (n,)
    distribution: Tensor  # (n, K)
    inconsistencies: Tensor  # (n,)

    @staticmethod
    def join(batches: Sequence["Outputs"]) -> "Outputs":
        return Outputs(*(torch.cat(parts) for parts in zip(*batches, strict=True)))


def count_inconsistencies(exceedance: Tensor) -> Tensor:
    """Per image, the adjacent tasks where P(y > r_k) rises.

    >>> count_inconsistencies(torch.tensor([[0.9, 0.4, 0.6, 0.1]])).tolist()
    [1]
    """
    return (exceedance[:, 1:] - exceedance[:, :-1] > INCONSISTENCY_TOLERANCE).sum(1)


def read_logits(head: OrdinalHead, logits: Tensor, cost: Tensor | None = None) -> Outputs:
    """Decode by the head's own rule or, given a cost matrix, by least expected cost."""
    distribution = head.distribution(logits)
    predicted = head.decode(logits) if cost is None else least_cost_rank(distribution, cost)
    return Outputs(predicted, distribution, count_inconsistencies(head.exceedance(logits)))


def combine(members: Sequence[Outputs], cost: Tensor | None = None) -> Outputs:
    """An ensemble's outputs. Distributions are averaged, as logits of different heads do not compare."""
    if len(members) == 1:
        return members[0]
    distribution = torch.stack([member.distribution for member in members]).mean(0)
    exceedance = exceedance_of(distribution)
    predicted = median_rank(exceedance) if cost is None else least_cost_rank(distribution, cost)
    return Outputs(predicted, distribution, count_inconsistencies(exceedance))
