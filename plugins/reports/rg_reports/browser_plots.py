"""A `Panel` as data for plots.js, which draws it in the browser at no cost to the run."""

import math
from typing import Any

import numpy as np

from rgcore.base.console import printable

from .figures import Numbers, Panel, Series, colour

MAX_POINTS = 300  # of a line; a longer one is thinned

# plots.js draws a style that is not here as a line.
_STYLES = {"points": "points", "faint": "faint", "dashes": "dashes", "crosses": "crosses"}
# matplotlib's colours, by the names that `colour` gives, so that both kinds of plot agree.
_COLOURS = {
    "C0": "#1f77b4",
    "C1": "#ff7f0e",
    "C2": "#2ca02c",
    "C3": "#d62728",
    "C4": "#9467bd",
    "C5": "#8c564b",
    "C6": "#e377c2",
    "C7": "#7f7f7f",
    "C8": "#bcbd22",
    "C9": "#17becf",
}


def plot_data(panel: Panel) -> dict[str, Any]:
    """The panel must be of lines, dots and bands. Named rows and maps need matplotlib."""
    return {
        "title": printable(panel.title),
        "xLabel": printable(panel.x_label),
        "yLabel": printable(panel.y_label),
        "logX": bool(panel.log_x),
        "logY": bool(panel.log_y),
        "level": panel.level,
        "alerts": list(panel.alerts),
        "series": [_series_data(series, index) for index, series in enumerate(panel.series)],
    }


def rounded(values: Numbers) -> list[float | None]:
    """To four digits. JSON has no NaN, so a gap is None."""
    numbers = np.asarray(values, dtype=float).tolist()
    return [float(f"{number:.4g}") if math.isfinite(number) else None for number in numbers]


def _series_data(series: Series, index: int) -> dict[str, Any]:
    kept = _kept_points(np.asarray(series.y, dtype=float))
    shade = series.colour or colour(index)
    data = {
        "label": printable(series.label),
        "colour": _COLOURS.get(shade, shade),
        "style": _STYLES.get(series.style, "line"),
        "x": np.asarray(series.x)[kept].tolist(),
    }
    for name, values in (("y", series.y), ("low", series.low), ("high", series.high)):
        if values is not None:
            data[name] = rounded(np.asarray(values, dtype=float)[kept])
    return data


def _kept_points(values: np.ndarray) -> np.ndarray:
    """The indices of both ends and of each stretch's extremes, so that no spike is lost."""
    if len(values) <= MAX_POINTS:
        return np.arange(len(values))
    kept = [0, len(values) - 1]
    for stretch in np.array_split(np.arange(len(values)), MAX_POINTS // 2):
        # A NaN counts as the extreme, so a gap stays a gap.
        kept += [stretch[values[stretch].argmin()], stretch[values[stretch].argmax()]]
    return np.unique(kept)
