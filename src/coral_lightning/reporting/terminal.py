"""The summary that a run or an evaluation prints."""

from typing import Any

from coral_lightning.reporting import summary, tables
from coral_lightning.runs.directory import sections


def terminal_summary(metrics: dict[str, Any]) -> str:
    whole, training, lines = metrics["test"], metrics.get("training"), []
    for name, test in sections(whole).items():
        lines += _lines_of(
            ", ".join(filter(None, [summary.scored_set(whole), name, f"{test['n']:,} {whole['unit']}"])), test
        )
    if training:
        lines.append(summary.training_remark(training))
        if "repeat" in training:
            lines.append(f"To repeat this run on any machine, replace time_budget by:\n  {training['repeat']}")
    lines += [
        remark.partition(":\n")[0] if training else remark for remark in summary.data_remarks(metrics["data"])[1:]
    ]
    return "\n".join([*lines, *(f"WARNING: {warning}" for warning in summary.all_warnings(whole))])


def _lines_of(title: str, test: dict[str, Any]) -> list[str]:
    lines = ["", tables.headline_table(title, test).as_text(), summary.baseline_remark(test)]
    for name, parts in test["by"].items():
        shown = [f"{value} {scores['mae']:.2f} (n={scores['n']:,})" for value, scores in parts.items()]
        lines.append(f"MAE by {name}: {', '.join(shown[:12])}{', ...' if len(shown) > 12 else ''}")
    extras = [tables.decision_table(test)] if "decision" in test else []
    if raters := test.get("raters"):
        extras += [tables.agreement_table(raters), tables.rater_table(raters)]
    extras += [tables.stress_table(test["stress"])] if "stress" in test else []
    return lines + [f"\n{table.as_text()}" for table in extras if table.rows] + [""] * bool(extras)


def calibration_summary(results: dict[str, dict[str, Any]], level: float) -> str:
    """What `calibrate` has found, by target."""
    measures = {"mae": ("MAE", ".3f"), "bias": ("Bias", "+.3f"), "accuracy": ("Accuracy", ".1%")}
    measures |= {"coverage": (f"{100 * level:g}% interval: coverage", ".1%"), "mean_width": ("  mean width", ".3f")}
    measures |= {"unfamiliar": ("Flagged as unfamiliar", ".1%")}
    lines = []
    for name, result in results.items():
        if "after" in result:
            rows = [
                [title, *(tables.with_interval(result[when], key, style) for when in ("before", "after"))]
                for key, (title, style) in measures.items()
            ]
            header = [f"{name or 'The new site'}, {result['after']['n']:,} labels", "before", "after, cross-validated"]
            lines += [tables.Table("", header, rows).as_text(), ""]
        if decision := result.get("decision"):
            lines += [tables.decision_table(result | {"prevalence": None}).as_text(), summary.decision_remark(decision)]
            lines += [
                "These figures are from the images that set the thresholds. Measure them on others with evaluate.",
                "",
            ]
    return "\n".join(lines)
