import numpy as np
import pandas as pd
import pytest
import torch
from helpers import graded_folder, metrics_of, prepared, rows_of, table_at
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import cohen_kappa_score

from coral_lightning import UserError
from coral_lightning.data.images.preprocessing import Size
from coral_lightning.model.network import OrdinalNetwork
from coral_lightning.model.spec import Architecture
from coral_lightning.ordinal.predictions import Predictions
from coral_lightning.ordinal.ratings import Ratings
from coral_lightning.ordinal.scale import Scale
from coral_lightning.reporting.tables import rater_table
from coral_lightning.scoring.raters import rater_metrics
from coral_lightning.training.loss import TrainingLoss


def metrics_for(grades, predicted):
    """`grades` is (images, raters), with NaN for a blank."""
    images, raters = np.nonzero(~np.isnan(grades))
    ratings = Ratings(images, grades[images, raters], np.ones(len(images)), raters.astype(str).astype(object))
    blank = np.full(len(grades), "", dtype=object)
    found = Predictions(Scale(tuple(range(5))), blank, grades[:, 0], predicted, blank)
    return rater_metrics(ratings, blank, np.arange(len(grades)), found)


def noisy(random, truth, raters, spread=0.7, bias=0):
    return (truth[:, None] + random.normal(bias, spread, (len(truth), raters))).round().clip(0, 4)


@given(st.integers(0, 999))
def test_kappa_agrees_with_scikit_learn(seed):
    random = np.random.default_rng(seed)
    first, second, model = noisy(random, random.integers(5, size=40), 3, bias=[0, 0.6, -0.3]).T

    def kappa(one, other):
        return cohen_kappa_score(one, other, labels=range(5), weights="quadratic")

    assert metrics_for(np.c_[first, second], model.astype(int))["kappa"] == pytest.approx(kappa(first, second))
    assert metrics_for(np.c_[first, first], model.astype(int))["model_kappa"] == pytest.approx(kappa(first, model))


def test_a_model_that_is_one_more_rater_is_seldom_told_apart_and_kappas_interval_holds():
    random, verdicts, covered = np.random.default_rng(0), [], []
    whole = noisy(random, random.integers(5, size=20_000), 4)
    true_kappa = metrics_for(whole[:, :3], whole[:, 3].astype(int))["kappa"]
    for grades in whole[:3000].reshape(50, 60, 4):
        found = metrics_for(grades[:, :3], grades[:, 3].astype(int))
        verdicts.append("cannot be told apart" in found["verdict"])
        covered.append(found["ci"]["kappa"][0] <= true_kappa <= found["ci"]["kappa"][1])
    assert np.mean(verdicts) >= 0.9 and np.mean(covered) >= 0.9


def test_a_crowd_with_most_cells_blank_gives_the_same_answers_and_stays_readable():
    random = np.random.default_rng(0)
    truth = random.integers(5, size=600)
    grades = noisy(random, truth, 360, bias=np.r_[1.0, np.zeros(359)])
    sparse = np.where(
        (random.random(grades.shape) < 0.015) | (np.arange(360) == 0) & (truth[:, None] == 2), grades, np.nan
    )
    few, full = metrics_for(sparse, truth), metrics_for(grades[:, 1:6], truth)
    assert few["kappa"] == pytest.approx(full["kappa"], abs=0.04) and "closer" in few["verdict"]
    rows = rater_table(few).rows
    assert len(rows) == 12 and ["0", "high"] in [row[:2] for row in rows]


@pytest.fixture
def paths(tmp_path):
    return sorted(str(file.relative_to(tmp_path)) for file in graded_folder(tmp_path, [0, 1, 2, 3], 20).glob("*/*"))


@pytest.mark.parametrize(("consensus", "label"), [("median", 1), ("majority", 3), ("mean", 1.6)])
def test_columns_rows_and_votes_give_the_same_labels(tmp_path, paths, consensus, label):
    grades = np.tile([0.0, 0, 1, 3, 3, np.nan], (len(paths), 1))
    grades[:, 1], grades[1:40] = np.where(consensus == "majority", 2, 1), [0, 0, 0, np.nan, np.nan, 2]
    grades[0] = [0, 3, 1, 3, 1 if consensus != "majority" else 2, np.nan]
    wide = pd.DataFrame(grades, columns=list("abcdef")).assign(path=paths)
    long = wide.melt("path", var_name="reader", value_name="label").dropna()
    votes = pd.crosstab(long["path"], long["label"].astype(int)).rename(columns=str).reset_index()
    layouts = [(wide, {"raters": list("abcdef")}), (long, {"rater_column": "reader"}), (votes, {})]
    targets = [
        prepared(**table_at(tmp_path, **table), **keys, ranks=[0, 1, 2, 3], consensus=consensus).target
        for table, keys in layouts
    ]
    assert targets[0].values[0] == label and targets[0].distribution[[1]].toarray().tolist() == [[0.75, 0, 0.25, 0]]
    for other in targets[1:]:
        assert np.array_equal(other.values, targets[0].values)
        np.testing.assert_allclose(other.distribution.toarray(), targets[0].distribution.toarray())


