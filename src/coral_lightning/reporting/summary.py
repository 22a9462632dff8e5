"""A run's results in words and rows, shared by the terminal and the page."""

from typing import Any

from coral_lightning.errors import listing

_LEAKS = {
    "identical": "are identical to a training",
    "same_group": "share a person or group with a training",
    "identical_val": "are identical to a validation",
    "same_group_val": "share a person or group with a validation",
}


def number(value: float | None, style: str = ".3f") -> str:
    return "-" if value is None else format(value, style)


def headline(test: dict[str, Any]) -> list[tuple[str, str, str]]:
    """Rows of name, model and baseline."""
    rows = [
        ("MAE", number(test["mae"]), number(test["baseline_mae"])),
        ("RMSE", number(test["rmse"]), number(test["baseline_rmse"])),
        ("Accuracy", number(test["accuracy"], ".1%"), number(test["baseline_accuracy"], ".1%")),
        ("Quadratic kappa", number(test["kappa"]), ""),
        ("MAE, mean over ranks", number(test["macro_mae"]), ""),
        ("Inconsistencies per image", number(test["inconsistencies"], ".3g"), ""),
    ]
    if test["cost"] != "absolute":
        rows.append((f"Mean cost ({test['cost']})", number(test["mean_cost"]), ""))
        rows.append(("  with least-cost decoding", number(test["least_cost_decoding"]["mean_cost"]), ""))
    if test["coverage"] is not None:
        rows.append((f"{100 * test['level']:g}% interval: coverage", number(test["coverage"], ".1%"), ""))
        rows.append((f"{100 * test['level']:g}% interval: mean width", number(test["mean_width"]), ""))
    return rows


def data_remarks(data: dict[str, Any]) -> list[str]:
    images = data["images"]
    remarks = ["Images: " + ", ".join(f"{count:,} {side}" for side, count in images.items())]
    for side, leaks in data["leaks"].items():
        for kind, count in leaks.items():
            if count:
                share = f"{count:,} of {images[side]:,} {side} images ({count / images[side]:.1%})"
                remarks.append(f"Leak: {share} {_LEAKS[kind]} image.")
    if skipped := [f"{path}: {reason}" for path, reason in data["skipped"].items()]:
        remarks.append(f"Left out {len(skipped):,} bad images (all are in metrics.json):\n{listing(skipped, most=10)}")
    return remarks + data["notes"]


def warnings_of(test: dict[str, Any]) -> list[str]:
    counted = {
        "trained_on": "were trained on, which flatters these scores",
        "validated_on": "were used to choose the epoch and calibrate the intervals",
        "outside_range": "have labels outside the model's range, and count at their true error",
    }
    found = [f"{test[key]:,} of {test['n']:,} images {wording}." for key, wording in counted.items() if test.get(key)]
    return test["warnings"] + found


def terminal_summary(metrics: dict[str, Any]) -> str:
    test = metrics["test"]
    rows = [(f"Test, {test['n']:,} images", "model", "baseline"), *headline(test)]
    lines = ["", *(f"{name:<28}{ours:>9}{baseline:>10}".rstrip() for name, ours, baseline in rows)]
    lines.append(f"The baseline always predicts {test['baseline_prediction']}.")
    for name, parts in test["by"].items():
        shown = [f"{value} {scores['mae']:.2f} (n={scores['n']:,})" for value, scores in parts.items()]
        lines.append(f"MAE by {name}: {', '.join(shown[:12])}{', ...' if len(shown) > 12 else ''}")
    if training := metrics.get("training"):
        refitted = ", with its biases refitted" if training["refitted"] else ""
        lines.append(f"Epoch {training['best_epoch']} of {len(training['history'])} was kept{refitted}.")
    lines += data_remarks(metrics["data"])[1:]
    lines += [f"WARNING: {warning}" for warning in warnings_of(test)]
    return "\n".join(lines)
