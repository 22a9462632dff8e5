"""Calibrating a model after training or quantising: its biases, its intervals and its flag for unfamiliar images.

The biases and the flag are fitted on training images without augmentation, so that validation stays fit to judge them.
"""

import copy
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from coral_lightning.data.dataset import Dataset
from coral_lightning.model.calibration.unfamiliar import UnfamiliarCheck, watched_stages
from coral_lightning.model.decoder import Decoder
from coral_lightning.model.heads import OrdinalHead
from coral_lightning.model.model import Calibration, Model, Validation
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
    class_weights: Tensor | None,
    training_images: int = MOST_TRAINING_IMAGES,
    left_out: Tensor | None = None,
) -> Model:
    """Return the model with a new `Calibration`.

    Args:
        model: The model to calibrate.
        dataset: Its training and validation images.
        encode: Runs the model's encoder on some rows of the dataset.
        batch_size: How many rows to give `encode` at once.
        class_weights: The weight of each rank in refitting the biases, or None to leave them as they are. The refit
            is kept only if it lowers the validation MAE.
        training_images: The most training images to use.
        left_out: What is added to each training image's logits when the model is fitted without its subject.
            If this is given, those predictions take the place of a validation set.
    """
    train, target = dataset.rows("train"), dataset.target
    val = dataset.rows("val") if left_out is None else train
    if not len(val):
        return replace(model, calibration=Calibration(refitted=False))
    train = np.random.RandomState(0).permutation(train)[:training_images]
    rows, batches = np.union1d(train, val), []
    with progress_bar("Calibrating", len(rows)) as progress:
        for batch in chunks(rows, batch_size):
            batches.append(encode(np.array(batch)))
            progress.update(len(batch))
    views, *stages = (torch.cat(parts) for parts in zip(*batches, strict=True))
    train_features, val_features = (views.mean(1)[np.searchsorted(rows, part)] for part in (train, val))

    # The flag's limit must come from subjects that are new to it.
    is_new = np.isin(rows, val) if left_out is None else np.unique(dataset.units[rows], return_inverse=True)[1] % 3 == 1
    unfamiliar, before = None, model.calibration.unfamiliar
    if is_new.sum() >= _FEWEST_TO_FLAG:
        names, activations = before.stages if before else watched_stages(model.network.backbone), torch.cat(stages, 1)
        widths = [stage.shape[1] for stage in stages]
        unfamiliar = UnfamiliarCheck.fit(
            names, widths, *(activations[torch.tensor(part)] for part in (~is_new, is_new))
        )

    def with_head(head: OrdinalHead, refitted: bool) -> Model:
        network = copy.copy(model.network)  # shares the backbone
        network._modules = {**network._modules, "head": head}
        logits = head(val_features) + (0 if left_out is None else left_out)
        validation = Validation(logits, torch.tensor(target.values[val]), torch.tensor(dataset.units[val]))
        calibration = Calibration(validation, unfamiliar, refitted, left_out is not None)
        return replace(model, network=network, calibration=calibration)

    candidates = [with_head(model.network.head, refitted=False)]
    if class_weights is not None:
        head, ranks = copy.deepcopy(model.network.head), torch.tensor(target.ranks[train])
        fit_head(head, train_features, ranks, class_weights[ranks], only_biases=True)
        if head(val_features).isfinite().all():
            candidates.append(with_head(head, refitted=True))
    return min(candidates, key=lambda candidate: validation_errors(candidate).mean())


def validation_errors(model: Model) -> np.ndarray:
    """The absolute error of each validation image, in the scale's units."""
    predictions = Decoder([model]).validation_predictions()
    assert predictions is not None
    return np.abs(predictions.errors)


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
