from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from coral_lightning import UserError
from coral_lightning.data.split.assignment import assign_splits, count_leaks
from coral_lightning.data.split.subjects import link
from coral_lightning.settings import DatasetSettings


def table_of(ranks, **columns):
    count = len(ranks)
    defaults = {"path": [f"{n}.png" for n in range(count)], "digest": np.arange(count), "group": "", "split": ""}
    return pd.DataFrame({"rank": ranks, **defaults, **columns})


def split(table, **keys):
    table = table.assign(picture=table["digest"], unit=link(table["digest"].to_numpy(), table["group"]))
    return table.assign(given_split=table["split"], split=assign_splits(table, DatasetSettings(**keys)))


@pytest.mark.parametrize(("ranks", "group_size"), [(3, 1), (40, 1), (5, 4)])
def test_adding_images_moves_about_as_few(ranks, group_size):
    moved = []
    for seed in range(10):
        random = np.random.default_rng(seed)
        groups = random.permutation(307) // group_size
        table = table_of(random.integers(ranks, size=307)[groups], group=[f"{seed}-{group}" for group in groups])
        before, after = split(table[:300]), split(table)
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


def test_three_groups_fill_three_splits_and_two_are_refused():
    assert split(table_of([0, 1] * 15, group=list("abc") * 10))["split"].nunique() == 3
    with pytest.raises(UserError, match="too few"):
        split(table_of([0, 1] * 15, group=list("ab") * 15))


def test_a_given_split_is_kept_and_its_leaks_are_counted():
    table = table_of(
        [0, 1] * 12,
        split=["train"] * 20 + ["test"] * 4,
        digest=[*range(23), 0],
        group=[*map(str, range(20)), *"12x", ""],
    )
    result = split(table)
    assert result["split"].tolist()[20:] == ["test"] * 4 and (result["split"] == "val").sum() == 2
    leaks = count_leaks(result)
    assert not any(leaks["val"].values())
    assert +Counter(leaks["test"]) == {"identical": 1, "same_group": 2}
    with_val = table.assign(split=["val"] * 2 + ["train"] * 18 + ["test"] * 4)
    assert +Counter(count_leaks(split(with_val))["test"]) == {
        "same_group": 1,
        "identical_val": 1,
        "same_group_val": 1,
    }
    assert split(table, val_share=0)["split"].tolist() == table["split"].tolist()
    with pytest.raises(UserError, match="already has one"):
        split(table, fold=0)
