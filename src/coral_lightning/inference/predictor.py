"""Labelling images with one model or an ensemble."""

import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from coral_lightning.data.images import ImageSource
from coral_lightning.errors import UserError, require_choice
from coral_lightning.faces.framing import FaceFramer, create_framer
from coral_lightning.inference.inputs import Loaded, load_inputs
from coral_lightning.models.precision import has_fast_bf16, true_fp32
from coral_lightning.ordinal.heads import exceedance_of
from coral_lightning.ordinal.intervals import (
    DEFAULT_LEVEL,
    calibration_scores,
    conformal_threshold,
    images_needed,
    interval,
)
from coral_lightning.ordinal.outputs import Outputs, combine, read_logits
from coral_lightning.parallel import chunks
from coral_lightning.runs.checkpoint import Model, load_model

if TYPE_CHECKING:
    import pandas as pd

ModelPath = str | os.PathLike[str]


class Predictor:
    """Made by `load`. `scale.ranks` are the only labels that it can give."""

    def __init__(
        self,
        models: Sequence[Model],
        device: str = "auto",
        precision: str = "fp32",
        flip: bool = False,
        decoding: str | None = None,
    ) -> None:
        if not models:
            raise UserError("Give at least one model.")
        require_choice("precision", precision, ["fp32", "bf16", "auto"])
        self.models, self.flip, self.scale = list(models), flip, models[0].card.scale
        if others := [model.card.scale for model in models if model.card.scale != self.scale]:
            raise UserError(f"An ensemble needs one scale, but its models have {self.scale} and {others[0]}.")
        costs = [model.card.decoding_cost(decoding) for model in models]
        if len({None if cost is None else cost.numpy().tobytes() for cost in costs}) > 1:
            raise UserError("These models decode with different costs. Add decoding=head to combine them.")
        self.cost = costs[0]
        self.device = _choose_device(device)
        self._bf16 = precision == "bf16" or (precision == "auto" and has_fast_bf16(self.device.type))
        self.batch_size = inference_batch_size(self.device, max(model.card.preprocessing.size for model in models))
        for model in models:
            model.network.eval().to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def predict(
        self,
        images: ImageSource | Iterable[ImageSource],
        level: float = DEFAULT_LEVEL,
        probabilities: bool = False,
        faces: bool | FaceFramer = False,
    ) -> "pd.DataFrame":
        """One row per image, in order, or with `faces` one per face. An unreadable image's row has an `error`."""
        import pandas as pd

        if problem := self.interval_problem(level):
            warnings.warn(problem, stacklevel=2)
        rows = list(self.stream(images, level, probabilities, faces))
        return pd.DataFrame(rows, columns=self.columns(probabilities, bool(faces)))

    def columns(self, probabilities: bool = False, faces: bool = False) -> list[str]:
        names = ["path", "prediction", "lower", "upper", "error"]
        if faces:
            names += ["face", "left", "top", "right", "bottom"]
        if probabilities:
            names += [f"p_{rank}" for rank in self.scale.ranks] + [f"p_above_{rank}" for rank in self.scale.ranks[:-1]]
        return names

    def stream(
        self,
        images: ImageSource | Iterable[ImageSource],
        level: float = DEFAULT_LEVEL,
        probabilities: bool = False,
        faces: bool | FaceFramer = False,
    ) -> Iterator[list[Any]]:
        """The rows of `predict`, as they are ready. Memory does not grow with the number of images."""
        framer = self.framer() if faces is True else faces or None
        width = len(self.columns(probabilities, bool(framer)))
        preprocessings = [model.card.preprocessing for model in self.models]
        for batch in chunks(load_inputs(images, preprocessings, framer), self.batch_size):
            answers = iter(self._answer([item for item in batch if not item.error], level, probabilities))
            for item in batch:
                if item.error:
                    yield [item.name, None, None, None, item.error] + [None] * (width - 5)
                else:
                    labels, shares = next(answers)
                    yield [item.name, *labels, "", *item.face, *shares]

    def framer(self, like: str | None = None, landmarks: str | None = None) -> FaceFramer:
        """Finds faces in whole photos and frames them as in training, or as in the images under `like`."""
        return create_framer([model.card.framing for model in self.models], like, landmarks)

    @torch.inference_mode()
    def infer(self, crops: Sequence[Tensor]) -> Outputs:
        """From each model's own uint8 batch to outputs on the CPU."""
        members = []
        for model, pixels in zip(self.models, crops, strict=True):
            pixels = pixels.to(self.device)
            with (
                torch.autocast(self.device.type, torch.bfloat16) if self._bf16 else nullcontext(),
                true_fp32(),
            ):
                logits = model.network(pixels)
                if self.flip:
                    logits = (logits + model.network(pixels.flip(2))) / 2
            if not logits.isfinite().all():
                raise UserError("The model's outputs are not finite. Its weights are damaged; train it again.")
            members.append(read_logits(model.network.head, logits.cpu(), self.cost))
        return combine(members, self.cost)

    @cached_property
    def validation(self) -> tuple[Outputs, Tensor] | None:
        """Outputs and true ranks on the validation images, if all the models were validated on the same ones."""
        stored = [model.card.validation for model in self.models if model.card.validation]
        if len(stored) < len(self.models):
            return None
        # Models with other image sizes have other digests, but equal splits still give equal fingerprints.
        splits = {
            (model.card.fingerprints["list of images"], model.card.fingerprints["split"]) for model in self.models
        }
        if len(splits) > 1 or not all(torch.equal(part["ranks"], stored[0]["ranks"]) for part in stored):
            return None
        heads = [model.network.head for model in self.models]
        members = [read_logits(head, part["logits"], self.cost) for head, part in zip(heads, stored, strict=True)]
        return combine(members, self.cost), stored[0]["ranks"]

    def interval_problem(self, level: float) -> str | None:
        """Why there is no interval at this level, if there is none."""
        needed = images_needed(level)
        if self.validation is None:
            reason = "the models share no validation split" if len(self.models) > 1 else "the model was not validated"
            return f"No intervals: {reason}."
        if len(self._scores) < needed:
            return (
                f"No {100 * level:g}% intervals: they need {needed} validation images; there are {len(self._scores)}."
            )
        return None

    def threshold(self, level: float) -> float | None:
        return conformal_threshold(self._scores, level)

    def interval(self, outputs: Outputs, level: float) -> tuple[np.ndarray, np.ndarray] | None:
        threshold = self.threshold(level)
        if threshold is None:
            return None
        lower, upper = interval(outputs.distribution, outputs.predicted, threshold)
        return lower.numpy(), upper.numpy()

    @cached_property
    def _scores(self) -> Tensor:
        if self.validation is None:
            return torch.zeros(0)
        outputs, true = self.validation
        return calibration_scores(outputs.distribution, outputs.predicted, true)

    def _answer(self, items: list[Loaded], level: float, probabilities: bool) -> list[tuple[Any, list[float]]]:
        if not items:
            return []
        outputs = self.infer(
            [torch.from_numpy(np.stack(crops)) for crops in zip(*(item.crops for item in items), strict=True)]
        )
        bounds = self.interval(outputs, level)
        columns: list[Sequence[Any]] = [self.scale.labels(outputs.predicted.numpy())]
        columns += [self.scale.labels(bound) for bound in bounds] if bounds else [[None] * len(items)] * 2
        shares: list[list[float]] = [[]] * len(items)
        if probabilities:
            both = torch.cat([outputs.distribution, exceedance_of(outputs.distribution)], dim=1)
            shares = both.double().round(decimals=7).tolist()
        return list(zip(zip(*columns, strict=True), shares, strict=True))


def load(
    model: ModelPath | Sequence[ModelPath],
    device: str = "auto",
    precision: str = "fp32",
    flip: bool = False,
    decoding: str | None = None,
) -> Predictor:
    """Open a run directory or a checkpoint, or a list of them as an ensemble. Needs no network and no data."""
    paths = [model] if isinstance(model, str | os.PathLike) else model
    return Predictor([load_model(Path(path).expanduser()) for path in paths], device, precision, flip, decoding)


def inference_batch_size(device: torch.device, image_size: int) -> int:
    pixels_per_batch = (32 if device.type == "cpu" else 256) * 120**2
    return min(256, max(1, pixels_per_batch // image_size**2))


def _choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"device={name} is not available here. Use device=auto or device=cpu.") from error
