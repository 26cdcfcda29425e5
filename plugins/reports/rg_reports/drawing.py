"""Draws a `Panel` with matplotlib, which is slow to load and so is imported on first use."""

import io
import itertools
import math
import textwrap
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rgcore.base.console import printable

from .figures import Cells, Numbers, Panel, Series, Style, colour
from .ticks import set_ticks

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D

MAX_POINTS = 800  # of a line; a longer one is thinned
MAX_MARKED_POINTS = 30  # a line of fewer points shows each of them
MAX_LEGEND = 12
MAX_ROW_NAMES = 24  # of a map; with more rows, only some are named
MAX_LABEL = 34  # characters
MAX_ROW_NAME = 32  # characters
MAX_Y_LABEL = 30  # characters in a line
MAX_TEXT_LINES = 6  # of a title or label

# In inches:
WIDTH = 4.4
LEGEND_LINE = 0.155
TITLE_HEIGHT = 0.3
X_AXIS_HEIGHT = 0.45
MIN_PLOT_HEIGHT = 2.0
TEXT_LINE = 0.16  # of a title or label that is wrapped
TITLE_LETTER = 0.075

STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "rg",
    "text.parse_math": False,  # names are the user's text, not formulas
    "text.usetex": False,
    "font.size": 8.5,
    "axes.titlesize": 9.5,
    "axes.titley": 1.0,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "legend.fontsize": 7.5,
    "legend.frameon": False,
    "legend.handlelength": 1.4,
    "legend.handletextpad": 0.5,
    "legend.columnspacing": 1.1,
    "legend.labelspacing": 0.35,
    "lines.linewidth": 1.3,
}
_MARKS: dict[Style, dict[str, Any]] = {
    "line": {"markersize": 3.5},
    "trend": {"linewidth": 1.8},
    "dashes": {"linestyle": "--"},
    "stairs": {"drawstyle": "steps-mid"},
    "points": {"linestyle": "", "marker": ".", "markersize": 4},
    "faint": {"linestyle": "", "marker": "o", "markersize": 3, "alpha": 0.35, "mew": 0},
    "large": {"linestyle": "", "marker": "o", "markersize": 7.5, "markeredgecolor": "white"},
    "crosses": {"linestyle": "", "marker": "x", "markersize": 5},
    "intervals": {"linestyle": "", "marker": "o", "markersize": 3.5},
}


def draw(panel: Panel) -> bytes:
    """A small SVG file, with the legend under the plot, where it hides nothing.

    The layout is worked out from the lengths of the texts. Measuring them would triple the time.
    """
    import matplotlib
    from matplotlib.figure import Figure

    labels = _legend_labels(panel)
    n_columns = legend_columns(labels, WIDTH)
    below = X_AXIS_HEIGHT
    if labels:
        below = below + LEGEND_LINE * math.ceil(len(labels) / n_columns) + 0.05
    above = TITLE_HEIGHT + TEXT_LINE * _title(panel, WIDTH).count("\n")
    height = below + max(MIN_PLOT_HEIGHT, height_of_rows(panel)) + above

    # The plot's place, in shares of the figure's sides.
    left = _left_margin(panel)
    right = 0.86 if panel.cells else 0.97  # a map has its colour bar on the right
    place = (left, below / height, right - left, 1 - (below + above) / height)

    buffer = io.BytesIO()
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        # The file holds text, which the browser sets in its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        figure = Figure(figsize=(WIDTH, height))
        lines = paint(figure.add_axes(place), panel)
        if labels:
            figure.legend(lines, labels, loc="lower center", ncols=n_columns, borderaxespad=0)
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()


def paint(axes: "Axes", panel: Panel, width: float = WIDTH) -> list["Line2D"]:
    """Draw a panel on these axes, without a legend. Call it under `STYLE`.

    `width` is the inches that the plot has, with its labels.
    Returns the line of each series that has a label.
    """
    labelled = []
    short_labels = _short_labels(panel)
    for index, series in enumerate(panel.series):
        line = _draw_series(axes, series, series.colour or colour(index))
        if series.label:
            line.set_label(short_labels[series.label])
            labelled.append(line)

    title = _title(panel, width)
    # Names push the plot to the right, where a long title in its middle would run off the edge.
    axes.set_title(title, loc="right" if panel.rows and len(title) > 28 else "center")
    axes.set(xlabel=_shortened(panel.x_label, 60), ylabel=_wrapped(panel.y_label, MAX_Y_LABEL))

    if panel.cells:
        _draw_cells(axes, panel.cells)
    else:
        _draw_level(axes, panel)
        _set_scales(axes, panel)
    if panel.rows:
        _name_rows(axes, panel)
    return labelled


