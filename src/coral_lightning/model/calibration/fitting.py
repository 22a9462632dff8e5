"""What follows training or quantising: refit the head's biases, and learn how far to trust the model.

All of it is fitted on training images, as they look at prediction time, so that validation stays fit to judge.
"""

import copy
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from coral_lightning.model.calibration.unfamiliar import Familiarity, watched_stages
from coral_lightning.model.decoder import Decoder
from coral_lightning.model.heads import OrdinalHead
from coral_lightning.model.model import Model, Validation
from coral_lightning.system.parallel import chunks
from coral_lightning.system.progress import progress_bar

MOST_TRAINING_IMAGES = 1024
_FEWEST_TO_FLAG = 2  # validation images
_PULL = 0.25  # towards the trained biases, in images: holds thresholds that few or no images inform


@torch.no_grad()
def calibrate(
    model: Model,
    encode: Callable[[np.ndarray], list[Tensor]],
    batch_size: int,
    train: pd.DataFrame,
    val: pd.DataFrame,
    class_weights: Tensor | None,
) -> Model:
    """`encode` runs the model's encoder on the rows' `slot`s. With no `class_weights` the biases stay as they are."""
    if val.empty:
        return replace(model, refitted=False)
    train = train.sample(min(len(train), MOST_TRAINING_IMAGES), random_state=0)
    batches = []
    with progress_bar("Calibrating", len(train) + len(val)) as progress:
        for slots in chunks([*train["slot"], *val["slot"]], batch_size):
            batches.append(encode(np.array(slots)))
            progress.update(len(slots))
    views, *stages = (torch.cat(parts) for parts in zip(*batches, strict=True))
    train_features, val_features = views.mean(1).split([len(train), len(val)])

    familiarity = None
    if len(val) >= _FEWEST_TO_FLAG:
        names = model.familiarity.stages if model.familiarity else watched_stages(model.network.backbone)
        activations = torch.cat(stages, dim=1).split([len(train), len(val)])
        familiarity = Familiarity.fit(names, [stage.shape[1] for stage in stages], *activations)

    def validated(head: OrdinalHead, refitted: bool) -> tuple[float, Model]:
        network = copy.copy(model.network)  # shares the backbone
        network._modules = {**network._modules, "head": head}
        validation = Validation(head(val_features), torch.tensor(val["value"].to_numpy()))
        result = replace(model, network=network, validation=validation, familiarity=familiarity, refitted=refitted)
        is_finite = validation.logits.isfinite().all()
        return Decoder([result]).errors(validation).abs().mean().item() if is_finite else np.inf, result

    candidates = [validated(model.network.head, refitted=False)]
    if class_weights is not None:
        head, ranks = copy.deepcopy(model.network.head), torch.tensor(train["rank"].to_numpy())
        fit_biases(head, train_features, ranks, class_weights[ranks])
        candidates.append(validated(head, refitted=True))
    return min(candidates, key=lambda candidate: candidate[0])[1]


def fit_biases(head: OrdinalHead, features: Tensor, ranks: Tensor, weights: Tensor) -> None:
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
