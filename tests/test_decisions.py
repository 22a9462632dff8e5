"""`calibrate`, operating points, `compare`, stress, and what the report and the model card say for a paper."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import blotches, graded_folder, metrics_of, rows_of, run_process, synthetic_root, table_at
from PIL import Image
from scipy import special
from sklearn.metrics import roc_auc_score

from coral_lightning import UserError, fit, load, run_command
from coral_lightning.data.augment import DRAWS_PER_IMAGE, augment
from coral_lightning.data.images.preprocessing import Size
from coral_lightning.inference.stress import CHANGES
from coral_lightning.model.calibration import site
from coral_lightning.model.spec import TargetSpec
from coral_lightning.ordinal.predictions import Predictions, with_decisions
from coral_lightning.ordinal.scale import Scale
from coral_lightning.scoring.decisions import decision_metrics, threshold_metrics
from coral_lightning.scoring.operating_points import choose_operating_point
from coral_lightning.settings import AugmentSettings

SPEC = TargetSpec("", Scale(tuple(range(5))))


def simulated(random, count, bias=0.0, each=1):
    """A CORAL model whose score is off by `bias` grades. A subject's images share most of their error."""
    truth = np.repeat(random.uniform(-0.5, 4.5, count), each)
    errors = np.repeat(random.logistic(0, 0.3, count), each) + random.normal(0, 0.05, count * each)
    above = special.expit(((truth + bias + errors)[:, None] - np.arange(4) - 0.5) / 0.3)
    probabilities = -np.diff(above, axis=1, prepend=1, append=0)
    names = np.char.zfill(np.arange(count * each).astype(str), 6).astype(object)
    groups = np.repeat(np.arange(count), each).astype(str).astype(object)
    return Predictions(SPEC.scale, names, truth.round(), (above > 0.5).sum(1), groups, probabilities=probabilities)


@pytest.mark.parametrize(("subjects", "each"), [(90, 1), (400, 1), (90, 6)])
def test_the_promises_of_an_operating_point_hold_with_95_percent_confidence(subjects, each):
    random = np.random.default_rng(0)
    future, found = simulated(random, 20_000), []
    is_positive = future.true >= 3
    for _ in range(200):
        sample = simulated(random, subjects + 30, each=each)
        decisions = with_decisions(future, choose_operating_point(sample, 3, 0.9, 0.8)).decisions
        found.append([(decisions[is_positive] != 0).mean(), (decisions[~is_positive] != 1).mean()])
    assert ((np.array(found) >= [0.9, 0.8]).mean(0) >= 0.93).all()
    assert subjects < 400 or np.mean(found, 0)[0] < 0.96  # and with enough subjects it is not timid


@pytest.mark.parametrize(("share", "needed"), [(0.9, 29), (0.95, 59), (0.99, 299)])
def test_too_few_positives_are_refused_with_the_number_needed(share, needed):
    found = simulated(np.random.default_rng(0), 2000, each=2)
    positives = found[found.true >= 2]
    assert choose_operating_point(positives[np.arange(2 * needed)], 2, share, None).sensitivity == share
    with pytest.raises(UserError, match=f"takes {needed} subjects graded 2 or higher, and there are {needed - 1}"):
        choose_operating_point(positives[np.arange(2 * needed - 2)], 2, share, None)


def test_what_lies_between_the_thresholds_or_is_unfamiliar_is_referred():
    found = simulated(np.random.default_rng(0), 2000)
    point = choose_operating_point(found, 2, 0.98, 0.98)
    decided = with_decisions(replace(found, unfamiliar=np.arange(2000) < 50), point)
    chances = found.probabilities[:, 2:].sum(1)
    is_between = (point.no_below <= chances) & (chances < point.yes_from)
    assert is_between.any() and np.array_equal(decided.decisions == 2, is_between | decided.unfamiliar)
    assert decision_metrics(decided, point)["referred"] == (decided.decisions == 2).mean()


@pytest.mark.parametrize(("count", "bias"), [(30, 0.0), (30, 0.5), (100, 0.5), (100, -1.0)])
def test_a_few_images_remove_a_sites_bias_and_do_no_harm_without_one(count, bias):
    random = np.random.default_rng(0)
    future = simulated(random, 4000, bias)
    errors = np.array(
        [site.adjust(future, site.fit_adjustment(simulated(random, count, bias)), SPEC).errors for _ in range(40)]
    )
    before, after = np.abs(future.errors).mean(), np.abs(errors).mean(1)
    assert after.mean() < (0.9 if bias else 1.03) * before and after.max() < 1.25 * before
    assert count < 100 or np.abs(errors.mean(1)).mean() < 0.3 * abs(future.errors.mean())


