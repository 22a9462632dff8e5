"""Labelling images with one model or an ensemble. Imports no torch unless a checkpoint is loaded."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from coral_lightning.data.images.decoding import ImageSource
from coral_lightning.errors import UserError, require_choice, require_extra
from coral_lightning.faces.framing import FaceFramer, create_framer
from coral_lightning.inference.backend import Backend
from coral_lightning.inference.inputs import Loaded, load_inputs
from coral_lightning.model.calibration.intervals import DEFAULT_LEVEL, images_needed
from coral_lightning.ordinal.outputs import Outputs, exceedance
from coral_lightning.plugins import import_plugins
from coral_lightning.system.parallel import chunks

if TYPE_CHECKING:
    import pandas as pd

ModelPath = str | os.PathLike[str]
Images = ImageSource | Iterable[ImageSource]


class Predictor:
    """Made by `load`. `scale.ranks` are the only labels that it can give."""

    def __init__(self, backend: Backend, intervals: str = "overall", white_level: float | None = None) -> None:
        require_choice("intervals", intervals, ["overall", "per_rank"])
        self.backend, self.description, self.intervals = backend, backend.description, intervals
        self.scale = self.description.specs[0].scale
        self.preprocessings = [steps.with_white_level(white_level) for steps in self.description.preprocessings]

    def predict(
        self,
        images: Images,
        level: float = DEFAULT_LEVEL,
        probabilities: bool = False,
        faces: bool | FaceFramer = False,
    ) -> "pd.DataFrame":
        """One row per image, in order, or with `faces` one per face. An unreadable image's row has an `error`."""
        import pandas as pd

        for problem in self.problems(level):
            warnings.warn(problem, stacklevel=2)
        rows = list(self.stream(images, level, probabilities, faces))
        columns = self.columns(probabilities, bool(faces))
        table = pd.DataFrame([row[1:] for row in rows], columns=columns[1:])
        table.insert(0, "path", pd.Series([row[0] for row in rows], dtype=object))  # any file name fits in an object
        return table

    def columns(self, probabilities: bool = False, faces: bool = False) -> list[str]:
        names = ["path", "prediction", "lower", "upper", "error"]
        if faces:
            names += ["face", "left", "top", "right", "bottom"]
        if probabilities:
            names += [f"p_{rank}" for rank in self.scale.ranks] + [f"p_above_{rank}" for rank in self.scale.ranks[:-1]]
        return [*names, "unfamiliar", "expected_error"]

    def stream(
        self,
        images: Images,
        level: float = DEFAULT_LEVEL,
        probabilities: bool = False,
        faces: bool | FaceFramer = False,
        on_batch: Callable[[list[Loaded]], None] | None = None,
    ) -> Iterator[list[Any]]:
        """The rows of `predict`, as they are ready. Memory does not grow with the number of images."""
        framer = self.framer() if faces is True else faces or None
        width, thresholds = len(self.columns(probabilities, bool(framer))), self.thresholds(level)
        for batch in chunks(load_inputs(images, self.preprocessings, framer), self.backend.batch_size):
            usable = [item for item in batch if not item.error]
            rows = self._rows(usable, thresholds, probabilities)
            if on_batch and usable:
                on_batch(usable)
            for item in batch:
                yield [item.name, None, None, None, item.error] + [None] * (width - 5) if item.error else next(rows)

    def framer(self, like: str | None = None, landmarks: str | None = None) -> FaceFramer:
        """Finds faces in whole photos and frames them as in training, or as in the images under `like`."""
        return create_framer([spec.framing for spec in self.description.specs], like, landmarks)

    def infer(self, crops: Sequence[np.ndarray], thresholds: np.ndarray | None) -> Outputs:
        """From one uint8 batch for each of `preprocessings`."""
        batches = dict(zip(self.description.preprocessings, map(np.ascontiguousarray, crops), strict=True))
        return self.backend.run(batches, np.zeros(len(self.scale), np.float32) if thresholds is None else thresholds)

    def thresholds(self, level: float) -> np.ndarray | None:
        images_needed(level)  # refuses a level that is none, even for a model with no intervals
        calibration = self.description.calibration
        return calibration.thresholds(len(self.scale), level, self.intervals) if calibration else None

    def interval_problem(self, level: float) -> str | None:
        """Why there is no interval at this level, if there is none."""
        needed, calibration = images_needed(level), self.description.calibration
        if calibration is None:
            is_single = len(self.description.specs) == 1
            reason = "the model was not validated" if is_single else "the models share no validation split"
            return f"No intervals: {reason}."
        if (count := len(calibration.scores)) < needed:
            return f"No {100 * level:g}% intervals: they need {needed} validation images; there are {count}."
        return None

    def problems(self, level: float) -> list[str]:
        """What this model cannot tell."""
        no_flag = "This model was stored without the check for unfamiliar images, so `unfamiliar` is empty."
        return [*filter(None, [self.interval_problem(level)]), *[no_flag] * (not self.description.flags_unfamiliar)]

    def _rows(self, items: list[Loaded], thresholds: np.ndarray | None, probabilities: bool) -> Iterator[list[Any]]:
        outputs = self.infer(
            [np.stack(crops) for crops in zip(*(item.crops for item in items), strict=True)], thresholds
        )
        unknown = [None] * len(items)
        lower, upper = (unknown, unknown) if thresholds is None else map(self.scale.labels, outputs.bounds.T)
        shares = np.zeros((len(items), 0))
        if probabilities:
            shares = np.hstack([outputs.probabilities.astype(float).round(7), exceedance(outputs.probabilities)])
        flags = outputs.unfamiliar.tolist() if self.description.flags_unfamiliar else unknown
        expected = outputs.expected_error.astype(float).round(6).tolist()
        columns = self.scale.labels(outputs.rank), lower, upper, shares.tolist(), flags, expected
        for item, rank, low, high, chances, flag, error in zip(items, *columns, strict=True):
            yield [item.name, rank, low, high, "", *item.face, *chances, flag, error]


