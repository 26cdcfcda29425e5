"""Plots of what a run has logged against the step: its metrics, and its plugins' tables."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from rgcore import Chart, Run
from rgcore.base.console import Row

from .figures import Panel, Series

LOSS = "loss"  # the title of the plot of every loss
MAX_LINEAR_RATIO = 100  # of a metric's highest value to its lowest; past it the axis is logarithmic
_COUNTERS = ("step", "epoch")


def training_panels(run: Run, metrics: Sequence[Row]) -> list[Panel]:
    """The plots of the metrics, and then those that plugins ask for. None of them is empty."""
    panels = [_panel(chart, metrics) for chart in _metric_charts(metrics)]
    for chart in run.record.charts:
        panels.append(_panel(chart, run.rows(chart.table)))
    return [panel for panel in panels if panel.has_content]


def other_metric_panels(metrics: Sequence[Row]) -> list[Panel]:
    """A plot of each logged number that `training_panels` leaves out."""
    plotted = {column for chart in _metric_charts(metrics) for column in chart.columns}
    panels = []
    for column in _columns(metrics):
        if column in plotted or column in _COUNTERS:
            continue
        if column.replace("perplexity", "loss") in plotted:
            continue
        rows = [row for row in metrics if is_finite(row.get(column))]
        if rows:
            values = np.array([row[column] for row in rows], dtype=float)
            line = Series("", [row["step"] for row in rows], values)
            log = 0 < MAX_LINEAR_RATIO * values.min() < values.max()
            panels.append(Panel(column, [line], log_y=log))
    return panels


def is_finite(cell: object) -> bool:
    """Whether a cell holds a number that can be plotted."""
    return isinstance(cell, int | float) and math.isfinite(cell)


def _columns(metrics: Sequence[Row]) -> list[str]:
    columns: dict[str, None] = {}
    for row in metrics:
        columns |= dict.fromkeys(row)
    return list(columns)


def _metric_charts(metrics: Sequence[Row]) -> list[Chart]:
    """A chart for each quantity, with a line for each split: train_loss is beside val_loss."""
    by_title: dict[str, list[str]] = defaultdict(list)
    for column in _columns(metrics):
        prefix, _, quantity = column.partition("_")
        if prefix == "lr":
            by_title["learning rate"].append(column)
        elif prefix in ("train", "val", "test"):
            if quantity != "perplexity":  # it says nothing that its loss does not
                by_title[quantity].append(column)
        elif column in (LOSS, "accuracy"):
            by_title[column].append(column)

    return [
        Chart(title, "metrics", tuple(members), log_scale=title == LOSS)
        for title, members in by_title.items()
    ]


def _panel(chart: Chart, rows: Iterable[Row]) -> Panel:
    steps: dict[str, list[int]] = defaultdict(list)  # by the line's label
    values: dict[str, list[float]] = defaultdict(list)
    for row in rows:
        for column in chart.columns:
            if is_finite(row.get(column)):
                label = _label(chart, row, column)
                steps[label].append(row["step"])
                values[label].append(row[column])

    series = [Series(label, steps[label], values[label]) for label in steps]
    return Panel(chart.title, series, log_y=chart.log_scale, level=chart.threshold)


def _label(chart: Chart, row: Row, column: str) -> str:
    """A chart has a line for each of its columns, and for each value of its `by`."""
    if not chart.by:
        return column
    group = str(row.get(chart.by))
    return f"{group} {column}" if len(chart.columns) > 1 else group
