"""Tables of results as text, shared by the terminal, the pages and the model card."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from coral_lightning.reporting.summary import headline, number, span

_RATERS_SHOWN = 12
_RATES = {"sensitivity": "Sensitivity", "specificity": "Specificity", "ppv": "PPV", "npv": "NPV"}


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1
    note: str = ""

    def as_markdown(self) -> str:
        def line(cells: Sequence[str]) -> str:
            return "| " + " | ".join(map(markdown_text, cells)) + " |"

        rule = "|" + "---|" * self.text_columns + "--:|" * (len(self.header) - self.text_columns)
        note = [markdown_text(self.note), ""] if self.note else []
        return "\n".join([line(self.header), rule, *map(line, self.rows), "", *note])

    def as_text(self) -> str:
        widths = [max(map(len, column)) for column in zip(self.header, *self.rows, strict=True)]
        formats = [f"{'<' if place < self.text_columns else '>'}{width}" for place, width in enumerate(widths)]
        lines = ["   ".join(map(format, row, formats)).rstrip() for row in (self.header, *self.rows)]
        return "\n".join([*lines, *[self.note] * bool(self.note)])


def markdown_text(text: object) -> str:
    """On one line, and with no character that Markdown would take for markup."""
    return re.sub(r"([\\|<>\[\]`*&])", r"\\\1", " ".join(str(text).split()))


def with_interval(scores: dict[str, Any], name: str, style: str = ".3f") -> str:
    interval = scores["ci"].get(name)
    return number(scores.get(name), style) + (f" ({span(interval, style)})" if interval else "")


def headline_table(title: str, test: dict[str, Any]) -> Table:
    return Table("", [title, "model", "95% confidence", "baseline"], headline(test))


def subgroup_table(name: str, parts: dict[str, dict[str, Any]]) -> Table:
    styles = {"mae": ".3f", "bias": "+.3f", "accuracy": ".1%", "coverage": ".1%"}
    rows = [
        [str(value), f"{part['n']:,}", *(with_interval(part, *item) for item in styles.items())]
        for value, part in parts.items()
    ]
    return Table(name, [name, "Count", "MAE", "Bias", "Accuracy", "Coverage"], rows)


def threshold_table(test: dict[str, Any]) -> Table:
    rates = _rates(test)
    rows = [
        [
            str(row["rank"]),
            f"{row['n_above']:,}",
            with_interval(row, "auc"),
            *(with_interval(row, name, ".0%") for name in rates),
        ]
        for row in test["thresholds"]
    ]
    return Table("By threshold", ["Above", "Count above", "AUC", *rates.values()], rows)


def decision_table(test: dict[str, Any]) -> Table:
    decision, rates = test["decision"], _rates(test) | {"referred": "Referred"}
    rows = [
        [title, number(decision.get(name), ".1%"), span(decision["ci"].get(name), ".1%")]
        for name, title in rates.items()
    ]
    title = f"Decision, {decision['positives']:,} positives and {decision['negatives']:,} negatives"
    return Table("The decision", [title, "model", "95% confidence"], rows)


def agreement_table(raters: dict[str, Any]) -> Table:
    rows = [
        [title, *(with_interval(raters, prefix + name) for prefix in ("", "model_"))]
        for name, title in (
            ("kappa", "Quadratic kappa with another rater"),
            ("mae", "MAE against the other raters' mean"),
        )
    ]
    return Table(
        "The model and the raters",
        [f"{raters['n']:,} with several ratings", "A rater", "The model"],
        rows,
        note=raters["verdict"],
    )


def rater_table(raters: dict[str, Any], shows_all: bool = False) -> Table:
    """Of many raters, those whose bias is surely the largest."""

    def certain_bias(rater: dict[str, Any]) -> float:
        return max(rater["ci"][0], -rater["ci"][1]) if rater["ci"] else -float("inf")

    everyone = raters["by_rater"]
    names = sorted(everyone, key=lambda name: -certain_bias(everyone[name]))[: None if shows_all else _RATERS_SHOWN]
    rows = []
    for name in sorted(names, key=lambda name: -everyone[name]["bias"]):
        own = everyone[name]
        habit = ("high" if own["bias"] > 0 else "low") if certain_bias(own) > 0 else ""
        rows.append(
            [
                name,
                habit,
                f"{own['n']:,}",
                f"{own['bias']:+.2f}",
                span(own["ci"], "+.2f"),
                number(own["mae"]),
                number(own["model_mae"]),
            ]
        )
    note = f"These are the {len(names)} of {len(everyone):,} raters who differ most surely." * (
        len(names) < len(everyone)
    )
    return Table(
        "Each rater", ["Rater", "Grades", "Ratings", "Bias", "95% confidence", "Test MAE", "The model's"], rows, 2, note
    )


def stress_table(stress: list[dict[str, Any]]) -> Table:
    rows = [
        [
            row["change"],
            row["advice"],
            number(row["mae"]),
            *(number(row[name], ".0%") for name in ("changed", "unfamiliar", "coverage")),
        ]
        for row in stress
    ]
    return Table("Under stress", ["Change", "Would help", "MAE", "Grades changed", "Flagged", "Coverage"], rows, 2)


def _rates(test: dict[str, Any]) -> dict[str, str]:
    stated = test["prevalence"]
    return _RATES | {
        f"{name}_at_prevalence": f"{_RATES[name]} at {100 * stated:g}%" for name in ("ppv", "npv") if stated
    }
