"""Output layers. Each owns its loss and its decoding, so no wrong pair can be configured."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from coral_lightning.model.losses import counts_above, levels, task_losses
from coral_lightning.plugins import HEADS

# The labels' own log-odds suit a model that knows nothing; a trained one needs its thresholds wider apart.
_SPREAD = 2.0
_SMALLEST_GAP = 0.01
_INCONSISTENCY_TOLERANCE = 1e-5
_PSEUDO_COUNT = 0.5  # keeps the log-odds of absent ranks finite


class OrdinalHead(nn.Module):
    """The base class of heads. A head turns features of (batch, m) into logits, and decodes those into ranks.

    A subclass that gives the K-1 logits of P(y > r_k) needs only a layer named `linear`, or its own method `logits`.
    For other outputs it also overrides `losses`, `exceedance` and `severity`. Ranks are indices from 0 to K-1.

    Args:
        in_features: The number of features, m.
        num_ranks: The number of ranks, K.

    Example:
        >>> import torch
        >>> class Independent(OrdinalHead):
        ...     def __init__(self, in_features, num_ranks):
        ...         super().__init__(in_features, num_ranks)
        ...         self.linear = torch.nn.Linear(in_features, num_ranks - 1)
        >>> head = Independent(in_features=8, num_ranks=5)
        >>> head.distribution(head(torch.zeros(2, 8))).shape
        torch.Size([2, 5])
    """

    linear: nn.Linear
    has_tasks = True  # whether `task_weights` apply

    def __init__(self, in_features: int, num_ranks: int) -> None:
        super().__init__()
        if num_ranks < 2:
            raise ValueError(f"An ordinal head needs at least two ranks, got {num_ranks}.")
        self.num_ranks = num_ranks

    @classmethod
    def create(cls, in_features: int, num_ranks: int, ordered: bool) -> Self:
        """Build the head from the keys of a run. `head.ordered` concerns only heads that can order their biases."""
        return cls(in_features, num_ranks)

    def forward(self, features: Tensor) -> Tensor:
        # bf16 cannot tell neighbouring thresholds apart.
        with torch.autocast(features.device.type, enabled=False):
            return self.logits(features.to(next(self.parameters()).dtype))

    def logits(self, features: Tensor) -> Tensor:
        """The raw outputs for features of (batch, m)."""
        return self.linear(features)

    @torch.no_grad()
    def start_from(self, counts: Tensor | Sequence[int]) -> None:
        """Set the biases from the number of training images of each rank."""
        counts = torch.as_tensor(counts, dtype=torch.float64)
        if counts.shape != (self.num_ranks,):
            raise ValueError(f"Expected one count for each of {self.num_ranks} ranks, got {tuple(counts.shape)}.")
        self.start_biases(counts + _PSEUDO_COUNT)

    def start_biases(self, counts: Tensor) -> None:
        """A subclass may start its biases from these counts of each rank, none of which is zero."""

    def losses(self, logits: Tensor, ranks: Tensor, task_weights: Tensor | None = None) -> Tensor:
        """The loss of each image, (batch,)."""
        return task_losses(logits, ranks, task_weights).sum(1)

    def exceedance(self, logits: Tensor) -> Tensor:
        """P(y > r_k) as the head gives it, (batch, K-1), with any inconsistency left in."""
        return logits.sigmoid()

    def distribution(self, logits: Tensor) -> Tensor:
        """P(y = r_k), (batch, K). Sorting mends inconsistencies without moving the prediction."""
        above = self.exceedance(logits).sort(dim=1, descending=True).values
        return functional.pad(above, (1, 0), value=1.0) - functional.pad(above, (0, 1))

    def decode(self, logits: Tensor) -> Tensor:
        """The predicted rank index of each image, (batch,)."""
        return median_rank(self.exceedance(logits))

    def severity(self, logits: Tensor) -> Tensor:
        """One number per image that rises with the rank and does not saturate. Heat maps show what raises it."""
        return logits.mean(1)

    def thresholds(self) -> Tensor | None:
        """The K-1 values that the head's one score must exceed to pass each rank, if it has such a score."""
        return None


