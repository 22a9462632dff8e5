"""The results of one run or evaluation: its files, its page and its summary."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from coral_lightning.ordinal.predictions import Predictions, exceedance
from coral_lightning.ordinal.scale import Scale
from coral_lightning.reporting.charts import Chart, confusion_chart, line_chart
from coral_lightning.reporting.pages import render
from coral_lightning.reporting.summary import (
    baseline_remark,
    data_remarks,
    headline,
    terminal_summary,
    training_remark,
    warnings_of,
)
from coral_lightning.runs.directory import REPORT, RunDirectory
from coral_lightning.scoring import decisions
from coral_lightning.scoring.metrics import confusion
from coral_lightning.system.files import Writing, replacing

_MOST_CURVES = 6


def publish(
    run: RunDirectory,
    predictions: Predictions,
    metrics: dict[str, Any],
    command: str,
    pictures: Sequence[Any] = (),
    writing: Writing = replacing,
) -> None:
    """The page holds no image but `pictures`, because pages get shared."""
    test, leaks = metrics["test"], metrics["data"]["leaks"]
    page = render(
        "run.html",
        title=metrics["model"]["name"],
        scale=Scale(tuple(metrics["model"]["ranks"])),
        test=test,
        rank_rows=[(row["rank"], row) for row in test["by_rank"]],
        training=metrics.get("training"),
        training_remark=training_remark,
        headline=headline(test),
        baseline=baseline_remark(test),
        warnings=warnings_of(test),
        remarks=data_remarks(metrics["data"]),
        leak_free=bool(leaks) and not any(any(leak.values()) for leak in leaks.values()),
        subjects_checked=bool(leaks) and leaks["test"]["same_group"] is not None,
        error_charts=_error_charts(test, predictions),
        decision_charts=_decision_charts(predictions),
        training_charts=_training_charts(metrics),
        pictures=pictures,
        command=command,
    )
    run.write_results(predictions.to_frame(), page, metrics, writing)
    print(f"{terminal_summary(metrics)}\nResults: {run.path}\nReport:  {run.path / REPORT}", flush=True)


def _error_charts(test: dict[str, Any], predictions: Predictions) -> list[Chart]:
    ranks, curve = test["ranks"], test["cumulative_score"]

    def by_rank(key: str) -> tuple[list[int], list[float]]:
        return [ranks.index(row["rank"]) for row in test["by_rank"]], [row[key] for row in test["by_rank"]]

    errors = {"MAE": by_rank("mae"), "bias (predicted - true)": by_rank("bias")}
    handed, remaining = decisions.remaining_error(predictions)
    charts = [
        confusion_chart(confusion(predictions), ranks),
        line_chart(
            "Error left when a person takes the least sure images",
            "share handed over: unfamiliar first, then by expected error",
            "MAE of the rest",
            {"model": (handed, remaining)},
            ("handing over at random", test["mae"]),
        ),
        line_chart("Error and bias by rank", "true rank", "error", errors, ("no error", 0), ranks),
        line_chart("Cumulative score", "error allowed", "share of images", {"": (curve["tolerance"], curve["share"])}),
    ]
    if test["coverage"] is not None:
        coverage, level = {"covered": by_rank("coverage")}, ("level", test["level"])
        charts.append(line_chart("Interval coverage by rank", "true rank", "share of images", coverage, level, ranks))
    return charts


def _decision_charts(predictions: Predictions) -> list[Chart]:
    """For a few thresholds, spread over those that have images on both sides."""
    true = predictions.true
    assert predictions.probabilities is not None
    if true.min() == true.max():
        return []
    chances, span = exceedance(predictions.probabilities), range(true.min(), true.max())
    shown = (
        span
        if len(span) <= _MOST_CURVES
        else np.linspace(span[0], span[-1], _MOST_CURVES + 2)[1:-1].round().astype(int)
    )
    cases = {f"above {predictions.scale.ranks[index]}": (chances[:, index], true > index) for index in shown}
    roc = {name: decisions.roc_curve(*case) for name, case in cases.items()}
    reliability = {name: decisions.reliability_curve(*case) for name, case in cases.items()}
    return [
        line_chart("ROC", "1 - specificity", "sensitivity", roc, ("chance", None)),
        line_chart("Reliability", "probability given", "share that were above", reliability, ("ideal", None)),
    ]


def _training_charts(metrics: dict[str, Any]) -> list[Chart]:
    charts, model = [], metrics["model"]
    if history := metrics.get("training", {}).get("history"):
        epochs, losses, errors = ([record[key] for record in history] for key in ("epoch", "train_loss", "val_mae"))
        charts.append(line_chart("Training loss", "epoch", "loss", {"loss": (epochs, losses)}))
        if metrics["val"]["n"]:
            baseline = ("baseline", metrics["val"]["baseline_mae"])
            charts.append(line_chart("Validation error", "epoch", "MAE", {"model": (epochs, errors)}, baseline))
    if series := {f"model {number}": (range(len(cuts)), cuts) for number, cuts in enumerate(model["thresholds"], 1)}:
        charts.append(
            line_chart("Learned thresholds", "rank", "score needed to exceed it", series, ranks=model["ranks"][:-1])
        )
    return charts
