"""Plots, described as data. `drawing` turns them into pictures."""

from collections.abc import Sequence
from typing import Any, Literal

import attrs
import numpy as np

GREY = "#7f7f7f"
RED = "#c1272d"
GREEN = "#1b7f4b"
AMBER = "#d98e04"

Style = Literal[
    "line", "trend", "dashes", "stairs", "points", "faint", "large", "crosses", "intervals"
]
Numbers = Sequence[Any] | np.ndarray  # None or NaN leaves a gap


@attrs.frozen
class Series:
    """One line or set of marks."""

    label: str  # in the legend; an empty one is left out
    x: Numbers
    y: Numbers
    style: Style = "line"
    colour: str | None = None  # by default, the colour of its position in the panel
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
    alerts: Sequence[int] = ()  # steps to mark, in a panel that the browser draws

    @property
    def has_content(self) -> bool:
        """Whether there is anything to draw."""
        return bool(self.series or self.cells)


def colour(index: int) -> str:
    """One of ten colours that are easy to tell apart."""
    return f"C{index % 10}"