class CoralHead(OrdinalHead):
    """One shared weight vector and K-1 biases (Cao, Mirjalili and Raschka, 2020).

    Calling it on features of (batch, m) gives logits of (batch, K-1). Train these with `coral_loss`. `decode` turns
    them into rank indices, and `distribution` into the probability of each rank.

    Args:
        in_features: The number of features, m.
        num_ranks: The number of ranks, K.
        ordered: If true, the biases fall by construction, so the outputs are rank-consistent at every step. If false,
            they are free and start at zero, as in the paper.

    Example:
        >>> import torch
        >>> head = CoralHead(in_features=8, num_ranks=5)
        >>> head.decode(head(torch.zeros(2, 8))).tolist()
        [2, 2]
    """

    def __init__(self, in_features: int, num_ranks: int, ordered: bool = True) -> None:
        super().__init__(in_features, num_ranks)
        self.ordered = ordered
        self.linear = nn.Linear(in_features, 1, bias=False)
        # When ordered: the first bias, then the gaps to the next ones before softplus.
        self.raw_bias = nn.Parameter(torch.zeros(num_ranks - 1))
        if ordered:
            self.start_from([1] * num_ranks)

    @classmethod
    def create(cls, in_features: int, num_ranks: int, ordered: bool) -> Self:
        return cls(in_features, num_ranks, ordered)

    def thresholds(self) -> Tensor:
        return -self.biases

    @property
    def biases(self) -> Tensor:
        if not self.ordered:
            return self.raw_bias
        is_first = torch.arange(self.num_ranks - 1, device=self.raw_bias.device) == 0
        return torch.where(is_first, self.raw_bias, -functional.softplus(self.raw_bias)).cumsum(0)

    def logits(self, features: Tensor) -> Tensor:
        return self.linear(features) + self.biases

    def start_biases(self, counts: Tensor) -> None:
        biases = _starting_logits(counts)
        if self.ordered:
            gaps = (-biases.diff()).clamp(min=_SMALLEST_GAP)
            biases = torch.cat([biases[:1], gaps.expm1().log()])
        self.raw_bias.copy_(biases)


class OrCnnHead(OrdinalHead):
    """K-1 separate two-way softmax outputs (Niu et al., 2016)."""

    def __init__(self, in_features: int, num_ranks: int) -> None:
        super().__init__(in_features, num_ranks)
        self.linear = nn.Linear(in_features, 2 * (num_ranks - 1))

    def logits(self, features: Tensor) -> Tensor:
        # A two-way softmax is the sigmoid of the difference.
        pairs = self.linear(features).unflatten(1, (-1, 2))
        return pairs[..., 1] - pairs[..., 0]

    def start_biases(self, counts: Tensor) -> None:
        half = _starting_logits(counts) / 2
        self.linear.bias.copy_(torch.stack([-half, half], dim=1).flatten())


class CornHead(OrdinalHead):
    """Conditional tasks P(y > r_k | y > r_(k-1)), chained by a product (Shi, Cao and Raschka, 2021)."""

    def __init__(self, in_features: int, num_ranks: int) -> None:
        super().__init__(in_features, num_ranks)
        self.linear = nn.Linear(in_features, num_ranks - 1)

    def start_biases(self, counts: Tensor) -> None:
        self.linear.bias.copy_((counts_above(counts) / counts[:-1]).log())

    def losses(self, logits: Tensor, ranks: Tensor, task_weights: Tensor | None = None) -> Tensor:
        reached = levels(ranks + 1, logits.shape[1])
        return (task_losses(logits, ranks, task_weights) * reached).sum(1) / reached.sum(1).float().mean()

    def exceedance(self, logits: Tensor) -> Tensor:
        # ONNX has no running product.
        return (-functional.softplus(-logits)).cumsum(1).exp()


