"""Figures, described as data and drawn by matplotlib."""

import io
import itertools
import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import attrs
import numpy as np

from rgcore.base.console import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.lines import Line2D

MAX_POINTS = 800
MAX_LEGEND = 12
MAX_ROW_NAMES = 24  # of a map; with more rows, only some are named
GREY, RED, AMBER = "#7f7f7f", "#c1272d", "#d98e04"
WIDTH, LEGEND_LINE = 4.4, 0.155  # inches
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
Style = Literal[
    "line", "trend", "dashes", "stairs", "points", "faint", "large", "crosses", "intervals"
]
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
Numbers = Sequence[Any] | np.ndarray  # None or NaN leaves a gap


@attrs.frozen
class Series:
    """One line or set of marks."""

    label: str
    x: Numbers
    y: Numbers
    style: Style = "line"
    colour: str | None = None
    low: Numbers | None = None  # a band around y; for "intervals", a bar around x
    high: Numbers | None = None


@attrs.frozen
class Cells:
    """A map: a coloured cell for each of a panel's `rows` and each of these columns."""

    columns: Sequence[Any]  # their names, such as steps
    values: np.ndarray  # [rows, columns], not all NaN; NaN is left grey
    log: bool = False
    scale_of: np.ndarray | None = None  # what sets the colours, if maps are to share them


@attrs.frozen
class Panel:
    """One plot."""

    title: str
    series: list[Series]
    x_label: str = "step"
    y_label: str = ""
    log_x: bool = False
    log_y: bool = False
    level: float | None = None  # a dotted reference line, upright if there are `rows`
    rows: Sequence[str] = ()  # names in place of the y axis
    y_limits: tuple[float, float] | None = None
    cells: Cells | None = None  # in place of series
    x_limits: tuple[float, float] | None = None


def colour(index: int) -> str:
    """One of ten that are easy to tell apart."""
    return f"C{index % 10}"


def draw(panel: Panel) -> bytes:
    """A small SVG file, with the legend under the plot, where it hides nothing."""
    import matplotlib
    from matplotlib.figure import Figure

    # A fixed layout: measuring the labels would triple the time.
    labels = [_short(each.label, 34) for each in panel.series if each.label]
    labels = labels if 1 < len(labels) <= MAX_LEGEND else []
    across = legend_columns(labels, WIDTH)
    below = 0.45 + LEGEND_LINE * math.ceil(len(labels) / across) + 0.05 * bool(labels)
    height = below + max(2.0, height_of_rows(panel)) + 0.3
    letter = 0.0135 if panel.cells else 0.015
    left = min(0.5, 0.04 + letter * max(map(len, panel.rows))) if panel.rows else 0.145
    right = 0.86 if panel.cells else 0.97
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(WIDTH, height))
        axes = figure.add_axes((left, below / height, right - left, 1 - (below + 0.3) / height))
        lines = paint(axes, panel)
        if labels:
            figure.legend(lines, labels, loc="lower center", ncols=across, borderaxespad=0)
        figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None})
    return buffer.getvalue()


def height_of_rows(panel: Panel) -> float:
    """The inches that its rows need."""
    return min(len(panel.rows), MAX_ROW_NAMES) * 0.11 if panel.cells else len(panel.rows) * 0.2


def legend_columns(labels: Sequence[str], inches: float) -> int:
    """As many as fit, in lines of about equal length."""
    lengths = np.array([len(label) for label in labels])
    for lines in range(1, len(labels)):
        columns = np.array_split(lengths, math.ceil(len(labels) / lines))
        if sum(0.3 + 0.056 * column.max() for column in columns) <= inches:
            return len(columns)
    return 1


def paint(axes: "Axes", panel: Panel) -> list["Line2D"]:
    """Draw it under `STYLE`, without a legend. Returns the line of each series with a label."""
    lines = [
        _draw_series(axes, series, series.colour or colour(index))
        for index, series in enumerate(panel.series)
    ]
    title = _short(panel.title, 54)
    # Names push the plot to the right, where a long title in its middle would run off the edge.
    axes.set_title(title, loc="right" if panel.rows and len(title) > 28 else "center")
    axes.set(xlabel=_short(panel.x_label, 60), ylabel=_short(panel.y_label, 36))
    if panel.cells:
        _draw_cells(axes, panel.cells)
    else:
        _scale(axes, panel)
    if panel.rows:
        _name_rows(axes, panel)
    return [line for line, series in zip(lines, panel.series, strict=True) if series.label]