def test_auc_agrees_with_scikit_learn_and_the_intervals_of_a_threshold_hold():
    random = np.random.default_rng(0)
    true = threshold_metrics(simulated(random, 40_000), prevalence=0.05)[2]
    samples = [simulated(random, 60, each=3) for _ in range(100)]
    rows = [threshold_metrics(sample, prevalence=0.05)[2] for sample in samples]
    assert rows[0]["auc"] == pytest.approx(
        roc_auc_score(samples[0].true > 2, samples[0].probabilities[:, 3:].sum(1)), abs=1e-3
    )
    hits, alarms = 0.05 * true["sensitivity"], 0.95 * (1 - true["specificity"])
    assert true["ppv_at_prevalence"] == pytest.approx(hits / (hits + alarms))
    for name in rows[0]["ci"]:
        assert np.mean([row["ci"][name][0] <= true[name] <= row["ci"][name][1] for row in rows]) >= 0.92, name


@pytest.fixture(scope="module")
def harsh_site(isolated, tmp_path_factory):
    """New images, whose readers grade two higher than the model's did."""
    root = graded_folder(tmp_path_factory.mktemp("site"), range(1, 11), 24, seed=5)
    files = sorted(root.glob("*/*"))
    table = pd.DataFrame({"path": files, "label": [min(10, int(file.parent.name) + 2) for file in files]})
    table.assign(split=["val", "test"] * 120, age=np.arange(240) % 60 + 20).to_csv(root / "labels.csv", index=False)
    return ["dataset=table", f"dataset.file={root / 'labels.csv'}", "dataset.groups=none"]


def check_calibration(model, harsh_site, output):
    result = run_command(
        "calibrate", f"model={model}", *harsh_site, "split=val", "at_least=6", "sensitivity=0.9", f"output={output}"
    )
    test = run_command("evaluate", f"model={output}", *harsh_site, f"output={output.parent / 'scores'}")["test"]
    assert result["before"]["bias"] < -1 and abs(result["after"]["bias"]) < 0.3 and abs(test["bias"]) < 0.3
    assert result["before"]["coverage"] < 0.6 and test["coverage"] > 0.8 and test["decision"]["sensitivity"] >= 0.9
    assert {row["decision"] for row in rows_of(output.parent / "scores/predictions.csv")} >= {"yes", "no"}
    return test


def test_calibrate_adapts_a_checkpoint_and_a_second_time_changes_little(trained, harsh_site, tmp_path, capsys):
    check_calibration(trained, harsh_site, tmp_path / "site.ckpt")
    again = run_command(
        "calibrate", f"model={tmp_path / 'site.ckpt'}", *harsh_site, f"output={tmp_path / 'again.ckpt'}"
    )
    assert abs(again["before"]["bias"]) < 0.3 and "operating point was dropped" in capsys.readouterr().out
    assert (
        abs(
            run_command("evaluate", f"model={tmp_path / 'again.ckpt'}", *harsh_site, f"output={tmp_path / 'last'}")[
                "test"
            ]["bias"]
        )
        < 0.3
    )
    with pytest.raises(UserError, match="as it was then"):
        load(tmp_path / "site.ckpt", flip=True)


@pytest.mark.slow
def test_an_onnx_file_is_calibrated_without_torch_as_its_checkpoint_is(trained, harsh_site, tmp_path):
    import onnxruntime

    run_command("export", f"model={trained}", f"output={tmp_path / 'plain.onnx'}")
    ours = check_calibration(trained, harsh_site, tmp_path / "site.ckpt")
    theirs = check_calibration(tmp_path / "plain.onnx", harsh_site, tmp_path / "site.onnx")
    assert (theirs["mae"], theirs["coverage"]) == pytest.approx((ours["mae"], ours["coverage"]), abs=0.02)
    run_command("export", f"model={tmp_path / 'site.ckpt'}", f"output={tmp_path / 'exported.onnx'}")
    for name in ("site.onnx", "exported.onnx"):
        predictor, folder = load(tmp_path / name), synthetic_root(trained) / "4"
        pixels = np.stack([predictor.preprocessings[0].load(file) for file in sorted(folder.iterdir())])
        outputs = onnxruntime.InferenceSession(tmp_path / name).run(["decision", "lower"], {"pixels": pixels})
        found = predictor.predict(folder)
        assert [["no", "yes", "refer"][index] for index in outputs[0]] == found["decision"].tolist()
        assert outputs[1].tolist() == found["lower"].tolist()
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError('torch')")
    keys = ["model=plain.onnx", *harsh_site, "output=without.onnx"]
    assert run_process("calibrate", *keys, cwd=tmp_path).returncode == 0  # its folder comes first on the path


