"""Rows of single steps, condensed over windows of sampled steps."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean, median, stdev

from ..base.console import Row
from ..contracts.analysis import INCONCLUSIVE, Column, Fit
from . import verdicts
from .rows import FitRow, tail_length
from .windows import by_series

SUMMARY_COLUMNS = (
    "matrix",
    "spectrum",
    "status",
    "alpha_median",
    "alpha_mean",
    "alpha_std",
    "ks_median",
    "n_tail_median",
    "n_values_median",
    "decades_median",
    "tail",
    "alpha_hill_median",
    "bound_hits",
    "null",
    "null_alpha_median",
    "null_alpha_low",
    "null_alpha_high",
    "hill_depth",
    "hill_observed",
    "hill_null",
    "p",
    "q",
    "verdict",
    "shape_statistic",
    "shape_ratio",
    "spectrum_p",
    "spectrum_q",
    "spectrum_verdict",
    "spectrum_effect",
    "null_effect",
    "scale_ratio",
    "first_step",
    "last_step",
    "n_steps",
    "n_ok",
)
# From one matrix and spectrum's rows in a window, and a null's name, to the columns of its test.
Judge = Callable[[Sequence[FitRow], str], Row]


def summarise(
    rows: Iterable[FitRow], followed: Sequence[Column] = (), judge: Judge = verdicts.judge
) -> list[Row]:
    """One row for each matrix, spectrum and null in a window; the first null comes first.

    Each of the `followed` columns gives NAME_median and NAME_last.
    """
    names = [column.name for column in followed]
    summary: list[Row] = []
    for series in by_series(rows):
        described = dict.fromkeys(SUMMARY_COLUMNS) | _describe(series, names)
        nulls = _nulls_of(series)
        for null in nulls:
            summary.append(described | judge(series, null))
        if not nulls:
            summary.append(described | {"verdict": INCONCLUSIVE, "spectrum_verdict": INCONCLUSIVE})

    # A verdict allows for the number of matrices tested, so it waits until all have their p.
    verdicts.decide(summary)
    return summary


def first_nulls(summary: Iterable[Row]) -> list[Row]:
    """Of each matrix and spectrum, only the row of its first null, as in summary.csv."""
    firsts: dict[tuple[str, str], Row] = {}
    for row in summary:
        firsts.setdefault((row["matrix"], row["spectrum"]), row)
    return list(firsts.values())


def _nulls_of(rows: Sequence[FitRow]) -> list[str]:
    """The nulls that any of the rows was tested against, in the order that they first appear."""
    names: list[str] = []
    for row in rows:
        names.extend(row.nulls)
    return list(dict.fromkeys(names))


def _describe(rows: Sequence[FitRow], followed: Sequence[str]) -> Row:
    """The columns of one matrix and spectrum in a window that depend on no null."""
    fits = [row.fit for row in rows]
    flat = [row.flat() for row in rows]
    last = flat[-1]
    statuses = Counter(fit.status for fit in fits)
    status = _usual_status(fits)

    columns: Row = {
        "matrix": last["matrix"],
        "spectrum": last["spectrum"],
        "type": last.get("type"),
        "block": last.get("block"),
        "status": status,
        "reason": next(fit.reason for fit in reversed(fits) if fit.status == status),
        "bound_hits": statuses["at-bound"],
        "n_values_median": median(fit.n_values for fit in fits),
        "first_step": rows[0].step,
        "last_step": rows[-1].step,
        "n_steps": len(rows),
        "n_ok": statuses["ok"],
    }
    columns |= _medians(flat, ("alpha", "ks", "n_tail", "decades", "alpha_hill", *followed))
    columns["tail"] = tail_length(columns.get("n_tail_median"), columns.get("decades_median"))
    for name in ("alpha", *followed):
        if isinstance(last.get(name), int | float):
            columns[f"{name}_last"] = last[name]

    alphas = [fit.alpha for fit in fits if fit.alpha is not None]
    if alphas:
        columns["alpha_mean"] = fmean(alphas)
        columns["alpha_std"] = stdev(alphas) if len(alphas) > 1 else None
    return columns


def _usual_status(fits: Sequence[Fit]) -> str:
    """The status "ok" if at least half of the fits have it, or else the commonest other one.

    Only the windows of a run from 0.3.0 or earlier can hold more than one status.
    """
    others = Counter(fit.status for fit in fits if fit.status != "ok")
    if 2 * others.total() <= len(fits):
        return "ok"
    status, _ = others.most_common()[0]
    return status


def _medians(rows: Sequence[Row], names: Iterable[str]) -> Row:
    """NAME_median for each of the named columns that holds a number in some row."""
    medians: Row = {}
    for name in names:
        numbers = [row[name] for row in rows if isinstance(row.get(name), int | float)]
        if any(map(math.isnan, numbers)):  # NaN has no place in an order
            medians[f"{name}_median"] = math.nan
        elif numbers:
            medians[f"{name}_median"] = median(numbers)
    return medians
