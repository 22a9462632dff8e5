"""Calibrating a model after training or quantising: its biases, its intervals and its flag for unfamiliar images.

The biases and the flag are fitted on training images without augmentation, so that validation stays fit to judge them.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from coral_lightning.data.dataset import Dataset
from coral_lightning.model.calibration.unfamiliar import UnfamiliarCheck, watched_stages
from coral_lightning.model.cases import join_cases
from coral_lightning.model.decoder import Decoder
from coral_lightning.model.heads import OrdinalHead
from coral_lightning.model.model import Calibration, Model, TargetCalibration, Validation
from coral_lightning.ordinal.predictions import first_places
from coral_lightning.system.parallel import chunks
from coral_lightning.system.progress import progress_bar

MOST_TRAINING_IMAGES = 512
_FEWEST_TO_FLAG = 2  # validation images
_PULL = 0.25  # towards the trained biases, in images; it holds the biases of ranks that have few or no images
_PULL_ON_A_NEW_HEAD = 0.02  # keeps the weights finite when the ranks can be told apart perfectly


@torch.no_grad()
def calibrate(
    model: Model,
    dataset: Dataset,
    encode: Callable[[np.ndarray], list[Tensor]],
    batch_size: int,
    class_weights: Sequence[Tensor | None],
    training_images: int = MOST_TRAINING_IMAGES,
    left_out: Sequence[Tensor] | None = None,
) -> Model:
    """Return the model with a new `Calibration`.

    Args:
        model: The model to calibrate.
        dataset: Its training and validation images.
        encode: Runs the model's encoder on some rows of the dataset.
        batch_size: How many rows to give `encode` at once.
        class_weights: For each target, the weight of each rank in refitting the biases, or None to leave them as they
            are. The refit is kept only if it lowers the validation MAE.
        training_images: About the most training images to use.
        left_out: For each target, what is added to the logits of each training label when the model is fitted without
            its subject. If this is given, those predictions take the place of a validation set.
    """
    train = dataset.graded("train")
    val = dataset.graded("val") if left_out is None else train
    if not len(val):
        return replace(model, calibration=Calibration((TargetCalibration(refitted=False),) * len(dataset.targets)))
    train = np.random.RandomState(0).permutation(train)
    sizes = np.bincount(dataset.cases)[train]
    graded = np.union1d(train := train[sizes.cumsum() - sizes < training_images], val)
    rows, batches = dataset.images_of(graded), []
    with progress_bar("Calibrating", len(rows)) as progress:
        for batch in chunks(rows, batch_size):
            batches.append(encode(np.array(batch)))
            progress.update(len(batch))
    views, *stages = (torch.cat(parts) for parts in zip(*batches, strict=True))
    features, cases = views.mean(1), first_places(dataset.cases[rows])

    # The flag's limit must come from subjects that are new to it.
    units = np.unique(dataset.units[rows], return_inverse=True)[1]
    is_new = torch.tensor(np.isin(dataset.cases[rows], val) if left_out is None else units % 3 == 1)
    unfamiliar, before = None, model.calibration.unfamiliar
    if is_new.sum() >= _FEWEST_TO_FLAG:
        names, activations = before.stages if before else watched_stages(model.network.backbone), torch.cat(stages, 1)
        widths, new_cases = [stage.shape[1] for stage in stages], torch.tensor(cases)[is_new]
        unfamiliar = UnfamiliarCheck.fit(names, widths, activations[~is_new], activations[is_new], new_cases)

    heads, fitted = model.network.heads, []
    for number, (target, head) in enumerate(zip(dataset.targets, model.network.heads, strict=True)):
        severity = head.severity(head(features)) if model.spec.combine == "max" else None
        joined = join_cases(features, torch.tensor(cases), severity)[np.unique(cases)]
        own_train, own_val = (part[target.is_known[part]] for part in (train, val))
        candidates = [head]
        if (weights := class_weights[number]) is not None and len(own_val):
            candidates.append(copy.deepcopy(head))
            ranks = torch.tensor(target.ranks[own_train])
            fit_head(candidates[1], joined[np.searchsorted(graded, own_train)], ranks, weights[ranks], only_biases=True)
        labels, errors, outcomes = (torch.tensor(target.values[own_val]), torch.tensor(dataset.units[own_val])), [], []
        for candidate in candidates if len(own_val) else ():
            logits = candidate(joined[np.searchsorted(graded, own_val)]) + (left_out[number] if left_out else 0)
            outcomes.append(TargetCalibration(Validation(logits, *labels), candidate is not head))
            trial = replace(model, calibration=Calibration((outcomes[-1],) * len(heads)))
            errors.append(validation_errors(trial, number).mean() if logits.isfinite().all() else np.inf)
        best = int(np.argmin(errors)) if errors else 0
        heads[number] = candidates[best]
        fitted.append(outcomes[best] if outcomes else TargetCalibration(refitted=False))
    calibration = Calibration((*fitted,), unfamiliar, left_out is not None)
    return replace(model, network=model.network.with_heads(heads), calibration=calibration)


def validation_errors(model: Model, target: int) -> np.ndarray:
    """The absolute error of each validation image, in the scale's units."""
    predictions = Decoder([model], target).validation_predictions()
    return np.zeros(0) if predictions is None else np.abs(predictions.errors)


def fit_head(
    head: OrdinalHead,
    features: Tensor,
    ranks: Tensor,
    weights: Tensor,
    only_biases: bool,
    task_weights: Tensor | None = None,
) -> None:
    """Minimise the loss on fixed features, with a weak pull towards the head's present values."""
    fitted = [part.requires_grad_() for part in head.parameters() if part.ndim == 1 or not only_biases]
    if not fitted:
        return
    start, pull = parameters_to_vector(fitted).detach(), _PULL if only_biases else _PULL_ON_A_NEW_HEAD
    optimizer = torch.optim.LBFGS(fitted, max_iter=60 if only_biases else 200, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimizer.zero_grad()
        loss = (head.losses(head(features), ranks, task_weights) * weights).sum()
        loss = loss + pull * (parameters_to_vector(fitted) - start).square().sum()
        loss.backward(inputs=fitted)
        return loss.detach()

    optimizer.step(objective)
