"""What a model says about a batch of images. Imports no torch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Outputs(NamedTuple):
    """Tensors inside the decoder, NumPy arrays from then on. Ranks and bounds are indices on the model's scale."""

    rank: Any  # (n,)
    probabilities: Any  # (n, K)
    bounds: Any  # (n, 2)
    unfamiliar: Any  # (n,)
    expected_error: Any  # (n,), in the labels' units
    inconsistencies: Any  # (n,)

    @staticmethod
    def join(batches: Sequence["Outputs"]) -> "Outputs":
        return Outputs(*map(np.concatenate, zip(*batches, strict=True)))


def exceedance(probabilities: np.ndarray) -> np.ndarray:
    """From P(y = r_k) to P(y > r_k), rounded for writing."""
    return probabilities[:, :0:-1].astype(np.float64).cumsum(1)[:, ::-1].clip(max=1).round(7)
