"""The page's sections on health.csv and alerts.csv. The browser draws their plots.

Choosing a row of the table shows that layer's own history, from these data:

    steps     the steps shown, of all those at which the job was read
    figures   for each plot, {title, logY, level}
    layers    for each row of the table, {lines, alerts}: a line for each figure, and the steps
              of the alerts that name the layer
"""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import numpy as np

from rgcore import Column, Run
from rgcore.base.console import Row

from .browser_plots import rounded
from .depth import MAX_LINES, DepthLine, depth_panel
from .figures import Panel, Series, colour
from .fits import medians
from .layer_panels import is_log
from .layer_types import type_names
from .page import Section

MAX_STEPS = 300  # of one layer's history
MAX_NUMBERS = 150_000  # of all layers' histories

# The columns of health.csv that the page shows, in this order.
_FIGURES = (
    Column("tail_excess", "tail excess", level=0),
    Column("spectral_norm", "spectral norm"),
    Column("stable_rank", "stable rank"),
    Column("norm"),
    Column("grad_norm", "gradient norm"),
    Column("update_ratio", "update ratio"),
    Column("dead_rows", "dead rows"),
    Column("max_logit", "largest attention logit"),
    Column("attention_entropy", "attention entropy"),
    Column("output_rms", "output RMS"),
)
_LOSS = Column("loss")
_JOB = "job"  # the kind of the one row that is of the whole job


@attrs.frozen
class Readings:
    """A run's health. A layer is a matrix, an attention module or a block."""

    layers: dict[str, Row]  # the latest row of each, by its name
    types: dict[str, str]  # by layer
    steps: np.ndarray
    values: dict[Column, np.ndarray]  # [layers, steps], with NaN for a gap
    loss: Series  # of the whole job

    def groups(self, figure: Column) -> dict[str, list[int]]:
        """The indices of the layers that have this figure, by type."""
        has_figure = np.isfinite(self.values[figure]).any(axis=1)
        groups = defaultdict(list)
        for index, name in enumerate(self.layers):
            if has_figure[index]:
                groups[self.types[name]].append(index)
        return groups


def health_sections(run: Run, has_fits: bool) -> list[Section]:
    """The alerts and the health figures, if the run has any."""
    is_journal = "health" in run.folder.tables()  # a long job's is read one row at a time
    health = run.folder.read_table("health") if is_journal else run.rows("health")
    return sections_of(health, run.rows("alerts"), has_fits)


def sections_of(health: Iterable[Row], alerts: Sequence[Row], has_fits: bool) -> list[Section]:
    """The sections for these rows of health.csv and alerts.csv."""
    readings = _read(health)
    alert_headings = {key: key for key in ("where", "step", "kind", "message")}
    sections = [Section("Alerts", rows=alerts, headings=alert_headings)]
    if len(readings.steps) > 1:
        sections += _by_step_sections(readings, alerts)
    elif readings.layers and not has_fits:  # the fits' own sections have the same figures
        sections += _by_depth_sections(readings)
    return sections


def _read(rows: Iterable[Row]) -> Readings:
    layers: dict[str, Row] = {}
    indices: dict[str, int] = {}
    loss_by_step = {}
    flat = array("d")  # for each row: the layer's index, the step, and the figures
    names = [figure.name for figure in _FIGURES]
    for row in rows:
        if row.get("kind") == _JOB:
            loss_by_step[row["step"]] = row.get(_LOSS.name)
            continue
        layers[row["matrix"]] = row
        flat.append(indices.setdefault(row["matrix"], len(indices)))
        flat.append(row["step"])
        flat.extend([math.nan if row.get(name) is None else float(row[name]) for name in names])

    table = np.array(flat).reshape(-1, 2 + len(names))
    steps, step_indices = np.unique(table[:, 1].astype(int), return_inverse=True)
    values = {}
    for figure, numbers in zip(_FIGURES, table[:, 2:].T, strict=True):
        grid = np.full((len(layers), len(steps)), np.nan)
        grid[table[:, 0].astype(int), step_indices] = numbers
        grid[np.isinf(grid)] = np.nan
        if np.isfinite(grid).any():
            values[figure] = grid

    loss = Series("", list(loss_by_step), np.array(list(loss_by_step.values()), dtype=float))
    return Readings(layers, _types(layers), steps, values, loss)


def _types(layers: dict[str, Row]) -> dict[str, str]:
    """A layer that is no matrix has its kind as its type."""
    matrices = {name: row for name, row in layers.items() if row.get("kind") in (None, "matrix")}
    types = type_names(matrices)
    return {name: types.get(name) or row["kind"] for name, row in layers.items()}


def _table(readings: Readings) -> list[Row]:
    rows = []
    for name, latest in readings.layers.items():
        figures = {figure.title: latest.get(figure.name) for figure in _FIGURES}
        place = {"block": latest.get("block"), "type": readings.types[name]}
        rows.append({"matrix": name, **figures, **place})
    return rows


