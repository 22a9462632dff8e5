import httpx
import numpy as np
import pandas as pd
import pytest
import timm
import torch
from helpers import metrics_of, model_of, prepared, rows_of, table_at
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from web_helpers import serving

from coral_lightning import UserError, fit, load, run_command
from coral_lightning.model.cases import join_cases

TARGETS = ["dataset.targets=[size,colour]", "dataset.ranks={colour:[dull,bright]}"]
QUICK = ["experiment=smoke", "image_size=24", "dataset.groups=none"]


@pytest.fixture(scope="module")
def table(isolated, tmp_path_factory):
    """Cases of two to four images. One image of each has a disc whose size is the grade; the others have none."""
    root, random, rows = tmp_path_factory.mktemp("cases"), np.random.default_rng(0), []
    for case in range(150):
        size, is_bright, count = case % 3, case // 3 % 2, 2 + case % 7 % 3
        for view, is_worst in enumerate(random.permutation(count) == 0):
            image = Image.fromarray(
                random.integers(70, size=(24, 24, 3), dtype=np.uint8) + np.uint8([90 * is_bright, 0, 0])
            )
            x, y, radius = *random.uniform(9, 15, 2), 3 * size * is_worst + 1
            ImageDraw.Draw(image).ellipse([x - radius, y - radius, x + radius, y + radius], "white")
            image.save(root / (name := f"{random.integers(10**9)}.png"))
            colour = ["dull", "bright"][is_bright] if case % 5 else ""
            rows.append((name, f"E{case}", view, size * is_worst, size, colour, is_worst))
    pd.DataFrame(rows, columns=["path", "exam", "view", "own", "size", "colour", "worst"]).to_csv(
        root / "labels.csv", index=False
    )
    return root / "labels.csv"


@pytest.fixture(scope="module")
def run(table, tmp_path_factory):
    keys = [*TARGETS, "dataset.case_column=exam", "dataset.combine=max", "trainer.max_epochs=5", "batch_size=8"]
    return fit(*QUICK, *keys, data=table, output=tmp_path_factory.mktemp("run")).path


@given(st.lists(st.integers(0, 3), min_size=4, max_size=12), st.booleans())
def test_joining_cases_agrees_with_pandas(cases, takes_worst):
    values = torch.randn(len(cases), 2, generator=torch.Generator().manual_seed(len(cases)))
    found = join_cases(values, torch.tensor(cases), values[:, 0] if takes_worst else None)
    groups = pd.DataFrame(values.numpy()).groupby(np.array(cases))
    expected = values.numpy()[groups[0].transform("idxmax")] if takes_worst else groups.transform("mean")
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_cases_are_trained_scored_and_kept_whole(run, table):
    test, rows, splits = metrics_of(run)["test"], rows_of(run / "predictions.csv"), pd.read_csv(run / "splits.csv")
    assert test["n"] == len(rows) == splits.query("split == 'test'")["case"].nunique() == pytest.approx(30, abs=3)
    assert splits.groupby("case")["split"].nunique().max() == 1
    assert test["targets"]["size"]["mae"] < 0.2 and test["targets"]["colour"]["mae"] < 0.2
    assert test["targets"]["colour"]["n"] == sum(bool(row["colour_label"]) for row in rows) < test["n"]
    is_worst = pd.read_csv(table).set_index("path")["worst"]
    assert np.mean([is_worst[row["size_deciding_image"]] for row in rows if row["size_label"] != "0"]) > 0.9
    assert len(rows_of(run / "val_predictions.csv")) == metrics_of(run)["val"]["n"]
    assert "Test results: colour" in (run / "report.html").read_text()


def test_predict_grades_a_tables_cases_and_keeps_its_columns(run, table, tmp_path):
    source = pd.read_csv(table).sample(frac=1, random_state=0).assign(error="mine")
    source.assign(path=[str(table.parent / path) for path in source["path"]]).to_csv(tmp_path / "new.csv", index=False)
    found = load(run).predict(tmp_path / "new.csv").set_index("exam")
    assert list(found.index) == list(source["exam"].unique()) and set(found["input_error"]) == {"mine"}
    assert list(found)[:4] == ["path", "size_prediction", "size_lower", "size_upper"] and set(found["view"]) == {""}
    exams = source.set_index("path")["exam"]
    for row in rows_of(run / "predictions.csv"):
        assert found.loc[exams[row["path"]], "colour_prediction"] == row["colour_prediction"]
        assert found.loc[exams[row["path"]], "size_expected_error"] == pytest.approx(
            float(row["size_expected_error"]), abs=1e-4
        )


def test_a_case_with_an_unreadable_image_gets_no_grade(run, table):
    files = [table.parent / path for path in pd.read_csv(table)["path"][:2]]
    found = load(run).predict([files[0], "missing.png", files[1]], cases=["a", "a", "b"])
    assert found["error"].tolist() == ["missing.png: missing", ""] and found["size_prediction"].isna().tolist() == [
        True,
        False,
    ]


def test_a_model_of_single_images_refuses_cases(trained):
    with pytest.raises(UserError, match="cannot grade cases"):
        load(trained).predict([np.zeros((8, 8, 3), np.uint8)], cases=["a"])


