"""Output layers. Each owns its loss and its decoding, so no wrong pair can be configured."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from coral_lightning.ordinal.losses import counts_above, levels, task_losses

# The labels' own log-odds suit a model that knows nothing; a trained one needs its thresholds wider apart.
_SPREAD = 2.0
_SMALLEST_GAP = 0.01
_PSEUDO_COUNT = 0.5  # keeps the log-odds of absent ranks finite


class OrdinalHead(nn.Module, ABC):
    """Features (batch, m) to logits, for K ranks. Ranks are indices from 0 to K-1."""

    linear: nn.Linear

    def __init__(self, in_features: int, num_ranks: int) -> None:
        super().__init__()
        if num_ranks < 2:
            raise ValueError(f"An ordinal head needs at least two ranks, got {num_ranks}.")
        self.num_ranks = num_ranks

    def forward(self, features: Tensor) -> Tensor:
        # bf16 cannot tell neighbouring thresholds apart.
        with torch.autocast(features.device.type, enabled=False):
            return self._logits(features.to(self.linear.weight.dtype))

    def _logits(self, features: Tensor) -> Tensor:
        return self.linear(features)

    @torch.no_grad()
    def start_from(self, counts: Tensor | Sequence[int]) -> None:
        """Set the biases from the number of training images of each rank."""
        counts = torch.as_tensor(counts, dtype=torch.float64)
        if counts.shape != (self.num_ranks,):
            raise ValueError(f"Expected one count for each of {self.num_ranks} ranks, got {tuple(counts.shape)}.")
        self._start(counts + _PSEUDO_COUNT)

    @abstractmethod
    def _start(self, counts: Tensor) -> None: ...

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
        return median_rank(self.exceedance(logits))


class CoralHead(OrdinalHead):
    """One shared weight vector and K-1 biases (Cao, Mirjalili and Raschka, 2020).

    With `ordered`, the biases fall by construction, so the outputs are rank-consistent at every step.
    Without it they are free and start at zero, as in the paper.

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

    @property
    def biases(self) -> Tensor:
        if not self.ordered:
            return self.raw_bias
        is_first = torch.arange(self.num_ranks - 1, device=self.raw_bias.device) == 0
        return torch.where(is_first, self.raw_bias, -functional.softplus(self.raw_bias)).cumsum(0)

    def _logits(self, features: Tensor) -> Tensor:
        return self.linear(features) + self.biases

    def _start(self, counts: Tensor) -> None:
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

    def _logits(self, features: Tensor) -> Tensor:
        # A two-way softmax is the sigmoid of the difference.
        pairs = self.linear(features).unflatten(1, (-1, 2))
        return pairs[..., 1] - pairs[..., 0]

    def _start(self, counts: Tensor) -> None:
        half = _starting_logits(counts) / 2
        self.linear.bias.copy_(torch.stack([-half, half], dim=1).flatten())


class CornHead(OrdinalHead):
    """Conditional tasks P(y > r_k | y > r_(k-1)), chained by a product (Shi, Cao and Raschka, 2021)."""

    def __init__(self, in_features: int, num_ranks: int) -> None:
        super().__init__(in_features, num_ranks)
        self.linear = nn.Linear(in_features, num_ranks - 1)

    def _start(self, counts: Tensor) -> None:
        self.linear.bias.copy_((counts_above(counts) / counts[:-1]).log())

    def losses(self, logits: Tensor, ranks: Tensor, task_weights: Tensor | None = None) -> Tensor:
        reached = levels(ranks + 1, logits.shape[1])
        return (task_losses(logits, ranks, task_weights) * reached).sum(1) / reached.sum(1).float().mean()

    def exceedance(self, logits: Tensor) -> Tensor:
        # ONNX has no running product.
        return (-functional.softplus(-logits)).cumsum(1).exp()


class CrossEntropyHead(OrdinalHead):
    """A K-way softmax that ignores the order: the paper's CE-CNN."""

    def __init__(self, in_features: int, num_ranks: int) -> None:
        super().__init__(in_features, num_ranks)
        self.linear = nn.Linear(in_features, num_ranks)

    def _start(self, counts: Tensor) -> None:
        self.linear.bias.copy_((counts / counts.sum()).log())

    def losses(self, logits: Tensor, ranks: Tensor, task_weights: Tensor | None = None) -> Tensor:
        return functional.cross_entropy(logits, ranks, reduction="none")

    def exceedance(self, logits: Tensor) -> Tensor:
        return exceedance_of(self.distribution(logits))

    def distribution(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def decode(self, logits: Tensor) -> Tensor:
        return logits.argmax(1)


HEADS: dict[str, type[OrdinalHead]] = {
    "coral": CoralHead,
    "or_cnn": OrCnnHead,
    "cross_entropy": CrossEntropyHead,
    "corn": CornHead,
}


def median_rank(exceedance: Tensor) -> Tensor:
    """The paper's rule: count the tasks that say "above"."""
    return (exceedance > 0.5).sum(1)


def exceedance_of(distribution: Tensor) -> Tensor:
    """From P(y = r_k) to P(y > r_k)."""
    return distribution.flip(1).cumsum(1).flip(1)[:, 1:].clamp(max=1.0)


def _starting_logits(counts: Tensor) -> Tensor:
    return _SPREAD * (counts_above(counts) / counts.sum()).logit()