def _is_log(figure: Column, values: np.ndarray) -> bool:
    """A few zeros, as of a first step with a rate of 0, only leave gaps on a logarithmic axis."""
    finite = values[np.isfinite(values)]
    if np.count_nonzero(finite) > 0.9 * len(finite):
        finite = finite[finite != 0]
    return is_log(figure, finite)


# A job, or a series of checkpoints.


def _by_step_sections(readings: Readings, alerts: Sequence[Row]) -> list[Section]:
    alert_steps = sorted({alert["step"] for alert in alerts})
    panels = [_by_step(readings, figure, alert_steps) for figure in readings.values]
    losses = np.asarray(readings.loss.y)
    if np.isfinite(losses).any():
        log = is_log(_LOSS, losses)
        panels.insert(0, Panel(_LOSS.title, [readings.loss], log_y=log, alerts=alert_steps))

    return [
        Section(
            "Health",
            "A line is the median of a layer type, and its band spans all of that type's layers.",
            browser_panels=panels,
        ),
        Section(
            "Health by layer",
            f"Each layer's latest figures, up to step {readings.steps[-1]:,}. Choose a row to see "
            "its history.",
            rows=_table(readings),
            health=_viewer_data(readings, alerts),
        ),
    ]


def _by_step(readings: Readings, figure: Column, alert_steps: Sequence[int]) -> Panel:
    values = readings.values[figure]
    groups = readings.groups(figure)
    if len(groups) > MAX_LINES:  # the commonest types keep their own lines
        commonest = sorted(groups, key=lambda name: -len(groups[name]))
        others = [index for name in commonest[MAX_LINES - 1 :] for index in groups.pop(name)]
        groups["all others"] = others

    series = []
    for position, (name, members) in enumerate(sorted(groups.items())):
        own = values[members]
        line = Series(name, readings.steps, medians(own), "line", colour(position))
        if len(members) > 1:
            line = attrs.evolve(line, low=np.fmin.reduce(own), high=np.fmax.reduce(own))
        series.append(line)

    title = f"{figure.title} by type"
    log = _is_log(figure, values)
    return Panel(title, series, log_y=log, level=figure.level, alerts=alert_steps)


def _viewer_data(readings: Readings, alerts: Sequence[Row]) -> dict[str, Any]:
    n_lines = sum(int(np.isfinite(grid).any(axis=1).sum()) for grid in readings.values.values())
    n_steps = max(3, min(MAX_STEPS, MAX_NUMBERS // max(1, n_lines)))
    spaced = np.linspace(0, len(readings.steps) - 1, n_steps).round().astype(int)
    alerted = np.flatnonzero(np.isin(readings.steps, [alert["step"] for alert in alerts]))
    kept = np.union1d(spaced, alerted[:n_steps])

    layers = []
    for index, name in enumerate(readings.layers):
        histories = [grid[index, kept] for grid in readings.values.values()]
        lines = [rounded(each) if np.isfinite(each).any() else [] for each in histories]
        own_alerts = [alert["step"] for alert in alerts if _is_about(alert, name)]
        layers.append({"lines": lines, "alerts": own_alerts})

    figures = [
        {"title": figure.title, "logY": _is_log(figure, grid), "level": figure.level}
        for figure, grid in readings.values.items()
    ]
    return {"steps": readings.steps[kept].tolist(), "figures": figures, "layers": layers}


def _is_about(alert: Row, name: str) -> bool:
    """Whether the alert names this layer, or a module that holds it."""
    return name == alert["where"] or name.startswith(f"{alert['where']}.")


# One checkpoint, in a quick inspection.


def _by_depth_sections(readings: Readings) -> list[Section]:
    panels = [_by_depth(readings, figure) for figure in readings.values]
    return [
        Section(
            "By depth",
            panels=[panel for panel in panels if panel.cells],
            browser_panels=[panel for panel in panels if panel.series],
        ),
        Section(
            "Matrices",
            "A quick inspection takes no full spectrum, so it has no alpha and no null.",
            rows=_table(readings),
        ),
    ]


def _by_depth(readings: Readings, figure: Column) -> Panel:
    values = readings.values[figure][:, 0]
    blocks = [row.get("block") for row in readings.layers.values()]
    lines = []
    for name, members in sorted(readings.groups(figure).items()):
        in_blocks = [index for index in members if blocks[index] is not None]
        own_blocks = [int(blocks[index] or 0) for index in in_blocks]
        if len(set(own_blocks)) > 1:
            lines.append(DepthLine.of_medians(name, own_blocks, values[in_blocks]))
    title = f"{figure.title} by depth"
    return depth_panel(title, lines, level=figure.level, log=is_log(figure, values))
