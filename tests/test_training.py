import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import (
    config_of,
    graded_folder,
    metrics_of,
    model_of,
    noise_image,
    rows_of,
    same_weights,
    synthetic_root,
)

from coral_lightning import OrdinalDataModule, UserError, fit, load
from coral_lightning.data.images.preprocessing import Size
from coral_lightning.inference.torch_backend import TorchBackend
from coral_lightning.model.calibration.fitting import calibrate, fit_head
from coral_lightning.model.heads import HEADS
from coral_lightning.model.network import OrdinalNetwork
from coral_lightning.model.spec import Architecture
from coral_lightning.settings import TrainSettings
from coral_lightning.training.optimization import MovingAverage, create_optimizer


def test_a_run_writes_the_documented_directory(trained):
    test, rows = metrics_of(trained)["test"], rows_of(trained / "predictions.csv")
    splits = rows_of(trained / "splits.csv")
    assert list(splits[0]) == ["path", "label", "split", "group"]
    assert list(rows[0])[:5] == ["path", "label", "prediction", "lower", "upper"]
    assert [row["path"] for row in rows] == [row["path"] for row in splits if row["split"] == "test"]
    assert test["mae"] == pytest.approx(np.mean([abs(int(row["label"]) - int(row["prediction"])) for row in rows]))
    assert test["n"] == 100 and test["mae"] < test["baseline_mae"] / 2 and test["inconsistencies"] == 0
    history = metrics_of(trained)["training"]["history"]
    assert metrics_of(trained)["val"]["mae"] <= min(epoch["val_mae"] for epoch in history) + 0.05  # validated in bf16
    assert all(torch.load(trained / name, weights_only=True)["format_version"] for name in ("best.ckpt", "last.ckpt"))


@pytest.mark.slow
def test_the_seed_sets_the_weights_but_not_the_split(train):
    first, again, other = (
        train(f"seed={seed}", "trainer.max_steps=3", name=name) for seed, name in zip("001", "abc", strict=True)
    )
    assert same_weights(first, again) and not same_weights(first, other)
    assert (first / "splits.csv").read_text() == (other / "splits.csv").read_text()
    assert metrics_of(first)["val"]["n"] == pytest.approx(24, abs=1)


@pytest.mark.parametrize("head", ["or_cnn", "cross_entropy", "corn", "regression", "soft_labels"])
@pytest.mark.slow
def test_the_other_heads_learn(train, head):
    test = metrics_of(train(f"head={head}", "trainer.max_epochs=4"))["test"]
    assert test["mae"] < 0.6 * test["baseline_mae"]


@pytest.mark.slow
@pytest.mark.parametrize("head", HEADS.built_in)
@pytest.mark.parametrize(("backbone", "size"), [("resnet34", 32), ("vgg16", 32), ("inception_v3", 75)])
def test_every_head_trains_with_every_paper_backbone(train, backbone, size, head):
    quick = ["dataset.count=20", "batch_size=2", "trainer.max_steps=2", "backbone.pretrained=false"]
    run = train(f"backbone={backbone}", f"head={head}", f"image_size={size}", *quick)
    model = model_of(run)
    torch.manual_seed(0)
    untrained = OrdinalNetwork(model.spec.architecture)
    assert not torch.equal(next(untrained.parameters()), next(model.network.parameters()))
    assert metrics_of(run)["test"]["n"] == sum(row["split"] == "test" for row in rows_of(run / "splits.csv")) > 0
    shutil.rmtree(run)  # VGG's checkpoints are 2 GB


def test_a_timm_model_from_a_local_file(train, tmp_path):
    import timm

    weights = timm.create_model("test_resnet").state_dict()
    torch.save(weights, tmp_path / "weights.pt")
    keys = ["backbone=timm", "backbone.name=test_resnet", "image_size=32", "optimizer.lr=1e-12", "trainer.max_steps=1"]
    run = train(*keys, "backbone.pretrained=weights.pt")
    (tmp_path / "weights.pt").unlink()
    torch.testing.assert_close(model_of(run).network.backbone.conv1[0].weight, weights["conv1.0.weight"])


@pytest.mark.slow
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
    (root / "0/0_0.png").unlink()
    run = train(
        "dataset=folder", f"dataset.root={root}", f"batch_size={batch}", "fill_last_batch=false", "image_size=16"
    )
    assert metrics_of(run)["data"]["images"]["train"] == 17
    assert "need 9 validation images" in " ".join(metrics_of(run)["test"]["warnings"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: {"other." + name: value for name, value in weights.items()}, "is missing"),
        (lambda weights: {name: value for name, value in weights.items() if name != "bn1.bias"}, "such as bn1.bias"),
        (lambda weights: weights | {"layer1.5.conv1.weight": torch.zeros(1)}, "that test_resnet lacks"),
        (lambda weights: {"format": "coral_lightning"}, "init="),
    ],
)
def test_a_weights_file_must_fit_whole(tmp_path, change, message):
    architecture = Architecture("test_resnet", "coral", 3, Size.of(32))
    torch.save(change(OrdinalNetwork(architecture).backbone.state_dict()), tmp_path / "w.pt")
    with pytest.raises(UserError, match=message):
        OrdinalNetwork(architecture, str(tmp_path / "w.pt"))