def height_of_rows(panel: Panel) -> float:
    """The inches that a panel's named rows need."""
    if panel.cells:
        return min(len(panel.rows), MAX_ROW_NAMES) * 0.11
    has_two_lines = any("\n" in _row_name(name) for name in panel.rows)
    return len(panel.rows) * (0.34 if has_two_lines else 0.2)


def legend_columns(labels: Sequence[str], inches: float) -> int:
    """The most columns in which a legend fits this width, in lines of about equal length."""
    lengths = np.array([len(label) for label in labels])
    for n_lines in range(1, len(labels)):
        columns = np.array_split(lengths, math.ceil(len(labels) / n_lines))
        width = sum(0.3 + 0.056 * column.max() for column in columns)  # the key, and the letters
        if width <= inches:
            return len(columns)
    return 1


def _short_labels(panel: Panel) -> dict[str, str]:
    """Each label as a legend shows it. They are shortened only so far that they still differ."""
    labels = {series.label for series in panel.series if series.label}
    longest = max(map(len, labels), default=0)
    for limit in range(MAX_LABEL, max(MAX_LABEL, longest) + 1):
        short = {label: _shortened(label, limit) for label in labels}
        if len(set(short.values())) == len(labels):
            break
    return short


def _legend_labels(panel: Panel) -> list[str]:
    """One series that the title names needs no legend, and very many would not fit one."""
    short_labels = _short_labels(panel)
    labels = [short_labels[series.label] for series in panel.series if series.label]
    if len(labels) == 1 and labels[0] in panel.title:
        return []
    return labels if len(labels) <= MAX_LEGEND else []


def _left_margin(panel: Panel) -> float:
    """As a share of the width: room for the y axis, or for the names of the rows."""
    if not panel.rows:
        return 0.145 + TEXT_LINE / WIDTH * _wrapped(panel.y_label, MAX_Y_LABEL).count("\n")
    letter_width = 0.0135 if panel.cells else 0.015
    longest = max(len(line) for name in panel.rows for line in _row_name(name).split("\n"))
    return min(0.5, 0.04 + letter_width * longest)


def _draw_series(axes: "Axes", series: Series, shade: str) -> "Line2D":
    stride = 1
    if series.style in ("line", "dashes"):
        stride += len(series.x) // MAX_POINTS
    x = _thinned(series.x, stride)
    y = _thinned(series.y, stride)

    if series.low is not None and series.high is not None and len(series.low):
        low = _thinned(series.low, stride)
        high = _thinned(series.high, stride)
        if series.style == "intervals":
            axes.hlines(y, low, high, color=shade)
        elif series.style == "points" or len(low) == 1:
            axes.vlines(x, low, high, color=shade, alpha=0.35, linewidth=4)
        else:
            axes.fill_between(x, low, high, color=shade, alpha=0.2, linewidth=0)

    marks = dict(_MARKS[series.style])
    has_gaps = not np.isfinite(y).all()  # without a marker, a point between gaps would not show
    if series.style == "line" and (has_gaps or len(y) < MAX_MARKED_POINTS):
        marks["marker"] = "."
    (line,) = axes.plot(x, y, color=shade, **marks)
    return line


def _thinned(values: Numbers, stride: int) -> np.ndarray:
    """Every `stride`th value, counted from the end so that the last one stays."""
    backwards = np.asarray(values, dtype=float)[::-stride]
    return backwards[::-1]


def _draw_cells(axes: "Axes", cells: Cells) -> None:
    from matplotlib import colormaps, colors

    scale_values = cells.values if cells.scale_of is None else cells.scale_of
    finite = scale_values[np.isfinite(scale_values)]
    low, high = _colour_range(finite)
    norm = colors.LogNorm(low, high) if cells.log else colors.Normalize(low, high)
    shades = colormaps["viridis"].with_extremes(bad="#dddddd")
    image = axes.imshow(cells.values, shades, norm, aspect="auto", interpolation="none")

    pointed_ends = _pointed_ends(finite.min() < low, finite.max() > high)
    bar = axes.figure.colorbar(image, axes.inset_axes((1.025, 0, 0.035, 1)), extend=pointed_ends)
    set_ticks(bar.ax.yaxis, low, high, cells.log)

    n_columns = len(cells.columns)
    named = range(0, n_columns, math.ceil(n_columns / 5))
    axes.set_xticks(named, [_shortened(str(cells.columns[index]), 12) for index in named])


