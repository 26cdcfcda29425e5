"""The coordinate check: does any layer's scale, update or activation change with the width?

Each size is fitted by a power of the width. A wrong scaling gives a power of at least a half, in
either direction, and the right one gives 0. So the line between them is drawn at a quarter.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal

import attrs

from rgcore import Run
from rgcore.base.console import Row

from .coordinate_sizes import (
    ACTIVATION,
    INITIAL,
    LAST_STEP,
    UPDATE,
    early_sizes,
    has_known_updates,
    optimizer_name,
)

FLAT = 0.25  # the largest power of the width that passes
LEAST_SPAN = 3  # of the widths; over less, noise alone could give such a power
IN_PROPORTION = 1.1  # the slack for a fan-in that is rounded to a whole number
QUANTITIES = (UPDATE, INITIAL, ACTIVATION)


@attrs.frozen
class Trend:
    """One size of one layer type, against the width."""

    type: str
    quantity: str
    widths: tuple[float, ...]
    sizes: tuple[float, ...]  # geometric means over blocks, readings and seeds

    @property
    def slope(self) -> float:
        """The power of the width that fits the sizes best."""
        log_widths = [math.log(width) for width in self.widths]
        log_sizes = [math.log(size) for size in self.sizes]
        return statistics.linear_regression(log_widths, log_sizes).slope

    @property
    def verdict(self) -> Literal["flat", "grows", "shrinks"]:
        if abs(self.slope) <= FLAT:
            return "flat"
        return "grows" if self.slope > 0 else "shrinks"


@attrs.frozen(kw_only=True)
class CoordinateCheck:
    """What the check found for one family of runs."""

    trends: tuple[Trend, ...] = ()
    rate: float | None = None  # of the runs that were used
    obstacle: str = ""  # why nothing was checked
    applies: bool = True  # whether the models differ in width at all

    @property
    def wrong(self) -> list[str]:
        """The layer types that are scaled wrongly.

        A block's output follows from the matrices before it, so it is named only if none is.
        """
        failed = [trend for trend in self.trends if trend.verdict != "flat"]
        causes = [trend for trend in failed if trend.quantity != ACTIVATION]
        return list(dict.fromkeys(trend.type for trend in causes or failed))

    @property
    def verdict(self) -> Literal["passed", "failed", "not checked"]:
        if self.obstacle:
            return "not checked"
        return "failed" if self.wrong else "passed"

    @property
    def sentence(self) -> str:
        """The verdict and its grounds, for the terminal and the page."""
        if self.obstacle:
            return f"There is no coordinate check, since {self.obstacle}."
        if not self.wrong:
            steepest = max(abs(trend.slope) for trend in self.trends)
            return (
                "The coordinate check passes: no measured size changes faster than "
                f"width^{steepest:.2f}, and the limit is width^{FLAT}."
            )

        clauses = []
        for quantity in QUANTITIES:
            for verdict in ("grows", "shrinks"):
                layers = [
                    f"{trend.type} (as width^{trend.slope:.2f})"
                    for trend in self.trends
                    if trend.quantity == quantity and trend.verdict == verdict
                ]
                if layers:
                    clauses.append(f"The {quantity} {verdict} with width in {', '.join(layers)}.")
        return f"The coordinate check fails. {' '.join(clauses)}"

    def rows(self) -> list[Row]:
        """A row for each layer type, quantity and width."""
        rows: list[Row] = []
        for trend in self.trends:
            for width, size in zip(trend.widths, trend.sizes, strict=True):
                layer = {"type": trend.type, "quantity": trend.quantity}
                fit = {"slope": trend.slope, "verdict": trend.verdict}
                rows.append({**layer, "width": width, "size": size, **fit})
        return rows


def coordinate_check(runs: Iterable[tuple[float, float | None, Run]]) -> CoordinateCheck:
    """Check one family, given each of its runs as (width, rate, run).

    Widths are compared at one rate: the middle one of those that every width has.
    """
    runs = list(runs)
    if not _differ_in_width([(width, run) for width, _, run in runs]):
        obstacle = "these models are not the same layers at different widths"
        return CoordinateCheck(obstacle=obstacle, applies=False)

    widths = sorted({width for width, _, _ in runs})
    if widths[-1] < LEAST_SPAN * widths[0]:
        return CoordinateCheck(obstacle=f"the widths span less than a factor of {LEAST_SPAN}")
    for _, _, run in runs:
        if not has_known_updates(run):
            obstacle = f"rg cannot tell the spectral norm of an update of {optimizer_name(run)}"
            return CoordinateCheck(obstacle=obstacle)

    cells = {(width, rate) for width, rate, _ in runs}
    rates = sorted({rate for _, rate in cells}, key=lambda rate: rate or 0.0)
    shared = [rate for rate in rates if all((width, rate) in cells for width in widths)]
    if not shared:
        return CoordinateCheck(obstacle="no rate was run at every width")

    # If the middle rate blows up within the first steps, a lower one may not.
    for chosen in reversed(shared[: (len(shared) + 1) // 2]):
        trends = _trends([(width, run) for width, rate, run in runs if rate == chosen], widths)
        if any(trend.quantity == UPDATE for trend in trends):
            return CoordinateCheck(trends=trends, rate=chosen)
    obstacle = f"some width has no finite readings of health in its first {LAST_STEP} steps"
    return CoordinateCheck(obstacle=obstacle)


def _differ_in_width(runs: Sequence[tuple[float, Run]]) -> bool:
    """Whether they have the same matrices, and some matrix's fan-in is in proportion to the key.

    Other keys change shapes too, as the context does those of the positions. A power of such a key
    says nothing of how the model scales with its width.
    """
    names = {tuple(matrix.name for matrix in run.matrices) for _, run in runs}
    widths = {width for width, _ in runs}
    if len(names) != 1 or len(widths) < 2 or min(widths) <= 0:
        return False

    ratios = defaultdict(set)
    for width, run in runs:
        for matrix in run.matrices:
            fan_in = math.prod(matrix.shape[1:])
            ratios[matrix.name].add(fan_in / width)
    return any(max(own) <= IN_PROPORTION * min(own) for own in ratios.values())


def _trends(runs: Sequence[tuple[float, Run]], widths: Sequence[float]) -> tuple[Trend, ...]:
    """The sizes that every width has. There are none if any size is not finite."""
    values: dict[tuple[str, str], dict[float, list[float]]] = defaultdict(lambda: defaultdict(list))
    for width, run in runs:
        for size in early_sizes(run):
            if not math.isfinite(size.value):
                return ()
            if size.value > 0:  # a matrix that starts at zero has no scale
                values[size.type, size.quantity][width].append(size.value)

    trends = []
    for (layer_type, quantity), by_width in values.items():
        if len(by_width) == len(widths):
            sizes = tuple(statistics.geometric_mean(by_width[width]) for width in widths)
            trends.append(Trend(layer_type, quantity, tuple(widths), sizes))
    return tuple(trends)
