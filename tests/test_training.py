import shutil

import numpy as np
import pytest
import torch
from helpers import config_of, graded_folder, metrics_of, noise_image, rows_of, same_weights, synthetic_root

from coral_lightning import load
from coral_lightning.data.prepare import preprocessing_for
from coral_lightning.models.network import Architecture, OrdinalNetwork
from coral_lightning.ordinal.heads import HEADS
from coral_lightning.settings import DatasetSettings, OptimizerSettings, TrainSettings
from coral_lightning.training.optimization import create_optimizer, update_average
from coral_lightning.training.plan import make_plan
from coral_lightning.training.refit import fit_biases


def test_a_run_writes_the_documented_directory(trained):
    test, rows = metrics_of(trained)["test"], rows_of(trained / "predictions.csv")
    splits = rows_of(trained / "splits.csv")
    assert list(splits[0]) == ["path", "label", "split", "group"]
    assert list(rows[0])[:5] == ["path", "label", "prediction", "lower", "upper"]
    assert [row["path"] for row in rows] == [row["path"] for row in splits if row["split"] == "test"]
    assert test["mae"] == pytest.approx(np.mean([abs(int(row["label"]) - int(row["prediction"])) for row in rows]))
    assert test["n"] == 100 and test["mae"] < test["baseline_mae"] / 2 and test["inconsistencies"] == 0
    history = metrics_of(trained)["training"]["history"]
    assert metrics_of(trained)["val"]["mae"] <= min(epoch["val_mae"] for epoch in history)
    assert len(rows_of(trained / "logs/version_0/metrics.csv")) == len(history) == 3
    assert all(torch.load(trained / name, weights_only=True)["format_version"] for name in ("best.ckpt", "last.ckpt"))


def test_the_seed_sets_the_weights_but_not_the_split(train):
    first, again, other = (
        train(f"seed={seed}", "trainer.max_steps=3", name=name) for seed, name in zip("001", "abc", strict=True)
    )
    assert same_weights(first, again) and not same_weights(first, other)
    assert (first / "splits.csv").read_text() == (other / "splits.csv").read_text()
    assert metrics_of(first)["val"]["n"] == 24


@pytest.mark.parametrize("head", ["or_cnn", "cross_entropy", "corn"])
def test_the_other_heads_learn(train, head):
    test = metrics_of(train(f"head={head}", "trainer.max_epochs=4"))["test"]
    assert test["mae"] < 0.6 * test["baseline_mae"]


@pytest.mark.slow
@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize(("backbone", "size"), [("resnet34", 32), ("vgg16", 32), ("inception_v3", 75)])
def test_every_head_trains_with_every_paper_backbone(train, backbone, size, head):
    quick = ["dataset.count=20", "batch_size=2", "trainer.max_steps=2", "backbone.pretrained=false"]
    run = train(f"backbone={backbone}", f"head={head}", f"image_size={size}", *quick)
    model = load(run).models[0]
    torch.manual_seed(0)
    untrained = OrdinalNetwork(model.card.architecture)
    assert not torch.equal(next(untrained.parameters()), next(model.network.parameters()))
    assert metrics_of(run)["test"]["n"] == 4
    shutil.rmtree(run)  # VGG's checkpoints are 2 GB


def test_a_timm_model_from_a_local_file(train, tmp_path):
    import timm

    weights = timm.create_model("test_resnet").state_dict()
    torch.save(weights, tmp_path / "weights.pt")
    keys = ["backbone=timm", "backbone.name=test_resnet", "image_size=32", "optimizer.lr=1e-12", "trainer.max_steps=1"]
    run = train(*keys, "backbone.pretrained=weights.pt")
    (tmp_path / "weights.pt").unlink()
    torch.testing.assert_close(load(run).models[0].network.backbone.conv1[0].weight, weights["conv1.0.weight"])


def test_a_tiny_set_of_words_learns_with_the_default_schedule(train, tmp_path):
    root = graded_folder(tmp_path / "photos", ["none", "mild", "severe"], 50)
    noise_image(root / "worst/only.png", 0)
    keys = ["dataset=folder", f"dataset.root={root}", "dataset.ranks=[none,mild,severe,worst]", "image_size=24"]
    run = train(*keys, "optimizer.min_steps=300")
    assert metrics_of(run)["test"]["mae"] < 0.1
    assert {row["prediction"] for row in rows_of(run / "predictions.csv")} == {"none", "mild", "severe"}
    augment = config_of(run)["dataset"]["augment"]
    assert not any(augment[key] for key in ("colour", "erase", "flip"))


@pytest.mark.parametrize("batch", [256, 16], ids=["fewer images than a batch", "a last batch of one"])
def test_awkward_batches(train, tmp_path, batch):
    root = graded_folder(tmp_path / "photos", [0, 1], 12)
    run = train(
        "dataset=folder", f"dataset.root={root}", f"batch_size={batch}", "fill_last_batch=false", "image_size=16"
    )
    assert metrics_of(run)["data"]["images"]["train"] == 17
    assert "need 9 validation images" in metrics_of(run)["test"]["warnings"][-1]


