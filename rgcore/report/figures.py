"""Figures, described as data and drawn by matplotlib as small SVG files."""

import io
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import attrs
import numpy as np

from ..base.console import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_POINTS = 800
MAX_LEGEND = 8
GREY, RED = "#7f7f7f", "#c1272d"
_STYLE: Any = {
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
    "legend.framealpha": 0.7,
    "legend.edgecolor": "none",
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


def colour(index: int) -> str:
    return f"C{index % 10}"


def draw(panel: Panel) -> bytes:
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE):
        height = max(2.9, 0.9 + 0.2 * len(panel.rows))
        figure = Figure(figsize=(4.4, height))
        # A fixed layout: measuring the labels would triple the time.
        left = min(0.5, 0.04 + 0.015 * max(map(len, panel.rows))) if panel.rows else 0.145
        axes = figure.add_axes((left, 0.45 / height, 0.97 - left, 1 - 0.75 / height))
        for index, series in enumerate(panel.series):
            _draw_series(axes, series, series.colour or colour(index))
        _decorate(axes, panel)
        figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None})
    return buffer.getvalue()


def _draw_series(axes: "Axes", series: Series, shade: str) -> None:
    marked = series.style in ("crosses", "ticks")
    stride = 1 if marked or series.style == "intervals" else 1 + len(series.x) // MAX_POINTS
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
    size = 5 if marked else 3.5
    axes.plot(x, y, style, color=shade, markersize=size, label=_short(series.label, 34))


def _decorate(axes: "Axes", panel: Panel) -> None:
    from matplotlib import ticker

    axes.set_title(_short(panel.title, 54))
    axes.set(xlabel=panel.x_label, ylabel=panel.y_label)
    if panel.level is not None:
        line = axes.axvline if panel.rows else axes.axhline
        line(panel.level, color="black", linewidth=0.8, linestyle=":")
    for axis, log, scale, span in (
        (axes.xaxis, panel.log_x, axes.set_xscale, axes.dataLim.intervalx),
        (axes.yaxis, panel.log_y, axes.set_yscale, panel.y_limits or axes.dataLim.intervaly),
    ):
        if log and span[1] > 0:
            scale("log", nonpositive="mask")
            axis.set_minor_locator(ticker.NullLocator())
        if log and span[1] > 0 and span[1] > 120 * span[0]:
            axis.set_major_locator(ticker.LogLocator(numticks=6))
        elif log and span[1] > 4 * span[0] > 0:
            axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        else:
            whole = axis is axes.xaxis and panel.x_label in ("step", "block")
            axis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10], integer=whole))
        axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: f"{value:.6g}"))
    if panel.y_limits:
        axes.set_ylim(panel.y_limits)
    if panel.rows:
        axes.set_yticks(range(len(panel.rows)), [_short(row, 32) for row in panel.rows])
        axes.set_ylim(len(panel.rows) - 0.5, -0.5)
    named = [line for line in axes.get_lines() if str(line.get_label())[:1] not in ("", "_")]
    if 1 < len(named) <= MAX_LEGEND:
        axes.legend(handles=named, loc="lower left" if panel.log_x else "best")


def _short(text: str, limit: int) -> str:
    text = printable(text).replace("\n", " ")
    return text if len(text) <= limit else f"{text[: limit // 2 - 1]}…{text[-limit // 2 :]}"
