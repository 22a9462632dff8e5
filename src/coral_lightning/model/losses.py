"""The CORAL loss, and the weights of its tasks and classes."""

import torch
from torch import Tensor
from torch.nn import functional


def levels(ranks: Tensor, num_tasks: int) -> Tensor:
    """The binary targets [y > r_k] of rank indices.

    >>> levels(torch.tensor([0, 2]), 3).int().tolist()
    [[0, 0, 0], [1, 1, 0]]
    """
    return ranks[:, None] > torch.arange(num_tasks, device=ranks.device)


def task_losses(logits: Tensor, ranks: Tensor, task_weights: Tensor | None = None) -> Tensor:
    """The weighted cross-entropy of each image on each task, (batch, K-1), in fp32 or better."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    targets = levels(ranks, logits.shape[1]).to(logits.dtype)
    losses = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return losses if task_weights is None else losses * task_weights


def coral_loss(logits: Tensor, ranks: Tensor, task_weights: Tensor | None = None) -> Tensor:
    """The loss of Cao, Mirjalili and Raschka (2020): summed over tasks, averaged over the batch.

    Args:
        logits: The outputs of a `CoralHead`, (batch, K-1).
        ranks: The true rank of each image as an index from 0 to K-1, (batch,).
        task_weights: A weight for each of the K-1 tasks "is it above this rank?". By default all are 1.

    Returns:
        The loss, as a tensor with one value.

    Example:
        >>> import torch
        >>> round(coral_loss(torch.zeros(2, 4), torch.tensor([0, 3])).item(), 3)
        2.773
    """
    if logits.ndim != 2 or ranks.shape != logits.shape[:1]:
        raise ValueError(
            f"Expected logits (batch, K-1) and ranks (batch,), got {tuple(logits.shape)} and {tuple(ranks.shape)}."
        )
    if ((ranks < 0) | (ranks > logits.shape[1]) | (ranks != ranks.long())).any():
        raise ValueError(f"ranks must be indices from 0 to {logits.shape[1]}, not labels in their own units.")
    return task_losses(logits, ranks, task_weights).sum(1).mean()


def counts_above(counts: Tensor) -> Tensor:
    """From images per rank (K,) to images above each rank (K-1,)."""
    return counts.sum() - counts.cumsum(0)[:-1]


def importance_weights(counts: Tensor) -> Tensor:
    """The paper's task weights: the root of each task's majority, scaled so that the largest is 1."""
    above = counts_above(counts)
    roots = torch.maximum(above, counts.sum() - above).float().sqrt()
    return roots / roots.max()


def balanced_weights(counts: Tensor) -> Tensor:
    """Class weights under which every rank that occurs carries the same total."""
    present = counts > 0
    return present * counts.sum() / (present.sum() * counts.clamp(min=1))
