import numpy as np
import pytest
import torch
from helpers import SHARED, needs_shared, rows_of
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import cohen_kappa_score

from coral_lightning import UserError
from coral_lightning.data.cost_file import read_cost_matrix
from coral_lightning.ordinal import intervals, metrics
from coral_lightning.ordinal.costs import least_cost_rank, named_cost, rows_not_v_shaped
from coral_lightning.ordinal.scale import Scale

GRADES = Scale(("low", "mid", "high"))


@needs_shared
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("coral_seed0", (2.6619, 3.6899, 0.8852)),
        ("coral_seed1", (2.6414, 3.6438, 0.8850)),
        ("coral_seed2", (2.6183, 3.6255, 0.8869)),
        ("ordinal_seed0", (2.8661, 4.0836, 0.8439)),
        ("ordinal_seed1", (2.8091, 3.9738, 0.8538)),
        ("ordinal_seed2", (2.8166, 3.8680, 0.8664)),
    ],
)
def test_published_predictions_give_the_published_scores(name, expected):
    true = np.array([int(row["age"]) for row in rows_of(SHARED / "splits/morph2/morph2_test.csv")])
    predicted = np.loadtxt(SHARED / f"published/morph2/{name}.txt", delimiter=",", dtype=int)
    scale = Scale(tuple(range(16, 71)))
    scores = metrics.error_metrics(scale, true, predicted)
    within_five = metrics.cumulative_score(scale, true, predicted)["share"][5]
    assert (scores["mae"], scores["rmse"], within_five) == pytest.approx(expected, abs=5e-5)


def test_errors_are_in_the_users_units():
    scores = metrics.error_metrics(Scale((-5, 0, 10)), np.array([0, 2]), np.array([1, 1]))
    assert (scores["mae"], scores["bias"], scores["accuracy"]) == (7.5, -2.5, 0)


def test_kappa_counts_the_distance_across_an_absent_rank():
    true, predicted = np.random.default_rng(0).choice([0, 1, 4], (2, 60))
    expected = cohen_kappa_score(true, predicted, labels=range(5), weights="quadratic")
    assert metrics.quadratic_kappa(Scale(tuple(range(5))), true, predicted) == pytest.approx(expected, abs=1e-6)
    assert metrics.quadratic_kappa(GRADES, np.array([1, 1]), np.array([1, 1])) is None


def test_inconsistencies_split_by_right_and_wrong():
    scores = metrics.inconsistency_metrics(np.array([0, 1, 5]), np.array([True, True, False]))
    assert list(scores.values()) == [2, 0.5, 5]


def test_least_cost_is_the_median_or_the_mode():
    distribution = torch.tensor([[0.45, 0.15, 0.4]])
    costs = [torch.tensor(named_cost(name, GRADES)) for name in ("absolute", "classification")]
    assert [least_cost_rank(distribution, cost).item() for cost in costs] == [1, 0]


@pytest.mark.parametrize(
    "text",
    [
        "0,1,2.5\n3,0,1\n9,3,0\n",
        "\ufeffCosts\n\n0;1;2,5\n3;0;1\n\n9;3;0\n;;\n",
        "0 1 2.5\n3  0 1\n9 3 0",
        ",low,mid,high\nlow,0,1,2.5\nmid,3,0,1\nhigh,9,3,0\n",
        "true,HIGH,low,mid\nmid,1,3,0\nlow,2.5,0,1\nhigh,0,9,3\n",
    ],
)
def test_cost_files_as_people_write_them(tmp_path, text):
    (tmp_path / "cost.csv").write_text(text, encoding="utf-8")
    assert read_cost_matrix(tmp_path / "cost.csv", GRADES).tolist() == [[0, 1, 2.5], [3, 0, 1], [9, 3, 0]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,1\n1,0", "3 rows of 3"),
        ("1,1,2\n1,0,1\n2,1,0", "predicting low for low"),
        ("0,0,2\n1,0,1\n2,1,0", "predicting mid for low"),
        ("0,1,2\n1,0,x\n2,1,0", "row 2"),
        ("a,b,c\n0,1,2\n1,0,1\n2,1,0", "names the ranks"),
    ],
)
def test_bad_cost_files(tmp_path, text, message):
    (tmp_path / "cost.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        read_cost_matrix(tmp_path / "cost.csv", GRADES)


def test_v_shape():
    assert rows_not_v_shaped(np.array([[0, 2, 1], [1, 0, 1], [1, 1, 0]])).tolist() == [0]


@given(st.integers(0, 10_000), st.floats(0, 1))
def test_an_interval_is_exactly_the_plausible_ranks_and_holds_the_prediction(seed, threshold):
    random = torch.Generator().manual_seed(seed)
    distribution = (4 * torch.randn(8, 9, generator=random)).softmax(1)
    predicted = torch.randint(9, (8,), generator=random)
    lower, upper = intervals.interval(distribution, predicted, threshold)
    inside = (torch.arange(9) >= lower[:, None]) & (torch.arange(9) <= upper[:, None])
    assert ((lower <= predicted) & (predicted <= upper)).all()
    assert torch.equal(inside, intervals.plausibility(distribution, predicted) >= threshold)


@pytest.mark.parametrize("level", [0.5, 0.9, 0.99])
def test_intervals_cover_even_when_the_model_is_overconfident(level):
    torch.manual_seed(0)
    centre = 30 * torch.rand(8000)
    true = (centre + 4 * torch.randn(8000)).round().clamp(0, 29).long()
    distribution = (-(torch.arange(30) - centre[:, None]).abs()).softmax(1)
    predicted = distribution.argmax(1)
    scores = intervals.calibration_scores(distribution[:4000], predicted[:4000], true[:4000])
    lower, upper = intervals.interval(distribution, predicted, intervals.conformal_threshold(scores, level))
    assert ((lower <= true) & (true <= upper))[4000:].float().mean() == pytest.approx(level, abs=0.025)


def test_too_few_scores_give_no_threshold():
    assert intervals.conformal_threshold(torch.rand(8), 0.9) is None
    assert intervals.conformal_threshold(torch.arange(9.0), 0.9) == 0
