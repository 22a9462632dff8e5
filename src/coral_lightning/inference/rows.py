"""The rows that `predict`, `stream` and `serve` give."""

from collections.abc import Iterator
from typing import NamedTuple

from coral_lightning.inference.backend import Description
from coral_lightning.inference.inputs import Inputs, Loaded
from coral_lightning.ordinal.predictions import (
    FACE_COLUMNS,
    Predictions,
    Row,
    cells_of,
    column_name,
    probability_columns,
)


class Answers(NamedTuple):
    """What a model says about one batch."""

    rows: list[Loaded]  # an image, a face, or the first image of a case; one with an error has no prediction
    images: list[Loaded]  # all that the model has seen
    predictions: list[Predictions]  # for each target


class Layout:
    """The columns for a model and its inputs. A table's own columns come last, and are renamed if a name is taken."""

    def __init__(self, description: Description, inputs: Inputs, probabilities: bool, faces: bool) -> None:
        targets, combine = description.targets, description.specs[0].combine

        def named(*columns: str) -> list[str]:
            return [column_name(target.name, column) for target in targets for column in columns]

        shares = [
            column_name(target.name, column) for target in targets for column in probability_columns(target.scale)
        ]
        self._own = [
            *["path", *named("prediction", "lower", "upper"), "error"],
            *[*FACE_COLUMNS * faces, *shares * probabilities, "unfamiliar", *named("expected_error")],
            *(column_name(target.name, "decision") for target in targets if target.operating_point),
            *["images"] * bool(combine),
            *named("deciding_image") * (combine == "max"),
        ]
        self.columns, self._with_probabilities, self._kept = list(self._own), probabilities, {}
        for name, cells in inputs.columns.items():
            while name in self.columns:
                name = f"input_{name}"
            if inputs.cases:  # a column that varies within a case does not describe it
                differing = {
                    case
                    for place, case in enumerate(inputs.cases[1:])
                    if case == inputs.cases[place] and cells[place] != cells[place + 1]
                }
                cells = ["" if case in differing else cell for case, cell in zip(inputs.cases, cells, strict=True)]
            self.columns.append(name)
            self._kept[name] = cells

    def rows(self, answers: Answers) -> Iterator[Row]:
        """An image that could not be read has only its path, its error and the table's columns."""
        cells, answered = cells_of(answers.predictions, self._with_probabilities), 0
        for item in answers.rows:
            own = {name: None if item.error or name not in cells else cells[name][answered] for name in self._own}
            answered += not item.error
            kept = {name: column[item.position] for name, column in self._kept.items()}
            yield Row(own | {"path": item.name, "error": item.error} | kept)
