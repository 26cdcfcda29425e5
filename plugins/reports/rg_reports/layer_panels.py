"""Plots of one column of the fits, across a model's layers and a run's steps."""

import functools
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from rgcore.plugin.analysis import Column

from .figures import RED, Cells, Panel, Series, colour
from .history import ALPHA, HILL, History, medians

MAX_LINES = 10  # as many as there are colours
MAX_ROWS = 24
MAX_DOTS = 80  # in a row; more values are shown by their quantiles
MAX_LINEAR_ALPHA = 12  # past it the axis is logarithmic, so that 2 and 3 stay apart
MIN_BLOCKS_TO_SMOOTH = 12


class LayerPanels:
    """The plots of one spectrum. `values` always has a number for each of its layers."""

    def __init__(self, history: History) -> None:
        self.history, self.layers = history, history.layers
        self.types: dict[str, list[int]] = {}
        self._blocks: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for index, layer in enumerate(self.layers):
            self.types.setdefault(layer.type, []).append(index)
            if layer.block is not None:
                self._blocks[layer.type][layer.block].append(index)
        self.deep_types = [kind for kind, blocks in self._blocks.items() if len(blocks) > 1]
        others = self.types.keys() - set(self.deep_types)
        ordered = [*sorted(self.deep_types), *sorted(others)]
        self._colours = {kind: colour(index) for index, kind in enumerate(ordered)}

    def along_depth(self, kind: str, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A type's blocks in order, and its median in each: a block may have many experts."""
        blocks = sorted(self._blocks[kind].items())
        centres = [values[at[0]] if len(at) == 1 else medians(values[at]) for _, at in blocks]
        return np.array([block for block, _ in blocks]), np.array(centres)

    def ranked(self, kinds: Iterable[str], values: np.ndarray) -> dict[str, float]:
        """The median of each of these types that has one, lowest first."""
        centres = {kind: float(medians(values[self.types[kind]])) for kind in kinds}
        present = [(kind, centre) for kind, centre in centres.items() if np.isfinite(centre)]
        return dict(sorted(present, key=lambda item: item[1]))

    def by_depth(self, column: Column, values: np.ndarray) -> Panel:
        """A line for each type; for more types than colours, a row of a map."""
        title = self._title(column, " by depth")
        lines = {k: self.along_depth(k, values) for k in self.ranked(self.deep_types, values)}
        log = is_log(column, values)
        if len(lines) > MAX_LINES:
            blocks = np.unique(np.concatenate([x for x, _ in lines.values()]))
            grid = np.full((len(lines), len(blocks)), np.nan)
            for row, (x, y) in zip(grid, lines.values(), strict=True):
                row[np.searchsorted(blocks, x)] = y
            return Panel(title, [], "block", rows=list(lines), cells=Cells(list(blocks), grid, log))
        x_label, series = depth_lines(lines, self._colours)
        return Panel(title, series, x_label, column.title, log_y=log, level=column.level)

    def by_type(
        self,
        column: Column,
        values: np.ndarray,
        kinds: Iterable[str],
        nulls: np.ndarray | None = None,
    ) -> Panel:
        """A row for each of these types, lowest first."""
        ranked = self.ranked(kinds, values)
        groups = {kind: values[self.types[kind]] for kind in ranked}
        shades = self._colours if len(ranked) <= MAX_LINES else {}
        panel = strips(self._title(column, " by type"), column, groups, shades)
        if nulls is not None and np.isfinite(nulls).any() and ranked:
            centres = [medians(nulls[self.types[kind]]) for kind in panel.rows]
            places = range(len(centres))
            panel.series.append(Series("null", centres, places, "crosses", "black"))
        return panel

    @functools.cached_property
    def step_groups(self) -> dict[str, list[int]]:
        """What gets a line against the step: each matrix if they are few, else each type."""
        if len(self.layers) <= MAX_LINES:
            return {layer.name: [index] for index, layer in enumerate(self.layers)}
        for kinds in (list(self.types), self.deep_types):
            if 0 < len(kinds) <= MAX_LINES:
                return {kind: self.types[kind] for kind in kinds}
        return {"all matrices": list(range(len(self.layers)))}

    def by_step(self, column: Column) -> Panel:
        """The median of each of `step_groups`."""
        steps, values, series = self.history.steps, self.history.values[column.name], []
        # A type keeps its colour from plot to plot, where each line is of another type.
        kinds = [self.layers[members[0]].type for members in self.step_groups.values()]
        for index, (label, members) in enumerate(self.step_groups.items()):
            shade = self._colours[kinds[index]] if len(set(kinds)) == len(kinds) else colour(index)
            if np.isfinite(line := medians(values[members])).any():
                series.append(Series(label, steps, line, "line", shade))
        log = is_log(column, np.array([each.y for each in series]))
        bound = (self.history.values["at_bound"] == 1) & np.isfinite(values)
        if column == ALPHA and bound.any() and len(self.layers) <= MAX_LINES:
            x = steps[bound.nonzero()[1]]
            series.append(Series("at-bound", x, values[bound], "crosses", RED))
        y_label = f"median {column.title}" if len(self.layers) > MAX_LINES else column.title
        return Panel(self._title(column), series, "step", y_label, log_y=log, level=column.level)

    def map(self, column: Column) -> Panel:
        """Layer by step. Many layers are named only by type, with depth running downwards."""
        values = self.history.values[column.name]
        if len(self.layers) <= MAX_ROWS:
            order = [index for members in self.types.values() for index in members]
            rows, grid = [self.layers[index].name for index in order], values[order]
        else:
            rows, parts = [], []
            for kind, members in self.types.items():
                is_deep = kind in self.deep_types
                parts.append(self.along_depth(kind, values)[1] if is_deep else values[members])
                rows += [kind] * len(parts[-1])
            grid = np.concatenate(parts)
        cells = Cells(list(self.history.steps), grid, is_log(column, grid))
        title = self._title(column, " by layer and step")
        return Panel(title, [], rows=rows, cells=cells if np.isfinite(grid).any() else None)

    def _title(self, column: Column, ending: str = "") -> str:
        return f"{self.history.spectrum}: {column.title}{ending}"


def depth_lines(
    lines: dict[str, tuple[np.ndarray, np.ndarray]], colours: dict[str, str]
) -> tuple[str, list[Series]]:
    """The x axis's label, and the series. Fits jump from block to block, so many are smoothed."""
    if all(len(x) < MIN_BLOCKS_TO_SMOOTH for x, _ in lines.values()):
        return "block", [Series(k, x, y, "line", colours[k]) for k, (x, y) in lines.items()]
    dots = [Series("", x, y, "faint", colours[k]) for k, (x, y) in lines.items()]
    smooth = [Series(k, x, _smooth(y), "trend", colours[k]) for k, (x, y) in lines.items()]
    return "block (lines: running median of five)", dots + smooth


def strips(
    title: str, column: Column, groups: dict[str, np.ndarray], colours: dict[str, str]
) -> Panel:
    """A row for each group, with a dot for each value and a large one for their median."""
    names = list(groups)
    if len(names) > MAX_ROWS:
        title += f" ({MAX_ROWS} of {len(names)})"
        names = names[: MAX_ROWS // 2] + names[-MAX_ROWS // 2 :]
    series, label = [], "median" if any(len(x) > 1 for x in groups.values()) else "measured"
    for row, name in enumerate(names):
        values, shade = groups[name], colours.get(name, colour(0))
        if len(dots := values[np.isfinite(values)]) > MAX_DOTS:
            dots = np.quantile(dots, np.linspace(0, 1, MAX_DOTS), method="nearest")
        if len(dots) > 1:
            spread = row + 0.4 * (np.arange(len(dots)) * 0.618 % 1 - 0.5)  # even, and in no order
            series.append(Series("", dots, spread, "faint", shade))
        series.append(Series("" if row else label, [medians(values)], [row], "large", shade))
    log = is_log(column, np.concatenate([groups[name] for name in names] or [np.empty(0)]))
    return Panel(title, series, column.title, log_x=log, level=column.level, rows=names)


def is_log(column: Column, values: np.ndarray) -> bool:
    """Whether these values need a logarithmic axis."""
    present = values[np.isfinite(values)]
    if not len(present) or present.min() <= 0 or (column.level is not None and column.level <= 0):
        return False
    if column == HILL or column.level == ALPHA.level:
        return bool(present.max() > MAX_LINEAR_ALPHA)
    return bool(present.max() > 12 * present.min())


def _smooth(values: np.ndarray) -> np.ndarray:
    """The window narrows at the ends, where the first and last blocks often stand apart."""
    reaches = [min(2, index, len(values) - 1 - index) for index in range(len(values))]
    return np.array([medians(values[i - r : i + r + 1]) for i, r in enumerate(reaches)])
