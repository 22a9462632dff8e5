"""The ordered labels of a task, and the only translation between them and class indices."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from coral_lightning.errors import UserError

Label = int | float | str
MAX_RANKS = 1000


@dataclass(frozen=True)
class Scale:
    """Ranks, lowest first: all numbers or all words.

    >>> Scale(("none", "mild", "severe")).values.tolist()
    [0.0, 1.0, 2.0]
    """

    ranks: tuple[Label, ...]

    def __post_init__(self) -> None:
        if len(self.ranks) < 2:
            raise UserError(f"An ordered scale needs at least two ranks, but there is only {list(self.ranks)}.")
        if len(self.ranks) > MAX_RANKS:
            raise UserError(
                f"The labels take {len(self.ranks):,} distinct values; the limit is {MAX_RANKS:,} ranks. "
                "If the target is continuous, set dataset.step to the precision that you need."
            )
        if any(low >= high for low, high in pairwise(self.values)):
            raise UserError(f"Numeric ranks must rise, lowest first, but they are {list(self.ranks)}.")

    @classmethod
    def of_numbers(cls, numbers: Iterable[float]) -> "Scale":
        values = [float(number) for number in numbers]
        return cls(tuple(map(int, values)) if all(map(float.is_integer, values)) else tuple(values))

    def __len__(self) -> int:
        return len(self.ranks)

    def __str__(self) -> str:
        if self.is_numeric:
            return f"{self.ranks[0]:g} to {self.ranks[-1]:g} ({len(self)} ranks)"
        return " < ".join(map(str, self.ranks))

    @property
    def is_numeric(self) -> bool:
        return not isinstance(self.ranks[0], str)

    @property
    def values(self) -> np.ndarray:
        """Where each rank lies when errors are measured: the number itself, or a word's step."""
        return np.array(self.ranks if self.is_numeric else range(len(self)), dtype=np.float64)

    def indices(self, values: np.ndarray) -> np.ndarray:
        """The index of the rank nearest to each value."""
        return np.searchsorted((self.values[:-1] + self.values[1:]) / 2, values, side="right")

    def labels(self, indices: np.ndarray) -> list[Label]:
        return [self.ranks[index] for index in indices.tolist()]

    def labels_at(self, values: np.ndarray) -> list[Label | None]:
        """The labels that values stand for, and None for NaN. If some lie between the ranks, all stay numbers."""
        indices, is_blank = self.indices(values), np.isnan(values)
        labels = self.labels(indices) if ((self.values[indices] == values) | is_blank).all() else values.tolist()
        return [None if blank else label for label, blank in zip(labels, is_blank.tolist(), strict=True)]

    def including(self, values: np.ndarray, step: float | None = None) -> "Scale":
        """This scale, widened by numbers that another dataset brings, rounded to any `step`."""
        if not self.is_numeric:
            return self
        values = values[~np.isnan(values)]
        return Scale.of_numbers(np.union1d(self.values, (step * (values / step).round()).round(10) if step else values))


def describe_scales(scales: dict[str, Scale]) -> str:
    """The scale of each target, in one line.

    >>> describe_scales({"kl": Scale((0, 1, 2)), "pain": Scale(("no", "yes"))})
    'kl: 0 to 2 (3 ranks); pain: no < yes'
    """
    return "; ".join(f"{name}: {scale}" if name else str(scale) for name, scale in scales.items())
