"""Student-t intervals over runs."""

import functools
import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

UNDETECTABLE = "no detectable difference"


@functools.cache
def t_quantile(count: int) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(count - 1, 0.975))


def interval(values: Sequence[float]) -> dict[str, Any]:
    """The mean and its 95% interval. One value has none."""
    count, mean = len(values), fmean(values)
    if count == 1:
        return {"mean": mean, "low": None, "high": None, "n": 1}
    variance = math.fsum((value - mean) ** 2 for value in values) / (count - 1)
    half = t_quantile(count) * math.sqrt(variance / count)
    return {"mean": mean, "low": mean - half, "high": mean + half, "n": count}


def interval_keys(column: str) -> tuple[str, str, str]:
    """Where a row has a mean and its interval. A row of several names them after the column."""
    return (
        (column, "low", "high") if column == "mean" else (column, f"{column}_low", f"{column}_high")
    )


def contrast(first: Sequence[float], second: Sequence[float]) -> dict[str, Any]:
    """Of first - second, matched by position."""
    row = interval([a - b for a, b in zip(first, second, strict=True)])
    if row["n"] == 1:
        return row | {"reading": "one seed: no interval"}
    reading = "lower" if row["high"] < 0 else "higher" if row["low"] > 0 else UNDETECTABLE
    return row | {"reading": reading}


def exponential(row: dict[str, Any]) -> dict[str, Any]:
    """A loss as a perplexity, or a difference of losses as a ratio of perplexities."""
    ends = {key: row[key] for key in ("mean", "low", "high") if row[key] is not None}
    return row | {key: math.exp(end) if end < 700 else math.inf for key, end in ends.items()}
