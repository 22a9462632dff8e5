import numpy as np
import pytest
import torch
from helpers import graded_folder, metrics_of, model_of, rows_of, synthetic_root
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge as ReferenceRidge

from coral_lightning import OrdinalDataModule, OrdinalModule, UserError, load
from coral_lightning.model import features, ridge
from coral_lightning.model.heads import HEADS

INSTANT = ["experiment=instant", "dataset=synthetic", "dataset.count=300", "backbone=tiny", "image_size=32"]


@given(st.integers(0, 99), st.integers(2, 30), st.integers(3, 12))
def test_left_out_scores_equal_those_of_fitting_again(seed, width, subjects):
    random = np.random.default_rng(seed)
    inputs, units = random.normal(size=(24, width)), np.r_[0:3, random.integers(subjects, size=21)]
    targets = inputs[:, 0] + random.normal(size=24)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ridge, "_PENALTIES", [0.5])
        found = ridge.Ridge.fit(torch.tensor(inputs), torch.tensor(targets), units).left_out(torch.tensor(inputs))
    spread = inputs.std(0, ddof=1)
    standard = inputs / (spread + 1e-3 * spread.mean())
    for unit in set(units):
        reference = ReferenceRidge(0.5 * width).fit(standard[units != unit], targets[units != unit])
        np.testing.assert_allclose(found[units == unit], reference.predict(standard[units == unit]), atol=1e-5)


@pytest.mark.parametrize("head", HEADS.built_in)
def test_every_head_is_fitted_in_closed_form(train, head):
    run = train(*INSTANT, f"head={head}")
    metrics = metrics_of(run)
    assert metrics["test"]["mae"] < 0.5 * metrics["test"]["baseline_mae"] and metrics["training"]["steps"] == 0
    assert 0.75 < metrics["test"]["coverage"] <= 1 and metrics["test"]["unfamiliar"] < 0.15


def test_few_images_are_all_trained_on_and_still_give_intervals(train, tmp_path):
    root = graded_folder(tmp_path / "photos", [0, 1, 2], 12)
    run = train(*INSTANT[:1], *INSTANT[3:], "dataset=folder", f"dataset.root={root}")
    metrics, rows = metrics_of(run), rows_of(run / "predictions.csv")
    assert metrics["data"]["images"]["val"] == 0 and metrics["val"]["n"] == metrics["data"]["images"]["train"]
    again = load(run).predict([root / row["path"] for row in rows])
    assert again[["prediction", "lower"]].astype(str).to_numpy().tolist() == [
        [r["prediction"], r["lower"]] for r in rows
    ]


def test_a_large_validation_set_stays_one(train):
    metrics = metrics_of(train(*INSTANT, "dataset.val_share=0.3"))
    assert metrics["val"]["n"] == metrics["data"]["images"]["val"] > 50 and not metrics["training"]["left_out"]


def test_features_are_computed_once_for_each_backbone(train, monkeypatch):
    seen, compute = [], features.features_of
    monkeypatch.setattr(features, "features_of", lambda network, crops: seen.extend(crops) or compute(network, crops))
    first = train(*INSTANT, "seed=7", name="first")
    assert len(seen) == 240
    again = train(*INSTANT, "seed=7", name="again")
    assert len(seen) == 240 and rows_of(first / "predictions.csv") == rows_of(again / "predictions.csv")
    train(*INSTANT, "seed=8", name="other-weights")
    assert len(seen) == 480


@pytest.mark.slow
def test_training_goes_on_from_an_instant_model_at_full_length(train):
    parent = train(*INSTANT, name="parent")
    child = train(f"init={parent}", "experiment=demo", "dataset.count=300", name="child")
    assert metrics_of(child)["training"]["epochs"] >= 6 and model_of(child).spec.architecture.pooling == "last"
    assert metrics_of(child)["test"]["mae"] < metrics_of(child)["test"]["baseline_mae"] / 2


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_an_oblong_instant_model_is_exported_and_gives_heat_maps(train, cli, tmp_path, precision):
    run = train(*INSTANT, "image_size=[32,48]")
    assert not cli("export", f"model={run}", f"precision={precision}", "output=model.onnx").error
    folder = synthetic_root(run) / "7"
    ours, theirs = (load(model).predict(folder) for model in (run, tmp_path / "model.onnx"))
    assert (ours["prediction"] - theirs["prediction"]).abs().mean() <= (0.4 if precision == "int8" else 0)
    assert theirs["lower"].notna().all()
    assert not cli("predict", f"model={run}", f"input={folder}", "heatmaps=maps").error


def test_an_instant_model_has_no_lightning_module():
    with pytest.raises(UserError, match="no training loop"):
        OrdinalModule(OrdinalDataModule(None, *INSTANT))
