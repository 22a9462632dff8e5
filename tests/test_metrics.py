import numpy as np
import pandas as pd
import pytest
from helpers import SHARED, needs_shared, rows_of
from sklearn import metrics as reference

from coral_lightning import UserError
from coral_lightning.data.read.cost_file import read_cost_matrix
from coral_lightning.ordinal.costs import named_cost, rows_not_v_shaped
from coral_lightning.ordinal.predictions import Predictions
from coral_lightning.ordinal.scale import Scale
from coral_lightning.scoring import decisions, metrics
from coral_lightning.scoring.scores import score
from coral_lightning.system.files import write_frame_as_csv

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
    predictions = predictions_of(Scale(tuple(range(16, 71))), true, predicted)
    scores, within_five = metrics.headline_metrics(predictions), metrics.cumulative_score(predictions)["share"][5]
    assert (scores["mae"], scores["rmse"], within_five) == pytest.approx(expected, abs=5e-5)


def predictions_of(scale, true, predicted, groups=None, **arrays):
    names = np.array([f"{number:06d}.png" for number in range(len(true))], dtype=object)
    groups = np.full(len(true), "", dtype=object) if groups is None else groups.astype(str).astype(object)
    return Predictions(scale, names, scale.values[true], np.array(predicted), groups, **arrays)


def random_predictions(count=200):
    random = np.random.default_rng(0)
    true = random.choice(3, count, p=[0.42, 0.18, 0.4])
    probabilities = random.dirichlet([1] * 3, count) * 0.7 + 0.3 * np.eye(3)[true]
    arrays = {"bounds": np.tile([0, 1], (count, 1)), "unfamiliar": true == 2, "expected_error": 1.0 * true}
    return predictions_of(
        GRADES, true, probabilities.argmax(1), probabilities=probabilities, inconsistencies=true, **arrays
    )


def test_errors_are_in_the_users_units():
    scores = metrics.headline_metrics(predictions_of(Scale((-5, 0, 10)), [0, 2], [1, 1]))
    assert (scores["mae"], scores["bias"], scores["accuracy"]) == (7.5, -2.5, 0)


def test_kappa_counts_the_distance_across_an_absent_rank():
    true, predicted = np.random.default_rng(0).choice([0, 1, 4], (2, 60))
    expected = reference.cohen_kappa_score(true, predicted, labels=range(5), weights="quadratic")
    assert metrics.headline_metrics(predictions_of(Scale(tuple(range(5))), true, predicted))["kappa"] == pytest.approx(
        expected
    )
    assert metrics.headline_metrics(predictions_of(GRADES, [1, 1], [1, 1]))["kappa"] is None


def test_scores_agree_with_scikit_learn_and_each_baseline_has_its_own_constant():
    predictions = random_predictions()
    true, predicted = predictions.true, predictions.predicted
    scores = score(predictions, np.array([42, 18, 40]), named_cost("absolute", GRADES), "absolute")
    precision, recall, *_ = reference.precision_recall_fscore_support(true, predicted)
    assert np.allclose([(row["precision"], row["recall"]) for row in scores["by_rank"]], np.c_[precision, recall])
    for index, row in enumerate(scores["thresholds"]):
        chances = predictions.probabilities[:, index + 1 :].sum(1)
        assert row["auc"] == pytest.approx(reference.roc_auc_score(true > index, chances))
        assert [row["specificity"], row["sensitivity"]] == pytest.approx(
            reference.recall_score(true > index, predicted > index, average=None)
        )
    assert scores["baseline_prediction"] == "mid" and scores["baseline_accuracy"] == (true == 0).mean()
    assert scores["inconsistencies_wrong"] == true[true != predicted].mean()


def test_predictions_can_be_joined_saved_and_read_back(tmp_path):
    whole = random_predictions()
    joined = Predictions.join([whole[np.arange(50, 200)], whole[np.arange(50)]])
    write_frame_as_csv(tmp_path / "p.csv", joined.to_frame())
    read = Predictions.from_frame(pd.read_csv(tmp_path / "p.csv", dtype=str), GRADES, whole.groups)
    for name in ("values", "predicted", "bounds", "probabilities", "unfamiliar", "expected_error"):
        assert np.allclose(getattr(read, name), getattr(whole, name), atol=1e-6)


def test_handing_over_the_least_sure_images_lowers_the_error():
    predictions = predictions_of(
        GRADES, [0] * 10, [2, 1] + [0] * 8, unfamiliar=np.arange(10) == 0, expected_error=np.eye(10)[1]
    )
    shares, remaining = decisions.remaining_error(predictions)
    assert np.interp([0, 0.1, 0.2], shares, remaining) == pytest.approx([0.3, 1 / 9, 0])


def test_a_label_is_the_less_believable_the_farther_it_lies():
    predictions = predictions_of(GRADES, [0, 1, 2], [0] * 3, probabilities=np.tile([0.98, 0.01, 0.01], (3, 1)))
    assert decisions.label_surprise(predictions) == pytest.approx([0, 1, 2], abs=0.07)


def test_least_cost_is_the_median_or_the_mode():
    predictions = predictions_of(GRADES, [0], [2], probabilities=np.array([[0.45, 0.15, 0.4]]))
    assert [
        predictions.decoded_by(named_cost(name, GRADES)).predicted[0] for name in ("absolute", "classification")
    ] == [1, 0]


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
