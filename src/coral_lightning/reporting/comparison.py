"""Tables and curves that compare a folder of runs, as HTML, CSV and Markdown."""

import statistics
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from coral_lightning.reporting import evidence
from coral_lightning.reporting.charts import Chart, Series, line_chart
from coral_lightning.reporting.pages import render
from coral_lightning.reporting.published import published_result
from coral_lightning.reporting.studies import Study, find_studies, short_names
from coral_lightning.reporting.summary import data_remarks, number, span
from coral_lightning.reporting.tables import Table
from coral_lightning.runs.directory import REPORT
from coral_lightning.scoring.confidence import Subjects, too_few_subjects
from coral_lightning.scoring.metrics import cumulative_score, mean_absolute_error
from coral_lightning.system.files import write_frame_as_csv, write_text
from coral_lightning.system.outputs import OutputGuard

_SUMMARY, _MARKDOWN, _OUT_OF_FOLD, _SUSPECTS = "summary.csv", "summary.md", "out_of_fold.csv", "suspects.csv"
_POOLED = ("mae", "rmse", "accuracy", "kappa", "macro_mae")  # computed anew from the predictions of all folds
_STORED = {
    "mean_cost": ("mean_cost",),
    "least_cost_mae": ("least_cost_decoding", "mae"),
    **{name: (name,) for name in ("inconsistencies", "inconsistencies_right", "inconsistencies_wrong")},
}
_RESULTS_NOTE = (
    "The rows are sorted by validation MAE. Choose a setting by that column, not by the test columns. For MAE, every "
    "head predicts the median of its distribution; in the columns after it, each head uses its own rule. Folds are "
    "pooled, and several seeds give a mean and a sample standard deviation. Published figures appear only for the "
    "paper's own split, and come from the paper's recipe."
)
_DIFFERENCES_NOTE = (
    "The difference is the second setting's MAE minus the first's, on the same images and with the same decoding. Its "
    "interval counts the images of one subject together. It does not include the variation between training runs, "
    "which more seeds average out."
)


def write_comparison(runs: Path, output: Path, overwrite: bool = False) -> None:
    studies, left_out = find_studies(runs)
    folded = [study for study in studies if study.has_folds and study.predictions]
    names = [REPORT, _SUMMARY, _MARKDOWN, *[_OUT_OF_FOLD, _SUSPECTS] * bool(folded)]
    inputs = [member.run.path for study in studies for member in study.members]
    guard = OutputGuard("report", [output / name for name in names], inputs, overwrite)
    summaries = list(map(_summary, studies))
    suspects = evidence.suspects(folded)
    tables = [
        *(
            _results_table(title, [summaries[studies.index(study)] for study in alike])
            for title, alike in _by_task(studies).items()
        ),
        _differences_table(studies),
        _remarks_table(studies),
        Table(
            "Labels to check",
            ["Image", "Label", "Out-of-fold prediction", "Surprise"],
            suspects.reindex(columns=["path", "label", "prediction", "surprise"])
            .head(10)
            .astype(str)
            .to_numpy()
            .tolist(),
            note=f"{_SUSPECTS} ranks all the images; {_OUT_OF_FOLD} holds every prediction.",
        ),
        _seeds_table(studies),
        _means_table(
            "Other measures, by each head's own rule",
            summaries,
            accuracy="Accuracy",
            kappa="Quadratic kappa",
            macro_mae="MAE, mean over ranks",
            mean_cost="Mean cost",
        ),
        _means_table(
            "Inconsistencies per image",
            summaries,
            inconsistencies="All images",
            inconsistencies_right="Right predictions",
            inconsistencies_wrong="Wrong predictions",
        ),
        Table("Runs that are not counted", ["Run", "Why"], [list(item) for item in left_out.items()], 2),
    ]
    tables = [table for table in tables if table.rows]
    markdown = "\n".join(f"## {table.title}\n\n{table.as_markdown()}" for table in tables)
    page = render("comparison.html", title="Comparison of runs", tables=tables, charts=_charts(studies))
    frames = {_SUMMARY: pd.DataFrame(summaries or {"name": []}, dtype=object)}
    if folded:
        frames |= {_OUT_OF_FOLD: evidence.out_of_fold(folded), _SUSPECTS: suspects}
    else:
        guard.remove_stale(output / _OUT_OF_FOLD)
        guard.remove_stale(output / _SUSPECTS)
    for name, frame in frames.items():
        with guard.writing(output / name) as file:
            write_frame_as_csv(file, frame)
    for name, text in {_MARKDOWN: markdown, REPORT: page}.items():
        with guard.writing(output / name) as file:
            write_text(file, text)
    print(f"{markdown}\nReport: {output / REPORT}")


