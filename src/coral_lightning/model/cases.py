"""Joining the images of a case into one grade.

A case is named by a number below the number of images, such as the place of its first image. Each image keeps its row
and gets the result of its case, so shapes do not depend on the cases, as an exported graph needs.
"""

import torch
from torch import Tensor

from coral_lightning.model.heads import OrdinalHead


def deciding_images(severity: Tensor, cases: Tensor) -> Tensor:
    """Whether each image is the worst of its case."""
    worst = torch.full_like(severity, -torch.inf).scatter_reduce(0, cases, severity.detach(), "amax")
    return severity >= worst.detach()[cases]


def join_cases(values: Tensor, cases: Tensor, severity: Tensor | None) -> Tensor:
    """For each image, its case's mean of `values`, or else the values of the image with the highest `severity`.

    >>> values, cases = torch.tensor([[1.0], [3.0], [7.0]]), torch.tensor([0, 0, 2])
    >>> join_cases(values, cases, None).ravel().tolist(), join_cases(values, cases, values[:, 0]).ravel().tolist()
    ([2.0, 2.0, 7.0], [3.0, 3.0, 7.0])
    """
    weights = torch.ones_like(values[:, 0]) if severity is None else deciding_images(severity, cases).to(values.dtype)
    totals = torch.zeros_like(values).scatter_add(0, cases[:, None].expand_as(values), values * weights[:, None])
    return totals[cases] / torch.zeros_like(weights).scatter_add(0, cases, weights)[cases, None]


def join_logits(head: OrdinalHead, logits: Tensor, cases: Tensor | None, combine: str | None) -> Tensor:
    """For each image, the logits of its case. Without cases, each image stands alone."""
    if cases is None or combine is None:
        return logits
    return join_cases(logits, cases, head.severity(logits) if combine == "max" else None)
