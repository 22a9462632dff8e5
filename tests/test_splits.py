import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coral_lightning import UserError
from coral_lightning.data.split.assignment import Rows, assign_splits
from coral_lightning.data.split.copies import link
from coral_lightning.settings import DatasetSettings
from coral_lightning.system.digests import text_digests


def table_of(ranks, **columns):
    count = len(ranks)
    defaults = {"path": [f"{n}.png" for n in range(count)], "digest": np.arange(count), "group": "", "split": ""}
    return pd.DataFrame({"rank": ranks, **defaults, **columns})


def split(table, **keys):
    groups = table["group"].where(table["group"] != "")
    units, order = link(table["digest"].to_numpy(), pd.factorize(groups)[0]), text_digests(groups.fillna(table["path"]))
    rows, unseen = Rows(table["rank"].to_numpy(), units, order), np.full(len(table), "")
    return table.assign(split=assign_splits(rows, table["split"].to_numpy(object), unseen, DatasetSettings(**keys)))


@pytest.mark.parametrize(("ranks", "group_size", "val_share"), [(3, 1, None), (40, 1, None), (5, 2, None), (5, 4, 0.1)])
def test_adding_images_moves_about_as_few(ranks, group_size, val_share):
    moved = []
    for seed in range(10):
        random = np.random.default_rng(seed)
        groups = random.permutation(307) // group_size
        table = table_of(random.integers(ranks, size=307)[groups], group=[f"{seed}-{group}" for group in groups])
        before, after = split(table[:300], val_share=val_share), split(table, val_share=val_share)
        moved.append((before["split"] != after["split"][:300]).sum())
        assert (after["split"] == "test").mean() == pytest.approx(0.2, abs=0.03)
    assert np.mean(moved) <= 7 and max(moved) <= 14


def test_each_rank_is_split_in_proportion():
    table = split(table_of(np.repeat([0, 1, 2], [1000, 300, 50])))
    counts = pd.crosstab(table["rank"], table["split"])[["train", "val", "test"]]
    assert np.abs(counts.to_numpy() - np.outer([1000, 300, 50], [0.72, 0.08, 0.2])).max() <= 1


@given(st.integers(0, 10_000), st.integers(40, 200))
def test_nothing_crosses_sides_and_row_order_is_irrelevant(seed, count):
    random = np.random.default_rng(seed)
    groups = [f"g{number}" if number % 3 else "" for number in random.integers(count // 2, size=count)]
    table = table_of(random.integers(5, size=count), group=groups, digest=random.integers(4 * count, size=count))
    result = split(table)
    assert set(result["split"]) == {"train", "val", "test"}
    assert result.groupby("digest")["split"].nunique().max() == 1
    assert result[result["group"] != ""].groupby("group")["split"].nunique().max() == 1
    assert split(table.sample(frac=1, random_state=seed))["split"].sort_index().equals(result["split"])


@pytest.mark.parametrize("before", range(20, 30))
def test_the_only_image_of_a_rank_is_trained_on(before):
    assert split(table_of([0] * before + [1] + [2] * 20))["split"][before] == "train"


def test_folds_test_every_image_once():
    table = table_of(np.arange(103) % 4, group=[f"g{n // 3}" for n in range(103)])
    assert (sum(split(table, fold=fold)["split"] == "test" for fold in range(5)) == 1).all()


def test_folds_validate_on_different_images():
    is_validated = [split(table_of(np.arange(500) % 4), fold=fold)["split"] == "val" for fold in range(5)]
    assert sum(is_validated).max() == 1 and all(36 <= part.sum() <= 44 for part in is_validated)


@given(st.integers(0, 10_000), st.integers(12, 30))
def test_with_few_uneven_subjects_every_rank_that_can_be_is_trained_and_tested_in_about_the_shares(seed, subjects):
    random = np.random.default_rng(seed)
    groups = np.arange(subjects).repeat(random.integers(10, 40, subjects))
    table = split(table_of((groups % 4 + random.integers(2, size=len(groups))), group=groups.astype(str)))
    counts = pd.crosstab(table["rank"], table["split"])
    assert counts[["train", "test"]].to_numpy().all() and 0.14 < (table["split"] == "test").mean() < 0.3


def test_few_large_subjects_still_fill_every_fold_once():
    table = table_of(np.arange(6).repeat(20), group=np.arange(6).repeat(20).astype(str))
    tested = [split(table, fold=fold)["split"] == "test" for fold in range(5)]
    assert (sum(tested) == 1).all() and sorted(map(sum, tested)) == [20, 20, 20, 20, 40]
    with pytest.raises(UserError, match="fewer folds"):
        split(table, fold=0, folds=7)


def test_sixty_images_get_enough_validation_images_for_intervals_unless_the_share_is_given():
    table = table_of(np.arange(60) % 3)
    assert (
        9 <= (split(table)["split"] == "val").sum() <= 12 and (split(table, val_share=0.1)["split"] == "val").sum() < 7
    )


def test_a_given_split_is_kept():
    table = table_of([0, 1] * 12, split=["train"] * 20 + ["test"] * 4)
    result = split(table)
    assert result["split"].tolist()[20:] == ["test"] * 4 and (result["split"] == "val").sum() == 2
    assert split(table, val_share=0)["split"].tolist() == table["split"].tolist()
    with pytest.raises(UserError, match="already has one"):
        split(table, fold=0)