def load(
    model: ModelPath | Sequence[ModelPath],
    device: str = "auto",
    precision: str = "fp32",
    flip: bool = False,
    decoding: str | None = None,
    intervals: str = "overall",
    white_level: float | None = None,
    plugins: Iterable[str] = (),
) -> Predictor:
    """Open a run directory, a checkpoint or an ONNX file; or a list of the first two, as an ensemble."""
    paths = [Path(path).expanduser() for path in ([model] if isinstance(model, str | os.PathLike) else model)]
    if not paths:
        raise UserError("Give at least one model.")
    import_plugins(plugins)
    is_onnx = any(path.suffix.lower() == ".onnx" for path in paths)
    backend = (_open_onnx if is_onnx else _open_checkpoints)(paths, device, precision, flip, decoding)
    return Predictor(backend, intervals, white_level)


def _open_checkpoints(paths: list[Path], device: str, precision: str, flip: bool, decoding: str | None) -> Backend:
    from coral_lightning.inference.torch_backend import TorchBackend
    from coral_lightning.runs.checkpoint import load_model

    models = list(map(load_model, paths))
    if decoding:
        models = [replace(model, spec=replace(model.spec, decoding=decoding)) for model in models]
    return TorchBackend(models, device, precision, flip)


def _open_onnx(paths: list[Path], device: str, precision: str, flip: bool, decoding: str | None) -> Backend:
    if len(paths) > 1:
        raise UserError("An ONNX file cannot join an ensemble. Export the ensemble instead: export 'model=[a,b]'.")
    require_extra("export", "onnxruntime")
    from coral_lightning.inference.onnx_backend import OnnxBackend

    require_choice("device", device, ["auto", "cpu"])
    backend = OnnxBackend(paths[0])
    if precision == "bf16" or flip > backend.flip or decoding not in (None, backend.description.specs[0].decoding):
        raise UserError("In an ONNX file, precision, flip and decoding are fixed. Give them to export instead.")
    return backend