def test_a_lite_backbone_drops_its_last_stage_and_leaves_its_first_as_it_was(train, tmp_path):
    weights = OrdinalNetwork(Architecture("test_resnet", "coral", 3, Size.of(32))).backbone.state_dict()
    torch.save(weights, tmp_path / "w.pt")
    keys = ["backbone=resnet18_lite", "backbone.name=test_resnet", "backbone.pretrained=w.pt", "image_size=32"]
    after = model_of(train(*keys, "dataset.count=100")).network.backbone.state_dict()
    unchanged = {name.split(".")[0] for name in after} - {
        name.split(".")[0] for name in after if not torch.equal(after[name], weights[name])
    }
    assert unchanged == {"conv1", "bn1", "layer1"} and not any(name.startswith("layer4") for name in after)


@pytest.mark.slow
def test_the_default_backbone_from_a_file_leaves_its_frozen_parts_alone_and_so_does_init(train, tmp_path):
    weights = OrdinalNetwork(Architecture("convnext_atto", "coral", 3, Size.of(32))).backbone.state_dict()
    torch.save({name: value.normal_(0, 0.1) for name, value in weights.items()}, tmp_path / "w.pt")
    keys = ["dataset=synthetic", "dataset.count=100", "trainer.max_steps=1"]
    first = fit(*keys, "backbone.pretrained=w.pt", "image_size=32", output="first")
    for run in (first, fit(*keys, "init=first", output="second")):
        after = model_of(run.path).network.backbone.state_dict()
        assert all(
            torch.equal(after[name], weights[name]) == ("conv_dw" in name or name.startswith(("stem", "stages.0")))
            for name in after
        )


def test_a_refit_that_does_not_help_is_rejected(trained):
    """The training labels here are two ranks too high, so refitting to them must harm the validation MAE."""
    model, data = model_of(trained), OrdinalDataModule(None, "experiment=smoke", "dataset.count=500").data
    values = np.where(data.splits == "train", (data.target.values + 2).clip(max=10), data.target.values)
    data, backend = replace(data, targets=(replace(data.target, values=values),)), TorchBackend([model])
    result = calibrate(model, data, lambda rows: backend.encode(0, data.images.crops(rows)), 64, [torch.ones(10)])
    assert result.calibration.of(0).refitted is False
    assert torch.equal(result.network.head.biases, model_of(trained).network.head.biases)


def test_a_useless_model_is_called_out(cli, tmp_path):
    for number in range(60):
        noise_image(tmp_path / f"noise/{int(number % 6 == 0)}/{number}.png", number)
    outcome = cli("train", "experiment=smoke", "dataset=folder", "dataset.root=noise", "optimizer.lr=1e-9")
    assert "WARNING: The model is no better than the baseline" in outcome.out and "only one rank" in outcome.out
    assert "Likely cause: 6 steps were too few at the learning rate 1e-09" in outcome.out


@pytest.mark.slow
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
    assert "not V-shaped in the rows [1]" in metrics_of(run)["data"]["notes"][-1]


def test_the_last_epoch_is_always_validated(train):
    keys = ["trainer.max_epochs=3", "trainer.check_val_every_n_epoch=2", "trainer.num_sanity_val_steps=1"]
    run = train(*keys, "trainer.limit_train_batches=3", "trainer.accumulate_grad_batches=2")
    training = metrics_of(run)["training"]
    assert [epoch["val_mae"] is not None for epoch in training["history"]] == [False, True, True]
    assert training["steps"] == torch.load(run / "last.ckpt", weights_only=True)["global_step"] == 6


@pytest.mark.parametrize("head", ["coral", "or_cnn", "cross_entropy", "corn"])
def test_refitting_moves_only_the_biases_to_where_the_labels_are(head):
    torch.manual_seed(0)
    layer, ranks = HEADS[head](3, 4), torch.tensor([0] * 100 + [2] * 700 + [3] * 200)
    weights = layer.linear.weight.clone()
    fit_head(layer, torch.zeros(1000, 3), ranks, torch.ones(1000), only_biases=True)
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
        network = OrdinalNetwork(Architecture("tiny", "coral", 5, Size.of(16))).to(memory_format=torch.channels_last)
        optimizer = create_optimizer(network, TrainSettings(), (1e-2, 1e-2), fused)
        network(255 * torch.rand(8, 16, 16, 3)).square().sum().backward()
        optimizer.step()
        optimizer.step()
        results.append(network.state_dict())
    torch.testing.assert_close(*results)


def test_averaging_warms_up_and_keeps_integers():
    averaged, current = torch.nn.BatchNorm1d(1), torch.nn.BatchNorm1d(1)
    average = MovingAverage(averaged, current, 0.99)
    current.num_batches_tracked.fill_(53)
    for step, value in enumerate([5.0, 16.0]):
        current.weight.data.fill_(value)
        average.update(step)
    assert averaged.weight.item() == pytest.approx(15) and averaged.num_batches_tracked == 53
