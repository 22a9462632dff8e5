"""A rule that turns a distribution over the ranks into the decision "yes", "no" or "refer"."""

from typing import Any, NamedTuple

import numpy as np

DECISIONS = ("no", "yes", "refer")


class OperatingPoint(NamedTuple):
    """Answers whether the rank is `at_least` or higher, from the probability that it is."""

    at_least: int  # the index of a rank
    no_below: float
    yes_from: float
    sensitivity: float | None = None  # as promised: the share of positives that do not get "no"
    specificity: float | None = None  # the share of negatives that do not get "yes"

    def counted_ranks(self, num_ranks: int) -> np.ndarray:
        """1 for each rank that is positive, and 0 for the others."""
        return (np.arange(num_ranks) >= self.at_least).astype(np.float32)

    def decide(self, probabilities: np.ndarray, unfamiliar: np.ndarray) -> np.ndarray:
        """For each image, the index of its decision in `DECISIONS`."""
        thresholds = np.array([self.no_below, self.yes_from], np.float32)
        return decide(probabilities, unfamiliar, self.counted_ranks(probabilities.shape[1]), thresholds)


def decide(probabilities: Any, unfamiliar: Any, counted_ranks: Any, thresholds: Any, library: Any = np) -> Any:
    """`library` is NumPy, or torch when this is exported into an ONNX file."""
    chances = (probabilities * counted_ranks).sum(1)
    is_yes = chances >= thresholds[1]
    return library.where(unfamiliar | ((chances >= thresholds[0]) & ~is_yes), 2, library.where(is_yes, 1, 0))
