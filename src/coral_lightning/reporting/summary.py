"""A run's results in words and rows, shared by the terminal and the page."""

from itertools import chain
from typing import Any

from coral_lightning.errors import listing
from coral_lightning.runs.directory import sections
from coral_lightning.scoring.confidence import too_few_subjects
from coral_lightning.scoring.scores import NO_BETTER

_LEAKS = {
    "identical": "are identical to",
    "copy": "are copies of",
    "same_group": "share their subject with",
}
_MANY_UNFAMILIAR = 0.1
_ENOUGH_IMAGES, _ENOUGH_SUBJECTS = 100, 30


def number(value: float | None, style: str = ".3f") -> str:
    return "-" if value is None else format(value, style)


def span(interval: list[float] | None, style: str = ".3f") -> str:
    return "" if interval is None else f"{interval[0]:{style}} to {interval[1]:{style}}"


def headline(test: dict[str, Any]) -> list[tuple[str, str, str, str]]:
    """Return a row for each metric: its name, the model's score, the confidence interval and the baseline's score."""

    def row(name: str, key: str, style: str = ".3f") -> tuple[str, str, str, str]:
        baseline = number(test[f"baseline_{key}"], style) if f"baseline_{key}" in test else ""
        is_withheld = key in test["ci"] and test["ci"]["mae"] is None
        interval = "too few subjects" if is_withheld else span(test["ci"].get(key), style)
        return name, number(test[key], style), interval, baseline

    rows = [
        row("MAE", "mae"),
        row("RMSE", "rmse"),
        row("Accuracy", "accuracy", ".1%"),
        row("Quadratic kappa", "kappa"),
        row("MAE, mean over ranks", "macro_mae"),
        row("Inconsistencies per image", "inconsistencies", ".3g"),
    ]
    if (unseen := test.get("unseen", {"n": 0}))["n"]:
        interval = span(unseen["ci"]["mae"]) or "too few subjects"
        rows.insert(1, ("MAE, without the leaks", number(unseen["mae"]), interval, ""))
    if test["cost"] != "absolute":
        rows.append(row(f"Mean cost ({test['cost']})", "mean_cost"))
        rows.append(("  with least-cost decoding", number(test["least_cost_decoding"]["mean_cost"]), "", ""))
    if test["coverage"] is not None:
        rows.append(row(f"{100 * test['level']:g}% interval: coverage", "coverage", ".1%"))
        rows.append(row(f"{100 * test['level']:g}% interval: mean width", "mean_width"))
    if test["unfamiliar"] is not None:
        rows.append(row("Flagged as unfamiliar", "unfamiliar", ".1%"))
    return rows


def baseline_remark(test: dict[str, Any]) -> str:
    ranks = [test["baseline_predictions"][name] for name in ("mae", "rmse", "accuracy")]
    mae, rmse, accuracy = (f"{rank:g}" if isinstance(rank, float) else rank for rank in ranks)
    if mae == rmse == accuracy:
        return f"The baseline always predicts {mae}."
    return f"The baseline always predicts {mae} for MAE, {rmse} for RMSE and {accuracy} for accuracy."


def data_remarks(data: dict[str, Any], more_in: str = "metrics.json") -> list[str]:
    """Sentences about the data. They list a few of the faulty images, and name the file that has more."""
    images = data["images"]
    remarks = ["Images: " + ", ".join(f"{count:,} {split}" for split, count in images.items())]
    for split, leaks in data["leaks"].items():
        for kind, count in leaks.items():
            if count:
                share = f"{count:,} of {images[split]:,} {split} images ({count / images[split]:.1%})"
                earlier = "validation" if kind.endswith("_val") else "training"
                remarks.append(f"Leak: {share} {_LEAKS[kind.removesuffix('_val')]} a {earlier} image.")
    if conflicts := data.get("conflicts"):
        lines = [", ".join(f"{path}: {label}" for path, label in list(labels.items())[:4]) for labels in conflicts]
        remarks.append(
            f"{sum(map(len, conflicts)):,} images are identical to one with a different label (see "
            f"{more_in}):\n{listing(lines, most=3)}"
        )
    if skipped := [f"{path}: {reason}" for path, reason in data["skipped"].items()]:
        remarks.append(f"Left out {len(skipped):,} bad images (see {more_in}):\n{listing(skipped, most=10)}")
    return remarks + data["notes"]