def test_evaluate_finds_the_targets_and_cases_again(run, table, tmp_path):
    own = run_command("evaluate", f"model={run}", f"output={tmp_path / 'own'}")["test"]
    assert {name: part["mae"] for name, part in own["targets"].items()} == {
        name: part["mae"] for name, part in metrics_of(run)["test"]["targets"].items()
    }
    one = run_command(
        "evaluate",
        f"model={run}",
        "dataset=table",
        f"dataset.file={table}",
        "dataset.label_column=Colour",
        f"output={tmp_path / 'one'}",
    )
    assert list(one["test"]["targets"]) == ["colour"] and one["test"]["n"] == 120


def test_a_case_must_agree_with_itself(table):
    with pytest.raises(UserError, match="Images of one case have different labels"):
        prepared("table", file=str(table), label_column="own", case_column="exam")


def test_a_target_with_words_is_asked_for_its_own_order(table):
    with pytest.raises(UserError, match=r"For the target 'colour'(.|\n)*its own ranks"):
        prepared("table", file=str(table), targets=["size", "colour"])


@pytest.mark.slow
def test_report_ranks_only_runs_of_one_target_together(table, tmp_path, capsys):
    for name, keys in {"both": ["dataset.targets=[own,size]"], "own": ["dataset.label_column=own"]}.items():
        fit(*QUICK, *keys, "experiment=instant", "backbone=tiny", data=table, output=tmp_path / name)
    run_command("report", f"runs={tmp_path}")
    tables = [
        part for part in (tmp_path / "report/summary.md").read_text().split("## ") if part.startswith("Test results")
    ]
    assert [(part.splitlines()[0], part.count("tiny, coral")) for part in tables] == [
        ("Test results: table, own", 2),
        ("Test results: table, size", 1),
    ]


@pytest.mark.slow
def test_init_keeps_the_heads_of_the_same_targets(run, table, tmp_path):
    keys = [
        "dataset.targets=[own,colour]",
        f"init={run}",
        "optimizer.lr=1e-12",
        "trainer.max_steps=1",
        "head.refit=false",
    ]
    child = model_of(fit(*QUICK, *keys, data=table, output=tmp_path).path)
    torch.testing.assert_close(child.network.heads[1].linear.weight, model_of(run).network.heads[1].linear.weight)
    assert child.spec.scales["colour"].ranks == ("dull", "bright")


def test_merged_labels_become_one_rank(table, tmp_path):
    source = pd.read_csv(table)
    dataset = prepared(
        **table_at(tmp_path, path=source["path"], label=source["view"]), root=table.parent, ranks=[0, [1, 2], 3]
    )
    assert dataset.target.scale.ranks == ("0", "1 or 2", "3")
    assert np.array_equal(dataset.target.ranks, source.sort_values("path")["view"].map({0: 0, 1: 1, 2: 1, 3: 2}))


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_an_exported_file_grades_cases_too(run, table, tmp_path, precision):
    run_command("export", f"model={run}", f"precision={precision}", f"output={tmp_path / 'model.onnx'}")
    ours, theirs = (load(model).predict(table) for model in (run, tmp_path / "model.onnx"))
    names = ["exam", "size_prediction", "colour_prediction", "images", *["size_deciding_image"] * (precision == "fp32")]
    assert list(ours) == list(theirs) and (ours[names] == theirs[names]).all(axis=1).mean() >= (
        1 if precision == "fp32" else 0.9
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys", [["trainer.devices=2", "trainer.max_epochs=5"], ["experiment=instant", "backbone=tiny"]]
)
def test_cases_on_two_devices_and_in_closed_form(table, tmp_path, keys):
    test = fit(*QUICK, *TARGETS, "dataset.case_column=exam", *keys, data=table, output=tmp_path).metrics["test"]
    assert all(part["mae"] < 0.6 * part["baseline_mae"] for part in test["targets"].values())


@pytest.mark.parametrize("cases", [[], ["dataset.case_column=exam"]])
@pytest.mark.slow
def test_targets_train_on_kept_outputs_of_frozen_stages(table, tmp_path, cases):
    torch.save(timm.create_model("test_convnext", num_classes=0).state_dict(), weights := tmp_path / "weights.pt")
    backbone = ["backbone=timm", "backbone.name=test_convnext", f"backbone.pretrained={weights}", "backbone.frozen=1"]
    keys = [*QUICK, *TARGETS, *backbone, *cases, "image_size=32", "augment=false", "trainer.max_epochs=3"]
    test = fit(*keys, data=table, output=tmp_path / "run").metrics["test"]
    assert test["targets"]["colour"]["mae"] < 0.2


@pytest.mark.slow
def test_left_out_predictions_are_saved_for_targets_with_blanks(table, tmp_path):
    run = fit(*QUICK, *TARGETS, "experiment=instant", "backbone=tiny", data=table, output=tmp_path)
    rows = rows_of(tmp_path / "val_predictions.csv")
    assert len(rows) == run.metrics["val"]["n"] and {row["size_prediction"] for row in rows} == {"0", "1", "2"}
    colours = [row for row in rows if row["colour_prediction"]]
    assert len(colours) == run.metrics["val"]["targets"]["colour"]["n"] < len(rows)


@pytest.mark.slow
def test_serve_grades_cases_and_refuses_one_without_a_name(run, table):
    files = [("files", (path, (table.parent / path).read_bytes())) for path in pd.read_csv(table)["path"][:2]]
    with serving("serve", f"model={run}") as server:
        (row,) = httpx.post(f"{server.url}predict?pictures=true", files=files, data={"cases": ["a", "a"]}).json()
        assert httpx.post(f"{server.url}predict", files=files, data={"cases": ["a", " "]}).status_code == 400
    assert row["images"] == 2 and list(row["pictures"]["heatmaps"]) == ["size", "colour"]