@pytest.mark.slow
def test_calibrate_says_when_the_network_itself_must_adapt(trained, harsh_site, tmp_path, capsys):
    table = pd.read_csv(harsh_site[1].partition("=")[2])
    table.assign(label=np.random.default_rng(0).permutation(table["label"])).to_csv(tmp_path / "other.csv", index=False)
    run_command(
        "calibrate",
        f"model={trained}",
        "dataset=table",
        f"dataset.file={tmp_path / 'other.csv'}",
        f"output={tmp_path / 'a.ckpt'}",
    )
    assert "train with init=" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ([], "Give a new site's"),
        (["at_least=5"], "sensitivity="),
        (["at_least=1", "sensitivity=0.9"], "above the lowest"),
        (["at_least=5", "sensitivity=90"], "share between"),
        (["at_least=5", "sensitivity=0.99"], "takes 299 subjects"),
    ],
)
def test_calibrate_refuses(trained, tmp_path, keys, message):
    with pytest.raises(UserError, match=message):
        run_command("calibrate", f"model={trained}", *keys, f"output={tmp_path / 'a.ckpt'}")
    assert not list(tmp_path.glob("*.ckpt"))


def test_compare_pairs_the_models_and_leaves_out_what_they_learned_from(trained, train, tmp_path):
    weak, root = train("dataset.count=500", "trainer.max_steps=1", "image_size=24"), synthetic_root(trained)
    metrics = run_command(
        "compare", f"models=[{weak},{trained}]", "dataset=folder", f"dataset.root={root}", "output=compared"
    )
    (difference,), maes = metrics["differences"], [metrics_of(run)["test"]["mae"] for run in (weak, trained)]
    assert (metrics["n"], metrics["left_out"]) == (100, 400) and difference["first"] == str(weak)
    assert difference["mae"] == pytest.approx(maes[0] - maes[1]) and difference["ci"][0] > 0
    assert difference["changed"] == len(rows_of(tmp_path / "compared/changed.csv")) > 0


def test_stress_shows_what_a_model_cannot_take(trained, tmp_path):
    test = run_command("evaluate", f"model={trained}", "stress=true", f"output={tmp_path}")["test"]
    rows = {row["change"]: row for row in test["stress"]}
    assert list(rows) == list(CHANGES) and (rows["none"]["mae"], rows["none"]["changed"]) == (test["mae"], 0)
    assert rows["crop, to 90%"]["advice"] == "dataset.augment.min_scale=0.85"  # the grade is the disc's size
    assert not rows["mirror, left to right"]["advice"]
    assert all(row["unfamiliar"] == 1 for name, row in rows.items() if name.startswith("padding"))


@pytest.mark.parametrize("key", ["tint", "blur", "noise"])
def test_the_keys_that_stress_names_vary_the_images(key):
    pixels, draws = torch.randint(60, 200, (16, 12, 12, 3), dtype=torch.uint8), torch.rand(16, DRAWS_PER_IMAGE)
    changes = augment(pixels, draws, Size(12, 12), AugmentSettings(**{key: 1.0 if key == "blur" else 0.1})) - pixels
    assert 1 < changes.abs().mean() < 30 and abs(changes.mean()) < 5


def test_the_report_names_its_split_and_bins_numbers(trained, harsh_site, tmp_path):
    test = run_command(
        "evaluate", f"model={trained}", *harsh_site, "split=val", "prevalence=0.1", f"output={tmp_path}"
    )["test"]
    assert list(test["by"]["age"]) == ["20 to 34", "36 to 48", "50 to 64", "66 to 78"]
    assert all(part["ci"]["mae"][0] < part["mae"] < part["ci"]["mae"][1] for part in test["by"]["age"].values())
    page = (tmp_path / "report.html").read_text()
    assert "Validation results" in page and "Test results" not in page and "PPV at 10%" in page


def test_the_model_card_has_the_scores_and_gaps_but_no_path_or_id(train, tmp_path):
    files = sorted(graded_folder(tmp_path / "secret-clinic", [0, 1, 2], 14).glob("*/*"))
    table = pd.DataFrame(
        {"path": files, "label": [file.parent.name for file in files], "patient": [f"Meier{n // 2}" for n in range(42)]}
    ).assign(scanned_by=["Dr Meier", "Dr Meiers"] * 21)
    run = train("image_size=16", data=table)
    card = (run / "model-card.md").read_text()
    assert (
        f"{metrics_of(run)['test']['mae']:.3f}" in card and card.count("> TO FILL IN") >= 4 and "there are 21" in card
    )
    assert not re.search(rf"secret|Meier|\.png|{tmp_path.name}", card)


