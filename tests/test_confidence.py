from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from scipy import stats

from benchmarks.error_bars import Simulation, simulate, true_metrics
from coral_lightning.ordinal.costs import named_cost
from coral_lightning.ordinal.predictions import Predictions
from coral_lightning.ordinal.scale import Scale
from coral_lightning.reporting.summary import small_test_advice
from coral_lightning.scoring.confidence import Subjects
from coral_lightning.scoring.metrics import confidence_intervals
from coral_lightning.scoring.scores import score

SCALE = Scale(tuple(range(5)))
truth_of = cache(true_metrics)


def scores_of(true, predicted, groups=None):
    groups = np.full(len(true), "", dtype=object) if groups is None else groups.astype(str).astype(object)
    predictions = Predictions(SCALE, groups, 1.0 * true, predicted, groups, probabilities=np.eye(5)[predicted])
    return score(replace(predictions, inconsistencies=0 * true), np.ones(5), named_cost("absolute", SCALE), "absolute")


@pytest.mark.parametrize(
    ("sizes", "errors", "correlation"),
    [
        ([20] * 5, "skewed", 0.95),
        ([20] * 6, "ordinary", 0.1),
        ([20] * 10, "mostly zero", 0.95),
        ([1] * 12, "rare ranks", 0.1),
        ([1] * 30, "rare and large", 0.1),
        ([60] + [1] * 100, "skewed", 0.95),
        (range(1, 40, 3), "ordinary", 0.95),
    ],
)
def test_the_promises_hold_in_simulation(sizes, errors, correlation):
    found = simulate(Simulation(sizes, errors, correlation), truth_of(errors), trials=200)
    assert found.pop("false verdict") <= 0.05 and found.pop("not warned") <= 0.05 and found.pop("width") < 5
    assert len(found) == 8 and min(found.values()) >= 0.95, found


def test_with_many_subjects_the_intervals_are_the_usual_ones():
    simulation = Simulation([1] * 5000, "ordinary", 0)
    predictions = simulation.model(simulation.labels())
    found, usual = confidence_intervals(predictions), stats.ttest_1samp(abs(predictions.errors), 0)
    assert found["mae"] == pytest.approx(usual.confidence_interval(), abs=0.001)
    found = simulate(simulation, truth_of("ordinary"), trials=100)
    assert 0.88 <= found["kappa"] < 1


@pytest.mark.parametrize("count", [5, 12, 100])
def test_a_sample_with_no_variation_claims_no_certainty(count):
    true = np.arange(count) % 5
    found = scores_of(true, true)["ci"]
    assert all(low < high for low, high in found.values())
    exact = stats.binomtest(count, count).proportion_ci().low
    assert 1 - found["accuracy"][0] == pytest.approx(1 - exact, rel=0.2)
    low, high = Subjects(np.full(count, "", dtype=object)).difference_interval(np.zeros(count), 1)
    assert low < 0 < high


@pytest.mark.parametrize("sizes", [[60], [30] * 2, [20] * 3, [15] * 4, [200] + [1] * 100])
def test_too_few_subjects_give_no_interval_and_prove_no_gain(sizes):
    true = np.arange(sum(sizes)) % 5
    scores = scores_of(true, true, np.repeat(np.arange(len(sizes)), sizes))
    assert scores["subjects"] == len(sizes) and set(scores["ci"].values()) == {None}
    assert "too few subjects to tell" in scores["warnings"][0]


def test_the_warning_of_a_useless_model_counts_subjects_and_spares_a_good_model():
    true, subjects = np.arange(240) % 5, np.arange(240) // 40
    lucky = np.where(subjects < 4, true, 4 - true)
    assert not scores_of(true, lucky)["warnings"] and not scores_of(true[:12], true[:12])["warnings"]
    assert "on 240 images of 6 subjects its gain is within noise" in scores_of(true, lucky, subjects)["warnings"][0]


@pytest.mark.parametrize(("images", "size", "is_small"), [(12, 1, True), (600, 60, True), (200, 2, False)])
def test_only_a_small_test_set_is_told_to_cross_validate(images, size, is_small):
    true = np.arange(images) % 5
    scores = scores_of(true, true, np.arange(images) // size)
    assert bool(small_test_advice(scores, is_fold=False)) == is_small and not small_test_advice(scores, is_fold=True)
