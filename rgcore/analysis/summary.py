"""Rows of single steps, condensed over windows of sampled steps."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, median, stdev
from typing import Any

from ..plugin.analysis import INCONCLUSIVE
from .columns import FIT_COLUMNS as FIT_COLUMNS
from .verdicts import judge

WINDOW = 10
Row = Mapping[str, Any]
SUMMARY_COLUMNS = (
    *("matrix", "spectrum", "status", "alpha_median", "alpha_mean", "alpha_std", "ks_median"),
    *("n_tail_median", "n_values_median", "bound_hits", "null", "null_alpha_median"),
    *("null_alpha_low", "null_alpha_high", "verdict", "spectrum_verdict", "spectrum_effect"),
    *("null_effect", "scale_ratio", "first_step", "last_step", "n_steps", "n_ok"),
)


def flat(row: Row) -> dict[str, Any]:
    """A row of fits.csv: of the first null's draws, only their central alpha."""
    alphas: list[float] = next((test["alphas"] for test in row.get("nulls", {}).values()), [])
    centre = 1 + math.exp(fmean(math.log(alpha - 1) for alpha in alphas)) if alphas else None
    columns = {key: value for key, value in row.items() if key not in ("nulls", "measured")}
    measured = {key: value for key, value in row.get("measured", {}).items() if key not in columns}
    return dict.fromkeys(FIT_COLUMNS) | columns | measured | {"null_alpha": centre}


def summarise(rows: Iterable[Row]) -> list[dict[str, Any]]:
    """One row for each matrix, spectrum and null in a window; the first null comes first."""
    series = defaultdict(list)
    for row in rows:
        series[row["matrix"], row["spectrum"]].append(row)
    summary: list[dict[str, Any]] = []
    for members in series.values():
        blank = dict.fromkeys(SUMMARY_COLUMNS) | _describe(members)
        nulls = dict.fromkeys(name for row in members for name in row.get("nulls", {}))
        untested = {"verdict": INCONCLUSIVE, "spectrum_verdict": INCONCLUSIVE}
        summary += [blank | judge(members, null) for null in nulls] or [blank | untested]
    return summary


def first_nulls(summary: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    firsts: dict[tuple[str, str], dict[str, Any]] = {}
    for row in summary:
        firsts.setdefault((row["matrix"], row["spectrum"]), row)
    return list(firsts.values())


def _describe(rows: Sequence[Row]) -> dict[str, Any]:
    statuses = Counter(row["status"] for row in rows)
    others = statuses - Counter(ok=statuses["ok"])
    status = "ok" if 2 * statuses["ok"] >= len(rows) else others.most_common()[0][0]
    flattened = [flat(row) for row in rows]
    columns = {key: flattened[-1].get(key) for key in ("matrix", "spectrum", "type", "block")} | {
        "status": status,
        "reason": next(row["reason"] for row in reversed(rows) if row["status"] == status),
        "bound_hits": statuses["at-bound"],
        "n_values_median": median(row["n_values"] for row in rows),
        "first_step": rows[0]["step"],
        "last_step": rows[-1]["step"],
        "n_steps": len(rows),
        "n_ok": statuses["ok"],
    }
    for key in ("alpha", "ks", "n_tail", "erg_gap", "num_traps"):
        if present := [row[key] for row in flattened if row.get(key) is not None]:
            columns[f"{key}_median"] = median(present)
    for key in ("alpha", "erg_gap", "num_traps"):
        if flattened[-1].get(key) is not None:
            columns[f"{key}_last"] = flattened[-1][key]
    if alphas := [row["alpha"] for row in rows if row["alpha"] is not None]:
        columns["alpha_mean"] = fmean(alphas)
        columns["alpha_std"] = stdev(alphas) if len(alphas) > 1 else None
    return columns
