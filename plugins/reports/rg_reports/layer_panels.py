"""Plots of one column of the fits, across a model's layers and a run's steps."""

import functools
from collections.abc import Iterable

import numpy as np

from rgcore import Column

from .depth import MAX_LINES, DepthLine, depth_panel
from .figures import RED, Cells, Panel, Series, colour
from .fits import ALPHA, AT_BOUND, HILL, medians
from .history import History

MAX_ROWS = 24
MAX_DOTS = 80  # in a row; more values are shown by their quantiles
MAX_LINEAR_ALPHA = 12  # past it the axis is logarithmic, so that 2 and 3 stay apart
MAX_LINEAR_RATIO = 12  # likewise for any other figure, of its highest value to its lowest
GOLDEN_RATIO = 0.618  # its multiples, modulo 1, spread evenly and in no visible order


class LayerPanels:
    """The plots of one spectrum. An argument `values` has a number for each of its layers."""

    def __init__(self, history: History) -> None:
        self.history = history
        self.layers = history.layers

        self.types: dict[str, list[int]] = {}  # the indices of each type's layers
        blocks: dict[str, set[int]] = {}
        for index, layer in enumerate(self.layers):
            self.types.setdefault(layer.type, []).append(index)
            if layer.block is not None:
                blocks.setdefault(layer.type, set()).add(layer.block)
        # Only a type that is in two blocks or more can be drawn against depth.
        self.deep_types = [layer_type for layer_type, own in blocks.items() if len(own) > 1]

        # A type keeps its colour from plot to plot.
        other_types = self.types.keys() - set(self.deep_types)
        ordered = [*sorted(self.deep_types), *sorted(other_types)]
        self._colours = {layer_type: colour(index) for index, layer_type in enumerate(ordered)}

    def along_depth(self, layer_type: str, values: np.ndarray) -> DepthLine:
        """A type's median in each of its blocks."""
        blocks = []
        in_blocks = []
        for index in self.types[layer_type]:
            block = self.layers[index].block
            if block is not None:
                blocks.append(block)
                in_blocks.append(values[index])
        return DepthLine.of_medians(layer_type, blocks, in_blocks, self._colours[layer_type])

    def ranked(self, types: Iterable[str], values: np.ndarray) -> dict[str, float]:
        """The median of each of these types that has one, lowest first."""
        centres = {}
        for layer_type in types:
            centre = float(medians(values[self.types[layer_type]]))
            if np.isfinite(centre):
                centres[layer_type] = centre
        return dict(sorted(centres.items(), key=lambda item: item[1]))

    def by_depth(self, column: Column, values: np.ndarray) -> Panel:
        """A line for each type that is in several blocks."""
        ranked = self.ranked(self.deep_types, values)
        return depth_panel(
            self._title(column, " by depth"),
            [self.along_depth(layer_type, values) for layer_type in ranked],
            y_label=column.title,
            level=column.level,
            log=is_log(column, values),
            smooth=True,
        )

    def by_type(
        self,
        column: Column,
        values: np.ndarray,
        types: Iterable[str],
        nulls: np.ndarray | None = None,
    ) -> Panel:
        """A row for each of these types, lowest first. A cross marks the median of its `nulls`."""
        ranked = self.ranked(types, values)
        groups = {layer_type: values[self.types[layer_type]] for layer_type in ranked}
        colours = self._colours if len(ranked) <= MAX_LINES else {}
        panel = strip_panel(self._title(column, " by type"), column, groups, colours)

        if ranked and nulls is not None and np.isfinite(nulls).any():
            centres = [medians(nulls[self.types[layer_type]]) for layer_type in panel.rows]
            panel.series.append(Series("null", centres, range(len(centres)), "crosses", "black"))
        return panel

    @functools.cached_property
    def step_groups(self) -> dict[str, list[int]]:
        """The layers behind each line against the step: the finest grouping that has colours."""
        if len(self.layers) <= MAX_LINES:
            return {layer.name: [index] for index, layer in enumerate(self.layers)}
        if len(self.types) <= MAX_LINES:
            return self.types
        if 0 < len(self.deep_types) <= MAX_LINES:
            return {layer_type: self.types[layer_type] for layer_type in self.deep_types}
        return {"all matrices": list(range(len(self.layers)))}

    def by_step(self, column: Column) -> Panel:
        """A line for the median of each of `step_groups`."""
        steps = self.history.steps
        values = self.history.values[column.name]  # [layers, steps]
        shades = self._colours_of_step_groups()
        series = []
        for label, members in self.step_groups.items():
            line = medians(values[members])
            if np.isfinite(line).any():
                series.append(Series(label, steps, line, "line", shades[label]))
        log = is_log(column, np.array([each.y for each in series]))

        has_line_per_matrix = len(self.layers) <= MAX_LINES
        if column == ALPHA and has_line_per_matrix:
            at_bound = (self.history.values[AT_BOUND.name] == 1) & np.isfinite(values)
            _, step_indices = at_bound.nonzero()
            if len(step_indices):
                crosses = Series("at-bound", steps[step_indices], values[at_bound], "crosses", RED)
                series.append(crosses)

        y_label = column.title if has_line_per_matrix else f"median {column.title}"
        return Panel(self._title(column), series, "step", y_label, log_y=log, level=column.level)

    def map(self, column: Column) -> Panel:
        """Layer by step. Many layers are named only by type, with depth running downwards."""
        values = self.history.values[column.name]  # [layers, steps]
        names = []
        rows = []
        for layer_type, members in self.types.items():
            if len(self.layers) <= MAX_ROWS:
                names += [self.layers[index].name for index in members]
                rows += list(values[members])
            else:
                own_rows = self._rows_of_type(layer_type, values)
                names += [layer_type for _ in own_rows]
                rows += own_rows

        grid = np.array(rows)
        cells = None
        if np.isfinite(grid).any():
            cells = Cells(list(self.history.steps), grid, is_log(column, grid))
        return Panel(self._title(column, " by layer and step"), [], rows=names, cells=cells)

    def _rows_of_type(self, layer_type: str, values: np.ndarray) -> list[np.ndarray]:
        """Of [layers, steps]: a deep type's median in each block, or else each of its layers."""
        members = self.types[layer_type]
        if layer_type not in self.deep_types:
            return list(values[members])

        by_block: dict[int, list[int]] = {}
        for index in members:
            block = self.layers[index].block
            if block is not None:
                by_block.setdefault(block, []).append(index)
        return [medians(values[by_block[block]]) for block in sorted(by_block)]

    def _colours_of_step_groups(self) -> dict[str, str]:
        """Each line has its type's colour, unless two lines are of one type."""
        groups = self.step_groups
        types = {label: self.layers[members[0]].type for label, members in groups.items()}
        if len(set(types.values())) == len(groups):
            return {label: self._colours[types[label]] for label in groups}
        return {label: colour(index) for index, label in enumerate(groups)}

    def _title(self, column: Column, ending: str = "") -> str:
        return f"{self.history.spectrum}: {column.title}{ending}"