def _by_task(studies: list[Study]) -> dict[str, list[Study]]:
    """The studies that share their images and labels, under as much of a title as tells them from the others."""
    tasks = list(dict.fromkeys(study.task for study in studies))
    parts = [0, 2, 1, 3]  # the dataset and the target, and only then the digests of the images and of the labels
    count = next(
        count
        for count in range(5)
        if len({tuple(task[part] for part in parts[:count]) for task in tasks}) == len(tasks)
    )
    return {
        ", ".join(filter(None, (task[part] for part in parts[:count]))): [
            study for study in studies if study.task == task
        ]
        for task in tasks
    }


def _summary(study: Study) -> dict[str, Any]:
    dataset, backbone, head = (study.settings[f"{key}.name"] for key in ("dataset", "backbone", "head"))
    summary = {"name": study.name, "dataset": dataset, "backbone": backbone, "head": head}
    summary |= {"runs": len(study.members), "seeds": " ".join(map(str, study.seeds))}
    columns = {name: study.scores(name) for name in _POOLED}
    columns |= {
        name: [study.mean_over_folds(seed, "test", *keys) for seed in study.seeds] for name, keys in _STORED.items()
    }
    columns["median_mae"] = [float(np.abs(part.errors).mean()) for part in study.medians.values()] or columns[
        "least_cost_mae"
    ]
    for name, column in columns.items():
        values = [value for value in column if value is not None]
        summary[f"{name}_mean"] = statistics.fmean(values) if values else None
        summary[f"{name}_sd"] = statistics.stdev(values) if len(values) > 1 else None
    summary["baseline_mae"] = study.mean_over_folds(study.seeds[0], "test", "baseline_mae")
    summary["published_mae"], summary["published_rmse"] = published_result(
        dataset, head, study.members[0].run.read_splits()
    )
    count, subjects, interval = study.members[0].metrics["test"]["n"], None, None
    if study.medians:
        errors = evidence.image_errors(study.medians)
        count, subjects = len(errors), Subjects(errors["group"].to_numpy(object))
        interval = subjects.interval(mean_absolute_error(errors["error"].to_numpy(), study.scale))
    summary["median_mae_low"], summary["median_mae_high"] = interval or (None, None)
    folds = sorted({member.fold for member in study.members if member.fold is not None})
    summary |= {"val_mae": study.validation_mae, "n": count, "folds": " ".join(map(str, folds))}
    return summary | {
        "subjects": subjects and subjects.count,
        "effective_subjects": subjects and subjects.effective_count,
        "target": study.settings["target"],
    }


def _confidence(summary: dict[str, Any]) -> str:
    if summary["median_mae_low"] is not None:
        return span([summary["median_mae_low"], summary["median_mae_high"]])
    return too_few_subjects(summary["subjects"], summary["effective_subjects"]) if summary["subjects"] else ""


def _spread(summary: dict[str, Any], name: str) -> str:
    mean, sd = summary[f"{name}_mean"], summary[f"{name}_sd"]
    return number(mean) + ("" if sd is None else f" ± {sd:.3f}")


