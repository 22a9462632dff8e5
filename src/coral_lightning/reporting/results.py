"""The results of one run or evaluation: its files, its page and its summary."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from coral_lightning.ordinal.predictions import Predictions, exceedance, frame_of
from coral_lightning.ordinal.scale import Scale
from coral_lightning.reporting import summary, tables
from coral_lightning.reporting.charts import Chart, confusion_chart, line_chart
from coral_lightning.reporting.pages import render
from coral_lightning.reporting.terminal import terminal_summary
from coral_lightning.runs.directory import REPORT, RunDirectory, sections
from coral_lightning.scoring import decisions
from coral_lightning.scoring.metrics import confusion
from coral_lightning.system.files import Writing, replacing

_MOST_CURVES = 6


class Section(NamedTuple):
    """What the page shows of one target."""

    name: str
    scale: Scale
    test: dict[str, Any]
    error_charts: list[Chart]
    decision_charts: list[Chart]


def publish(
    run: RunDirectory,
    predictions: Sequence[Predictions],
    metrics: dict[str, Any],
    command: str,
    pictures: Sequence[Any] = (),
    writing: Writing = replacing,
) -> None:
    """Write the results for the `predictions` of each target.

    The page holds no image but `pictures`, as it gets shared.
    """
    leaks, scores = metrics["data"]["leaks"], sections(metrics["test"])
    parts = [(part.labelled, scores[part.target]) for part in predictions]
    scales = {target["name"]: Scale(tuple(target["ranks"])) for target in metrics["model"]["targets"]}
    page = render(
        "run.html",
        title=metrics["model"]["name"],
        whole=metrics["test"],
        sections=[
            Section(part.target, scales[part.target], own, _error_charts(own, part), _decision_charts(part))
            for part, own in parts
        ],
        training=metrics.get("training"),
        words=summary,
        tables=tables,
        remarks=summary.data_remarks(metrics["data"]),
        leak_free=bool(leaks) and not any(any(leak.values()) for leak in leaks.values()),
        subjects_checked=bool(leaks) and leaks["test"]["same_group"] is not None,
        training_charts=_training_charts(metrics),
        pictures=pictures,
        command=command,
    )
    run.write_results(frame_of(predictions), page, metrics, writing)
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
            baseline = ("baseline", metrics["val"]["baseline_mae"]) if len(model["targets"]) == 1 else None
            charts.append(line_chart("Validation error", "epoch", "MAE", {"model": (epochs, errors)}, baseline))
    series = {f"model {number}": (range(len(cuts)), cuts) for number, cuts in enumerate(model["thresholds"], 1)}
    if series and len(model["targets"]) == 1:
        charts.append(
            line_chart("Learned thresholds", "rank", "score needed to exceed it", series, ranks=model["ranks"][:-1])
        )
    return charts