class CrossEntropyHead(OrdinalHead):
    """A K-way softmax that ignores the order: the paper's CE-CNN."""

    has_tasks = False

    def __init__(self, in_features: int, num_ranks: int) -> None:
        super().__init__(in_features, num_ranks)
        self.linear = nn.Linear(in_features, num_ranks)

    def start_biases(self, counts: Tensor) -> None:
        self.linear.bias.copy_((counts / counts.sum()).log())

    def losses(self, logits: Tensor, ranks: Tensor, task_weights: Tensor | None = None) -> Tensor:
        return functional.cross_entropy(logits, ranks, reduction="none")

    def exceedance(self, logits: Tensor) -> Tensor:
        return exceedance_of(self.distribution(logits))

    def distribution(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def decode(self, logits: Tensor) -> Tensor:
        return logits.argmax(1)

    def severity(self, logits: Tensor) -> Tensor:
        return logits @ torch.linspace(-1, 1, self.num_ranks, device=logits.device)


class SoftLabelHead(CrossEntropyHead):
    """A softmax trained towards targets that fall with the distance from the label: SORD (Díaz and Marathe, 2019)."""

    def losses(self, logits: Tensor, ranks: Tensor, task_weights: Tensor | None = None) -> Tensor:
        distances = (torch.arange(self.num_ranks, device=ranks.device) - ranks[:, None]).abs()
        return functional.cross_entropy(logits, (-distances.to(logits.dtype)).softmax(1), reduction="none")


class RegressionHead(OrdinalHead):
    """One number, trained by its absolute error and rounded.

    Its distribution is a logistic around that number, whose one width is learned without affecting the rest.
    The two outputs are the number and the logarithm of the width.
    """

    has_tasks = False

    def __init__(self, in_features: int, num_ranks: int) -> None:
        super().__init__(in_features, num_ranks)
        self.linear = nn.Linear(in_features, 1)
        self.log_width = nn.Parameter(torch.zeros(1))
        self.unit = max(1.0, (num_ranks - 1) / 8)  # so that the weights need not grow with the number of ranks

    def logits(self, features: Tensor) -> Tensor:
        estimate = self.unit * self.linear(features)
        return torch.cat([estimate, torch.zeros_like(estimate) + self.log_width], dim=1)

    def start_biases(self, counts: Tensor) -> None:
        self.linear.bias.fill_((counts.cumsum(0) < counts.sum() / 2).sum() / self.unit)

    def losses(self, logits: Tensor, ranks: Tensor, task_weights: Tensor | None = None) -> Tensor:
        estimate, log_width = logits.split(1, dim=1)
        width_loss = task_losses(self._above(estimate.detach(), log_width), ranks).mean(1)
        return (estimate[:, 0] - ranks).abs() + width_loss

    def exceedance(self, logits: Tensor) -> Tensor:
        return self._above(logits[:, :1], logits[:, 1:]).sigmoid()

    def severity(self, logits: Tensor) -> Tensor:
        return logits[:, 0]

    def _above(self, estimate: Tensor, log_width: Tensor) -> Tensor:
        borders = torch.arange(self.num_ranks - 1, device=estimate.device) + 0.5
        return (estimate - borders) / (0.4 * self.unit * log_width.exp())


HEADS.update(
    coral=CoralHead,
    or_cnn=OrCnnHead,
    cross_entropy=CrossEntropyHead,
    corn=CornHead,
    regression=RegressionHead,
    soft_labels=SoftLabelHead,
)


def median_rank(exceedance: Tensor) -> Tensor:
    """The paper's rule: count the tasks that say "above"."""
    return (exceedance > 0.5).sum(1)


def exceedance_of(distribution: Tensor) -> Tensor:
    """From P(y = r_k) to P(y > r_k)."""
    return distribution.flip(1).cumsum(1).flip(1)[:, 1:].clamp(max=1.0)


def count_inconsistencies(exceedance: Tensor) -> Tensor:
    """Per image, the adjacent tasks where P(y > r_k) rises.

    >>> count_inconsistencies(torch.tensor([[0.9, 0.4, 0.6, 0.1]])).tolist()
    [1]
    """
    return (exceedance[:, 1:] - exceedance[:, :-1] > _INCONSISTENCY_TOLERANCE).sum(1)


def _starting_logits(counts: Tensor) -> Tensor:
    return _SPREAD * (counts_above(counts) / counts.sum()).logit()
