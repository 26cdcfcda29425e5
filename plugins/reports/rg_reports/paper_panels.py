"""The plots of each kind of figure, for one run or for several side by side."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence

import attrs
import numpy as np

from rgcore import Column, InputError, Run, suggest

from .depth import DepthLine, depth_panel
from .figures import Panel, Series, colour
from .fits import ALPHA, NULL_ALPHA, medians
from .layer_panels import is_log
from .selection import Selection, Selections
from .spectrum_panels import Curves, density_panel, tail_panel
from .training_panels import is_finite

MAX_PANELS = 24


def check_count(n_panels: int) -> None:
    """Refuse a figure of more plots than a page can hold."""
    if n_panels > MAX_PANELS:
        raise InputError(
            f"That figure would have {n_panels} plots, and the limit is {MAX_PANELS}. "
            "Choose fewer matrices."
        )


def depth_panels(runs: Selections) -> list[Panel]:
    """A line for each type; of several runs, a plot for each type with a line for each run."""
    first = _first(runs)
    column = first.column
    if len(runs) == 1:
        return [first.panels.by_depth(column, _values_by_depth(first))]

    lines_of_type: dict[str, list[DepthLine]] = defaultdict(list)
    for index, (label, run) in enumerate(runs.items()):
        values = _values_by_depth(run)
        for layer_type in run.panels.deep_types:
            line = run.panels.along_depth(layer_type, values)
            lines_of_type[layer_type].append(attrs.evolve(line, label=label, colour=colour(index)))

    panels = []
    for layer_type, lines in lines_of_type.items():
        log = is_log(column, np.concatenate([line.values for line in lines]))
        panels.append(depth_panel(layer_type, lines, column.title, column.level, log, smooth=True))
    return panels


def _values_by_depth(run: Selection) -> np.ndarray:
    values = run.at_step(run.values())
    if not run.panels.deep_types:
        raise InputError(
            f"{run.run.path}: no type of the chosen matrices is in two blocks, so there is no "
            'depth to draw. Try the kind "types" or "steps".'
        )
    return values


def step_panels(runs: Selections) -> list[Panel]:
    """As `depth_panels`, against the step. Up to ten matrices are each drawn alone."""
    values = {label: run.values() for label, run in runs.items()}
    first = _first(runs)
    column = first.column
    if len(runs) == 1:
        return [first.panels.by_step(column)]

    series_of_group: dict[str, list[Series]] = defaultdict(list)
    for index, (label, run) in enumerate(runs.items()):
        for group, members in run.panels.step_groups.items():
            centres = medians(values[label][members])
            line = Series(label, run.history.steps, centres, "line", colour(index))
            series_of_group[group].append(line)

    panels = []
    for group, series in series_of_group.items():
        log = is_log(column, np.concatenate([line.y for line in series]))
        panels.append(Panel(group, series, "step", column.title, log_y=log, level=column.level))
    return panels


def type_panels(runs: Selections) -> list[Panel]:
    """A row for each type, in a plot for each run. They share their axis."""
    panels = []
    for run in runs.values():
        values = run.at_step(run.values())
        nulls = None
        if run.column.name == ALPHA.name:
            nulls = run.at_step(run.history.values[NULL_ALPHA.name])
        panels.append(run.panels.by_type(run.column, values, run.panels.types, nulls))

    if len(runs) == 1:
        return panels
    return _titled_by_run(_with_one_x_axis(panels, _first(runs).column), runs)


def _with_one_x_axis(panels: list[Panel], column: Column) -> list[Panel]:
    drawn: list[float] = []
    for panel in panels:
        for series in panel.series:
            drawn.extend(float(x) for x in series.x if np.isfinite(x))
    if len(set(drawn)) < 2:
        return panels

    low = min(drawn)
    high = max(drawn)
    log = is_log(column, np.array(drawn))
    if log:
        limits = (low / 1.15, high * 1.15)
    else:
        margin = 0.05 * (high - low)
        limits = (low - margin, high + margin)
    return [attrs.evolve(panel, log_x=log, x_limits=limits) for panel in panels]


def map_panels(runs: Selections) -> list[Panel]:
    """Layer by step, in a plot for each run. They share their colours."""
    all_values = np.concatenate([run.values().ravel() for run in runs.values()])
    panels = []
    for run in runs.values():
        panel = run.panels.map(run.column)
        assert panel.cells  # `values` has refused a column without a finite number
        cells = attrs.evolve(panel.cells, scale_of=all_values, log=is_log(run.column, all_values))
        panels.append(attrs.evolve(panel, cells=cells))

    if len(runs) == 1:
        return panels
    return _titled_by_run(panels, runs)


def spectrum_panels(runs: Selections, plot: Callable[[Curves], Panel]) -> list[Panel]:
    """A plot for each matrix. Several runs leave no room for their nulls and theories."""
    for run in runs.values():
        check_count(len(run.history.layers))  # before any spectrum is read
    if len(runs) == 1:
        return [plot(curves) for curves in _first(runs).curves()]

    panels: dict[str, Panel] = {}  # by matrix
    for index, (label, run) in enumerate(runs.items()):
        for curves in run.curves():
            matrix = curves.row.matrix
            own = plot(attrs.evolve(curves, draws=[], predictions={}))
            if matrix not in panels:
                panels[matrix] = attrs.evolve(own, title=matrix, series=[])

            measured, *fitted = [attrs.evolve(each, colour=colour(index)) for each in own.series]
            panels[matrix].series.append(attrs.evolve(measured, label=label))
            panels[matrix].series.extend(fitted)
    return list(panels.values())


def metric_panel(runs: dict[str, Run], column: str) -> Panel:
    """A column of metrics.csv, with a line for each run."""
    series = []
    for index, (label, run) in enumerate(runs.items()):
        metrics = run.rows("metrics")
        rows = [row for row in metrics if is_finite(row.get(column))]
        if not rows and any(isinstance(row.get(column), float) for row in metrics):
            raise InputError(f"Every {column} of {run.path} is NaN or infinite, so it has no line.")
        if not rows:
            others = set().union(*metrics) - {"step", column}
            raise InputError(f'{run.path} has no metric "{column}". {suggest(column, others)}')

        steps = [row["step"] for row in rows]
        values = [row[column] for row in rows]
        series.append(Series(label, steps, values, "line", colour(index)))

    log = is_log(Column(column), np.concatenate([line.y for line in series]))
    return Panel("", series, "step", column, log_y=log)


def _first(runs: Selections) -> Selection:
    return next(iter(runs.values()))


def _titled_by_run(panels: Sequence[Panel], runs: Selections) -> list[Panel]:
    return [
        attrs.evolve(panel, title=f"{label}: {run.column.title}")
        for panel, (label, run) in zip(panels, runs.items(), strict=True)
    ]


KINDS: dict[str, Callable[[Selections], list[Panel]]] = {
    "depth": depth_panels,
    "steps": step_panels,
    "types": type_panels,
    "map": map_panels,
    "tail": functools.partial(spectrum_panels, plot=tail_panel),
    "density": functools.partial(spectrum_panels, plot=density_panel),
}
