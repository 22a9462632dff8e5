"""Charts as data URIs, so that a page is one file and a user's text in a chart cannot become markup."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from coral_lightning.data.images.encoding import data_uri

Series = tuple[Any, Any]

_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_MOST_TICKS, _MOST_MARKERS = 12, 45
_WIDTH, _HEIGHT, _LEGEND_LINE = 5, 3.3, 0.19  # inches


@dataclass
class Chart:
    title: str
    uri: str = ""


def line_chart(
    title: str,
    x_label: str,
    y_label: str,
    series: Mapping[str, Series],
    reference: tuple[str, float | None] | None = None,
    ranks: Sequence[Any] | None = None,
) -> Chart:
    """`reference` is a level line or, with no height, the diagonal. With `ranks`, x values are indices into it."""
    chart = Chart(title)
    with _drawing(chart, x_label, y_label) as axes:
        lines = [
            axes.plot(
                x,
                np.array(y, dtype=float),
                marker="o" if len(x) <= _MOST_MARKERS else "",
                markersize=3,
                linestyle=["-", "--", ":"][place // 10 % 3],
            )[0]
            for place, (x, y) in enumerate(series.values())
        ]
        names = [name if len(name) <= 70 else f"{name[:34]}...{name[-33:]}" for name in series]
        if reference:
            name, height = reference
            style: Any = {"color": "grey", "linestyle": "--", "linewidth": 1}
            lines.append(axes.axline((0, 0), slope=1, **style) if height is None else axes.axhline(height, **style))
            names.append(name)
        if len(lines) > 1:
            _add_legend(axes, lines, names)
        axes.grid(alpha=0.25)
        if ranks:
            axes.set_xticks(*_ticks(ranks))
        elif all(float(value).is_integer() for x, _ in series.values() for value in x):
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return chart


def confusion_chart(counts: np.ndarray, ranks: Sequence[Any]) -> Chart:
    chart = Chart("Confusion, shaded by share of the true rank")
    shares = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    with _drawing(chart, "predicted", "true") as axes:
        axes.imshow(shares, cmap="Blues", origin="lower", aspect="auto", interpolation="nearest", vmin=0)
        axes.set_xticks(*_ticks(ranks))
        axes.set_yticks(*_ticks(ranks))
        if len(ranks) <= _MOST_TICKS:
            for true, predicted in np.argwhere(counts):
                colour = "white" if shares[true, predicted] > 0.6 * shares.max() else "black"
                axes.text(predicted, true, str(counts[true, predicted]), ha="center", va="center", color=colour)
    return chart


def _add_legend(axes: Axes, lines: list[Any], names: list[str]) -> None:
    """Below the plot, which keeps its size, so that no curve is covered."""
    columns = max(1, min(3, 66 // (6 + max(map(len, names)))))
    extra = _LEGEND_LINE * -(-len(names) // columns) + 0.05
    height, figure = _HEIGHT + extra, cast(Figure, axes.figure)
    figure.set_figheight(height)
    axes.set_position((0.16, (0.15 * _HEIGHT + extra) / height, 0.81, 0.82 * _HEIGHT / height))
    figure.legend(lines, names, loc="lower center", ncols=columns, fontsize=8)


def _ticks(ranks: Sequence[Any]) -> tuple[list[int], list[str]]:
    places = list(range(0, len(ranks), -(-len(ranks) // _MOST_TICKS)))
    return places, [
        f"{ranks[place]:.4g}" if isinstance(ranks[place], float) else str(ranks[place])[:14] for place in places
    ]


@contextmanager
def _drawing(chart: Chart, x_label: str, y_label: str) -> Iterator[Axes]:
    # The browser draws the text, so glyphs that matplotlib's font lacks do not matter.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore", category=UserWarning):
        figure = Figure(figsize=(_WIDTH, _HEIGHT))
        axes = figure.add_axes((0.16, 0.15, 0.81, 0.82), xlabel=x_label, ylabel=y_label)
        yield axes
        buffer = io.BytesIO()
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
        chart.uri = data_uri("image/svg+xml", buffer.getvalue())