def test_a_calibrated_model_knows_the_images_that_calibrated_it(trained, harsh_site, tmp_path):
    site = tmp_path / "site.ckpt"
    run_command("calibrate", f"model={trained}", *harsh_site, "split=val", f"output={site}")
    test = run_command("evaluate", f"model={site}", *harsh_site, "split=all", f"output={tmp_path / 'scores'}")["test"]
    assert test["calibrated_on"] == 120 and test["unseen"]["n"] <= 120
    with pytest.raises(UserError, match="to train or to calibrate"):
        run_command("compare", f"models=[{trained},{site}]", *harsh_site, "split=val", f"output={tmp_path / 'both'}")


@pytest.fixture(scope="module")
def clinics(isolated, tmp_path_factory):
    """Two sites that both number their patients from 0, and models of the first one's columns."""
    root = tmp_path_factory.mktemp("clinics")
    for seed, name in enumerate("ab"):
        files = [blotches(root / name / f"{number}.png", 1000 * seed + number) for number in range(120)]
        table_at(root, f"{name}.csv", path=files, kl=[0, 1] * 60, pain=[0, 0, 1, 1] * 30, patient=range(120))
    models = {name: [f"dataset.label_column={name}"] for name in ("kl", "pain")}
    models |= {"both": ["dataset.targets=[kl,pain]"], "cases": [*models["kl"], "dataset.case_column=patient"]}
    for name, keys in models.items():
        quick = ["experiment=instant", "backbone=tiny", "image_size=32", "dataset.group_column=patient"]
        fit(*quick, *keys, data=root / "a.csv", output=root / name)
    return root


def test_patients_with_the_same_numbers_at_a_new_site_can_be_renamed(clinics, cli):
    keys = [f"model={clinics}/kl", "dataset=table", f"dataset.file={clinics}/b.csv", "dataset.label_column=kl"]
    assert "96 images or cases count as learned from only" in cli("calibrate", *keys, "output=1.ckpt").out
    assert run_command("calibrate", *keys, "dataset.group_column='b-{patient}'", "output=2.ckpt")["after"]["n"] == 120


def test_copies_of_training_images_count_as_trained_on(clinics, tmp_path):
    table = pd.read_csv(clinics / "a.csv").drop(columns="patient")
    for number, path in enumerate(table["path"]):
        Image.open(path).save(tmp_path / f"{number}.jpg", quality=95)
    table.assign(path=[f"{number}.jpg" for number in range(120)]).to_csv(tmp_path / "saved.csv", index=False)
    for file, count in (tmp_path / "saved.csv", 96), (clinics / "b.csv", 0):
        keys = ["dataset=table", f"dataset.file={file}", "dataset.label_column=kl", f"output={tmp_path / file.stem}"]
        assert run_command("evaluate", f"model={clinics}/kl", *keys)["test"]["trained_on"] == count


@pytest.mark.parametrize(
    ("names", "message"),
    [("kl pain", "different columns"), ("pain both", "different columns"), ("kl cases", "cases grades cases and")],
)
def test_compare_refuses_models_of_different_tasks(clinics, cli, names, message):
    models = ",".join(f"{clinics}/{name}" for name in names.split())
    assert message in cli("compare", f"models=[{models}]", "target=kl", "output=compared").error


@pytest.mark.slow
def test_a_target_keeps_its_operating_point_only_at_the_site_that_set_it(clinics, tmp_path):
    def points(model, site, target):
        data = ["dataset=table", f"dataset.file={clinics}/{site}.csv", "dataset.group_column='new-{patient}'"]
        promise = [f"dataset.targets=[{target}]", f"target={target}", "at_least=1", "sensitivity=0.5"]
        run_command("calibrate", f"model={model}", *data, *promise, f"output={tmp_path}/{site}-{target}.ckpt")
        return [bool(part.operating_point) for part in load(tmp_path / f"{site}-{target}.ckpt").description.targets]

    assert points(clinics / "both", "b", "kl") == [True, False]
    assert points(tmp_path / "b-kl.ckpt", "b", "pain") == [True, True]
    assert points(tmp_path / "b-pain.ckpt", "a", "kl") == [True, False]


def test_run_command_sends_training_to_fit():
    with pytest.raises(UserError, match=r"coral_lightning\.fit"):
        run_command("train", "experiment=smoke")
