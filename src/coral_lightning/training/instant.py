"""`experiment=instant`: a head that is fitted to the features of a frozen backbone, with no training loop."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from coral_lightning.errors import UserError
from coral_lightning.model.calibration.fitting import calibrate, fit_head
from coral_lightning.model.cases import join_cases
from coral_lightning.model.features import FeatureStore
from coral_lightning.model.ridge import Ridge
from coral_lightning.ordinal.predictions import first_places
from coral_lightning.runs.checkpoint import pack, write_checkpoint
from coral_lightning.runs.directory import RunDirectory
from coral_lightning.system.progress import say
from coral_lightning.training.new_model import Trained, model_for_data
from coral_lightning.training.optimization import loss_weights
from coral_lightning.training.setup import Setup, has_small_validation_set
from coral_lightning.training.trainer import Hardware, create_logger

_FEWEST_SUBJECTS, _BATCH = 3, 1024


class InstantFit:
    """A run that is ready to fit its head. It has the members that `job` uses of a `FineTuning`."""

    is_first_process = True

    def __init__(self, setup: Setup, hardware: Hardware, run: RunDirectory) -> None:
        train, dataset = setup.dataset.rows("train"), setup.dataset
        if (
            min(len(np.unique(dataset.units[train[target.is_known[train]]])) for target in dataset.targets)
            < _FEWEST_SUBJECTS
        ):
            raise UserError(f"experiment=instant needs at least {_FEWEST_SUBJECTS} training subjects. Add images.")
        self.setup, self.hardware, self.run = setup, replace(hardware, precision="32-true"), run
        self.model = model_for_data(setup)
        self.spec, self.weights = self.model.spec, loss_weights(setup.plan, self.model)

    def fit(self) -> Trained:
        """Fit, calibrate and save a model whose backbone is as it was."""
        plan, dataset, network, device = (
            self.setup.plan,
            self.setup.dataset,
            self.model.network,
            self.hardware.own_device,
        )
        say(f"Fitting {plan.head.name} to the features of {plan.backbone.name} at {plan.size} px on {self.hardware}")
        rows = np.flatnonzero(dataset.splits != "test")
        network.eval().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        store = FeatureStore(network, dataset.images)
        statistics, activations = store.get(rows)
        store.save()
        network.cpu()
        train = dataset.images_of(dataset.graded("train"))
        shifts = self._fit_heads(statistics[np.searchsorted(rows, train)], train)

        def encode(batch: np.ndarray) -> list[Tensor]:
            places = np.searchsorted(rows, batch)
            return [network.project(statistics[places])[:, None], *(part[places] for part in activations)]

        stand_in = shifts if has_small_validation_set(dataset) else None
        model = calibrate(self.model, dataset, encode, _BATCH, [None] * len(shifts), left_out=stand_in)
        write_checkpoint(pack(model), self.run.best)
        facts = {
            "epochs": 0,
            "steps": 0,
            "images_per_device": len(dataset.rows("train")),
            "hardware": str(self.hardware),
            "history": [],
        }
        logger = create_logger(plan.logger, self.run)
        return Trained(model, str(device), facts, [logger] if logger else [])

    @torch.no_grad()
    def _fit_heads(self, statistics: Tensor, rows: np.ndarray) -> list[Tensor]:
        """Fit the projection and the heads. Return how far leaving its subject out moves each label's logits.

        The heads learn from the left-out scores, because a fit is too sure of the images that it has seen.
        """
        dataset, network, cases = self.setup.dataset, self.model.network, first_places(self.setup.dataset.cases[rows])
        assert network.projection
        firsts, scores, shifts = np.unique(cases), [], []
        means = join_cases(statistics, torch.tensor(cases), None) if dataset.has_cases else statistics
        for number, target in enumerate(dataset.targets):
            known = firsts[target.is_known[rows[firsts]]]
            mean_ranks = torch.tensor(target.distribution[rows[known]] @ np.arange(len(target.scale)))
            ridge = Ridge.fit(
                means[known], (mean_ranks - mean_ranks.mean()) / mean_ranks.std(), dataset.units[rows[known]]
            )
            network.projection.weight[number], network.projection.bias[number] = ridge.score
            scores.append(ridge.left_out(statistics, dataset.units[rows]).float())
        for number, (target, head) in enumerate(zip(dataset.targets, network.heads, strict=True)):
            known, is_max = firsts[target.is_known[rows[firsts]]], self.spec.combine == "max"
            left_out, own = (
                join_cases(part, torch.tensor(cases), part[:, number] if is_max else None)[known]
                for part in (torch.stack(scores, 1), network.project(statistics))
            )
            ranks, (task_weights, class_weights) = torch.tensor(target.ranks[rows[known]]), self.weights[number]
            fit_head(head, left_out, ranks, class_weights[ranks], only_biases=False, task_weights=task_weights)
            shifts.append(head(left_out) - head(own))
        return shifts