def _colour_range(values: np.ndarray) -> tuple[float, float]:
    """It leaves out the extremes: a few wild cells must not leave one colour for all the rest."""
    low, high = np.quantile(values, [0.02, 0.98], method="nearest")
    if low == high:
        return values.min(), max(values.max(), values.min() + 1)
    return low, high


def _pointed_ends(has_lower: bool, has_higher: bool) -> str:
    """matplotlib's word for the ends of a colour bar that have values beyond them."""
    if has_lower:
        return "both" if has_higher else "min"
    return "max" if has_higher else "neither"


def _name_rows(axes: "Axes", panel: Panel) -> None:
    if panel.cells:
        _name_groups_of_rows(axes, panel.rows)
    else:
        names = [_row_name(name) for name in panel.rows]
        axes.set_yticks(range(len(names)), names, size=8.5)
    axes.set_ylim(len(panel.rows) - 0.5, -0.5)  # the first row is at the top


def _row_name(name: str) -> str:
    """A long difference, "one - other", takes a line for each side."""
    one, minus, other = name.partition(" - ")
    if minus and len(name) > MAX_ROW_NAME // 2:
        return f"{_shortened(one, MAX_ROW_NAME)}\n- {_shortened(other, MAX_ROW_NAME - 2)}"
    return _shortened(name, MAX_ROW_NAME)


def _name_groups_of_rows(axes: "Axes", rows: Sequence[str]) -> None:
    """Neighbouring rows of a map may share a name. Names that would overlap are left out."""
    least_gap = len(rows) / MAX_ROW_NAMES
    places: list[float] = []
    names = []
    first_row = 0
    for name, group in itertools.groupby(rows):
        size = len(list(group))
        middle = first_row + (size - 1) / 2
        if not places or middle - places[-1] >= least_gap:
            places.append(middle)
            names.append(_shortened(name, MAX_ROW_NAME))
            if first_row > 0 and size > 1:
                axes.axhline(first_row - 0.5, color="white", linewidth=1.2)
        first_row += size
    axes.set_yticks(places, names, size=7.5)


def _draw_level(axes: "Axes", panel: Panel) -> None:
    if panel.level is not None:
        draw_line = axes.axvline if panel.rows else axes.axhline
        draw_line(panel.level, color="black", linewidth=0.8, linestyle=":")


def _set_scales(axes: "Axes", panel: Panel) -> None:
    """An axis is logarithmic only if it has a positive value to show."""
    x_low, x_high = panel.x_limits or axes.dataLim.intervalx
    log_x = panel.log_x and x_high > 0
    if log_x:
        axes.set_xscale("log", nonpositive="mask")
    is_counted = panel.x_label.startswith(("step", "block"))
    set_ticks(axes.xaxis, x_low, x_high, log_x, integer=is_counted)

    y_low, y_high = panel.y_limits or axes.dataLim.intervaly
    log_y = panel.log_y and y_high > 0
    if log_y:
        axes.set_yscale("log", nonpositive="mask")
    set_ticks(axes.yaxis, y_low, y_high, log_y)

    if panel.x_limits:
        axes.set_xlim(panel.x_limits)
    if panel.y_limits:
        axes.set_ylim(panel.y_limits)


def _title(panel: Panel, width: float) -> str:
    """A title is centred over the axes, which leave some of the width to the y axis."""
    room = width - 0.5
    return _wrapped(panel.title, max(12, int(room / TITLE_LETTER)))


def _wrapped(text: str, letters: int) -> str:
    """In lines of at most so many letters. Only a text too long for a few lines is cut."""
    whole = _shortened(text, letters * MAX_TEXT_LINES)
    return textwrap.fill(whole, letters, break_on_hyphens=False)


def _shortened(text: str, limit: int) -> str:
    """On one line. A long name loses its middle, since its ends tell it from the others."""
    text = printable(text).replace("\n", " ")
    if len(text) <= limit:
        return text
    start = text[: limit // 2 - 1]
    end = text[-limit // 2 :]
    return f"{start}…{end}"
