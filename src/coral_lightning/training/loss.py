"""The loss of a training step, over all the targets and ratings of its images or cases."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from coral_lightning.model.cases import join_logits
from coral_lightning.model.network import OrdinalNetwork


class TrainingLoss(nn.Module):
    """A step's whole forward pass, as one module that a CUDA graph can capture.

    An image with several ratings has the mean of their losses. For CORAL, that is the loss whose target for "above k"
    is the share of raters who said so. The weights of all the targets come one after the other, in one tensor each.
    """

    def __init__(
        self, network: OrdinalNetwork, task_weights: Tensor, class_weights: Tensor, combine: str | None = None
    ) -> None:
        super().__init__()
        self.network, self.combine = network, combine
        self.weights = weights_by_target(network, task_weights, class_weights)

    def forward(
        self, pixels: Tensor, ranks: Tensor, shares: Tensor | None = None, cases: Tensor | None = None
    ) -> Tensor:
        """Takes the pixels of a `Batch`, and then its `labels` or else its `target`."""
        if shares is None:
            task_weights, class_weights = self.weights[0]
            return (self.network.head.losses(self.network(pixels), ranks, task_weights) * class_weights[ranks]).mean()
        places = torch.arange(len(ranks), device=ranks.device)  # `FrozenOutputs` may pass fewer pixels
        counts = (places == (places if cases is None else cases)).float()  # a case counts once, through its first image
        totals = []
        for number, (head, logits) in enumerate(zip(self.network.heads, self.network.logits(pixels), strict=True)):
            (task_weights, class_weights), own = self.weights[number], ranks[:, number]
            joined = join_logits(head, logits, cases, self.combine)[:, None].expand(-1, own.shape[1], -1)
            losses = head.losses(joined.flatten(0, 1), own.flatten(), task_weights).view_as(own)
            totals.append((losses * class_weights[own] * shares[:, number] * counts[:, None]).sum())
        return torch.stack(totals).sum() / counts.sum()


def weights_by_target(
    network: OrdinalNetwork, task_weights: Tensor, class_weights: Tensor
) -> Sequence[tuple[Tensor, Tensor]]:
    """Each target's part of the two tensors."""
    sizes = [head.num_ranks for head in network.heads]
    return list(zip(task_weights.split([size - 1 for size in sizes]), class_weights.split(sizes), strict=True))
