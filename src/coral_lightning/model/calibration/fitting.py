"""Calibrating a model after training or quantising: its biases, its intervals and its flag for unfamiliar images.

The biases and the flag are fitted on training images without augmentation, so that validation stays fit to judge them.
"""

import copy
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from coral_lightning.data.dataset import Dataset
from coral_lightning.model.calibration.unfamiliar import UnfamiliarCheck, watched_stages
from coral_lightning.model.decoder import Decoder
from coral_lightning.model.heads import OrdinalHead
from coral_lightning.model.model import Calibration, Model, Validation
from coral_lightning.system.parallel import chunks
from coral_lightning.system.progress import progress_bar

MOST_TRAINING_IMAGES = 1024
_FEWEST_TO_FLAG = 2  # validation images
_PULL = 0.25  # towards the trained biases, in images; it holds the biases of ranks that have few or no images


@torch.no_grad()
def calibrate(
    model: Model,
    dataset: Dataset,
    encode: Callable[[np.ndarray], list[Tensor]],
    batch_size: int,
    class_weights: Tensor | None,
    training_images: int = MOST_TRAINING_IMAGES,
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
    """
    train, val, target = dataset.rows("train"), dataset.rows("val"), dataset.target
    if not len(val):
        return replace(model, calibration=Calibration(refitted=False))
    train = np.random.RandomState(0).permutation(train)[:training_images]
    batches = []
    with progress_bar("Calibrating", len(train) + len(val)) as progress:
        for rows in chunks([*train, *val], batch_size):
            batches.append(encode(np.array(rows)))
            progress.update(len(rows))
    views, *stages = (torch.cat(parts) for parts in zip(*batches, strict=True))
    train_features, val_features = views.mean(1).split([len(train), len(val)])

    unfamiliar, before = None, model.calibration.unfamiliar
    if len(val) >= _FEWEST_TO_FLAG:
        names = before.stages if before else watched_stages(model.network.backbone)
        activations = torch.cat(stages, dim=1).split([len(train), len(val)])
        unfamiliar = UnfamiliarCheck.fit(names, [stage.shape[1] for stage in stages], *activations)

    def with_head(head: OrdinalHead, refitted: bool) -> Model:
        network = copy.copy(model.network)  # shares the backbone
        network._modules = {**network._modules, "head": head}
        validation = Validation(head(val_features), torch.tensor(target.values[val]), torch.tensor(dataset.units[val]))
        return replace(model, network=network, calibration=Calibration(validation, unfamiliar, refitted))

    candidates = [with_head(model.network.head, refitted=False)]
    if class_weights is not None:
        head, ranks = copy.deepcopy(model.network.head), torch.tensor(target.ranks[train])
        fit_biases(head, train_features, ranks, class_weights[ranks])
        if head(val_features).isfinite().all():
            candidates.append(with_head(head, refitted=True))
    return min(candidates, key=lambda candidate: validation_errors(candidate).mean())


def validation_errors(model: Model) -> np.ndarray:
    """The absolute error of each validation image, in the scale's units."""
    predictions = Decoder([model]).validation_predictions()
    assert predictions is not None
    return np.abs(predictions.errors)


def fit_biases(head: OrdinalHead, features: Tensor, ranks: Tensor, weights: Tensor) -> None:
    """Minimise the loss on fixed features by changing only the biases of the head."""
    biases = [parameter.requires_grad_() for parameter in head.parameters() if parameter.ndim == 1]
    if not biases:
        return
    trained = torch.cat(biases).detach()
    optimizer = torch.optim.LBFGS(biases, max_iter=60, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimizer.zero_grad()
        pull = _PULL * (torch.cat(biases) - trained).square().sum()
        loss = (head.losses(head(features), ranks) * weights).sum() + pull
        loss.backward(inputs=biases)
        return loss.detach()

    optimizer.step(objective)
