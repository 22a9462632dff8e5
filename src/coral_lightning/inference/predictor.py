"""Labelling images with one model or an ensemble. Imports no torch."""

import warnings
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from coral_lightning.data.images.decoding import ImageSource
from coral_lightning.errors import UserError, require_choice
from coral_lightning.faces.framing import FaceFramer, create_framer
from coral_lightning.inference.backend import Backend
from coral_lightning.inference.inputs import Inputs, Loaded, inputs_of, load_inputs, stacked_crops
from coral_lightning.inference.rows import Answers, Layout
from coral_lightning.model.calibration.intervals import DEFAULT_LEVEL, subjects_needed, with_intervals
from coral_lightning.ordinal.predictions import FACE_COLUMNS, Predictions, Row, first_places, with_decisions
from coral_lightning.settings import DatasetSettings
from coral_lightning.system.parallel import chunks, whole_chunks

if TYPE_CHECKING:
    import pandas as pd

Cutoffs = list[np.ndarray | None]
Images = ImageSource | Iterable[ImageSource]


class Predictor:
    """A model that is ready to label images. `load` makes one, and so does `Run.predictor`.

    Attributes:
        scale: The ordered labels. `scale.ranks` lists the only labels that the model can give.
        scales: The scale of each target, by its name, for a model that was trained with `dataset.targets`.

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
        self.scale, self.scales = self.description.specs[0].scale, self.description.specs[0].scales
        self.preprocessings = [steps.with_white_level(white_level) for steps in self.description.preprocessings]

    def predict(
        self,
        images: Images,
        level: float = DEFAULT_LEVEL,
        probabilities: bool = False,
        faces: bool | FaceFramer = False,
        cases: Iterable[object] | None = None,
    ) -> "pd.DataFrame":
        """Label images, and return a table.

        Args:
            images: The path of an image, a folder or a table, or a glob. Or one image or any iterable of images, each
                as a path, the bytes of a file, a PIL image, or a uint8 RGB array of (height, width, 3).
            level: The share of images whose true label should lie between `lower` and `upper`.
            probabilities: Whether to add the columns `p_RANK` and `p_above_RANK`.
            faces: Whether to find and frame the faces in whole photos. Each face then gets its own row.
            cases: The name of each image's case, for a model that grades cases. Each case then gets one row.

        Returns:
            A DataFrame with a row for each image, in order. Its columns are `path`, `prediction`, `lower`, `upper`,
            `error`, `unfamiliar` and `expected_error`. If an image cannot be read, `error` says why.
            The other columns of a table follow.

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

        inputs = self.inputs(images, cases=cases)
        for problem in self.problems(level, inputs):
            warnings.warn(problem, stacklevel=2)
        layout = Layout(self.description, inputs, probabilities, bool(faces))
        rows, columns = (
            [row for batch in self.batches(inputs, level, faces) for row in layout.rows(batch)],
            layout.columns,
        )
        table = pd.DataFrame([row[1:] for row in rows], columns=columns[1:])
        table.insert(0, "path", pd.Series([row[0] for row in rows], dtype=object))  # any file name fits in an object
        return table

    def stream(
        self,
        images: Images,
        level: float = DEFAULT_LEVEL,
        probabilities: bool = False,
        faces: bool | FaceFramer = False,
        cases: Iterable[object] | None = None,
    ) -> Iterator[Row]:
        """Label images as they come. Memory does not grow with their number, and pandas is not needed.

        A source with no length, such as a generator, may be a live camera. Each of its images is therefore answered
        before the next one is asked for. A list or a folder is labelled in batches, which is quicker.

        Args:
            images: As for `predict`.
            level: As for `predict`.
            probabilities: As for `predict`.
            faces: As for `predict`.
            cases: As for `predict`.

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
        inputs, is_live = (
            self.inputs(images, cases=cases),
            isinstance(images, Iterable) and not isinstance(images, Sized),
        )
        layout = Layout(self.description, inputs, probabilities, bool(faces))
        for batch in self.batches(inputs, level, faces, one_by_one=is_live):
            yield from layout.rows(batch)

    def columns(self, probabilities: bool = False, faces: bool = False) -> list[str]:
        """The names of the columns that `predict` and `stream` give with these options, apart from a table's own."""
        return Layout(self.description, Inputs(()), probabilities, faces).columns

    def inputs(
        self, images: Images, keys: DatasetSettings | None = None, cases: Iterable[object] | None = None
    ) -> Inputs:
        """List the images that `predict` would label. `keys` say how to read a table."""
        inputs = inputs_of(images, self.description.provenances[0].dataset, keys, cases)
        self.require_fit_for_cases(inputs.cases is not None)
        return inputs

    def require_fit_for_cases(self, has_cases: bool) -> None:
        if has_cases and not self.description.specs[0].combine:
            raise UserError(
                "This model was trained and calibrated on single images, so it cannot grade cases. "
                "Train with dataset.case_column, or leave the cases out here."
            )

    def batches(
        self, inputs: Inputs, level: float, faces: bool | FaceFramer, one_by_one: bool = False
    ) -> Iterator[Answers]:
        """Load and label the inputs, a batch at a time."""
        framer, cutoffs, cases = self.framer() if faces is True else faces or None, self.cutoffs(level), inputs.cases
        if framer and cases:
            raise UserError("faces=true gives a row for each face, so it cannot be used with cases.")
        loaded = load_inputs(inputs.sources, self.preprocessings, framer, one_by_one)
        size = 1 if one_by_one else self.backend.batch_size
        for batch in whole_chunks(loaded, size, lambda item: cases[item.position]) if cases else chunks(loaded, size):
            yield self.answer(batch, cutoffs, cases and [cases[item.position] for item in batch])

    def answer(self, batch: list[Loaded], cutoffs: Cutoffs, cases: Sequence[object] | None = None) -> Answers:
        """Label loaded images. One whose case is None stands alone.

        A case with an unreadable image gets no grade, since that image might have set it.
        """
        names = [
            f"alone {place}" if case is None else f"case {case}"
            for place, case in enumerate(cases or [None] * len(batch))
        ]
        firsts = first_places(np.array(names)).tolist()
        errors = {
            first: f"{item.name}: {item.error}" if firsts.count(first) > 1 else item.error
            for first, item in zip(firsts, batch, strict=True)
            if item.error
        }
        rows = [batch[first]._replace(error=errors.get(first, "")) for first in dict.fromkeys(firsts)]
        usable = [place for place, first in enumerate(firsts) if first not in errors]
        if not (images := [batch[place] for place in usable]):
            return Answers(rows, [], [])
        paths = np.array([item.name for item in images], object)
        found = self.infer(stacked_crops(images), cutoffs, paths, np.array(firsts)[usable])
        boxes = dict(zip(FACE_COLUMNS, np.array([item.face for item in images]).T, strict=False))
        return Answers(rows, images, [replace(part, attributes=boxes) for part in found])

    def framer(self, like: str | None = None, landmarks: str | None = None) -> FaceFramer:
        """Finds faces in whole photos. It frames them as in training, or as in the images in the folder `like`."""
        return create_framer([spec.framing for spec in self.description.specs], like, landmarks)

    def infer(
        self, crops: Sequence[np.ndarray], cutoffs: Cutoffs, paths: np.ndarray, cases: np.ndarray
    ) -> list[Predictions]:
        """Run the model on one uint8 batch for each of `preprocessings`. Each target gets a row for each case."""
        description, cases, results = self.description, first_places(cases), []
        batches = dict(zip(description.preprocessings, map(np.ascontiguousarray, crops), strict=True))
        firsts, sizes = np.unique(cases, return_counts=True)
        for target, outputs, own in zip(description.targets, self.backend.run(batches, cases), cutoffs, strict=True):
            found = replace(
                Predictions.of(target.name, target.scale, outputs, description.flags_unfamiliar), paths=paths
            )
            if description.specs[0].combine:
                found = replace(found[firsts], images=sizes)
            if "deciding" in outputs:
                deciding = np.flatnonzero(outputs["deciding"])
                found = replace(found, deciding=paths[deciding[np.unique(cases[deciding], return_index=True)[1]]])
            results.append(with_decisions(with_intervals(found, own), target.operating_point))
        return results

    def cutoffs(self, level: float) -> Cutoffs:
        """For each target, the cutoffs of its intervals at this level, or None if it cannot have intervals."""
        subjects_needed(level)  # refuses a level outside 0 to 1, even for a model with no intervals
        pairs = zip(self.description.intervals, self.description.targets, strict=True)
        return [known.cutoffs(len(target.scale), level, self.intervals) if known else None for known, target in pairs]

    def problems(self, level: float, inputs: Inputs | None = None) -> list[str]:
        """Sentences on what this model cannot tell, in general or about these inputs."""
        description, trained = self.description, self.description.provenances[0].dataset
        reason = (
            "the model was not validated" if len(description.specs) == 1 else "the models share no validation split"
        )
        found = [known.problem(level) if known else f"No intervals: {reason}." for known in description.intervals]
        named = zip(self.scales, found, strict=True)
        problems = [f"For {name}: " * (len(set(found)) > 1) + problem for name, problem in named if problem]
        if not description.flags_unfamiliar:
            problems.append("This model was stored without the check for unfamiliar images, so `unfamiliar` is empty.")
        if inputs and description.specs[0].combine and inputs.cases is None:
            problems.append(
                "This model grades cases, but none are named, so each image is graded as a case of its own."
            )
        if inputs and trained.get("box_columns") and not inputs.columns:
            problems.append(
                "This model was trained on boxes. Give it cut-out images, or a table with dataset.box_columns."
            )
        return list(dict.fromkeys(problems))
