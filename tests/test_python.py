"""fit, a stock Trainer, plugins, and starting from a trained model."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import blotches, files_at, graded_folder, metrics_of, model_of, rows_of, same_weights
from PIL import Image
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset

from coral_lightning import OrdinalDataModule, OrdinalModule, UserError, fit, load, register_head

QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


def test_fit_takes_a_dataframe_and_gives_what_the_command_gives(cli, tmp_path):
    files = sorted(graded_folder(tmp_path / "photos", [1, 2, 3]).glob("*/*"))
    frame = pd.DataFrame(
        {"path": [file.relative_to(tmp_path) for file in files], "label": [int(file.parent.name) for file in files]}
    )
    run = fit("experiment=smoke", "seed=1", data=frame, output="a")
    frame.to_csv("labels.csv", index=False)
    assert not cli(
        "train", "experiment=smoke", "seed=1", "dataset=table", "dataset.file=labels.csv", "hydra.run.dir=b"
    ).error
    assert same_weights(run.path, tmp_path / "b") and run.metrics["test"] == metrics_of(tmp_path / "b")["test"]
    assert run.predictor.predict(run.predictions["path"])["prediction"].equals(run.predictions["prediction"])
    assert not cli("evaluate", "model=a", "output=scores").error


@pytest.mark.parametrize(
    ("overrides", "data", "message"),
    [
        (["sed=1"], None, "Did you mean seed"),
        (["photos"], None, "data="),
        ([], [1], "is a list"),
        ([], pd.DataFrame({"a": [1]}), "no header"),
    ],
)
def test_mistakes_raise(train, overrides, data, message):
    with pytest.raises(UserError, match=message):
        train(*overrides, data=data)


def test_a_stock_trainer(tmp_path):
    data = OrdinalDataModule(None, "experiment=smoke", "dataset.count=200")
    module, best = OrdinalModule(data), ModelCheckpoint(monitor="val_mae")
    callbacks = [EarlyStopping("val_loss", min_delta=99, patience=2), best, LearningRateMonitor()]
    trainer = Trainer(max_epochs=5, callbacks=callbacks, default_root_dir=tmp_path, **QUIET)
    trainer.fit(module, data)
    assert trainer.current_epoch == 3

    restored = OrdinalModule.load_from_checkpoint(best.best_model_path)
    assert trainer.validate(restored, data)[0]["val_mae"] == pytest.approx(best.best_model_score.item())
    rows = data.data.table.query("split == 'test'")
    table = load(best.best_model_path).predict([data.data.images.root / path for path in rows["path"]])
    assert trainer.test(module, data, ckpt_path="best")[0]["test_mae"] == pytest.approx(
        abs(table["prediction"] - rows["label"].values).mean()
    )
    assert [label for batch in trainer.predict(restored, data) for label in batch["prediction"]] == table[
        "prediction"
    ].tolist()
    assert table["lower"].notna().all()


def test_a_users_own_loader(tmp_path):
    ranks = torch.arange(60) % 3
    images = ranks[:, None, None, None] / 3 + torch.rand(60, 3, 16, 16, generator=torch.Generator().manual_seed(0)) / 3
    loader, module = (
        DataLoader(TensorDataset(images, ranks), 12),
        OrdinalModule(np.array(["low", "mid", "high"]), "backbone=tiny", "image_size=16"),
    )
    trainer = Trainer(max_epochs=12, default_root_dir=tmp_path, **QUIET)
    trainer.fit(module, loader, loader)
    assert trainer.callback_metrics["val_mae"] < 0.1
    assert trainer.predict(module, DataLoader(images[:3], 3))[0]["prediction"] == ["low", "mid", "high"]
    for wrong, message in (((images - 0.5, ranks), "not normalised"), ((images, ranks + 1), "indices from 0 to 2")):
        with pytest.raises(UserError, match=message):
            trainer.test(module, DataLoader(TensorDataset(*wrong), 12))


@pytest.mark.parametrize("backbone", ["backbone=one_conv", "backbone=timm backbone.name=my_timm_net image_size=32"])
def test_plugins_bring_a_head_a_backbone_and_a_reader(cli, tmp_path, backbone):
    keys = ["plugins=[example_plugin]", "head=two_layers", "dataset=by_first_digit", *backbone.split()]
    graded_folder(tmp_path / "photos", ["a", "b"])
    assert not cli("train", *keys, "dataset.root=photos", "trainer.max_steps=2", "hydra.run.dir=run").error
    assert model_of("run").spec.scale.ranks == (0, 1) and type(model_of("run").network.head).__name__ == "TwoLayers"
    assert not cli("predict", "model=run", "input=photos", "heatmaps=maps", keys[0]).error
    assert not cli("evaluate", "model=run", "output=scores", keys[0]).error
    with pytest.raises(UserError, match="built-in head"):
        register_head("coral")(object)


@pytest.mark.slow
def test_init_never_tests_on_what_any_ancestor_learned_from(train, tmp_path):
    def frame(subjects, views):
        rows = [(f"{subject}-{view}.png", subject % 3, f"p{subject}") for subject in subjects for view in views]
        return pd.DataFrame(rows, columns=["path", "label", "group"])

    files_at(tmp_path, frame(range(90), range(3))["path"])
    quick, learned, parent = ["trainer.max_steps=1", "optimizer.lr=1e-9", "head.refit=false"], set(), None
    # The second run lacks the first's images, and the third has only new views of those subjects.
    for name, data in enumerate([frame(range(30), [0, 1]), frame(range(30, 60), [0, 1]), frame(range(90), [2])]):
        run = train(*quick, f"init={parent}" if parent else "image_size=24", data=data, name=str(name))
        rows = rows_of(run / "splits.csv")
        tested = {row["group"] for row in rows if row["split"] == "test"}
        assert tested and not tested & learned
        learned |= {row["group"] for row in rows} - tested
        parent = run
    first, last = model_of(tmp_path / "0"), model_of(parent)
    assert last.spec.preprocessing.size == (24, 24)
    torch.testing.assert_close(*(list(model.network.parameters()) for model in (first, last)))


def test_init_knows_a_subjects_lone_new_image_and_a_copy_whose_original_is_gone(train, tmp_path):
    paths = [f"{n // 2 % 2}/s{n // 2}/{n % 2}.png" for n in range(60)]
    parent = train("trainer.max_steps=1", data=files_at(tmp_path / "old", paths), name="parent")
    for number, row in enumerate(row for row in rows_of(parent / "splits.csv") if row["split"] != "test"):
        blotches(tmp_path / "new" / row["path"].rpartition("/")[0] / "later.png", 100 + int(row["group"][1:]))
        Image.open(tmp_path / "old" / row["path"]).save(tmp_path / f"new/{row['label']}/copy{number}.jpg", quality=90)
    for number in range(20):
        blotches(tmp_path / f"new/{number % 2}/fresh{number}.png", 200 + number)
    run = train("trainer.max_steps=1", f"init={parent}", data="new")
    assert {row["path"][2:7] for row in rows_of(run / "predictions.csv")} == {"fresh"}


def test_fit_loses_no_file_of_the_users_and_no_run_to_a_typo(train, tmp_path):
    (tmp_path / "data.jsonl").write_text("mine")
    with pytest.raises(UserError, match="already holds"):
        train(data=pd.DataFrame({"path": ["a.png"], "label": [1]}), name=".")
    run = train("trainer.max_steps=1")
    before = {file: file.read_bytes() for file in run.glob("[!.]*.*")}
    with pytest.raises(UserError, match="no file"):
        fit("experiment=smoke", data=tmp_path / "mistyped.csv", output=tmp_path / "unread")
    with pytest.raises(UserError, match="no folder"):
        train("overwrite=true", data="phtoos")
    assert before == {file: file.read_bytes() for file in run.glob("[!.]*.*")}
    assert (tmp_path / "data.jsonl").read_text() == "mine"


def test_init_moves_to_a_new_scale_and_refuses_what_it_cannot_keep(train, trained, tmp_path):
    root = graded_folder(tmp_path / "photos", ["low", "high"])
    run = train(f"init={trained}", "dataset.ranks=[low,high]", "trainer.max_steps=5", data=root)
    assert (
        model_of(run).spec.scale.ranks == ("low", "high") and "with a new head" in metrics_of(run)["data"]["notes"][-1]
    )
    with pytest.raises(UserError, match="drop image_size"):
        train(f"init={trained}", "image_size=32", name="resized")
    with pytest.raises(UserError, match="none is left to test on"):
        seen = pd.read_csv(run / "splits.csv").query("split != 'test'")[["path", "label"]]
        train(f"init={run}", f"dataset.root={root}", data=seen, name="seen")
