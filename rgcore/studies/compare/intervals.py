"""Student-t intervals and tests over runs, and Holm's correction of many tests."""

import functools
import itertools
import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any, TypeVar

from ...base.console import Row

T = TypeVar("T")
LEVEL = 0.05
UNDETECTABLE = "no detectable difference"
ONE_SEED = "one seed: no interval"
MAX_FOR_ALL_PAIRS = 40


@functools.cache
def t_quantile(count: int) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(count - 1, 1 - LEVEL / 2))


def interval(values: Sequence[float]) -> Row:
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


def named_interval(column: str, values: Sequence[float]) -> Row:
    """As one of several in a row. With no values, its cells are blank."""
    found = interval(values) if values else {}
    ends = map(found.get, ("mean", "low", "high"))
    return dict(zip(interval_keys(column), ends, strict=True)) | {f"{column}_n": len(values)}


def paired(differences: Sequence[float]) -> Row:
    """The interval of matched differences, and the two-sided p-value of their t-test."""
    row = interval(differences)
    if row["n"] == 1:
        return row | {"p": None}
    if row["high"] == row["low"]:
        return row | {"p": 0.0 if row["mean"] else 1.0}
    t = 2 * row["mean"] * t_quantile(row["n"]) / (row["high"] - row["low"])
    return row | {"p": float(2 * _t_distribution()(row["n"] - 1, -abs(t)))}


@functools.cache
def _t_distribution() -> Any:
    from scipy.special import stdtr

    return stdtr


def pairs(ranking: Sequence[T]) -> tuple[list[tuple[T, T]], int]:
    """Every pair, or of very many the leader against each; and how many that leaves unlisted.

    The data chose the leader, so a correction must count the unlisted pairs too.
    """
    if len(ranking) <= MAX_FOR_ALL_PAIRS:
        return list(itertools.combinations(ranking, 2)), 0
    leader, *others = ranking
    return [(leader, other) for other in others], math.comb(len(others), 2)


def holm(p_values: Sequence[float], unlisted: int = 0) -> list[float]:
    """Holm's corrected p-values. `unlisted` tests count as if their p were 1."""
    corrected, largest = [1.0] * len(p_values), 0.0
    for place, at in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        largest = max(largest, (len(p_values) + unlisted - place) * p_values[at])
        corrected[at] = min(1.0, largest)
    return corrected


def decide(rows: Sequence[Row], unlisted: int = 0, key: str = "p", floor: float = 0.0) -> None:
    """Give each of a set of differences its `p_holm`, at least `floor`, and its `reading`."""
    tested = [row for row in rows if row[key] is not None]
    for row in rows:
        row |= {"p_holm": None, "reading": ONE_SEED}
    for row, p in zip(tested, holm([row[key] for row in tested], unlisted), strict=True):
        side = "lower" if row["mean"] < 0 else "higher"
        row |= {"p_holm": max(p, floor), "reading": side if max(p, floor) < LEVEL else UNDETECTABLE}


def is_detected(row: Row) -> bool:
    return row["p_holm"] is not None and bool(row["p_holm"] < LEVEL)


def exponential(row: Row) -> Row:
    """A loss as a perplexity, or a difference of logs as a ratio."""
    ends = {key: row[key] for key in ("mean", "low", "high") if row[key] is not None}
    return row | {key: math.exp(end) if end < 700 else math.inf for key, end in ends.items()}