def _results_table(task: str, summaries: list[dict[str, Any]]) -> Table:
    header = ["Settings", "Runs", "Test images", "Validation MAE", "MAE", "95% confidence", "MAE, own rule", "RMSE"]
    header += ["Baseline MAE", "Published MAE", "Published RMSE"]
    rows = [
        [
            row["name"],
            str(row["runs"]),
            f"{row['n']:,}",
            number(row["val_mae"]),
            _spread(row, "median_mae"),
            _confidence(row),
            _spread(row, "mae"),
            _spread(row, "rmse"),
            number(row["baseline_mae"]),
            *(number(row[key], ".2f") for key in ("published_mae", "published_rmse")),
        ]
        for row in summaries
    ]
    width = len(header) if any(summary["published_mae"] for summary in summaries) else len(header) - 2
    return Table(
        "Test results" + f": {task}" * bool(task), header[:width], [row[:width] for row in rows], note=_RESULTS_NOTE
    )


def _differences_table(studies: list[Study]) -> Table:
    rows = [
        [
            pair.first,
            pair.second,
            pair.verdict,
            f"{pair.mae:+.3f}",
            span(pair.interval, "+.3f"),
            f"{pair.own_rules:+.3f}",
        ]
        for pair in evidence.paired_differences(studies)
    ]
    header = ["First", "Second", "Verdict", "Difference in MAE", "95% confidence", "By their own rules"]
    return Table("Is the difference real?", header, rows, 3, _DIFFERENCES_NOTE)


def _seeds_table(studies: list[Study]) -> Table:
    rows = [
        [study.name, str(seed), *map(number, scores)]
        for study in studies
        for seed, *scores in zip(study.seeds, study.scores("mae"), study.scores("rmse"), strict=True)
        if len(study.seeds) > 1
    ]
    return Table("Each seed, by the head's own rule", ["Settings", "Seed", "MAE", "RMSE"], rows)


def _means_table(title: str, summaries: list[dict[str, Any]], **columns: str) -> Table:
    rows = [[summary["name"], *(_spread(summary, name) for name in columns)] for summary in summaries]
    return Table(title, ["Settings", *columns.values()], rows)


def _remarks_table(studies: list[Study]) -> Table:
    names_by_remark: dict[str, dict[str, None]] = {}
    for study in studies:
        remarks = [
            f"Seed {seed} is missing fold {' and '.join(map(str, missing))}, so some images have no prediction."
            for seed in study.seeds
            if (missing := study.missing_folds(seed))
        ]
        for member in study.members:  # The first remark counts the images, which differs from fold to fold.
            remarks += data_remarks(member.metrics["data"])[study.has_folds :] + member.metrics["test"]["warnings"]
        for remark in remarks:
            names_by_remark.setdefault(remark.partition(":\n")[0], {})[study.name] = None
    rows = [
        ["all" if len(names) == len(studies) else "; ".join(names), text] for text, names in names_by_remark.items()
    ]
    return Table("Data and warnings", ["Settings", "Remark"], rows, 2)


def _charts(studies: list[Study]) -> list[Chart]:
    """Each task has its own units, so it gets its own charts."""
    charts = []
    for task, alike in _by_task(studies).items():
        dataset = task or alike[0].settings["dataset.name"]
        members = dict(zip(short_names(alike), alike, strict=True))
        scores = {name: _cumulative_score(study) for name, study in members.items()}
        charts.append(line_chart(f"{dataset}: cumulative score", "error allowed", "share of test images", scores))
        for key, title in (("val_mae", "validation MAE, own rule"), ("train_loss", "training loss")):
            curves = {name: _learning_curve(study, key) for name, study in members.items()}
            charts.append(line_chart(f"{dataset}: {title}", "epoch", title, curves))
    return charts


def _cumulative_score(study: Study) -> Series:
    curves = list(map(cumulative_score, study.medians.values())) or [
        study.members[0].metrics["test"]["cumulative_score"]
    ]
    return curves[0]["tolerance"], np.mean([curve["share"] for curve in curves], axis=0).tolist()


def _learning_curve(study: Study, key: str) -> Series:
    epochs = zip(*(member.metrics["training"]["history"] for member in study.members), strict=False)
    scored = [records for records in epochs if all(record[key] is not None for record in records)]
    return [records[0]["epoch"] for records in scored], [np.mean([one[key] for one in records]) for records in scored]
