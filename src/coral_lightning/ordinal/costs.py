"""Cost matrices C[true, predicted]."""

import numpy as np

from coral_lightning.errors import UserError
from coral_lightning.ordinal.scale import Scale

NAMED_COSTS = ("absolute", "classification")


def named_cost(name: str, scale: Scale) -> np.ndarray:
    distance = np.abs(scale.values[:, None] - scale.values)
    return distance if name == "absolute" else (distance > 0).astype(np.float64)


def check_cost(cost: np.ndarray, scale: Scale) -> None:
    off_diagonal = ~np.eye(len(scale), dtype=bool)
    wrong = ~np.isfinite(cost) | np.where(off_diagonal, cost <= 0, cost != 0)
    if wrong.any():
        true, predicted = np.argwhere(wrong)[0]
        raise UserError(
            "A cost matrix is zero on its diagonal and positive elsewhere, but predicting "
            f"{scale.ranks[predicted]} for {scale.ranks[true]} costs {cost[true, predicted]:g}."
        )


def rows_not_v_shaped(cost: np.ndarray) -> np.ndarray:
    """The true ranks for which some farther prediction costs less than a nearer one."""
    steps = np.diff(cost, axis=1)
    right_of_diagonal = np.triu(np.ones_like(steps, dtype=bool))
    return np.flatnonzero(np.where(right_of_diagonal, steps < 0, steps > 0).any(axis=1))
