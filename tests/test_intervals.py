import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from coral_lightning.model.calibration.intervals import Intervals, interval_bounds, plausibility


@given(st.integers(0, 10_000), st.floats(0, 1))
def test_an_interval_is_exactly_the_plausible_ranks_and_holds_the_prediction(seed, cutoff):
    random = np.random.default_rng(seed)
    inputs = softmax(4 * random.normal(size=(8, 9)), axis=1), random.integers(9, size=8), np.zeros(8, dtype=bool)
    bounds = interval_bounds(*inputs, cutoff)
    inside = (np.arange(9) >= bounds[:, :1]) & (np.arange(9) <= bounds[:, 1:])
    assert inside[range(8), inputs[1]].all() and np.array_equal(inside, plausibility(*inputs[:2]) >= cutoff)
    assert np.array_equal(interval_bounds(*map(torch.tensor, inputs), cutoff, torch), bounds)


def covered(probabilities, true, level, kind="overall"):
    """Calibrated on the first half, and judged on the second."""
    half, predicted = len(true) // 2, probabilities.argmax(1)
    scores = plausibility(probabilities, predicted)[range(len(true)), true]
    cutoffs = Intervals(scores[:half], true[:half], np.arange(half)).cutoffs(probabilities.shape[1], level, kind)
    lower, upper = interval_bounds(probabilities, predicted, true < 0, cutoffs).T
    return ((lower <= true) & (true <= upper))[half:]


@pytest.mark.parametrize("level", [0.5, 0.9, 0.99])
def test_intervals_cover_even_when_the_model_is_overconfident(level):
    random = np.random.default_rng(0)
    centre = 30 * random.random(8000)
    true = random.normal(centre, 4).round().clip(0, 29).astype(int)
    probabilities = softmax(-np.abs(np.arange(30) - centre[:, None]), axis=1)
    assert covered(probabilities, true, level).mean() == pytest.approx(level, abs=0.025)


def test_per_rank_intervals_also_cover_a_rare_rank_that_the_model_shrinks_from():
    random = np.random.default_rng(0)
    true = random.choice(5, 4000, p=[0.3, 0.3, 0.2, 0.15, 0.05])
    probabilities = softmax(-((np.arange(5) - random.normal(0.7 * true, 0.5)[:, None]) ** 2), axis=1)
    overall, per_rank = (covered(probabilities, true, 0.9, kind)[true[2000:] == 4] for kind in ("overall", "per_rank"))
    assert overall.mean() < 0.7 and per_rank.mean() > 0.84


@pytest.mark.parametrize("subjects", [2, 5, 9, 12, 20, 40])
@pytest.mark.parametrize("sizes", [[20], [1, 3, 10, 30]], ids=["equal", "unequal"])
def test_with_few_subjects_intervals_hold_their_level_or_are_withheld(subjects, sizes):
    """Subjects differ far more than their images do, and the larger ones are the harder."""
    random, coverages = np.random.default_rng(0), []

    def draw(count):
        own = random.choice(sizes, count)
        names = np.arange(count).repeat(own)
        return random.normal(-np.log(own) / 4)[names] + random.normal(0, 0.4, len(names)), names

    new = np.sort(draw(3000)[0])
    for _ in range(400):
        scores, names = draw(subjects)
        if (cutoffs := Intervals(scores, 0 * names, names).cutoffs(1, 0.9)) is not None:
            coverages.append(1 - np.searchsorted(new, cutoffs[0]) / len(new))
    assert not coverages if subjects < 9 else len(coverages) < 30 or 0.89 < np.mean(coverages) < 0.999
    assert len(coverages) == 400 or subjects < (9 if len(sizes) == 1 else 41)


def test_too_few_images_or_subjects_are_named():
    assert "9 validation images, and there are 8" in Intervals(*[np.arange(8)] * 3).problem(0.9)
    assert "too few subjects (3)" in Intervals(*[np.arange(60) // 20] * 3).problem(0.9)
    assert Intervals(np.arange(9.0), np.zeros(9, int), np.arange(9)).cutoffs(2, 0.9, "per_rank").tolist() == [0, 0]
