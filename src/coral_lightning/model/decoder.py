"""From pixels to outputs in two modules. They run as they are in torch, and are exported into an ONNX file."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from coral_lightning.errors import UserError
from coral_lightning.model.calibration.intervals import Calibration
from coral_lightning.model.calibration.unfamiliar import watched_stages
from coral_lightning.model.heads import count_inconsistencies, exceedance_of, median_rank
from coral_lightning.model.model import Model, Validation
from coral_lightning.model.network import as_positions
from coral_lightning.model.plausibility import interval, plausibility
from coral_lightning.ordinal.outputs import Outputs


class Encoder(nn.Module):
    """One model's backbone: the costly half, which may run on a GPU or in INT8."""

    def __init__(self, model: Model, flip: bool = False) -> None:
        super().__init__()
        self.network, self.flip = model.network, flip
        self.stages = model.familiarity.stages if model.familiarity else watched_stages(model.network.backbone)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """The features (batch, views, m), then each watched stage's mean activations."""
        with self.network.recording(self.stages, _mean_magnitude) as means:
            views = [self.network.features(pixels)]
        if self.flip:
            views.append(self.network.features(pixels.flip(2)))
        return [torch.stack(views, dim=1).float(), *(means[name] for name in self.stages)]


def _mean_magnitude(output: Tensor) -> Tensor:
    """Of each channel. Where no ReLU ends a stage, as in ConvNeXt, a signed mean would cancel."""
    output = output.abs()
    is_channels_first = output.ndim == 4 and output.shape[2] == output.shape[3]  # needs no transposed copy
    return (output.mean((2, 3)) if is_channels_first else as_positions(output).mean(1)).float()


class Decoder(nn.Module):
    """The heads of one model or an ensemble, and all that is read from them."""

    def __init__(self, models: Sequence[Model]) -> None:
        super().__init__()
        self.models, self.scale = list(models), models[0].spec.scale
        if others := [model.spec.scale for model in models if model.spec.scale != self.scale]:
            raise UserError(f"An ensemble needs one scale, but its models have {self.scale} and {others[0]}.")
        costs = [model.spec.cost_matrix() if model.spec.decoding == "least_cost" else None for model in models]
        if len({None if cost is None else cost.tobytes() for cost in costs}) > 1:
            raise UserError("These models decode with different costs. Add decoding=head to combine them.")
        self.heads = nn.ModuleList(model.network.head for model in models)
        self.values = torch.tensor(self.scale.values - self.scale.values[0], dtype=torch.float32)
        self.cost = None if costs[0] is None else torch.tensor(costs[0], dtype=torch.float32)
        self.flags_unfamiliar = all(model.familiarity for model in models)

    def forward(self, encoded: Sequence[Sequence[Tensor]], thresholds: Tensor) -> Outputs:
        """`encoded` holds what each model's encoder gave."""
        logits, strangeness = [], []
        for head, model, (features, *activations) in zip(self.heads, self.models, encoded, strict=True):
            logits.append(torch.stack([head(view) for view in features.unbind(1)]).mean(0))
            if model.familiarity and self.flags_unfamiliar:
                strangeness.append(model.familiarity.strangeness(torch.cat(activations, dim=1)))
        return self.read(logits, thresholds, torch.stack(strangeness).mean(0) > 1 if strangeness else None)

    def read(self, logits: Sequence[Tensor], thresholds: Tensor | None = None, flags: Tensor | None = None) -> Outputs:
        """Distributions are averaged, as the logits of different heads do not compare."""
        heads = [model.network.head for model in self.models]
        probabilities = torch.stack([head.distribution(part) for head, part in zip(heads, logits, strict=True)]).mean(0)
        if len(heads) == 1:
            above, rank = heads[0].exceedance(logits[0]), heads[0].decode(logits[0])
        else:
            rank = median_rank(above := exceedance_of(probabilities))
        if self.cost is not None:
            rank = (probabilities @ self.cost).argmin(1)
        flags = torch.zeros_like(rank, dtype=torch.bool) if flags is None else flags
        # The calibration does not hold for an unfamiliar image, so every rank stays possible.
        least = torch.where(flags[:, None], 0.0, torch.zeros_like(self.values) if thresholds is None else thresholds)
        bounds = torch.stack(interval(probabilities, rank, least), dim=1)
        expected_error = (probabilities * (self.values - self.values[rank][:, None]).abs()).sum(1)
        return Outputs(rank, probabilities, bounds, flags, expected_error, count_inconsistencies(above))

    def validations(self) -> list[Validation]:
        """Each model's, if all were validated on the same images; else none."""
        stored = [model.validation for model in self.models if model.validation]
        # Models with other image sizes have other digests, but equal splits still give equal fingerprints.
        splits = {tuple(map(model.provenance.fingerprints.get, ("paths", "split"))) for model in self.models}
        is_shared = len(stored) == len(self.models) and len(splits) == 1
        return stored if is_shared and all(torch.equal(part.values, stored[0].values) for part in stored) else []

    @torch.no_grad()
    def calibration(self) -> Calibration | None:
        if not (stored := self.validations()):
            return None
        outputs, true = self.read([part.logits for part in stored]), self.scale.indices(stored[0].values.numpy())
        return Calibration(plausibility(outputs.probabilities, outputs.rank).numpy()[range(len(true)), true], true)

    @torch.no_grad()
    def errors(self, validation: Validation) -> Tensor:
        """Of one model, in the scale's units."""
        return torch.tensor(self.scale.values)[self.read([validation.logits]).rank] - validation.values
