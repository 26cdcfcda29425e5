"""The plots across a key. A value of the key has one colour in all the plots of the loss."""

from collections.abc import Iterable
from statistics import median
from typing import Final

import attrs

from rg_reports.api import Panel, Series, colour

from ...stats.intervals import t_interval
from ...stats.transfer import RateCurve, Transfer
from ..by_seed.panels import band
from ..coordinates import QUANTITIES
from .sentences import rates_of
from .study import Across

_DOT: Final = "large"  # the style that marks a best rate


def loss_panel(across: Across, transfer: Transfer) -> Panel | None:
    """A family's loss against the rate, with a curve for each value and a dot on each best rate.

    A rate that was not run leaves a gap in its curve, and one that diverged leaves a cross too.
    """
    series = _loss_series(across, transfer)
    span = _loss_span(series)
    return _loss_panel(across, transfer, series, span) if span else None


def loss_panels_on_one_scale(across: Across) -> list[Panel]:
    """The loss panel of each family, with the same axes, so that a figure's panels compare."""
    drawn = []
    spans = []
    for transfer in across.transfers:
        series = _loss_series(across, transfer)
        span = _loss_span(series)
        if span:
            drawn.append((transfer, series))
            spans.append(span)
    if not drawn:
        return []

    bottoms, tops = zip(*spans, strict=True)
    span = (min(bottoms), max(tops))
    panels = [_loss_panel(across, transfer, series, span) for transfer, series in drawn]
    # Crosses raise a panel's upper limit, and add their explanation to its x label.
    tallest = max(panels, key=lambda panel: panel.y_limits or span)
    limits = tallest.y_limits
    x_label = tallest.x_label
    return [attrs.evolve(panel, y_limits=limits, x_label=x_label) for panel in panels]


def _loss_series(across: Across, transfer: Transfer) -> list[Series]:
    """A line for each value, and then the dots."""
    rates = rates_of(transfer)
    lines = []
    dots = []
    for index, curve in enumerate(transfer.curves):
        line = _loss_line(curve, rates, f"{across.name} {curve.value:g}", colour(index))
        lines.append(line)
        if curve.best_rate is not None:
            least = line.y[rates.index(curve.best_rate)]
            dots.append(Series("", [curve.best_rate], [least], _DOT, colour(index)))
    return lines + dots


def _loss_span(series: list[Series]) -> tuple[float, float] | None:
    """The range of losses to show. There is none if no value has a best rate."""
    best = [dot.y[0] for dot in series if dot.style == _DOT]
    if not best:
        return None

    # A rate that all but diverges would flatten the rest, so the axis stops short of it.
    lines = [line for line in series if line.style != _DOT]
    losses = [loss for line in lines for loss in line.y if loss is not None]
    bottom = min(losses)
    usual = max(median(losses), *best)
    return bottom, min(max(losses), bottom + 3 * (usual - bottom))


def _loss_panel(
    across: Across, transfer: Transfer, series: list[Series], span: tuple[float, float]
) -> Panel:
    bottom, top = span
    margin = (top - bottom) / 12 or 0.1

    crosses: list[Series] = []
    for index, curve in enumerate(transfer.curves):
        diverged = [rate for rate, setting in curve.settings.items() if setting.diverged]
        if diverged:
            height = top + margin * (len(crosses) + 1)
            crosses.append(Series("", diverged, [height] * len(diverged), "crosses", colour(index)))

    x_label = f"{across.rate_key}; a cross marks a divergence" if crosses else across.rate_key
    limits = (bottom - margin, top + margin * (len(crosses) + 1))
    series = series + crosses
    return Panel(transfer.family, series, x_label, "best val_loss", log_x=True, y_limits=limits)


def _loss_line(curve: RateCurve, rates: list[float], label: str, shade: str) -> Series:
    intervals = []
    for rate in rates:
        setting = curve.settings.get(rate)
        losses = list(setting.losses.values()) if setting and setting.is_sound else []
        intervals.append(t_interval(losses))
    return band(label, rates, intervals, shade)


def rate_panel(across: Across) -> Panel | None:
    """Each family's best rate against the key. A flat line is a rate that carries over.

    A rate at the grid's edge has no band on one side, and would look certain without its cross.
    """
    series = []
    crosses = []
    for index, transfer in enumerate(across.transfers):
        optima = [curve.optimum for curve in transfer.curves]
        if any(optimum.n for optimum in optima):
            # A figure has one legend, in which the values have taken the first colours.
            shade = colour(len(across.values) + index)
            series.append(band(transfer.family, across.values, optima, shade))
            edges = [each for each in transfer.curves if each.may_be_lower or each.may_be_higher]
            if edges:
                values = [curve.value for curve in edges]
                rates = [curve.optimum.mean for curve in edges]
                crosses.append(Series("", values, rates, "crosses", shade))
    if not series:
        return None
    title = f"best rate against {across.name}"
    log_x = across.values[0] > 0
    x_label = f"{across.name} (x: at the grid's edge)" if crosses else across.key
    return Panel(title, series + crosses, x_label, across.rate_key, log_x=log_x, log_y=True)


def coordinate_panels(across: Across, families: Iterable[str] | None = None) -> list[Panel]:
    """For each family and quantity, each layer type's size against the width. Flat lines pass."""
    trends = [trend for check in across.checks.values() for trend in check.trends]
    types = [trend.type for trend in trends]
    shades = {name: colour(index) for index, name in enumerate(dict.fromkeys(types))}

    panels = []
    for quantity in QUANTITIES:
        # On an axis of its own, a flat line's small wobble would look like a trend.
        sizes = [size for trend in trends if trend.quantity == quantity for size in trend.sizes]
        if not sizes:
            continue
        limits = (min(sizes) / 2, max(sizes) * 2)
        for family in families or across.checks:
            series = []
            for trend in across.checks[family].trends:
                if trend.quantity == quantity:
                    shade = shades[trend.type]
                    series.append(Series(trend.type, trend.widths, trend.sizes, "line", shade))
            if series:
                panel = Panel(family, series, across.key, quantity, True, True, y_limits=limits)
                panels.append(panel)
    return panels
