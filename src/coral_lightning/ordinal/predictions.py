"""Predictions for labelled images. Metrics, folds, comparisons and reports need nothing else."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
import pandas as pd

from coral_lightning.ordinal.outputs import exceedance
from coral_lightning.ordinal.scale import Scale


@dataclass(frozen=True)
class Predictions:
    """Arrays with one row per image. Ranks are indices on `scale`; None marks what the model does not give."""

    scale: Scale
    paths: np.ndarray
    values: np.ndarray  # the labels in the scale's units; with `dataset.step` they lie between ranks
    predicted: np.ndarray
    groups: np.ndarray  # "" for an image that stands alone
    bounds: np.ndarray | None = None
    probabilities: np.ndarray | None = None
    unfamiliar: np.ndarray | None = None
    expected_error: np.ndarray | None = None
    inconsistencies: np.ndarray | None = None
    attributes: dict[str, np.ndarray] = field(default_factory=dict)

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
        """With the rank of least expected cost as each prediction, whatever the head's own rule."""
        return self if self.probabilities is None else replace(self, predicted=(self.probabilities @ cost).argmin(1))

    @staticmethod
    def join(parts: Sequence["Predictions"]) -> "Predictions":
        """In the order of the paths. What some part lacks is dropped."""
        columns = {name: [getattr(part, name) for part in parts] for name in _ARRAYS}
        arrays = {name: np.concatenate(found) for name, found in columns.items() if all(a is not None for a in found)}
        shared = [name for name in parts[0].attributes if all(name in part.attributes for part in parts)]
        attributes = {name: np.concatenate([part.attributes[name] for part in parts]) for name in shared}
        joined = Predictions(parts[0].scale, **arrays, attributes=attributes)
        return joined[np.argsort(joined.paths, kind="stable")]

    def to_frame(self) -> pd.DataFrame:
        """The columns of predictions.csv."""
        scale = self.scale
        lower, upper = (None, None) if self.bounds is None else map(scale.labels, self.bounds.T)
        is_on_scale = np.array_equal(scale.values[self.true], self.values)
        columns = {
            "path": pd.Series(self.paths, dtype=object),
            "label": scale.labels(self.true) if is_on_scale else self.values,
            "prediction": scale.labels(self.predicted),
            "lower": lower,
            "upper": upper,
            "deviation": self.errors.round(10),
            "unfamiliar": self.unfamiliar,
            "expected_error": None if self.expected_error is None else self.expected_error.astype(float).round(6),
        }
        above: Any = [] if self.probabilities is None else exceedance(self.probabilities).T
        columns |= {name: array for name, array in self.attributes.items() if name not in columns}
        return pd.DataFrame(columns | dict(zip(above_columns(scale), above, strict=False)))

    @staticmethod
    def from_frame(frame: pd.DataFrame, scale: Scale, groups: np.ndarray) -> "Predictions":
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
