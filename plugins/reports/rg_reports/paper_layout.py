"""Sets the plots of a paper's figure in a grid."""

import io
import math
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from .drawing import STYLE, height_of_rows, legend_columns, paint
from .figures import Panel
from .spectrum_panels import TAIL_AXIS

# Publishers refuse Type 3 fonts, which are matplotlib's default in a PDF.
_STYLE: Any = STYLE | {"pdf.fonttype": 42, "ps.fonttype": 42, "axes.titlesize": 9}

# In inches:
MIN_PANEL_WIDTH = 1.8
MIN_WIDE_PANEL_WIDTH = 2.7  # of a plot with named rows, or with a legend inside it
MAX_PANEL_HEIGHT = 2.7  # unless its rows need more
LABELS_HEIGHT = 0.7  # of a plot's title and x axis
LEGEND_LINE = 0.17


class PaperFigure(Figure):
    """A figure that keeps its style whenever it is saved, without changing anybody else's."""

    def savefig(self, *arguments: Any, **options: Any) -> None:
        """As matplotlib's."""
        with matplotlib.rc_context(_STYLE):
            super().savefig(*arguments, **options)

    def _repr_png_(self) -> bytes:
        """With this, a notebook shows the figure without pyplot."""
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def arrange(panels: Sequence[Panel], width: float) -> Figure:
    """A grid with one legend above it. A tail has its own legend, since that gives its fit."""
    n_rows, n_columns = _grid_shape(panels, width)
    height = n_rows * _panel_height(panels, width / n_columns)
    shares_x_label = n_columns > 1 and len({panel.x_label for panel in panels}) == 1

    with matplotlib.rc_context(_STYLE):
        figure = PaperFigure(figsize=(width, height), dpi=150, layout="constrained")
        legend: dict[str, Line2D] = {}
        for index, panel in enumerate(panels):
            axes = figure.add_subplot(n_rows, n_columns, index + 1)
            lines = paint(axes, panel, width / n_columns)
            labels = [str(line.get_label()) for line in lines]
            if _is_tail(panel):
                axes.legend(lines, labels, loc="lower left", fontsize=6.5)
            else:
                legend.update(zip(labels, lines, strict=True))

            if index % n_columns > 0:
                _drop_repeated_labels(axes, panel, left_neighbour=panels[index - 1])
            if shares_x_label:
                axes.set_xlabel("")
                figure.supxlabel(panel.x_label, fontsize=STYLE["font.size"])

        if len(legend) > 1:
            _add_legend(figure, legend, width, height)
    return figure


def _is_tail(panel: Panel) -> bool:
    return panel.y_label == TAIL_AXIS


def _grid_shape(panels: Sequence[Panel], width: float) -> tuple[int, int]:
    """As few rows as the width allows, filled about evenly."""
    any_is_wide = any(panel.rows or _is_tail(panel) for panel in panels)
    least_width = MIN_WIDE_PANEL_WIDTH if any_is_wide else MIN_PANEL_WIDTH
    most_columns = max(1, int(width / least_width))
    n_rows = math.ceil(len(panels) / most_columns)
    return n_rows, math.ceil(len(panels) / n_rows)


def _panel_height(panels: Sequence[Panel], panel_width: float) -> float:
    in_proportion = min(MAX_PANEL_HEIGHT, 0.55 * panel_width + LABELS_HEIGHT)
    for_rows = LABELS_HEIGHT + max(height_of_rows(panel) for panel in panels)
    return max(in_proportion, for_rows)


def _drop_repeated_labels(axes: Axes, panel: Panel, left_neighbour: Panel) -> None:
    if panel.y_label == left_neighbour.y_label:
        axes.set_ylabel("")
    if panel.rows and panel.rows == left_neighbour.rows:
        axes.tick_params(labelleft=False)


def _add_legend(figure: Figure, lines: dict[str, Line2D], width: float, height: float) -> None:
    """The figure grows by the legend's height, so that the plots keep theirs."""
    labels = list(lines)
    # The estimate from the labels' lengths can be too wide, so the legend is measured too.
    for n_columns in range(legend_columns(labels, width), 0, -1):
        legend = figure.legend(lines.values(), labels, loc="outside upper center", ncols=n_columns)
        if n_columns == 1 or legend.get_window_extent().width <= width * figure.dpi:
            break
        legend.remove()
    figure.set_figheight(height + LEGEND_LINE * math.ceil(len(labels) / n_columns))
