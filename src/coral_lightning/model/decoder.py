"""From pixels to predictions, in two modules. They run as they are in torch, and are exported into an ONNX file."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from coral_lightning.data.images.preprocessing import Size
from coral_lightning.errors import UserError
from coral_lightning.model.calibration.unfamiliar import watched_stages
from coral_lightning.model.heads import count_inconsistencies, exceedance_of, median_rank
from coral_lightning.model.model import Model
from coral_lightning.model.network import as_grid
from coral_lightning.ordinal.predictions import OUTPUTS, Predictions


class Encoder(nn.Module):
    """One model's backbone. This is the costly half, which may run on a GPU or in INT8."""

    def __init__(self, model: Model, flip: bool = False) -> None:
        super().__init__()
        self.network, self.flip, check = model.network, flip, model.calibration.unfamiliar
        self.stages = check.stages if check else watched_stages(model.network.backbone)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """The features as (batch, views, m), followed by the mean activations of each watched stage."""
        size = self.network.architecture.image_size
        with self.network.recording(self.stages, lambda output: mean_magnitude(output, size)) as means:
            views = [self.network.features(pixels)]
        if self.flip:
            views.append(self.network.features(pixels.flip(2)))
        return [torch.stack(views, dim=1).float(), *(means[name] for name in self.stages)]


def mean_magnitude(output: Tensor, size: Size) -> Tensor:
    """One mean for each channel. Where no ReLU ends a stage, as in ConvNeXt, a signed mean would cancel."""
    grid = as_grid(output.abs(), size)
    return grid.mean(tuple(range(2, grid.ndim))).float()


class Decoder(nn.Module):
    """The heads of one model or an ensemble, and all that is computed from their logits."""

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
        self.flags_unfamiliar = all(model.calibration.unfamiliar for model in models)

    def forward(self, encoded: Sequence[Sequence[Tensor]]) -> dict[str, Tensor]:
        """From what each model's encoder gave to the tensors that `OUTPUTS` names."""
        logits, distances = [], []
        for head, model, (features, *activations) in zip(self.heads, self.models, encoded, strict=True):
            logits.append(torch.stack([head(view) for view in features.unbind(1)]).mean(0))
            if model.calibration.unfamiliar and self.flags_unfamiliar:
                distances.append(model.calibration.unfamiliar.distance(torch.cat(activations, dim=1)))
        return self.read(logits, torch.stack(distances).mean(0) > 1 if distances else None)

    def read(self, logits: Sequence[Tensor], flags: Tensor | None = None) -> dict[str, Tensor]:
        """An ensemble averages its distributions, since the logits of different heads cannot be compared."""
        heads = [model.network.head for model in self.models]
        probabilities = torch.stack([head.distribution(part) for head, part in zip(heads, logits, strict=True)]).mean(0)
        if len(heads) == 1:
            above, rank = heads[0].exceedance(logits[0]), heads[0].decode(logits[0])
        else:
            rank = median_rank(above := exceedance_of(probabilities))
        if self.cost is not None:
            rank = (probabilities @ self.cost).argmin(1)
        flags = torch.zeros_like(rank, dtype=torch.bool) if flags is None else flags
        expected_error = (probabilities * (self.values - self.values[rank][:, None]).abs()).sum(1)
        outputs = rank, probabilities, flags, expected_error, count_inconsistencies(above)
        return dict(zip(OUTPUTS, outputs, strict=True))

    @torch.no_grad()
    def validation_predictions(self) -> Predictions | None:
        """The predictions for the validation images, or None unless all the models were validated on the same ones."""
        stored = [model.calibration.validation for model in self.models if model.calibration.validation]
        # Models with other image sizes have other digests of pixels, but equal splits still give equal fingerprints.
        splits = {tuple(map(model.provenance.fingerprints.get, ("paths", "split"))) for model in self.models}
        is_shared = len(stored) == len(self.models) and len(splits) == 1
        if not (is_shared and all(torch.equal(part.values, stored[0].values) for part in stored)):
            return None
        outputs = self.read([part.logits for part in stored])
        arrays = [tensor.numpy() for tensor in outputs.values()]
        groups = stored[0].subjects.numpy().astype(str).astype(object)
        predictions = Predictions.of(self.scale, arrays, has_flags=False)
        return replace(predictions, values=stored[0].values.numpy(), groups=groups)
