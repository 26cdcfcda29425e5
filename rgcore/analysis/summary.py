"""Rows of single steps, condensed over windows of sampled steps."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean, median, stdev

from ..base.console import Row
from ..contracts.analysis import INCONCLUSIVE, Column
from . import verdicts
from .rows import FitRow, tail_length
from .windows import by_series

SUMMARY_COLUMNS = (
    *("matrix", "spectrum", "status", "alpha_median", "alpha_mean", "alpha_std", "ks_median"),
    *("n_tail_median", "n_values_median", "decades_median", "tail", "alpha_hill_median"),
    *("bound_hits", "null", "null_alpha_median", "null_alpha_low", "null_alpha_high"),
    *("hill_depth", "hill_observed", "hill_null", "p", "q", "verdict"),
    *("shape_statistic", "shape_ratio", "spectrum_p", "spectrum_q", "spectrum_verdict"),
    *(
        "spectrum_effect",
        "null_effect",
        "scale_ratio",
        "first_step",
        "last_step",
        "n_steps",
        "n_ok",
    ),
)
Judge = Callable[[Sequence[FitRow], str], Row]


def summarise(
    rows: Iterable[FitRow], followed: Sequence[Column] = (), judge: Judge = verdicts.judge
) -> list[Row]:
    """One row for each matrix, spectrum and null in a window; the first null comes first.

    Each of the `followed` columns gives NAME_median and NAME_last.
    """
    summary: list[Row] = []
    for members in by_series(rows):
        blank = dict.fromkeys(SUMMARY_COLUMNS) | _describe(members, [c.name for c in followed])
        nulls = dict.fromkeys(name for row in members for name in row.nulls)
        untested = {"verdict": INCONCLUSIVE, "spectrum_verdict": INCONCLUSIVE}
        summary += [blank | judge(members, null) for null in nulls] or [blank | untested]
    verdicts.decide(summary)
    return summary


def first_nulls(summary: Iterable[Row]) -> list[Row]:
    firsts: dict[tuple[str, str], Row] = {}
    for row in summary:
        firsts.setdefault((row["matrix"], row["spectrum"]), row)
    return list(firsts.values())


def _describe(rows: Sequence[FitRow], followed: Sequence[str]) -> Row:
    fits = [row.fit for row in rows]
    flat = [row.flat() for row in rows]
    # Only the windows of a run from 0.3.0 or earlier can hold more than one status.
    statuses = Counter(fit.status for fit in fits)
    others = Counter(fit.status for fit in fits if fit.status != "ok")
    status = "ok" if 2 * statuses["ok"] >= len(rows) else others.most_common()[0][0]
    columns: Row = {key: flat[-1].get(key) for key in ("matrix", "spectrum", "type", "block")} | {
        "status": status,
        "reason": next(fit.reason for fit in reversed(fits) if fit.status == status),
        "bound_hits": statuses["at-bound"],
        "n_values_median": median(fit.n_values for fit in fits),
        "first_step": rows[0].step,
        "last_step": rows[-1].step,
        "n_steps": len(rows),
        "n_ok": statuses["ok"],
    }
    for key in ("alpha", "ks", "n_tail", "decades", "alpha_hill", *followed):
        present = [row[key] for row in flat if isinstance(row.get(key), int | float)]
        if any(map(math.isnan, present)):  # which has no place in an order
            columns[f"{key}_median"] = math.nan
        elif present:
            columns[f"{key}_median"] = median(present)
    columns["tail"] = tail_length(columns.get("n_tail_median"), columns.get("decades_median"))
    for key in ("alpha", *followed):
        if isinstance(flat[-1].get(key), int | float):
            columns[f"{key}_last"] = flat[-1][key]
    alphas = [fit.alpha for fit in fits if fit.alpha is not None]
    if alphas:
        columns["alpha_mean"] = fmean(alphas)
        columns["alpha_std"] = stdev(alphas) if len(alphas) > 1 else None
    return columns
