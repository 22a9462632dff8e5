"""What a model says about images. Prediction, metrics, comparisons and reports all use this one type.

It imports neither torch nor pandas, so that a server can do without them.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from coral_lightning.ordinal.operating_point import DECISIONS, OperatingPoint
from coral_lightning.ordinal.scale import Scale

if TYPE_CHECKING:
    import pandas as pd

# What the decoder computes, under the names that an ONNX file gives them.
OUTPUTS = ("rank", "probabilities", "unfamiliar", "expected_error", "inconsistencies", "distance")
FACE_COLUMNS = ("face", "left", "top", "right", "bottom")


class Row(list):
    """One image's prediction. Read a value by its name, as `row.prediction` or `row["p_above_2"]`, or by position.

    Example:
        >>> row = Row({"path": "a.png", "prediction": 2})
        >>> row.prediction, row["path"], row[1], dict(row)
        (2, 'a.png', 2, {'path': 'a.png', 'prediction': 2})
    """

    def __init__(self, cells: dict[str, Any]) -> None:
        super().__init__(cells.values())
        vars(self).update(cells)

    def __getitem__(self, key: Any) -> Any:
        return vars(self)[key] if isinstance(key, str) else super().__getitem__(key)

    def __repr__(self) -> str:
        return f"Row({vars(self)})"

    def keys(self) -> list[str]:
        """The names of the columns."""
        return list(vars(self))


@dataclass(frozen=True)
class Predictions:
    """One target, with a row for each image or case. Ranks are indices on `scale`. None marks what is not given."""

    scale: Scale
    paths: np.ndarray
    values: np.ndarray  # the labels in the scale's units, or NaN; with `dataset.step` they lie between the ranks
    predicted: np.ndarray
    groups: np.ndarray  # the subject, or "" for an image that stands alone
    bounds: np.ndarray | None = None  # the lowest and the highest rank of the interval
    probabilities: np.ndarray | None = None
    unfamiliar: np.ndarray | None = None
    expected_error: np.ndarray | None = None
    inconsistencies: np.ndarray | None = None
    distance: np.ndarray | None = None  # from the training images; it is what makes an image unfamiliar
    decisions: np.ndarray | None = None  # indices into `DECISIONS`
    images: np.ndarray | None = None  # how many a case has; its path is that of the first
    deciding: np.ndarray | None = None  # the path of the image that set a case's grade
    target: str = ""
    attributes: dict[str, np.ndarray] = field(default_factory=dict)

    @staticmethod
    def of(target: str, scale: Scale, outputs: Mapping[str, np.ndarray], has_flags: bool) -> "Predictions":
        """From the arrays that `OUTPUTS` names, for images that have no names or labels yet."""
        known: dict[str, Any] = {name: outputs.get(name) for name in OUTPUTS}
        rank = known.pop("rank")
        blank, unknown = np.full(len(rank), "", dtype=object), np.full(len(rank), np.nan)
        known |= {} if has_flags else {"unfamiliar": None, "distance": None}
        return Predictions(scale, blank, unknown, rank, blank, **known, target=target)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, rows: np.ndarray) -> "Predictions":
        arrays = {name: array[rows] for name in _ARRAYS if (array := getattr(self, name)) is not None}
        return replace(self, **arrays, attributes={name: array[rows] for name, array in self.attributes.items()})

    @property
    def true(self) -> np.ndarray:
        return self.scale.indices(self.values)

    @property
    def errors(self) -> np.ndarray:
        return self.scale.values[self.predicted] - self.values

    def decoded_by(self, cost: np.ndarray) -> "Predictions":
        """A copy that predicts the rank of least expected cost, whatever the head's own rule is."""
        return self if self.probabilities is None else replace(self, predicted=(self.probabilities @ cost).argmin(1))

    @staticmethod
    def join(parts: Sequence["Predictions"]) -> "Predictions":
        """All the rows, in the order of their paths. An array that some part lacks is dropped."""
        columns = {name: [getattr(part, name) for part in parts] for name in _ARRAYS}
        arrays = {name: np.concatenate(found) for name, found in columns.items() if all(a is not None for a in found)}
        shared = [name for name in parts[0].attributes if all(name in part.attributes for part in parts)]
        attributes = {name: np.concatenate([part.attributes[name] for part in parts]) for name in shared}
        joined = Predictions(parts[0].scale, **arrays, target=parts[0].target, attributes=attributes)
        return joined[np.argsort(joined.paths, kind="stable")]

    def on_scale(self, wider: Scale) -> "Predictions":
        """The same predictions on a scale that has more ranks."""
        own = np.array([wider.ranks.index(rank) for rank in self.scale.ranks])
        probabilities = np.zeros((len(self), len(wider)), np.float32)
        probabilities[:, own] = self.probabilities
        bounds = None if self.bounds is None else own[self.bounds]
        return replace(self, scale=wider, predicted=own[self.predicted], bounds=bounds, probabilities=probabilities)

    @property
    def labelled(self) -> "Predictions":
        """The rows whose label is not blank."""
        return self[~np.isnan(self.values)]

    def to_frame(self) -> "pd.DataFrame":
        """The columns of predictions.csv."""
        return frame_of([self])

    def cells(self, with_probabilities: bool) -> dict[str, list[Any]]:
        """What is known here, as columns of plain values. The columns of a named target have its name in front."""
        labels = self.scale.labels
        own: dict[str, list[Any]] = {"prediction": labels(self.predicted)}
        if not np.isnan(self.values).all():
            deviations = [None if math.isnan(error) else error for error in self.errors.round(10).tolist()]
            own |= {"label": self.scale.labels_at(self.values), "deviation": deviations}
        if self.bounds is not None:
            own["lower"], own["upper"] = map(labels, self.bounds.T)
        if self.expected_error is not None:
            own["expected_error"] = self.expected_error.astype(float).round(6).tolist()
        if self.decisions is not None:
            own["decision"] = [DECISIONS[index] for index in self.decisions.tolist()]
        if self.deciding is not None:
            own["deciding_image"] = self.deciding.tolist()
        if self.probabilities is not None and with_probabilities:
            shares = np.hstack([self.probabilities.astype(float).round(7), exceedance(self.probabilities)])
            own |= dict(zip(probability_columns(self.scale), shares.T.tolist(), strict=True))
        shared = self.attributes | {"path": self.paths, "unfamiliar": self.unfamiliar, "images": self.images}
        cells = {name: array.tolist() for name, array in shared.items() if array is not None}
        return cells | {column_name(self.target, name): column for name, column in own.items()}

    @staticmethod
    def from_frame(frame: "pd.DataFrame", scale: Scale, groups: np.ndarray) -> "Predictions":
        """From the text of one target's columns, with the labels spelled as `scale` spells them."""
        index = {str(rank): place for place, rank in enumerate(scale.ranks)}
        are_words = not scale.is_numeric and frame["label"].isin(list(index)).all()  # a mean of words is a number

        def ranks(column: str) -> np.ndarray:
            return frame[column].map(index).to_numpy(np.int64)

        def has(column: str) -> bool:
            return column in frame and bool((frame[column] != "").all())

        probabilities = None
        if all(map(has, above_columns(scale))):
            above = frame[above_columns(scale)].to_numpy(np.float64)
            probabilities = -np.diff(above, axis=1, prepend=1, append=0)
        return Predictions(
            scale,
            frame["path"].to_numpy(object),
            scale.values[ranks("label")] if are_words else frame["label"].to_numpy(np.float64),
            ranks("prediction"),
            groups,
            bounds=np.stack([ranks("lower"), ranks("upper")], axis=1) if has("lower") else None,
            probabilities=probabilities,
            unfamiliar=(frame["unfamiliar"] == "true").to_numpy() if has("unfamiliar") else None,
            expected_error=frame["expected_error"].to_numpy(np.float64) if has("expected_error") else None,
        )


