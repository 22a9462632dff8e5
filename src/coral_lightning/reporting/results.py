"""The results of one run or evaluation: its files, its page and its summary."""

import io
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from coral_lightning.data.images import decode
from coral_lightning.inference.predictor import Predictor
from coral_lightning.ordinal.heads import CoralHead
from coral_lightning.ordinal.metrics import confusion
from coral_lightning.ordinal.scale import Scale
from coral_lightning.reporting.charts import Chart, confusion_chart, data_uri, line_chart
from coral_lightning.reporting.pages import render
from coral_lightning.reporting.summary import data_remarks, headline, terminal_summary, warnings_of
from coral_lightning.runs.directory import REPORT, RunDirectory

_WORST_SHOWN = 12


def publish(
    run: RunDirectory,
    predictor: Predictor,
    predictions: pd.DataFrame,
    metrics: dict[str, Any],
    command: str,
    images_root: Path | None,
) -> None:
    """Images go into the page only when `images_root` is given, because pages get shared."""
    test = metrics["test"]
    architectures = [model.card.architecture for model in predictor.models]
    page = render(
        "run.html",
        title=", ".join(f"{part.backbone} + {part.head}" for part in architectures),
        scale=predictor.scale,
        test=test,
        ranks=[(row["rank"], row) for row in test["by_rank"]],
        training=metrics.get("training"),
        headline=headline(test),
        warnings=warnings_of(test),
        remarks=data_remarks(metrics["data"]),
        leak_free=bool(metrics["data"]["leaks"])
        and not any(any(leak.values()) for leak in metrics["data"]["leaks"].values()),
        charts=[*_learning_charts(metrics), *_error_charts(test, predictions), *_threshold_charts(predictor)],
        worst=_worst_errors(predictions, images_root) if images_root else [],
        command=command,
    )
    run.write_results(predictions, page, metrics)
    print(f"{terminal_summary(metrics)}\nResults: {run.path}\nReport:  {run.path / REPORT}", flush=True)


def _learning_charts(metrics: dict[str, Any]) -> list[Chart]:
    if "training" not in metrics:
        return []
    history = metrics["training"]["history"]
    epochs, losses, errors = ([record[key] for record in history] for key in ("epoch", "train_loss", "val_mae"))
    charts = [line_chart("Training loss", "epoch", "loss", {"loss": (epochs, losses)})]
    if metrics["val"]["n"]:
        baseline = ("baseline", metrics["val"]["baseline_mae"])
        charts.append(line_chart("Validation error", "epoch", "MAE", {"model": (epochs, errors)}, baseline))
    return charts


def _error_charts(test: dict[str, Any], predictions: pd.DataFrame) -> list[Chart]:
    ranks, curve = test["ranks"], test["cumulative_score"]
    index = {rank: place for place, rank in enumerate(ranks)}
    true, predicted = (np.array(predictions[name].map(index)) for name in ("label", "prediction"))

    def by_rank(key: str) -> tuple[list[int], list[float]]:
        return [index[row["rank"]] for row in test["by_rank"]], [row[key] for row in test["by_rank"]]

    errors = {"MAE": by_rank("mae"), "bias (predicted - true)": by_rank("bias")}
    charts = [
        line_chart(
            "Cumulative score",
            "error allowed",
            "share of images",
            {"model": (curve["tolerance"], curve["share"])},
        ),
        confusion_chart(confusion(Scale(tuple(ranks)), true, predicted), ranks),
        line_chart("Error and bias by rank", "true rank", "error", errors, ("no error", 0), ranks),
    ]
    if test["coverage"] is not None:
        coverage, level = {"covered": by_rank("coverage")}, ("promised overall", test["level"])
        charts.append(line_chart("Interval coverage by rank", "true rank", "share of images", coverage, level, ranks))
    return charts


def _threshold_charts(predictor: Predictor) -> list[Chart]:
    heads = [model.network.head for model in predictor.models]
    series = {
        f"model {number}": (range(head.num_ranks - 1), (-head.biases).tolist())
        for number, head in enumerate(heads, 1)
        if isinstance(head, CoralHead)
    }
    if not series:
        return []
    return [
        line_chart(
            "Learned thresholds",
            "rank",
            "score needed to exceed it",
            series,
            ranks=predictor.scale.ranks[:-1],
        )
    ]


def _worst_errors(predictions: pd.DataFrame, root: Path) -> list[dict[str, Any]]:
    worst = predictions.loc[predictions["deviation"].abs().nlargest(_WORST_SHOWN).index].to_dict("records")
    for row in worst:
        image, buffer = decode(root / row["path"]).image, io.BytesIO()
        image.thumbnail((160, 160))
        image.save(buffer, "JPEG")
        row["uri"] = data_uri("image/jpeg", buffer.getvalue())
    return worst
