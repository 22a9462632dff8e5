"""What a model says about images. Prediction, metrics, comparisons and reports all use this one type.

It imports neither torch nor pandas, so that a server can do without them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from coral_lightning.ordinal.scale import Scale

if TYPE_CHECKING:
    import pandas as pd

# What the decoder computes, under the names that an ONNX file gives them.
OUTPUTS = ("rank", "probabilities", "unfamiliar", "expected_error", "inconsistencies")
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
    """Arrays with one row for each image. Ranks are indices on `scale`, and None marks what the model does not give."""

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
    attributes: dict[str, np.ndarray] = field(default_factory=dict)

    @staticmethod
    def of(scale: Scale, outputs: Sequence[np.ndarray], has_flags: bool) -> "Predictions":
        """From the arrays that `OUTPUTS` names, for images that have no names or labels yet."""
        arrays = dict(zip(OUTPUTS, outputs, strict=True))
        rank, flags = arrays.pop("rank"), arrays.pop("unfamiliar")
        blank, unknown = np.full(len(rank), "", dtype=object), np.full(len(rank), np.nan)
        known: dict[str, Any] = arrays | {"unfamiliar": flags if has_flags else None}
        return Predictions(scale, blank, unknown, rank, blank, **known)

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
        joined = Predictions(parts[0].scale, **arrays, attributes=attributes)
        return joined[np.argsort(joined.paths, kind="stable")]

    def on_scale(self, wider: Scale) -> "Predictions":
        """The same predictions on a scale that has more ranks."""
        own = np.array([wider.ranks.index(rank) for rank in self.scale.ranks])
        probabilities = np.zeros((len(self), len(wider)), np.float32)
        probabilities[:, own] = self.probabilities
        bounds = None if self.bounds is None else own[self.bounds]
        return replace(self, scale=wider, predicted=own[self.predicted], bounds=bounds, probabilities=probabilities)

    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        """A row for each image with these columns. A column that is not known here is empty."""
        cells = self._columns(with_probabilities=any(name.startswith("p_") for name in columns))
        chosen = [cells.get(name, [None] * len(self)) for name in columns]
        return (Row(dict(zip(columns, row, strict=True))) for row in zip(*chosen, strict=True))

    def to_frame(self) -> "pd.DataFrame":
        """The columns of predictions.csv."""
        import pandas as pd

        cells = self._columns(with_probabilities=True)
        cells |= {"label": self.scale.labels_at(self.values), "deviation": self.errors.round(10).tolist()}
        names = ["path", "label", "prediction", "lower", "upper", "deviation", "unfamiliar", "expected_error"]
        columns: dict[str, Any] = {name: cells.get(name) for name in names}
        columns |= {name: array for name, array in self.attributes.items() if name not in names}
        columns |= {name: cells[name] for name in above_columns(self.scale) if name in cells}
        return pd.DataFrame(columns | {"path": pd.Series(self.paths, dtype=object)})

    def _columns(self, with_probabilities: bool) -> dict[str, list[Any]]:
        labels = self.scale.labels
        cells = {name: array.tolist() for name, array in self.attributes.items()}
        cells |= {"path": self.paths.tolist(), "prediction": labels(self.predicted), "error": [""] * len(self)}
        if self.bounds is not None:
            cells["lower"], cells["upper"] = map(labels, self.bounds.T)
        if self.unfamiliar is not None:
            cells["unfamiliar"] = self.unfamiliar.tolist()
        if self.expected_error is not None:
            cells["expected_error"] = self.expected_error.astype(float).round(6).tolist()
        if self.probabilities is not None and with_probabilities:
            shares = np.hstack([self.probabilities.astype(float).round(7), exceedance(self.probabilities)])
            cells |= dict(zip(probability_columns(self.scale), shares.T.tolist(), strict=True))
        return cells

    @staticmethod
    def from_frame(frame: "pd.DataFrame", scale: Scale, groups: np.ndarray) -> "Predictions":
        """From the text of predictions.csv, with the labels spelled as `scale` spells them."""
        index = {str(rank): place for place, rank in enumerate(scale.ranks)}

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
            frame["label"].to_numpy(np.float64) if scale.is_numeric else scale.values[ranks("label")],
            ranks("prediction"),
            groups,
            bounds=np.stack([ranks("lower"), ranks("upper")], axis=1) if has("lower") else None,
            probabilities=probabilities,
            unfamiliar=(frame["unfamiliar"] == "true").to_numpy() if has("unfamiliar") else None,
            expected_error=frame["expected_error"].to_numpy(np.float64) if has("expected_error") else None,
        )


_ARRAYS = [part.name for part in fields(Predictions) if part.name not in ("scale", "attributes")]


def above_columns(scale: Scale) -> list[str]:
    return [f"p_above_{rank}" for rank in scale.ranks[:-1]]


def probability_columns(scale: Scale) -> list[str]:
    return [*(f"p_{rank}" for rank in scale.ranks), *above_columns(scale)]


def exceedance(probabilities: np.ndarray) -> np.ndarray:
    """From P(y = r_k) to P(y > r_k), rounded for writing."""
    return probabilities[:, :0:-1].astype(np.float64).cumsum(1)[:, ::-1].clip(max=1).round(7)