def _draw_series(axes: "Axes", series: Series, shade: str) -> "Line2D":
    stride = 1 + len(series.x) // MAX_POINTS if series.style in ("line", "dashes") else 1
    x, y, low, high = (
        np.asarray([] if values is None else values, dtype=float)[::-stride][::-1]
        for values in (series.x, series.y, series.low, series.high)
    )
    if len(low) and series.style == "intervals":
        axes.hlines(y, low, high, color=shade)
    elif len(low) == 1 or (len(low) and series.style == "points"):
        axes.vlines(x, low, high, color=shade, alpha=0.35, linewidth=4)
    elif len(low):
        axes.fill_between(x, low, high, color=shade, alpha=0.2, linewidth=0)
    sparse = np.isfinite(y).sum() < 30 or not np.isfinite(y).all()
    marks = dict(_MARKS[series.style])
    if sparse and series.style == "line":
        marks["marker"] = "."
    (line,) = axes.plot(x, y, color=shade, label=_short(series.label, 34), **marks)
    return line


def _draw_cells(axes: "Axes", cells: Cells) -> None:
    from matplotlib import colormaps, colors

    present = cells.values if cells.scale_of is None else cells.scale_of
    present = present[np.isfinite(present)]
    # A few wild cells must not leave one colour for all the rest.
    low, high = np.quantile(present, [0.02, 0.98], method="nearest")
    if low == high:
        low, high = present.min(), max(present.max(), present.min() + 1)
    norm = (colors.LogNorm if cells.log else colors.Normalize)(low, high)
    shades = colormaps["viridis"].with_extremes(bad="#dddddd")
    image = axes.imshow(cells.values, shades, norm, aspect="auto", interpolation="none")
    beyond = int(present.min() < low) + 2 * int(present.max() > high)
    bar = axes.figure.colorbar(
        image,
        axes.inset_axes((1.025, 0, 0.035, 1)),
        extend=("neither", "min", "max", "both")[beyond],
    )
    _set_ticks(bar.ax.yaxis, (low, high), cells.log)
    places = range(len(cells.columns))[:: math.ceil(len(cells.columns) / 5)]
    axes.set_xticks(places, [_short(str(cells.columns[place]), 12) for place in places])


def _name_rows(axes: "Axes", panel: Panel) -> None:
    """Neighbouring rows of a map may share a name. Names that would overlap are left out."""
    count, places, names = len(panel.rows), list[float](), []
    gap = count / MAX_ROW_NAMES if panel.cells else 0
    runs = itertools.groupby(range(count), lambda row: panel.rows[row] if panel.cells else row)
    for first, *rest in (list(run) for _, run in runs):
        if not places or first + len(rest) / 2 - places[-1] >= gap:
            places.append(first + len(rest) / 2)
            names.append(_short(panel.rows[first], 32))
            if first and rest:
                axes.axhline(first - 0.5, color="white", linewidth=1.2)
    axes.set_yticks(places, names, size=7.5 if panel.cells else 8.5)
    axes.set_ylim(count - 0.5, -0.5)


def _scale(axes: "Axes", panel: Panel) -> None:
    if panel.level is not None:
        line = axes.axvline if panel.rows else axes.axhline
        line(panel.level, color="black", linewidth=0.8, linestyle=":")
    for axis, log, scale, span in (
        (axes.xaxis, panel.log_x, axes.set_xscale, panel.x_limits or axes.dataLim.intervalx),
        (axes.yaxis, panel.log_y, axes.set_yscale, panel.y_limits or axes.dataLim.intervaly),
    ):
        if log := log and span[1] > 0:
            scale("log", nonpositive="mask")
        whole = axis is axes.xaxis and panel.x_label.startswith(("step", "block"))
        _set_ticks(axis, (span[0], span[1]), log, whole)
    if panel.x_limits:
        axes.set_xlim(panel.x_limits)
    if panel.y_limits:
        axes.set_ylim(panel.y_limits)


def _set_ticks(axis: "Axis", span: tuple[float, float], log: bool, whole: bool = False) -> None:
    from matplotlib import ticker

    axis.set_minor_locator(ticker.NullLocator())
    if log and span[1] > 120 * span[0]:
        axis.set_major_locator(ticker.LogLocator(numticks=6 if axis is axis.axes.yaxis else 5))
    elif log and span[1] > 4 * span[0] > 0:
        subs = (1, 2, 5) if axis is axis.axes.yaxis or span[1] < 30 * span[0] else (1, 3)
        axis.set_major_locator(ticker.LogLocator(subs=subs, numticks=99))
    else:
        steps = [1, 2, 5, 10]
        axis.set_major_locator(
            ticker.MaxNLocator(5 + log, steps=steps, integer=whole, min_n_ticks=2 - whole)
        )
    axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: _tick_text(value)))


def _tick_text(value: float) -> str:
    text = f"{value:.0e}" if math.isclose(value, 1e-4) else f"{value:.6g}"
    return re.sub(r"e\+?(-?)0*", r"e\1", text)  # 1e-05 is 1e-5


def _short(text: str, limit: int) -> str:
    text = printable(text).replace("\n", " ")
    return text if len(text) <= limit else f"{text[: limit // 2 - 1]}…{text[-limit // 2 :]}"