_ARRAYS = [part.name for part in fields(Predictions) if part.name not in ("scale", "target", "attributes")]


def with_decisions(found: Predictions, point: OperatingPoint | None) -> Predictions:
    """The predictions with their decisions, if there is an operating point."""
    if point is None or found.probabilities is None:
        return found
    flags = np.zeros(len(found), dtype=bool) if found.unfamiliar is None else found.unfamiliar
    return replace(found, decisions=point.decide(found.probabilities, flags))


def column_name(target: str, column: str) -> str:
    """The name of a target's column.

    >>> column_name("kl", "lower"), column_name("", "lower")
    ('kl_lower', 'lower')
    """
    return f"{target}_{column}" if target else column


def cells_of(targets: Sequence[Predictions], with_probabilities: bool) -> dict[str, list[Any]]:
    """The columns of all the targets of some images."""
    return {name: column for part in targets for name, column in part.cells(with_probabilities).items()}


def frame_of(targets: Sequence[Predictions]) -> "pd.DataFrame":
    """The columns of predictions.csv."""
    import pandas as pd

    def named(*columns: str) -> list[str]:
        return [column_name(part.target, column) for part in targets for column in columns]

    cells = cells_of(targets, with_probabilities=True)
    names = [
        "path",
        *named("label", "prediction", "lower", "upper", "deviation"),
        "unfamiliar",
        *named("expected_error"),
    ]
    above = [column_name(part.target, column) for part in targets for column in above_columns(part.scale)]
    names += [
        name
        for name in [*named("decision", "deciding_image"), "images", *targets[0].attributes, *above]
        if name in cells
    ]
    columns = {name: cells.get(name, [None] * len(targets[0])) for name in names}
    # Any file name fits in an object, and a blank must not turn whole numbers into floats.
    return pd.DataFrame(
        {
            name: pd.Series(column, dtype=object if name == "path" or None in column else None)
            for name, column in columns.items()
        }
    )


def first_places(names: np.ndarray) -> np.ndarray:
    """For each entry, where its value first occurs. This is how a batch names its cases.

    >>> first_places(np.array([7, 7, 3, 7])).tolist()
    [0, 0, 2, 0]
    """
    _, firsts, codes = np.unique(names, return_index=True, return_inverse=True)
    return firsts[codes]


def above_columns(scale: Scale) -> list[str]:
    return [f"p_above_{rank}" for rank in scale.ranks[:-1]]


def probability_columns(scale: Scale) -> list[str]:
    return [*(f"p_{rank}" for rank in scale.ranks), *above_columns(scale)]


def exceedance(probabilities: np.ndarray) -> np.ndarray:
    """From P(y = r_k) to P(y > r_k), rounded for writing."""
    return probabilities[:, :0:-1].astype(np.float64).cumsum(1)[:, ::-1].clip(max=1).round(7)
