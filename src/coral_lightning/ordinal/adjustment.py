"""Moving the borders between the ranks of a trained model, as a new site may need."""

from typing import Any, NamedTuple

import numpy as np

_SUREST = 1e-7  # a 32-bit probability cannot come closer to 1


class Adjustment(NamedTuple):
    """The logit of each P(y > r_k) is multiplied by `slope`, and `shifts[k]` is added.

    For CORAL these are its biases.
    """

    slope: float
    shifts: tuple[float, ...]

    @staticmethod
    def none(num_ranks: int) -> "Adjustment":
        return Adjustment(1.0, (0.0,) * (num_ranks - 1))

    def then(self, later: "Adjustment") -> "Adjustment":
        """The one adjustment that does this one first, and then the later one."""
        shifts = later.slope * np.array(self.shifts) + later.shifts
        return Adjustment(self.slope * later.slope, tuple(shifts.tolist()))


def logits_above(probabilities: Any, library: Any = np) -> Any:
    """From P(y = r_k) to the logits of P(y > r_k). `library` is NumPy, or torch inside a model."""
    below = probabilities.cumsum(1)[:, :-1]
    above = library.flip(library.flip(probabilities, (1,)).cumsum(1), (1,))[:, 1:]
    return library.log(above.clip(min=_SUREST)) - library.log(below.clip(min=_SUREST))


def adjusted(probabilities: Any, slope: Any, shifts: Any, library: Any = np) -> Any:
    """The probability of each rank after an adjustment.

    >>> adjusted(np.array([[0.5, 0.5]]), 1.0, np.log([3])).round(2).tolist()
    [[0.25, 0.75]]
    """
    below = (1 - library.tanh((slope * logits_above(probabilities, library) + shifts) / 2)) / 2
    below = np.sort(below, 1) if library is np else below.sort(1).values
    edge = library.zeros_like(below[:, :1])
    return library.concatenate([below, edge + 1], 1) - library.concatenate([edge, below], 1)
