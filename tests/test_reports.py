import json
import re
import shutil
import statistics

import pytest
from helpers import ROOT, graded_folder, metrics_of, rows_of


def test_the_run_page_is_self_contained_and_holds_no_user_images(trained):
    page = (trained / "report.html").read_text()
    sources = re.findall(r'(?:src|href)="([^,"]*)', page)
    assert sources == ["data:image/svg+xml;base64"] * 10
    assert f"{metrics_of(trained)['test']['mae']:.3f}" in page and "coral_lightning.train experiment=smoke" in page


def test_users_text_stays_text_and_images_come_on_request(train, cli, tmp_path):
    labels = ["<script>$x^", "=cmd"]
    root = graded_folder(tmp_path / "photos", labels)
    run = train(
        "dataset=folder", f"dataset.root={root}", f"dataset.ranks={labels}", "embed_images=true", "trainer.max_steps=1"
    )
    page = (run / "report.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;" in page and "data:image/jpeg" in page
    assert not cli("report", f"runs={run}", "output=out").error
    assert not any(cell.startswith("=") for row in rows_of(run / "splits.csv") for cell in row.values())


def test_three_test_patients_get_no_error_bars_and_no_verdict(cli, tmp_path):
    files = sorted(graded_folder(tmp_path / "photos", [0, 1, 2], 30).glob("*/*"))
    splits = ["test"] * 3 + ["val"] * 2 + ["train"] * 5
    rows = [f"{file},{file.parent.name},p{index % 10},{splits[index % 10]}" for index, file in enumerate(files)]
    (tmp_path / "labels.csv").write_text("\n".join(["path,label,patient,split", *rows]))
    keys = ["experiment=smoke", "dataset=table", "dataset.file=labels.csv", "dataset.group_column=patient"]
    printed = cli("train", *keys, "trainer.max_steps=1,2", "hydra.sweep.dir=runs", "-m").out
    test = metrics_of(tmp_path / "runs/0")["test"]
    assert (test["n"], test["subjects"], set(test["ci"].values())) == (27, 3, {None})
    comparison = cli("report", "runs=runs").out
    for text in (printed, (tmp_path / "runs/0/report.html").read_text(), comparison):
        assert "too few subjects (3, where 5 are needed)" in text
    assert "No verdict is possible with too few subjects (3," in comparison and "dataset.fold=0,1,2,3,4" in printed


@pytest.mark.slow
def test_sixty_images_get_error_bars_and_keys_that_cross_validate(cli, tmp_path):
    keys = ["train", "experiment=smoke", "dataset.count=60", "trainer.max_steps=1"]
    advice = re.search(
        r"add to this command: (.*)\n  then run: coral-lightning (.*)", cli(*keys, "hydra.run.dir=run").out
    )
    low, high = metrics_of(tmp_path / "run")["test"]["ci"]["mae"]
    assert low < metrics_of(tmp_path / "run")["test"]["mae"] < high
    for arguments in ([*keys, *advice[1].split()], advice[2].split(), ["evaluate", "model=run", "output=scores"]):
        outcome = cli(*arguments)
        assert not outcome.error and "Cross-validate" not in outcome.out
    assert rows_of(tmp_path / "outputs/folds/report/summary.csv")[0]["n"] == "60"


def test_stored_folds_without_probabilities_are_still_reported(cli, tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/run_v1", tmp_path / "run")
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("fold: null", "fold: 0"))
    rows = [f"{row['path']},{row['label']},5" for row in rows_of(run / "splits.csv") if row["split"] == "test"]
    (run / "predictions.csv").write_text("\n".join(["path,label,prediction", *rows]))
    assert "was edited" in cli("report", "runs=run", "output=out").error
    metrics = metrics_of(run)
    metrics["test"]["mae"] = statistics.mean(abs(int(row.split(",")[1]) - 5) for row in rows)
    (run / "metrics.json").write_text(json.dumps(metrics))
    assert "stored no probabilities" in cli("report", "runs=run", "output=out").out
    assert len(rows_of(tmp_path / "out/out_of_fold.csv")) == len(rows) and not rows_of(tmp_path / "out/suspects.csv")


@pytest.mark.slow
def test_only_seeds_are_averaged(cli, tmp_path):
    quick = ["experiment=smoke", "dataset.count=100", "trainer.max_steps=2"]
    assert not cli("train", *quick, "head=coral,or_cnn", "seed=0,1", "hydra.sweep.dir=runs", "-m").error
    assert not cli("train", *quick, "batch_size=8", "seed=2", "hydra.run.dir=runs/small").error
    shutil.copytree("runs/0", "runs/copy")
    shutil.copytree("runs/1", "runs/cut", ignore=shutil.ignore_patterns("metrics.json"))
    assert not cli("report", "runs=runs", "output=out").error

    rows = rows_of(tmp_path / "out/summary.csv")
    assert [row["val_mae"] for row in rows] == sorted((row["val_mae"] for row in rows), key=float)
    rows.sort(key=lambda row: (row["seeds"], row["head"]))
    assert [(row["head"], row["seeds"]) for row in rows] == [("coral", "0 1"), ("or_cnn", "0 1"), ("coral", "2")]
    errors = [metrics_of(tmp_path / f"runs/{job}")["test"]["mae"] for job in (0, 1)]
    assert float(rows[0]["mae_mean"]) == pytest.approx(statistics.mean(errors))
    assert float(rows[0]["mae_sd"]) == pytest.approx(statistics.stdev(errors))
    assert rows[2]["name"].endswith("batch_size=8") and not rows[0]["published_mae"]
    markdown = (tmp_path / "out/summary.md").read_text()
    assert "| cut | unfinished |" in markdown and "| copy | repeats" in markdown
    assert (tmp_path / "out/report.html").read_text().count("data:image/svg") == 3


@pytest.mark.slow
def test_folds_are_pooled_compared_fairly_and_searched_for_wrong_labels(cli, tmp_path):
    root = graded_folder(tmp_path / "photos", [0, 1, 2], 40)
    for name in ("0_0.png", "0_1.png"):
        (root / "0" / name).rename(root / "2" / name)
    keys = ["experiment=smoke", "dataset=folder", "dataset.root=photos", "image_size=24", "dataset.folds=3"]
    sweep = ["dataset.fold=0,1,2", "trainer.max_steps=1,40", "hydra.sweep.dir=runs", "-m"]
    assert not cli("train", *keys, "seconds_between_saves=99", *sweep).error
    page = cli("report", "runs=runs", "output=out").out
    good, bad = rows_of(tmp_path / "out/summary.csv")
    assert (good["runs"], good["n"], good["folds"]) == ("3", "120", "0 1 2") and good["name"].endswith("max_steps=40")
    assert "max_steps=40 is better, beyond the noise" in page and "missing" not in page
    pooled = [row for row in rows_of(tmp_path / "out/out_of_fold.csv") if row["settings"] == good["name"]]
    assert len({row["path"] for row in pooled}) == len(pooled) == 120
    assert float(good["mae_mean"]) == pytest.approx(statistics.mean(abs(float(row["deviation"])) for row in pooled))
    assert (
        float(good["median_mae_low"])
        < float(good["median_mae_mean"])
        < float(good["median_mae_high"])
        < float(bad["mae_mean"])
    )

    for job in "024":
        shutil.rmtree(f"runs/{job}")
    assert not cli("report", "runs=runs", "output=out").error
    assert {row["path"] for row in rows_of(tmp_path / "out/suspects.csv")[:2]} == {"2/0_0.png", "2/0_1.png"}
    shutil.rmtree("runs/5")
    assert "missing fold 2," in cli("report", "runs=runs", "output=out").out