def strip_panel(
    title: str, column: Column, groups: dict[str, np.ndarray], colours: dict[str, str]
) -> Panel:
    """A row for each group, with a dot for each value and a large one for their median."""
    names = list(groups)
    if len(names) > MAX_ROWS:  # the groups are in order, so this keeps both extremes
        title += f" ({MAX_ROWS} of {len(names)})"
        names = names[: MAX_ROWS // 2] + names[-MAX_ROWS // 2 :]

    has_medians = any(len(values) > 1 for values in groups.values())
    legend_label = "median" if has_medians else "measured"
    series = []
    shown = [np.empty(0)]
    for row, name in enumerate(names):
        values = groups[name]
        shade = colours.get(name, colour(0))
        dots = _dots(values)
        if len(dots) > 1:
            jitter = np.arange(len(dots)) * GOLDEN_RATIO % 1 - 0.5
            series.append(Series("", dots, row + 0.4 * jitter, "faint", shade))
        label = legend_label if row == 0 else ""
        series.append(Series(label, [medians(values)], [row], "large", shade))
        shown.append(values)

    log = is_log(column, np.concatenate(shown))
    return Panel(title, series, column.title, log_x=log, level=column.level, rows=names)


def _dots(values: np.ndarray) -> np.ndarray:
    finite = values[np.isfinite(values)]
    if len(finite) <= MAX_DOTS:
        return finite
    return np.quantile(finite, np.linspace(0, 1, MAX_DOTS), method="nearest")


def is_log(column: Column, values: np.ndarray) -> bool:
    """Whether these values need a logarithmic axis, and it can show them and their level."""
    finite = values[np.isfinite(values)]
    if len(finite) == 0 or finite.min() <= 0:
        return False
    if column.name.startswith("log_"):  # it is a logarithm already
        return False
    if column.level is not None and column.level <= 0:
        return False

    is_exponent = column == HILL or column.level == ALPHA.level
    if is_exponent:
        return bool(finite.max() > MAX_LINEAR_ALPHA)
    return bool(finite.max() > MAX_LINEAR_RATIO * finite.min())
