"""A few short ticks for a small plot. matplotlib's own crowd it, above all on a log axis."""

import math
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axis import Axis
    from matplotlib.ticker import Locator


def set_ticks(axis: "Axis", low: float, high: float, log: bool, integer: bool = False) -> None:
    """Choose the ticks of an axis whose values run from `low` to `high`."""
    from matplotlib import ticker

    axis.set_minor_locator(ticker.NullLocator())
    axis.set_major_locator(_locator(axis, low, high, log, integer))
    axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: _tick_text(value)))


def _locator(axis: "Axis", low: float, high: float, log: bool, integer: bool) -> "Locator":
    from matplotlib import ticker

    is_upright = axis is axis.axes.yaxis  # its labels lie above each other, so more of them fit
    if log and high > 120 * low:
        return ticker.LogLocator(numticks=6 if is_upright else 5)
    if log and low > 0 and high > 4 * low:
        multiples = (1, 2, 5) if is_upright or high < 30 * low else (1, 3)
        return ticker.LogLocator(subs=multiples, numticks=99)

    # A short logarithmic axis is nearly linear.
    return ticker.MaxNLocator(
        nbins=6 if log else 5,
        steps=[1, 2, 5, 10],
        integer=integer,
        min_n_ticks=1 if integer else 2,
    )


def _tick_text(value: float) -> str:
    # The format "g" would write 0.0001 beside 1e-05.
    text = f"{value:.0e}" if math.isclose(value, 1e-4) else f"{value:.6g}"
    return re.sub(r"e\+?(-?)0*", r"e\1", text)  # 1e-05 becomes 1e-5
