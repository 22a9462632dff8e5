"""From pixels to predictions, in two modules. They run as they are in torch, and are exported into an ONNX file."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from coral_lightning.data.images.preprocessing import Size
from coral_lightning.errors import UserError
from coral_lightning.model.calibration.intervals import Intervals
from coral_lightning.model.calibration.unfamiliar import plain_lines, watched_stages
from coral_lightning.model.cases import deciding_images, join_cases, join_logits
from coral_lightning.model.heads import count_inconsistencies, exceedance_of, median_rank
from coral_lightning.model.model import Model
from coral_lightning.model.network import as_grid
from coral_lightning.model.spec import ModelSpec, decoder_constants
from coral_lightning.ordinal.adjustment import adjusted
from coral_lightning.ordinal.predictions import OUTPUTS, Predictions
from coral_lightning.ordinal.scale import describe_scales


class Encoder(nn.Module):
    """One model's backbone. This is the costly half, which may run on a GPU or in INT8."""

    def __init__(self, model: Model, flip: bool = False) -> None:
        super().__init__()
        self.network, self.flip, check = model.network, flip, model.calibration.unfamiliar
        self.stages = check.stages if check else watched_stages(model.network.backbone)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """The features as (batch, views, m), the mean activations of each watched stage, and `plain_lines`."""
        size = self.network.architecture.image_size
        with self.network.recording(self.stages, lambda output: mean_magnitude(output, size)) as means:
            views = [self.network.features(pixels)]
        if self.flip:
            views.append(self.network.features(pixels.flip(2)))
        return [torch.stack(views, dim=1).float(), *(means[name] for name in self.stages), plain_lines(pixels)]


def mean_magnitude(output: Tensor, size: Size) -> Tensor:
    """One mean for each channel. Where no ReLU ends a stage, as in ConvNeXt, a signed mean would cancel."""
    grid = as_grid(output.abs(), size)
    return grid.mean(tuple(range(2, grid.ndim))).float()


class Constants(NamedTuple):
    """What `calibrate` may change in a decoder. An exported file keeps these apart, so that it can be changed too."""

    is_adjusted: Tensor
    slope: Tensor
    shifts: Tensor
    unfamiliar_limit: Tensor

    @staticmethod
    def of(specs: Sequence[ModelSpec], target: int) -> "Constants":
        return Constants(*map(torch.tensor, decoder_constants(specs, target)))


class Decoder(nn.Module):
    """The heads that one model or an ensemble has for one target, and all that is computed from their logits."""

    def __init__(self, models: Sequence[Model], target: int = 0) -> None:
        super().__init__()
        self.models, self.target, first = list(models), target, models[0].spec
        if others := [model.spec.scales for model in models if model.spec.scales != first.scales]:
            scales = f"{describe_scales(first.scales)} and {describe_scales(others[0])}"
            raise UserError(f"An ensemble needs one scale, but its models have {scales}.")
        if len({(model.spec.combine, *model.spec.scales) for model in models}) > 1:
            raise UserError("The models of an ensemble need the same order of targets, and the same dataset.combine.")
        self.specs, self.combine = [model.spec.targets[target] for model in models], first.combine
        costs = [spec.cost_matrix() if spec.decoding == "least_cost" else None for spec in self.specs]
        if len({None if cost is None else cost.tobytes() for cost in costs}) > 1:
            raise UserError("These models decode with different costs. Add decoding=head to combine them.")
        self.heads: Any = nn.ModuleList(model.network.heads[target] for model in models)
        self.scale, self.constants = self.specs[0].scale, Constants.of([model.spec for model in models], target)
        self.values = torch.tensor(self.scale.values - self.scale.values[0], dtype=torch.float32)
        self.cost = None if costs[0] is None else torch.tensor(costs[0], dtype=torch.float32)
        self.flags_unfamiliar = all(model.calibration.unfamiliar for model in models)

    def forward(
        self, encoded: Sequence[Sequence[Tensor]], cases: Tensor | None = None, constants: Constants | None = None
    ) -> dict[str, Tensor]:
        """From what each model's encoder gave to the outputs. With `cases`, each image gets those of its case."""
        logits, distances, severities = [], [], []
        for head, model, (features, *activations) in zip(self.heads, self.models, encoded, strict=True):
            own = torch.stack([head(view) for view in features.unbind(1)]).mean(0)
            logits.append(join_logits(head, own, cases, self.combine))
            severities += [head.severity(own)] if self.combine == "max" else []
            if model.calibration.unfamiliar and self.flags_unfamiliar:
                distances.append(model.calibration.unfamiliar.distance(torch.cat(activations, dim=1)))
        distance = torch.stack(distances).mean(0) if distances else torch.zeros_like(logits[0][:, 0])
        if cases is None:
            return self.read(logits, distance, constants)
        outputs = self.read(logits, join_cases(distance[:, None], cases, distance)[:, 0], constants)
        return outputs | ({"deciding": deciding_images(torch.stack(severities).mean(0), cases)} if severities else {})

    def read(
        self, logits: Sequence[Tensor], distance: Tensor | None = None, constants: Constants | None = None
    ) -> dict[str, Tensor]:
        """An ensemble averages its distributions, since the logits of different heads cannot be compared."""
        is_adjusted, slope, shifts, limit = constants or self.constants
        parts = [head.distribution(part) for head, part in zip(self.heads, logits, strict=True)]
        if len(parts) == 1:
            plain, above, rank = parts[0], self.heads[0].exceedance(logits[0]), self.heads[0].decode(logits[0])
        else:
            rank = median_rank(above := exceedance_of(plain := torch.stack(parts).mean(0)))
        probabilities = torch.where(is_adjusted, adjusted(plain, slope, shifts, torch), plain)
        rank = torch.where(is_adjusted, median_rank(exceedance_of(probabilities)), rank)
        if self.cost is not None:
            rank = (probabilities @ self.cost).argmin(1)
        distance = torch.zeros_like(plain[:, 0]) if distance is None else distance
        expected_error = (probabilities * (self.values - self.values[rank][:, None]).abs()).sum(1)
        outputs = rank, probabilities, distance > limit, expected_error, count_inconsistencies(above), distance
        return dict(zip(OUTPUTS, outputs, strict=True))

    @torch.no_grad()
    def validation_predictions(self) -> Predictions | None:
        """The predictions for the validation images, or None unless all the models were validated on the same ones."""
        stored = [found for model in self.models if (found := model.calibration.of(self.target).validation)]
        # Models with other image sizes have other digests of pixels, but equal splits still give equal fingerprints.
        splits = {tuple(map(model.provenance.fingerprints.get, ("paths", "split"))) for model in self.models}
        is_shared = len(stored) == len(self.models) and len(splits) == 1
        if not (is_shared and all(torch.equal(part.values, stored[0].values) for part in stored)):
            return None
        outputs = {name: tensor.numpy() for name, tensor in self.read([part.logits for part in stored]).items()}
        groups = stored[0].subjects.numpy().astype(str).astype(object)
        predictions = Predictions.of(self.specs[0].name, self.scale, outputs, has_flags=False)
        return replace(predictions, values=stored[0].values.numpy(), groups=groups)

    def intervals(self) -> Intervals | None:
        """From the images of a new site if the model was calibrated there, and otherwise from its validation images."""
        if len(self.models) == 1 and (at_site := self.models[0].calibration.of(self.target).site_intervals):
            return at_site
        return Intervals.fit(validation) if (validation := self.validation_predictions()) else None
