"""The plots of each kind of figure, for one run or for several side by side."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import attrs
import numpy as np

from rgcore.base.errors import InputError, suggest
from rgcore.base.globs import select
from rgcore.plugin.analysis import Column
from rgcore.store.folder import RunFolder

from .figures import Panel, Series, colour
from .findings import is_finite
from .history import OWN_COLUMNS, medians, read_histories
from .layer_panels import LayerPanels, depth_lines, is_log
from .spectrum_panels import Curves, density_panel, tail_panel

MAX_PANELS = 24


@attrs.frozen
class Choice:
    """What a figure is of, as `figure` describes it."""

    column: str | None
    spectrum: str | None
    matrices: Sequence[str]
    step: int | None


class Selection:
    """The chosen column, spectrum, matrices and step of one run."""

    def __init__(self, folder: RunFolder, choice: Choice) -> None:
        self.path, name = folder.path, choice.column or "alpha"
        self.stored = stored = folder.analysis(folder.manifest().analysis)
        known = {column.name: column for column in (*OWN_COLUMNS, *stored.record.columns)}
        self.column = known.get(name, Column(name))
        if not (histories := read_histories(stored, [self.column])):
            raise InputError(f"{self.path} has analysed no spectrum.")
        usual = "weight-esd" if "weight-esd" in histories else next(iter(histories))
        if (spectrum := choice.spectrum or usual) not in histories:
            hint = suggest(spectrum, histories)
            raise InputError(f'{self.path} has no spectrum "{spectrum}". {hint}')
        history = histories[spectrum]
        if choice.matrices:
            names = dict.fromkeys(x for layer in history.layers for x in (layer.name, layer.type))
            kept = set(select(names, choice.matrices, str(self.path)))
            history = history.only({x.name for x in history.layers if kept & {x.name, x.type}})
        self.history, self.layers, steps = history, LayerPanels(history), history.steps.tolist()
        self.step = steps[-1] if choice.step is None else choice.step
        if self.step not in steps:
            nearest = min(steps, key=lambda step: abs(step - self.step))
            raise InputError(
                f"{self.path} has no {spectrum} at step {self.step}. The nearest is {nearest}."
            )

    def values(self) -> np.ndarray:
        """[layers, steps]"""
        name, spectrum = self.column.name, self.history.spectrum
        if np.isfinite(values := self.history.values[name]).any():
            return values
        rows = (row.flat() for row in self.stored.rows() if row.spectrum == spectrum)
        names = {key for row in rows for key, x in row.items() if isinstance(x, int | float)}
        hint = "" if name in names else suggest(name, names)
        raise InputError(f'{self.path} has no "{name}" for {spectrum} of these matrices. {hint}')

    def at_step(self, values: np.ndarray) -> np.ndarray:
        """The part of [layers, steps] that is of the chosen step."""
        return values[:, self.history.steps.searchsorted(self.step)]

    def curves(self) -> dict[str, Curves]:
        """By matrix, of those that have values at the step."""
        names = {layer.name for layer in self.history.layers}
        check_count(len(names))
        rows = next(rows for step, rows in self.stored.by_step() if step == self.step)
        rows = [r for r in rows if r.spectrum == self.history.spectrum and r.matrix in names]
        spectra = self.stored.spectra(self.step)
        found = (Curves.read(row, spectra) for row in rows)
        return {curves.row.matrix: curves for curves in found if curves}


Selections = dict[str, Selection]  # by the run's label


def check_count(panels: int) -> None:
    """Refuse a figure of more plots than a page can hold."""
    if panels > MAX_PANELS:
        raise InputError(
            f"That figure would have {panels} plots, and the limit is {MAX_PANELS}. "
            "Choose fewer matrices."
        )


def depth(runs: Selections) -> list[Panel]:
    """A line for each type; of several runs, a plot for each type with a line for each run."""
    lines: dict[str, dict[str, tuple[np.ndarray, np.ndarray]]] = defaultdict(dict)
    for label, run in runs.items():
        values = run.at_step(run.values())
        if not run.layers.deep_types:
            raise InputError(
                f"{run.path}: no type of the chosen matrices is in two blocks, so there is no "
                'depth to draw. Try the kind "types" or "steps".'
            )
        if len(runs) == 1:
            return [run.layers.by_depth(run.column, values)]
        for kind in run.layers.deep_types:
            lines[kind][label] = run.layers.along_depth(kind, values)
    colours = {label: colour(index) for index, label in enumerate(runs)}
    drawn = {kind: depth_lines(by_run, colours) for kind, by_run in lines.items()}
    return [_of_runs(kind, series, x_label, runs) for kind, (x_label, series) in drawn.items()]


def steps(runs: Selections) -> list[Panel]:
    """As `depth`, against the step. Up to ten matrices are each drawn alone."""
    groups = defaultdict(list)
    for index, (label, run) in enumerate(runs.items()):
        values = run.values()
        if len(runs) == 1:
            return [run.layers.by_step(run.column)]
        for name, members in run.layers.step_groups.items():
            line = medians(values[members])
            groups[name].append(Series(label, run.history.steps, line, "line", colour(index)))
    return [_of_runs(name, series, "step", runs) for name, series in groups.items()]


def types(runs: Selections) -> list[Panel]:
    """A row for each type, in a plot for each run. They share their axis."""
    panels = []
    for run in runs.values():
        values, layers = run.at_step(run.values()), run.layers
        nulls = run.at_step(run.history.values["null_alpha"])
        is_alpha = run.column.name == "alpha"
        panels.append(layers.by_type(run.column, values, layers.types, nulls if is_alpha else None))
    shown = np.array([x for panel in panels for series in panel.series for x in series.x])
    if len(runs) > 1 and len(shown := shown[np.isfinite(shown)]) and np.ptp(shown):
        low, high, log = shown.min(), shown.max(), is_log(run.column, shown)
        margin = 0.05 * (high - low)
        limits = (low / 1.15, high * 1.15) if log else (low - margin, high + margin)
        panels = [attrs.evolve(panel, log_x=log, x_limits=limits) for panel in panels]
    return _titled(panels, runs)


def maps(runs: Selections) -> list[Panel]:
    """Layer by step, in a plot for each run. They share their colours."""
    everything = np.concatenate([run.values().ravel() for run in runs.values()])
    panels = []
    for run in runs.values():
        panel = run.layers.map(run.column)
        assert panel.cells
        cells = attrs.evolve(panel.cells, scale_of=everything, log=is_log(run.column, everything))
        panels.append(attrs.evolve(panel, cells=cells))
    return _titled(panels, runs)


def spectra(runs: Selections, draw: Callable[[Curves], Panel]) -> list[Panel]:
    """A plot for each matrix. Several runs leave no room for their nulls and theories."""
    panels: dict[str, Panel] = {}
    for index, (label, run) in enumerate(runs.items()):
        for matrix, curves in run.curves().items():
            if len(runs) == 1:
                panels[matrix] = draw(curves)
                continue
            own = draw(attrs.evolve(curves, draws=[], predictions={}))
            measured, *fitted = (attrs.evolve(each, colour=colour(index)) for each in own.series)
            shared = panels.setdefault(matrix, attrs.evolve(own, title=matrix, series=[]))
            shared.series.extend([attrs.evolve(measured, label=label), *fitted])
    return list(panels.values())


def metric(folders: dict[str, RunFolder], column: str) -> Panel:
    """A column of metrics.csv, with a line for each run."""
    series = []
    for index, (label, folder) in enumerate(folders.items()):
        rows = list(folder.read_table("metrics"))
        found = [row for row in rows if is_finite(row.get(column))]
        if not found:
            hint = suggest(column, {key for row in rows for key in row} - {"step", column})
            raise InputError(f'{folder.path} has no metric "{column}". {hint}')
        x, y = ([row[key] for row in found] for key in ("step", column))
        series.append(Series(label, x, y, "line", colour(index)))
    log = is_log(Column(column), np.concatenate([each.y for each in series]))
    return Panel("", series, "step", column, log_y=log)


def _of_runs(title: str, series: list[Series], x_label: str, runs: Selections) -> Panel:
    column = next(iter(runs.values())).column
    log = is_log(column, np.concatenate([each.y for each in series]))
    return Panel(title, series, x_label, column.title, log_y=log, level=column.level)


def _titled(panels: list[Panel], runs: Selections) -> list[Panel]:
    if len(runs) == 1:
        return panels
    return [
        attrs.evolve(panel, title=f"{label}: {run.column.title}")
        for panel, (label, run) in zip(panels, runs.items(), strict=True)
    ]


KINDS: dict[str, Callable[[Selections], list[Panel]]] = {
    "depth": depth,
    "steps": steps,
    "types": types,
    "map": maps,
    "tail": lambda runs: spectra(runs, tail_panel),
    "density": lambda runs: spectra(runs, density_panel),
}
