"""A last fit of the head's biases, on images as they look at prediction time."""

import copy
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from coral_lightning.data.batches import EvaluationBatches, PixelStore
from coral_lightning.data.prepare import PreparedData
from coral_lightning.inference.predictor import inference_batch_size
from coral_lightning.models.precision import true_fp32
from coral_lightning.ordinal.heads import OrdinalHead
from coral_lightning.progress import progress_bar
from coral_lightning.runs.checkpoint import Model, load_model, pack, write_checkpoint

_MOST_IMAGES = 2048
_PULL = 0.25  # towards the trained biases, in images: holds thresholds that few or no images inform


def refit_biases(checkpoint: Path, data: PreparedData, class_weights: Tensor, device: torch.device) -> None:
    """Fit on training images, so that validation stays fit to judge the result and to calibrate intervals."""
    model = load_model(checkpoint)
    before, train, val = model.validation_mae(), data.side("train"), data.side("val")
    if before is None or model.card.validation is None or model.card.refitted is not None:
        return
    train = train.sample(min(len(train), _MOST_IMAGES), random_state=0)
    slots = np.concatenate([train["slot"], val["slot"]])
    train_features, val_features = _features(model, data, slots, device).split([len(train), len(val)])
    ranks, val_ranks, val_images = map(torch.tensor, (train["rank"].values, val["rank"].values, val["digest"].values))

    network = copy.deepcopy(model.network.cpu())
    fit_biases(network.head, train_features, ranks, class_weights[ranks])
    validation = {"logits": network.head(val_features).detach(), "ranks": val_ranks, "images": val_images}
    refitted = Model(replace(model.card, validation=validation, refitted=True), network)
    after = refitted.validation_mae()
    helps = after is not None and after < before and validation["logits"].isfinite().all()
    write_checkpoint(pack(refitted if helps else Model(replace(model.card, refitted=False), model.network)), checkpoint)


def fit_biases(head: OrdinalHead, features: Tensor, ranks: Tensor, weights: Tensor) -> None:
    (biases,) = (parameter for parameter in head.parameters() if parameter.ndim == 1)
    trained = biases.detach().clone()
    optimizer = torch.optim.LBFGS([biases], max_iter=60, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        loss = (head.losses(head(features), ranks) * weights).sum() + _PULL * (biases - trained).square().sum()
        (biases.grad,) = torch.autograd.grad(loss, biases)
        return loss.detach()

    optimizer.step(objective)


@torch.no_grad()
def _features(model: Model, data: PreparedData, slots: np.ndarray, device: torch.device) -> Tensor:
    network = model.network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    batch_size = inference_batch_size(device, data.preprocessing.size)
    store = PixelStore(data.pixels, device, may_upload=False)
    features = []
    with true_fp32(), progress_bar("Refitting", len(slots)) as progress:
        for pixels, _ in EvaluationBatches(store, torch.tensor(slots), batch_size, data.preprocessing):
            features.append(network.features(pixels).cpu())
            progress.update(len(pixels))
    return torch.cat(features)
