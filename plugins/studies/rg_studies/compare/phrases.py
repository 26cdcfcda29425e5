"""Small pieces of text that the findings, tables and plots of a comparison share."""

from collections.abc import Iterable

from rgcore.base.console import cell

from ..stats.intervals import Interval
from ..stats.matches import Bound, Speedup
from ..stats.multiplicity import Verdict

MAX_NAMES = 8


def some(things: Iterable[object], most: int = MAX_NAMES) -> str:
    """A list in words, such as "a, b and 3 more"."""
    names = [str(thing) for thing in things]
    if len(names) > most:
        names = [*names[:most], f"{len(names) - most} more"]
    *first, last = names
    return f"{', '.join(first)} and {last}" if first else last


def cut_title(title: str, most: int, count: int, things: str) -> str:
    """The title of a plot or table that has room for only `most` of `count` things."""
    return title if count <= most else f"{title} ({most} of {count} {things})"


def interval_text(interval: Interval | None) -> str:
    """Such as "1.2 (1.1 to 1.3)". It is empty if there are no values."""
    if interval is None or interval.n == 0:
        return ""
    if interval.low is None and interval.high is None:
        return cell(interval.mean)
    if interval.low is None:
        return f"{cell(interval.mean)} (up to {cell(interval.high)})"
    if interval.high is None:
        return f"{cell(interval.mean)} (from {cell(interval.low)})"
    return f"{cell(interval.mean)} ({cell(interval.low)} to {cell(interval.high)})"


def speedup_text(speedup: Speedup) -> str:
    """A factor, with as much of its interval as is known."""
    if speedup.bound == Bound.UNKNOWN:
        return Bound.UNKNOWN.value

    factor = f"{speedup.factor:.3g}x"
    if speedup.bound:
        factor = f"{speedup.bound} {factor}"

    if speedup.low is not None and speedup.high is not None:
        return f"{factor} ({speedup.low:.3g} to {speedup.high:.3g})"
    if speedup.low is not None:
        return f"{factor} (from {speedup.low:.3g})"
    if speedup.high is not None:
        return f"{factor} (up to {speedup.high:.3g})"
    return factor


def holm_text(verdicts: Iterable[Verdict]) -> str:
    """The largest corrected p-value behind a sentence."""
    p_values = [verdict.p_holm for verdict in verdicts if verdict.p_holm is not None]
    largest = max(p_values)
    if largest < 1e-6:
        return "Holm's p < 1e-06"
    relation = "=" if len(p_values) == 1 else "≤"
    return f"Holm's p {relation} {largest:.2g}"
