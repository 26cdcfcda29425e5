"""Figures, described as data and drawn by matplotlib."""

import io
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import attrs
import numpy as np

from ..base.console import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.lines import Line2D

MAX_POINTS = 800
MAX_LEGEND = 12
MAX_ROW_NAMES = 32  # of a map; with more rows, only some are named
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
_FORMATS = {
    "line": "-",
    "dashes": "--",
    "points": ".",
    "crosses": "x",
    "ticks": "|",
    "intervals": "o",
}
Numbers = Sequence[Any] | np.ndarray  # None or NaN leaves a gap


@attrs.frozen
class Series:
    """One line or set of marks."""

    label: str
    x: Numbers
    y: Numbers
    style: Literal["line", "dashes", "points", "crosses", "ticks", "intervals"] = "line"
    colour: str | None = None
    low: Numbers | None = None  # a band around y; for "intervals", a bar around x
    high: Numbers | None = None


@attrs.frozen
class Cells:
    """A map: a coloured cell for each of a panel's `rows` and each of these columns."""

    columns: Sequence[Any]  # their names, such as steps
    values: np.ndarray  # [rows, columns]; NaN is left grey
    log: bool = False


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
    rows = min(len(panel.rows), MAX_ROW_NAMES) * 0.13 if panel.cells else len(panel.rows) * 0.2
    height = below + max(2.0, rows + 0.1) + 0.3
    left = min(0.5, 0.04 + 0.015 * max(map(len, panel.rows))) if panel.rows else 0.145
    right = 0.86 if panel.cells else 0.97
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(WIDTH, height))
        axes = figure.add_axes((left, below / height, right - left, 1 - (below + 0.3) / height))
        lines = paint(axes, panel)
        if labels:
            figure.legend(lines, labels, loc="lower center", ncols=across, borderaxespad=0)
        figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None})
    return buffer.getvalue()


def legend_columns(labels: Sequence[str], inches: float) -> int:
    """As many as fit, in lines of about equal length."""
    most = max(1, int(inches / (0.36 + 0.06 * max(map(len, labels), default=0))))
    return math.ceil(len(labels) / math.ceil(len(labels) / most)) if labels else 1


def paint(axes: "Axes", panel: Panel) -> list["Line2D"]:
    """Draw it under `STYLE`, without a legend. Returns the line of each series with a label."""
    lines = [
        _draw_series(axes, series, series.colour or colour(index))
        for index, series in enumerate(panel.series)
    ]
    axes.set_title(_short(panel.title, 54))
    axes.set(xlabel=_short(panel.x_label, 60), ylabel=_short(panel.y_label, 36))
    if panel.cells:
        _draw_cells(axes, panel.cells)
    else:
        _scale(axes, panel)
    if panel.rows:
        stride = math.ceil(len(panel.rows) / MAX_ROW_NAMES) if panel.cells else 1
        names = [_short(row, 32) for row in panel.rows[::stride]]
        axes.set_yticks(range(0, len(panel.rows), stride), names, size=7.5 if panel.cells else 8.5)
        axes.set_ylim(len(panel.rows) - 0.5, -0.5)
    return [line for line, series in zip(lines, panel.series, strict=True) if series.label]


def _draw_series(axes: "Axes", series: Series, shade: str) -> "Line2D":
    marked = series.style in ("crosses", "ticks")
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
    style = ".-" if sparse and series.style == "line" else _FORMATS[series.style]
    size, label = 5 if marked or series.style == "points" else 3.5, _short(series.label, 34)
    (line,) = axes.plot(x, y, style, color=shade, markersize=size, label=label)
    line.set_rasterized(len(x) > MAX_POINTS)  # thousands of marks would make a page slow to open
    return line


def _draw_cells(axes: "Axes", cells: Cells) -> None:
    from matplotlib import colormaps, colors

    values = np.ma.masked_invalid(cells.values)
    values = np.ma.masked_less_equal(values, 0) if cells.log else values
    present = values.compressed() if values.count() else np.ones(1)
    # A few wild cells must not leave one colour for all the rest.
    low, high = np.quantile(present, [0.02, 0.98], method="nearest")
    low, high = (low, high) if low < high else (low - (abs(low) or 1) / 2, high + (abs(high) or 1))
    norm = (colors.LogNorm if cells.log else colors.Normalize)(low, high)
    shades = colormaps["viridis"].with_extremes(bad="#dddddd")
    image = axes.imshow(values, shades, norm, aspect="auto", interpolation="none")
    beyond = int(present.min() < low) + 2 * int(present.max() > high)
    bar = axes.figure.colorbar(
        image,
        axes.inset_axes((1.025, 0, 0.035, 1)),
        extend=("neither", "min", "max", "both")[beyond],
    )
    _set_ticks(bar.ax.yaxis, (low, high), cells.log)
    places = np.unique(np.linspace(0, len(cells.columns) - 1, 5).round().astype(int))
    axes.set_xticks(places, [_short(str(cells.columns[place]), 12) for place in places])


def _scale(axes: "Axes", panel: Panel) -> None:
    if panel.level is not None:
        line = axes.axvline if panel.rows else axes.axhline
        line(panel.level, color="black", linewidth=0.8, linestyle=":")
    for axis, log, scale, span in (
        (axes.xaxis, panel.log_x, axes.set_xscale, axes.dataLim.intervalx),
        (axes.yaxis, panel.log_y, axes.set_yscale, panel.y_limits or axes.dataLim.intervaly),
    ):
        if log := log and span[1] > 0:
            scale("log", nonpositive="mask")
        whole = axis is axes.xaxis and panel.x_label in ("step", "block")
        _set_ticks(axis, (span[0], span[1]), log, whole)
    if panel.y_limits:
        axes.set_ylim(panel.y_limits)


def _set_ticks(axis: "Axis", span: tuple[float, float], log: bool, whole: bool = False) -> None:
    from matplotlib import ticker

    axis.set_minor_locator(ticker.NullLocator())
    if log and span[1] > 120 * span[0]:
        axis.set_major_locator(ticker.LogLocator(numticks=6))
    elif log and span[1] > 4 * span[0] > 0:
        close = span[1] < 16 * span[0] and axis.axis_name == "y"
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 3, 5, 7) if close else (1, 2, 5)))
    else:
        steps = [1, 2, 5, 10]
        axis.set_major_locator(
            ticker.MaxNLocator(5, steps=steps, integer=whole, min_n_ticks=2 - whole)
        )
    axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: f"{value:.6g}"))


def _short(text: str, limit: int) -> str:
    text = printable(text).replace("\n", " ")
    return text if len(text) <= limit else f"{text[: limit // 2 - 1]}…{text[-limit // 2 :]}"
