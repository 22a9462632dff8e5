"""The `instant` model behind the labelling page: its suggestions, and its score on the blind labels."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from coral_lightning.data.dataset import Images
from coral_lightning.model.calibration.fitting import fit_head
from coral_lightning.model.devices import choose_device
from coral_lightning.model.features import FeatureStore
from coral_lightning.model.heads import CoralHead
from coral_lightning.model.network import OrdinalNetwork
from coral_lightning.model.ridge import LinearScore, Ridge
from coral_lightning.ordinal.scale import Scale
from coral_lightning.scoring.confidence import Subjects
from coral_lightning.scoring.metrics import mean_absolute_error
from coral_lightning.training.plan import Plan

_FEWEST_LABELS, _FEWEST_SUBJECTS, _MOST_LABELS = 20, 3, 1000  # more would take over a second to fit
_SUGGESTED = 400  # images; many screenfuls
_FEWEST_TO_SCORE, _FEWEST_TO_JUDGE = 10, 50  # blind labels
_SMALL_GAIN = 0.05  # of the error


class _Fit(NamedTuple):
    score: LinearScore
    head: CoralHead

    @torch.no_grad()
    def __call__(self, statistics: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Ranks and scores."""
        scores = (statistics.double() @ self.score.weights + self.score.bias).float()
        return self.head.decode(self.head(scores[:, None])).numpy(), (
            scores * self.head.linear.weight.sign()[0]
        ).numpy()


class Suggester:
    """Labels are given by path, each as its rank and whether it is for testing. Test labels are never fitted to."""

    def __init__(self, plan: Plan, images: Images, units: np.ndarray, scale: Scale) -> None:
        torch.manual_seed(plan.seed)
        network = OrdinalNetwork(plan.architecture(len(scale)), plan.backbone.pretrained).eval()
        network.to(choose_device("auto"), memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.store, self.paths, self.units, self.scale = FeatureStore(network, images), images.paths, units, scale
        self._rows = {path: row for row, path in enumerate(images.paths)}
        self._fit: _Fit | None = None
        self.wants_more = False  # whether it has run out of images with features to suggest for

    def fit(self, labels: dict[str, tuple[int, bool]]) -> None:
        self._fit = self._fitted(*self._split(labels, for_testing=False))

    def suggestions(self, labels: dict[str, tuple[int, bool]], order: np.ndarray) -> dict[str, tuple[int, float]]:
        """The rank and the score of the next unlabelled images."""
        rows = order[self.store.has(order) & np.array([path not in labels for path in self.paths[order]])]
        rows = rows[: _SUGGESTED + len(order) // 10]  # some of them may be blind, skipped or ungradable
        self.wants_more = self._fit is not None and len(rows) < _SUGGESTED
        if self._fit is None or not len(rows):
            return {}
        ranks, scores = self._fit(self.store.get(rows).statistics)
        return dict(zip(self.paths[rows], zip(ranks.tolist(), scores.tolist(), strict=True), strict=True))

    def score(self, labels: dict[str, tuple[int, bool]]) -> dict[str, Any] | None:
        """The error on the blind labels, and whether it fell when the training labels doubled."""
        (rows, ranks), (train, train_ranks) = self._split(labels, True), self._split(labels, False)
        if self._fit is None or len(rows) < _FEWEST_TO_SCORE:
            return None
        statistics, values = self.store.get(rows).statistics, self.scale.values
        errors = np.abs(values[self._fit(statistics)[0]] - values[ranks])
        interval = Subjects(self.units[rows]).interval(mean_absolute_error(errors, self.scale))
        found = {"n": len(rows), "mae": errors.mean(), "ci": interval, "accuracy": (errors == 0).mean(), "trend": ""}
        if len(rows) >= _FEWEST_TO_JUDGE and (earlier := self._fitted(train[::2], train_ranks[::2])):
            before = np.abs(values[earlier(statistics)[0]] - values[ranks]).mean()
            verdict = (
                "More labels still help."
                if errors.mean() < (1 - _SMALL_GAIN) * before
                else "More labels seem to have stopped helping this quick model."
            )
            found["trend"] = (
                f"With {len(train[::2]):,} labels its error is {before:.2f}, and with {len(train):,} it is "
                f"{errors.mean():.2f}. {verdict}"
            )
        return found

    def _split(self, labels: dict[str, tuple[int, bool]], for_testing: bool) -> tuple[np.ndarray, np.ndarray]:
        pairs = [
            (self._rows[path], rank)
            for path, (rank, is_test) in labels.items()
            if is_test == for_testing and path in self._rows
        ]
        chosen = np.random.default_rng(0).permutation(np.array(pairs, dtype=np.int64).reshape(-1, 2))[:_MOST_LABELS]
        rows, ranks = chosen[self.store.has(chosen[:, 0])].T
        return rows, ranks

    def _fitted(self, rows: np.ndarray, ranks: np.ndarray) -> _Fit | None:
        if len(rows) < _FEWEST_LABELS or not np.ptp(ranks):
            return None
        units = self.units[rows] if len(np.unique(self.units[rows])) >= _FEWEST_SUBJECTS else rows
        statistics, head = self.store.get(rows).statistics, CoralHead(1, len(self.scale))
        ridge = Ridge.fit(statistics, torch.tensor((ranks - ranks.mean()) / ranks.std()), units)
        head.start_from(np.bincount(ranks, minlength=len(self.scale)).tolist())
        fit_head(
            head,
            ridge.left_out(statistics).float()[:, None],
            torch.tensor(ranks),
            torch.ones(len(rows)),
            only_biases=False,
        )
        return _Fit(ridge.score, head)