def test_the_plan_scales_with_the_data():
    small, large = (make_plan(TrainSettings(), images, 1) for images in (108, 11_832))
    assert (small.batch_size, small.epochs * 7 >= 300, small.lr) == (16, True, 2.5e-4)
    assert (large.batch_size, large.epochs, large.lr) == (256, 10, 1e-3)
    assert preprocessing_for(DatasetSettings(margin=True), 299).stored == 320


def test_a_useless_model_is_called_out(cli, tmp_path):
    for number in range(60):
        noise_image(tmp_path / f"noise/{int(number % 6 == 0)}/{number}.png", number)
    outcome = cli("train", "experiment=smoke", "dataset=folder", "dataset.root=noise", "optimizer.lr=1e-9")
    assert "WARNING: The model is no better than the baseline" in outcome.out and "only one rank" in outcome.out


def test_weights_and_costs_take_effect(train, tmp_path):
    root = graded_folder(tmp_path / "photos", [1, 2, 3], 20)
    (tmp_path / "cost.csv").write_text("0,2,1\n1,0,1\n900,900,0\n")
    keys = ["dataset=folder", f"dataset.root={root}", "trainer.max_steps=1"]
    plain = metrics_of(train(*keys, name="plain"))
    run = train(*keys, "task_weights=[2,2]", "class_weights=[3,3,3]", "cost=cost.csv", "decoding=least_cost")
    losses = [metrics["training"]["history"][0]["train_loss"] for metrics in (plain, metrics_of(run))]
    assert losses[1] == pytest.approx(6 * losses[0])
    assert {row["prediction"] for row in rows_of(run / "predictions.csv")} == {"3"}
    assert metrics_of(run)["test"]["mean_cost"] == pytest.approx(2 / 3)
    assert "not V-shaped in the rows [1]" in metrics_of(run)["data"]["notes"][0]


def test_the_last_epoch_is_always_validated(train):
    keys = ["trainer.max_epochs=3", "trainer.check_val_every_n_epoch=2", "trainer.num_sanity_val_steps=1"]
    run = train(*keys, "trainer.limit_train_batches=3", "trainer.accumulate_grad_batches=2")
    training = metrics_of(run)["training"]
    assert [epoch["val_mae"] is not None for epoch in training["history"]] == [False, True, True]
    assert training["steps"] == torch.load(run / "last.ckpt", weights_only=True)["global_step"] == 6


@pytest.mark.parametrize("head", HEADS)
def test_refitting_moves_only_the_biases_to_where_the_labels_are(head):
    torch.manual_seed(0)
    layer, ranks = HEADS[head](3, 4), torch.tensor([0] * 100 + [2] * 700 + [3] * 200)
    weights = layer.linear.weight.clone()
    fit_biases(layer, torch.zeros(1000, 3), ranks, torch.ones(1000))
    assert layer.distribution(layer(torch.zeros(1, 3)))[0].tolist() == pytest.approx([0.1, 0, 0.7, 0.2], abs=0.03)
    assert torch.equal(weights, layer.linear.weight)


def test_a_refit_is_kept_only_if_it_helps_on_validation(train):
    keys = ["dataset.count=500", "trainer.max_epochs=2", "head.ordered=false", "head.start_from_labels=false"]
    run = train(*keys)
    metrics, validation = metrics_of(run), [row for row in rows_of(run / "splits.csv") if row["split"] == "val"]
    assert metrics["training"]["refitted"]
    assert metrics["val"]["mae"] < min(epoch["val_mae"] for epoch in metrics["training"]["history"])
    predicted = load(run).predict([synthetic_root(run) / row["path"] for row in validation])["prediction"]
    assert metrics["val"]["mae"] == pytest.approx((predicted - [int(row["label"]) for row in validation]).abs().mean())


def test_tensorboard_logger(train):
    assert list(train("logger=tensorboard", "trainer.max_steps=1").glob("logs/*/events.*"))


def test_the_fused_optimiser_takes_the_plain_ones_steps():
    results = []
    for fused in (True, False):
        torch.manual_seed(0)
        network = OrdinalNetwork(Architecture("tiny", "coral", 5, 16)).to(memory_format=torch.channels_last)
        optimizer = create_optimizer(network, OptimizerSettings(), 1e-2, fused)
        network(255 * torch.rand(8, 16, 16, 3)).square().sum().backward()
        optimizer.step()
        optimizer.step()
        results.append(network.state_dict())
    torch.testing.assert_close(*results)


def test_averaging_warms_up_and_keeps_integers():
    averaged, current = torch.nn.BatchNorm1d(1), torch.nn.BatchNorm1d(1)
    current.num_batches_tracked.fill_(53)
    for step, value in enumerate([5.0, 16.0]):
        current.weight.data.fill_(value)
        update_average(averaged, current, 0.99, step)
    assert averaged.weight.item() == pytest.approx(15) and averaged.num_batches_tracked == 53
