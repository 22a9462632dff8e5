"""Labelling images with one model or an ensemble. Imports no torch unless a checkpoint is loaded."""

import os
import warnings
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from coral_lightning.data.images.decoding import ImageSource
from coral_lightning.errors import UserError, require_choice, require_extra
from coral_lightning.faces.framing import FaceFramer, create_framer
from coral_lightning.inference.backend import Backend
from coral_lightning.inference.inputs import Loaded, load_inputs, stacked_crops
from coral_lightning.model.calibration.intervals import DEFAULT_LEVEL, subjects_needed, with_intervals
from coral_lightning.ordinal.predictions import FACE_COLUMNS, Predictions, Row, probability_columns
from coral_lightning.plugins import import_plugins
from coral_lightning.system.parallel import chunks

if TYPE_CHECKING:
    import pandas as pd

ModelPath = str | os.PathLike[str]
Images = ImageSource | Iterable[ImageSource]


class Predictor:
    """A model that is ready to label images. `load` makes one, and so does `Run.predictor`.

    Attributes:
        scale: The ordered labels. `scale.ranks` lists the only labels that the model can give.

    Example:
        >>> from coral_lightning import fit
        >>> run = fit("experiment=smoke")  # doctest: +ELLIPSIS
        <BLANKLINE>
        Test, 60 images ...
        >>> run.predictor.scale.ranks
        (1, 2, 3, 4, 5, 6, 7, 8, 9, 10)
    """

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
        """Label images, and return a table.

        Args:
            images: The path of an image, a folder or a table, or a glob. Or one image or any iterable of images, each
                as a path, the bytes of a file, a PIL image, or a uint8 RGB array of (height, width, 3).
            level: The share of images whose true label should lie between `lower` and `upper`.
            probabilities: Whether to add the columns `p_RANK` and `p_above_RANK`.
            faces: Whether to find and frame the faces in whole photos. Each face then gets its own row.

        Returns:
            A DataFrame with a row for each image, in order. Its columns are `path`, `prediction`, `lower`, `upper`,
            `error`, `unfamiliar` and `expected_error`. If an image cannot be read, `error` says why.

        Example:
            >>> import numpy as np
            >>> from coral_lightning import fit
            >>> run = fit("experiment=smoke")  # doctest: +ELLIPSIS
            <BLANKLINE>
            Test, 60 images ...
            >>> table = run.predictor.predict([np.zeros((64, 64, 3), np.uint8), "missing.png"])
            >>> table["unfamiliar"].tolist(), table["error"].tolist()
            ([True, None], ['', 'missing'])
        """
        import pandas as pd

        for problem in self.problems(level):
            warnings.warn(problem, stacklevel=2)
        columns = self.columns(probabilities, bool(faces))
        rows = [row for batch in self.batches(images, level, faces) for row in rows_of(*batch, columns)]
        table = pd.DataFrame([row[1:] for row in rows], columns=columns[1:])
        table.insert(0, "path", pd.Series([row[0] for row in rows], dtype=object))  # any file name fits in an object
        return table

    def stream(
        self,
        images: Images,
        level: float = DEFAULT_LEVEL,
        probabilities: bool = False,
        faces: bool | FaceFramer = False,
    ) -> Iterator[Row]:
        """Label images as they come. Memory does not grow with their number, and pandas is not needed.

        A source with no length, such as a generator, may be a live camera. Each of its images is therefore answered
        before the next one is asked for. A list or a folder is labelled in batches, which is quicker.

        Args:
            images: As for `predict`.
            level: As for `predict`.
            probabilities: As for `predict`.
            faces: As for `predict`.

        Yields:
            The rows of `predict`. Read a value as `row.prediction`, `row["p_above_2"]` or `row[1]`.

        Example:
            >>> import numpy as np
            >>> from coral_lightning import fit
            >>> run = fit("experiment=smoke")  # doctest: +ELLIPSIS
            <BLANKLINE>
            Test, 60 images ...
            >>> camera = (np.zeros((64, 64, 3), np.uint8) for _ in range(2))
            >>> for row in run.predictor.stream(camera):
            ...     print(row.path, row.unfamiliar)
            <image 0> True
            <image 1> True
        """
        columns, is_live = (
            self.columns(probabilities, bool(faces)),
            isinstance(images, Iterable) and not isinstance(images, Sized),
        )
        for batch in self.batches(images, level, faces, one_by_one=is_live):
            yield from rows_of(*batch, columns)

    def columns(self, probabilities: bool = False, faces: bool = False) -> list[str]:
        """The names of the columns that `predict` and `stream` give with these options."""
        added = [*(FACE_COLUMNS if faces else ()), *(probability_columns(self.scale) if probabilities else ())]
        return ["path", "prediction", "lower", "upper", "error", *added, "unfamiliar", "expected_error"]

    def batches(
        self, images: Images, level: float, faces: bool | FaceFramer, one_by_one: bool = False
    ) -> Iterator[tuple[list[Loaded], Predictions | None]]:
        """Each batch of loaded images, with the predictions for those that could be read."""
        framer, cutoffs = self.framer() if faces is True else faces or None, self.cutoffs(level)
        loaded = load_inputs(images, self.preprocessings, framer, one_by_one)
        for batch in chunks(loaded, 1 if one_by_one else self.backend.batch_size):
            if not (usable := [item for item in batch if not item.error]):
                yield batch, None
                continue
            found = self.infer(stacked_crops(usable), cutoffs)
            boxes = dict(zip(FACE_COLUMNS, np.array([item.face for item in usable]).T, strict=False))
            yield batch, replace(found, paths=np.array([item.name for item in usable], object), attributes=boxes)

    def framer(self, like: str | None = None, landmarks: str | None = None) -> FaceFramer:
        """Finds faces in whole photos. It frames them as in training, or as in the images in the folder `like`."""
        return create_framer([spec.framing for spec in self.description.specs], like, landmarks)

    def infer(self, crops: Sequence[np.ndarray], cutoffs: np.ndarray | None) -> Predictions:
        """Run the model on one uint8 batch for each of `preprocessings`."""
        batches = dict(zip(self.description.preprocessings, map(np.ascontiguousarray, crops), strict=True))
        found = Predictions.of(self.scale, self.backend.run(batches), self.description.flags_unfamiliar)
        return with_intervals(found, cutoffs)

    def cutoffs(self, level: float) -> np.ndarray | None:
        """The cutoffs of the intervals at this level, or None if the model cannot give intervals."""
        subjects_needed(level)  # refuses a level outside 0 to 1, even for a model with no intervals
        known = self.description.intervals
        return known.cutoffs(len(self.scale), level, self.intervals) if known else None

    def problems(self, level: float) -> list[str]:
        """Sentences on what this model cannot tell."""
        description, problems = self.description, []
        if description.intervals is None:
            reason = (
                "the model was not validated" if len(description.specs) == 1 else "the models share no validation split"
            )
            problems.append(f"No intervals: {reason}.")
        elif problem := description.intervals.problem(level):
            problems.append(problem)
        if not description.flags_unfamiliar:
            problems.append("This model was stored without the check for unfamiliar images, so `unfamiliar` is empty.")
        return problems