def test_blanks_and_excluded_ratings(tmp_path, paths):
    first, second = ([path[0] for path in paths] for _ in range(2))
    first[:4], second[:4] = ["NA", "", "9", "9"], ["1", "", "9", "0"]
    dataset = prepared(**table_at(tmp_path, path=paths, a=first, b=second), raters=["a", "b"], exclude=9)
    assert dataset.images.paths[:2].tolist() == [paths[0], paths[3]] and dataset.target.values[:2].tolist() == [1, 0]
    assert "Left out 2 images that have no label." in dataset.notes


def test_rows_of_ratings_without_the_key_name_it(tmp_path, paths):
    with pytest.raises(UserError, match=r"dataset\.rater_column"):
        prepared(**table_at(tmp_path, path=paths * 2, label=[0] * 80 + [1] * 80, reader=["a"] * 80 + ["b"] * 80))


def test_corals_target_is_the_share_of_raters_above_each_rank():
    network, pixels = (
        OrdinalNetwork(Architecture("tiny", "coral", 4, Size.of(16))).eval(),
        255 * torch.rand(2, 16, 16, 3),
    )
    ranks, shares = torch.tensor([[[0, 2]], [[3, 3]]]), torch.tensor([[[0.25, 0.75]], [[1, 0]]])
    above = torch.tensor([[0.75, 0.75, 0], [1, 1, 1]])
    expected = torch.nn.functional.binary_cross_entropy_with_logits(network(pixels), above, reduction="sum") / 2
    torch.testing.assert_close(TrainingLoss(network, torch.ones(3), torch.ones(4))(pixels, ranks, shares), expected)


@pytest.mark.slow
def test_a_run_with_raters_reports_them_and_its_splits_can_be_trained_on(train, tmp_path, paths):
    truth, random = np.array([int(path[0]) for path in paths]), np.random.default_rng(0)
    grades = noisy(random, truth, 3, 0.4, [0, 0.8, 0]).clip(0, 3).astype(int)
    table = pd.DataFrame(grades, columns=["ann", "<b>bob", "cy"]).assign(path=paths)
    keys = ["dataset.raters=[ann,'<b>bob',cy]", "dataset.consensus=mean", f"dataset.root={tmp_path}", "image_size=24"]
    run = train(*keys, data=table)
    test, rows = metrics_of(run)["test"], rows_of(run / "predictions.csv")
    means = dict(zip(paths, grades.mean(1), strict=True))
    assert test["mae"] == pytest.approx(np.mean([abs(int(row["prediction"]) - means[row["path"]]) for row in rows]))
    assert test["raters"]["by_rater"]["<b>bob"]["ci"][0] > 0 > test["raters"]["bias"]["ann"]
    assert "&lt;b&gt;bob" in (run / "report.html").read_text()
    again = train("image_size=24", data=run / "splits.csv", name="again")
    assert rows_of(again / "splits.csv") == rows_of(run / "splits.csv")


def test_a_second_reading_that_differs_is_refused_unless_rounds_are_named(tmp_path, paths):
    table = table_at(tmp_path, path=paths * 2, label=[0, 2] * 40 + [1, 2] * 40, reader="ann", round=[1] * 80 + [2] * 80)
    with pytest.raises(UserError, match=r"by ann: rows \[2, 82\]"):
        prepared(**table, rater_column="reader")
    assert set(prepared(**table, rater_column="{reader}-{round}").target.ratings.raters) == {"ann-1", "ann-2"}


@pytest.mark.parametrize(("third", "row"), [(range(20, 100), 2), ([1] * 9 + [44] + [2] * 70, 11), ([0, 5] * 40, None)])
def test_ratings_far_outside_those_of_the_others_are_named(tmp_path, paths, third, row):
    grades = [path[0] for path in paths]
    table = table_at(tmp_path, path=paths, ann=grades, bob=grades, cy=third) | {"raters": ["ann", "bob", "cy"]}
    if row:
        with pytest.raises(UserError, match=rf"from 0 to 3, but 'cy' gives:\s+row {row},"):
            prepared(**table)
    else:
        assert prepared(**table).target.scale.ranks == (0, 1, 2, 3, 5)


def test_the_split_of_means_of_words_is_written_as_words(tmp_path, paths):
    table = table_at(tmp_path, path=paths, a=["low", "high"] * 40, b="high", c=["low", "high"] * 40)
    dataset = prepared(**table, raters=list("abc"), ranks=["low", "high"], consensus="mean")
    assert dataset.table["label"].tolist() == ["low", "high"] * 40
