"""The paper's tables and curves for a folder of runs, as HTML, CSV and Markdown."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from coral_lightning.errors import UserError
from coral_lightning.files import write_csv, write_text
from coral_lightning.reporting.charts import Chart, Series, line_chart
from coral_lightning.reporting.groups import Group, group_runs
from coral_lightning.reporting.pages import render
from coral_lightning.reporting.published import published_result
from coral_lightning.reporting.summary import data_remarks, number
from coral_lightning.runs.directory import CONFIG, METRICS, REPORT

_METRICS = {
    "mae": ("mae",),
    "rmse": ("rmse",),
    "accuracy": ("accuracy",),
    "kappa": ("kappa",),
    "macro_mae": ("macro_mae",),
    "mean_cost": ("mean_cost",),
    "least_cost_mae": ("least_cost_decoding", "mae"),
    "inconsistencies": ("inconsistencies",),
    "inconsistencies_right": ("inconsistencies_right",),
    "inconsistencies_wrong": ("inconsistencies_wrong",),
}


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    text_columns: int = 1


def write_comparison(runs: Path, output: Path) -> None:
    if (output / CONFIG).exists() or (output / METRICS).exists():
        raise UserError(f"{output} holds results whose {REPORT} would be lost. Choose another output.")
    groups, left_out = group_runs(runs)
    summaries = [_summary(group) for group in groups]
    tables = [
        _results_table(groups, summaries),
        _means_table(
            "Inconsistencies per image",
            summaries,
            inconsistencies="All images",
            inconsistencies_right="Right predictions",
            inconsistencies_wrong="Wrong predictions",
        ),
        _means_table(
            "Other measures",
            summaries,
            accuracy="Accuracy",
            kappa="Quadratic kappa",
            macro_mae="MAE, mean over ranks",
            mean_cost="Mean cost",
            least_cost_mae="MAE, least-cost decoding",
        ),
        _remarks_table(groups),
        Table("Runs that are not counted", ["Run", "Why"], [list(item) for item in left_out.items()], 2),
    ]
    tables = [table for table in tables if table.rows]
    markdown = "\n".join(map(_markdown, tables))
    columns = list(summaries[0]) if summaries else ["name"]
    write_csv(output / "summary.csv", columns, (list(summary.values()) for summary in summaries))
    write_text(output / "summary.md", markdown)
    write_text(
        output / REPORT,
        render("comparison.html", title="Comparison of runs", tables=tables, charts=_charts(groups)),
    )
    print(f"{markdown}\nReport: {output / REPORT}")


def _summary(group: Group) -> dict[str, Any]:
    dataset, backbone, head = (group.settings[f"{key}.name"] for key in ("dataset", "backbone", "head"))
    summary = {"name": group.name, "dataset": dataset, "backbone": backbone, "head": head}
    summary |= {"runs": len(group.metrics), "seeds": " ".join(map(str, group.metrics))}
    for name, keys in _METRICS.items():
        summary[f"{name}_mean"], summary[f"{name}_sd"] = group.mean_and_sd(*keys)
    summary["baseline_mae"] = group.values("baseline_mae")[0]
    summary["published_mae"], summary["published_rmse"] = published_result(dataset, head, group.first.read_splits())
    return summary


def _spread(summary: dict[str, Any], name: str) -> str:
    mean, sd = summary[f"{name}_mean"], summary[f"{name}_sd"]
    return number(mean) + ("" if sd is None else f" ± {sd:.3f}")


def _results_table(groups: list[Group], summaries: list[dict[str, Any]]) -> Table:
    header = ["Settings", "Seed", "MAE", "RMSE", "Baseline MAE", "Published MAE", "Published RMSE"]
    rows = []
    for group, summary in zip(groups, summaries, strict=True):
        published = [number(summary[key], ".2f") for key in ("published_mae", "published_rmse")]
        label = "mean ± SD" if len(group.metrics) > 1 else summary["seeds"]
        rows.append(
            [
                group.name,
                label,
                _spread(summary, "mae"),
                _spread(summary, "rmse"),
                number(summary["baseline_mae"]),
                *published,
            ]
        )
        if len(group.metrics) > 1:
            for seed, metrics in group.metrics.items():
                rows.append(
                    [
                        "",
                        str(seed),
                        number(metrics["test"]["mae"]),
                        number(metrics["test"]["rmse"]),
                        "",
                        "",
                        "",
                    ]
                )
    width = len(header) if any(summary["published_mae"] for summary in summaries) else len(header) - 2
    return Table("Test results", header[:width], [row[:width] for row in rows])


def _means_table(title: str, summaries: list[dict[str, Any]], **columns: str) -> Table:
    rows = [[summary["name"], *(_spread(summary, name) for name in columns)] for summary in summaries]
    return Table(title, ["Settings", *columns.values()], rows)


def _remarks_table(groups: list[Group]) -> Table:
    names_by_remark: dict[str, list[str]] = {}
    for group in groups:
        for metrics in group.metrics.values():
            for remark in data_remarks(metrics["data"]) + metrics["test"]["warnings"]:
                names = names_by_remark.setdefault(remark.partition("\n")[0], [])
                if group.name not in names:
                    names.append(group.name)
    rows = [
        ["all" if len(names) == len(groups) else "; ".join(names), remark] for remark, names in names_by_remark.items()
    ]
    return Table("Data and warnings", ["Settings", "Remark"], rows, 2)


def _charts(groups: list[Group]) -> list[Chart]:
    """Each dataset has its own units, so it gets its own charts. Curves are means over seeds."""
    charts = []
    for dataset in dict.fromkeys(group.settings["dataset.name"] for group in groups):
        members = {
            group.name.removeprefix(f"{dataset}, "): group
            for group in groups
            if group.settings["dataset.name"] == dataset
        }
        scores = {name: _cumulative_score(group) for name, group in members.items()}
        charts.append(line_chart(f"{dataset}: cumulative score", "error allowed", "share of test images", scores))
        for key, title in (("val_mae", "validation MAE"), ("train_loss", "training loss")):
            curves = {name: _learning_curve(group, key) for name, group in members.items()}
            charts.append(line_chart(f"{dataset}: {title}", "epoch", title, curves))
    return charts


def _cumulative_score(group: Group) -> Series:
    curves = [metrics["test"]["cumulative_score"] for metrics in group.metrics.values()]
    return curves[0]["tolerance"], np.mean([curve["share"] for curve in curves], axis=0).tolist()


def _learning_curve(group: Group, key: str) -> Series:
    epochs = zip(*(metrics["training"]["history"] for metrics in group.metrics.values()), strict=False)
    scored = [records for records in epochs if all(record[key] is not None for record in records)]
    return [records[0]["epoch"] for records in scored], [
        np.mean([record[key] for record in records]) for records in scored
    ]


def _markdown(table: Table) -> str:
    def line(cells: list[str]) -> str:
        return "| " + " | ".join(re.sub(r"([\\|<>\[\]`*&])", r"\\\1", " ".join(cell.split())) for cell in cells) + " |"

    rule = "|" + "---|" * table.text_columns + "--:|" * (len(table.header) - table.text_columns)
    return "\n".join([f"## {table.title}", "", line(table.header), rule, *map(line, table.rows), ""])
