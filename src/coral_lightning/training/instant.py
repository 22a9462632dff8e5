"""`experiment=instant`: a head that is fitted to the features of a frozen backbone, with no training loop."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from coral_lightning.errors import UserError
from coral_lightning.model.calibration.fitting import calibrate, fit_head, validation_errors
from coral_lightning.model.features import kept_features
from coral_lightning.model.network import OrdinalNetwork
from coral_lightning.model.ridge import Ridge
from coral_lightning.runs.checkpoint import pack, write_checkpoint
from coral_lightning.runs.directory import RunDirectory
from coral_lightning.system.progress import say
from coral_lightning.training.new_model import Trained, model_for_data
from coral_lightning.training.optimization import loss_weights
from coral_lightning.training.setup import Setup, has_small_validation_set
from coral_lightning.training.trainer import Hardware, create_logger

_FEWEST_SUBJECTS = 3


class InstantFit:
    """A run that is ready to fit its head. It has the members that `job` uses of a `FineTuning`."""

    is_first_process = True

    def __init__(self, setup: Setup, hardware: Hardware, run: RunDirectory) -> None:
        if len(np.unique(setup.dataset.units[setup.dataset.rows("train")])) < _FEWEST_SUBJECTS:
            raise UserError(f"experiment=instant needs at least {_FEWEST_SUBJECTS} training subjects. Add images.")
        self.setup, self.hardware, self.run = setup, replace(hardware, precision="32-true"), run
        self.model = model_for_data(setup)
        self.spec, counts = self.model.spec, torch.tensor(setup.dataset.counts("train"))
        self.weights = loss_weights(setup.plan, counts, self.model.network.head.has_tasks)

    def fit(self) -> Trained:
        """Fit, calibrate and save a model whose backbone is as it was."""
        plan, dataset, network, device = (
            self.setup.plan,
            self.setup.dataset,
            self.model.network,
            self.hardware.own_device,
        )
        say(f"Fitting {plan.head.name} to the features of {plan.backbone.name} at {plan.size} px on {self.hardware}")
        train, rows = dataset.rows("train"), np.flatnonzero(dataset.splits != "test")
        network.eval().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        statistics, activations = kept_features(network, dataset.images, rows)
        network.cpu()
        ranks, own = torch.tensor(dataset.target.ranks[train]), statistics[np.searchsorted(rows, train)]
        left_out = fit_closed_form(network, own, ranks, dataset.units[train], *self.weights)

        def encode(batch: np.ndarray) -> list[Tensor]:
            places = np.searchsorted(rows, batch)
            return [network.project(statistics[places])[:, None], *(part[places] for part in activations)]

        with torch.no_grad():
            shifts = network.head(left_out) - network.head(network.project(own))
        stand_in = shifts if has_small_validation_set(dataset) else None
        model = calibrate(self.model, dataset, encode, len(rows), None, left_out=stand_in)
        model = replace(model, val_mae=float(validation_errors(model).mean()))
        write_checkpoint(pack(model), self.run.best)
        facts = {
            "epochs": 0,
            "steps": 0,
            "images_per_device": len(train),
            "hardware": str(self.hardware),
            "history": [],
        }
        logger = create_logger(plan.logger, self.run)
        return Trained(model, str(device), facts, [logger] if logger else [])


@torch.no_grad()
def fit_closed_form(
    network: OrdinalNetwork,
    statistics: Tensor,
    ranks: Tensor,
    units: np.ndarray,
    task_weights: Tensor,
    class_weights: Tensor,
) -> Tensor:
    """Fit the network's projection and head. Return the features that each image gets when its unit is left out.

    The head learns from those features, because a fit is too sure of the images that it has seen.
    """
    assert network.projection
    ridge = Ridge.fit(statistics, ranks, units)
    scores = ridge.left_out(statistics)
    centre, spread = scores.mean(), ranks.double().std().clamp(min=1e-3)
    network.projection.weight.copy_(ridge.score.weights / spread)
    network.projection.bias.copy_((ridge.score.bias - centre) / spread)
    left_out = ((scores - centre) / spread).float()[:, None]
    fit_head(network.head, left_out, ranks, class_weights[ranks], only_biases=False, task_weights=task_weights)
    return left_out