def rows_of(batch: list[Loaded], predictions: Predictions | None, columns: Sequence[str]) -> Iterator[Row]:
    """The rows of one of `Predictor.batches`. An image that could not be read has only its path and its error."""
    rows = predictions.rows(columns) if predictions else iter(())
    for item in batch:
        yield Row(dict.fromkeys(columns) | {"path": item.name, "error": item.error}) if item.error else next(rows)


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
    """Open a trained model for prediction.

    Args:
        model: A run directory, a checkpoint or an ONNX file. A list of run directories or checkpoints is an ensemble.
        device: "auto", "cpu", or a GPU such as "cuda:1".
        precision: "fp32", "bf16", or "auto" for bf16 where the hardware has it.
        flip: Whether to average with the mirrored image. Use it only if a mirror does not change the label.
        decoding: "head" for the head's own rule, or "least_cost". The default is as in training.
        intervals: "overall", or "per_rank" to cover rare ranks as often as common ones.
        white_level: The value that counts as white in images of more than 8 bits. The default is the model's.
        plugins: Modules to import first, if the model uses your own head or backbone.

    Returns:
        A `Predictor`, whose methods `predict` and `stream` label images.

    Raises:
        UserError: If the model cannot be opened. The message says what to do.

    Example:
        >>> import numpy as np
        >>> from coral_lightning import fit, load
        >>> run = fit("experiment=smoke")  # doctest: +ELLIPSIS
        <BLANKLINE>
        Test, 60 images ...
        >>> predictor = load(run.path, device="cpu")
        >>> list(predictor.predict(np.zeros((64, 64, 3), np.uint8)))
        ['path', 'prediction', 'lower', 'upper', 'error', 'unfamiliar', 'expected_error']
    """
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