def warnings_of(test: dict[str, Any]) -> list[str]:
    """The warnings about one target's scores."""
    counted = {
        "trained_on": "were trained on, which flatters these scores",
        "validated_on": "were used to choose the epoch and calibrate the intervals",
        "calibrated_on": "were given to calibrate, or show a subject that was, which flatters these scores",
        "outside_range": "have labels outside the model's range, and count at their true error",
    }
    found = [f"{test[key]:,} of {test['n']:,} images {wording}." for key, wording in counted.items() if test.get(key)]
    if unseen := test.get("unseen"):
        clean = f"On the {unseen['n']:,} test images that do not leak, the MAE is {number(unseen.get('mae'))}."
        found.append(f"Leaks flatter these scores. {clean if unseen['n'] else 'Every test image leaks.'}")
    decision = test.get("decision", {"promised": {}})
    for name, promised in decision["promised"].items():
        if promised and decision["ci"][name] and decision["ci"][name][1] < promised:
            found.append(
                f"The {name} is below what was promised, so these images differ from those that set it. Run calibrate."
            )
    if test["ci"]["mae"] is None:
        reason = too_few_subjects(test["subjects"], test["effective_subjects"])
        found.append(f"No confidence interval is given, because the test set has {reason}.")
    if (share := test["unfamiliar"] or 0) > _MANY_UNFAMILIAR:
        found.append(
            f"{share:.0%} of the images are unlike the training images, so their intervals span the whole scale."
        )
    return test["warnings"] + found


def all_warnings(whole: dict[str, Any]) -> list[str]:
    """The warnings about every target. One that concerns only some of them names those."""
    met = {key: whole[key] for key in ("trained_on", "validated_on", "calibrated_on") if key in whole}
    by_target = {name: warnings_of(test | met) for name, test in sections(whole).items()}
    found = []
    for warning in dict.fromkeys(chain(*by_target.values())):
        names = [name for name, own in by_target.items() if warning in own]
        found.append(warning if len(names) == len(by_target) else f"For {', '.join(names)}: {warning}")
    return found


def likely_cause(test: dict[str, Any], training: dict[str, Any], is_pretrained: bool) -> list[str]:
    """Guess from the training loss why a model has not clearly beaten the baseline."""
    if not any(NO_BETTER in warning for warning in test["warnings"]):
        return []
    if not training["history"]:
        return ["Likely cause: the frozen backbone does not show the label. Train without experiment=instant."]
    losses, lr = [record["train_loss"] for record in training["history"]], training["lr"]
    fall = 1 - losses[-1] / losses[0] if losses[0] else 0
    if test["mae"] < 0.75 * test["baseline_mae"]:
        cause = "the test set is too small to prove the gain. Add images of more subjects"
    elif fall < -0.05:
        cause = f"the loss rose, so the learning rate is too high. Try optimizer.lr={lr / 5:.1g}"
    elif fall > 0.5:
        cause = "the model fits the training images but no others. Check the labels, add images, or raise image_size"
    elif training["steps"] < (50 if is_pretrained else 300):
        cause = (
            f"{training['steps']} steps were too few at the learning rate {lr:.1g}. "
            "Raise trainer.max_epochs or optimizer.lr"
        )
    else:
        cause = (
            f"the loss hardly fell, so the learning rate is too low or the images do not show the label. "
            f"Try optimizer.lr={lr * 10:.1g}, then a larger image_size, and check the labels"
        )
    return [f"Likely cause: {cause}."]


def small_test_advice(test: dict[str, Any], is_fold: bool, has_own_split: bool = False) -> list[str]:
    """Tell a training run with a small test set how to cross-validate, unless it is doing so already."""
    if is_fold or (test["n"] >= _ENOUGH_IMAGES and test["effective_subjects"] >= _ENOUGH_SUBJECTS):
        return []
    subjects = f", subjects: {test['subjects']:,}" if test["subjects"] < test["n"] else ""
    return [
        f"The test set is small ({test.get('unit', 'images')}: {test['n']:,}{subjects}). "
        "Cross-validate to test on every image:\n"
        f"  add to this command: -m {'dataset.resplit=true ' * has_own_split}dataset.fold=0,1,2,3,4 "
        "hydra.sweep.dir=outputs/folds\n  then run: coral-lightning report runs=outputs/folds"
    ]


def training_remark(training: dict[str, Any]) -> str:
    if training["history"]:
        refitted = ", with its biases refitted" if training["refitted"] else ""
        return f"Epoch {training['best_epoch']} of {len(training['history'])} was kept{refitted}."
    basis = "the training subjects, each left out in turn" if training["left_out"] else "the validation images"
    return f"The head was fitted in closed form, and calibrated on {basis}."


def scored_set(whole: dict[str, Any]) -> str:
    """Which images were scored, as the start of a heading."""
    return {"test": "Test", "val": "Validation", "train": "Training", "all": "Whole dataset"}[
        whole.get("split", "test")
    ]


def decision_remark(decision: dict[str, Any]) -> str:
    promises = [f"a {name} of {share:.1%}".replace(".0%", "%") for name, share in decision["promised"].items() if share]
    return (
        f"The decision is whether the grade is {decision['at_least']} or higher, and was set for "
        f"{' and '.join(promises)}. "
        "A referred image goes to a person, so it counts as neither missed nor a false alarm."
    )
