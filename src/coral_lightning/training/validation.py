"""Scoring the outputs that a validation or test loop has collected."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchmetrics.functional import mean_absolute_error, mean_squared_error

from coral_lightning.data.dataset import Dataset
from coral_lightning.model.cases import join_logits
from coral_lightning.model.decoder import Decoder
from coral_lightning.model.model import Model, Validation
from coral_lightning.ordinal.predictions import first_places


class Scored(NamedTuple):
    """The outputs for one target, and their `loss`, `mae`, `rmse` and `accuracy`."""

    validation: Validation
    scores: dict[str, float]


def score_outputs(
    model: Model,
    target: int,
    logits: Tensor,
    labels: Tensor | np.ndarray,
    data: Dataset | None,
    weights: tuple[Tensor, Tensor],
) -> Scored | None:
    """`labels` holds rows of `data`, or ranks if there is no dataset. Returns None if no image has a label."""
    head, values = model.network.heads[target], torch.tensor(model.spec.targets[target].scale.values)
    if data is None:
        ranks = torch.as_tensor(labels)
        true, subjects = values[ranks], torch.arange(len(ranks))
    else:
        rows, own = np.asarray(labels), data.targets[target]
        cases = first_places(data.cases[rows])
        kept = np.flatnonzero((cases == np.arange(len(rows))) & own.is_known[rows])
        logits = join_logits(head, logits, torch.tensor(cases), model.spec.combine)[kept]
        ranks, true, subjects = (torch.tensor(part[rows[kept]]) for part in (own.ranks, own.values, data.units))
    if not len(ranks):
        return None
    with torch.autocast("cpu", enabled=False):
        predicted = Decoder([model], target).read([logits])["rank"]
        losses = head.losses(logits, ranks, weights[0].cpu()) * weights[1].cpu()[ranks]
    scores = {
        "loss": losses.mean().item(),
        "mae": mean_absolute_error(values[predicted], true).item(),
        "rmse": mean_squared_error(values[predicted], true, squared=False).item(),
        "accuracy": (predicted == ranks).float().mean().item(),
    }
    return Scored(Validation(logits.clone(), true, subjects), scores)


def joint_scores(model: Model, results: list[Scored | None]) -> dict[str, float]:
    """Each named target's scores, and their means. There, errors count in ranks, so that no unit outweighs another."""
    found = [(spec, result.scores) for spec, result in zip(model.spec.targets, results, strict=True) if result]
    if len(results) == 1 or not found:
        return found[0][1] if found else {}
    steps = np.array([np.median(np.diff(spec.scale.values)) for spec, _ in found])
    means = {name: np.array([scores[name] for _, scores in found]) for name in found[0][1]}
    joint = {name: float((part / steps if name in ("mae", "rmse") else part).mean()) for name, part in means.items()}
    return joint | {f"{spec.name}_mae": scores["mae"] for spec, scores in found}
