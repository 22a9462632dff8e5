"""The files that `compare` writes."""

import json
from pathlib import Path

import numpy as np
import pandas as pd

from coral_lightning.inference.comparison import Comparison
from coral_lightning.reporting.pages import render
from coral_lightning.reporting.summary import span
from coral_lightning.reporting.tables import Table, with_interval
from coral_lightning.runs.directory import METRICS, PREDICTIONS, REPORT
from coral_lightning.system.files import Writing, write_frame_as_csv, write_text

CHANGED = "changed.csv"
_CHANGES_SHOWN = 20


def write_model_comparison(folder: Path, comparison: Comparison, writing: Writing) -> None:
    """Write the page, the metrics, every prediction and the changed ones, and print the summary."""
    metrics, (first, *_) = comparison.metrics, comparison.predictions.values()
    columns = {"path": first.paths, "label": first.scale.labels_at(first.values)}
    grades = {
        f"prediction by {name}": part.scale.labels(part.predicted) for name, part in comparison.predictions.items()
    }
    frame = pd.DataFrame(columns | grades, dtype=object)
    spread = np.ptp([part.scale.values[part.predicted] for part in comparison.predictions.values()], axis=0)
    changed = frame.iloc[np.argsort(-spread, kind="stable")[: np.count_nonzero(spread)]]
    left_out = (
        f" Another {metrics['left_out']:,} were left out, because a model was trained or calibrated on them or on "
        "their subjects."
    )
    tables = [
        Table(
            "Scores",
            ["Model", "MAE", "Accuracy", "Quadratic kappa", "Coverage", "Images/s"],
            [
                [
                    row["name"],
                    with_interval(row, "mae"),
                    with_interval(row, "accuracy", ".1%"),
                    with_interval(row, "kappa"),
                    with_interval(row, "coverage", ".1%"),
                    f"{row['images_per_second']:,.0f}",
                ]
                for row in metrics["models"]
            ],
            note=f"All were scored on the same {metrics['n']:,} labels.{left_out * bool(metrics['left_out'])} "
            "The brackets hold 95% confidence intervals. The speed leaves out decoding.",
        ),
        Table(
            "Is the difference real?",
            ["First", "Second", "Verdict", "MAE, first minus second", "95% confidence", "Grades changed"],
            [
                [
                    row["first"],
                    row["second"],
                    row["verdict"],
                    f"{row['mae']:+.3f}",
                    span(row["ci"], "+.3f"),
                    f"{row['changed']:,}",
                ]
                for row in metrics["differences"]
            ],
            3,
        ),
        Table(
            "The largest changes",
            list(frame),
            changed.head(_CHANGES_SHOWN).map(str).to_numpy().tolist(),
            note=f"{CHANGED} lists all {len(changed):,}.",
        ),
        Table("The data", ["Remark"], [[note] for note in metrics["notes"]]),
    ]
    page = render(
        "comparison.html", title="Comparison of models", tables=[table for table in tables if table.rows], charts=[]
    )
    for name, table in {PREDICTIONS: frame, CHANGED: changed}.items():
        with writing(folder / name) as file:
            write_frame_as_csv(file, table)
    for name, text in {REPORT: page, METRICS: json.dumps(metrics, indent=2, allow_nan=False) + "\n"}.items():
        with writing(folder / name) as file:
            write_text(file, text)
    verdicts = [
        f"{first} minus {second}: {gap}{f' ({interval})' * bool(interval)}. {verdict}"
        for first, second, verdict, gap, interval, _ in tables[1].rows
    ]
    print(tables[0].as_text(), *verdicts, *metrics["notes"], f"Report: {folder / REPORT}", sep="\n")
