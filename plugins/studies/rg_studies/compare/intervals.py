"""Student-t intervals and tests over runs, and Holm's correction of many tests."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import TypeVar

import attrs

from rgcore.base.console import Row

T = TypeVar("T")
LEVEL = 0.05
MAX_FOR_ALL_PAIRS = 40
ROUNDING = 1e-9  # differences that agree to this share of their size count as equal

# The readings of a difference that name no side.
UNDETECTABLE = "no detectable difference"
ONE_SEED = "one seed: no interval"
NO_VARIANCE = "the same in every seed: no test"
DIVERGED = "runs diverged: no winner"


@attrs.frozen
class Bracket:
    """A measurement that is known only to lie between two limits."""

    estimate: float
    low: float
    high: float
    rounding_variance: float = 0.0  # of either limit, which has been rounded to a grid


@functools.cache
def t_quantile(count: int) -> float:
    """How many standard errors a 95% interval over `count` values reaches to each side."""
    from scipy import stats  # slow to load, so not at the top

    return float(stats.t.ppf(1 - LEVEL / 2, count - 1))


def _standard_error(values: Sequence[float], least_variance: float = 0.0) -> float:
    mean = fmean(values)
    variance = math.fsum((value - mean) ** 2 for value in values) / (len(values) - 1)
    return math.sqrt(max(variance, least_variance) / len(values))


def interval(values: Sequence[float]) -> Row:
    """The mean and its 95% interval. One value has none."""
    count = len(values)
    mean = fmean(values)
    if count == 1:
        return {"mean": mean, "low": None, "high": None, "n": 1}
    half = t_quantile(count) * _standard_error(values)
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


def paired_tests(samples: Sequence[Sequence[float]]) -> list[Row]:
    """For each sample of matched differences, its interval and the two-sided p of its t-test.

    Counts, such as of traps, can differ by the same in every seed by chance. Such a sample says
    nothing of the variance, so it gets neither an interval nor a p-value.
    """
    from scipy import stats

    rows: list[Row] = []
    testable = defaultdict(list)  # the samples' indices, by their size
    for index, sample in enumerate(samples):
        if not sample:
            rows.append({"mean": None, "low": None, "high": None, "n": 0, "p": None})
            continue
        row: Row = interval(sample) | {"p": None}
        rows.append(row)
        if max(sample) - min(sample) > ROUNDING * abs(row["mean"]):
            testable[len(sample)].append(index)
        elif row["mean"] != 0:
            row |= {"low": None, "high": None}
        elif len(sample) > 1:
            row["p"] = 1.0  # the two arms are the same in every seed

    # A call costs scipy far more than a sample does, and a large sweep has thousands of samples.
    for indices in testable.values():
        result = stats.ttest_1samp([samples[index] for index in indices], 0.0, axis=1)
        for index, p in zip(indices, result.pvalue, strict=True):
            rows[index]["p"] = float(p)
    return rows


def bracketed_test(sample: Sequence[Bracket]) -> Row:
    """An interval and a two-sided p that hold wherever the true values lie in their brackets.

    The interval runs from below the mean of the lower limits to above that of the upper limits.
    The t-test is of the limits that are nearer to zero. Limits on a coarse grid often tie, so
    their variance is taken to be at least that of the rounding.
    """
    from scipy.special import stdtr

    count = len(sample)
    row: Row = {"mean": None, "low": None, "high": None, "n": count, "p": None}
    if count > 0:
        row["mean"] = fmean(each.estimate for each in sample)
    if count < 2:
        return row

    least_variance = fmean(each.rounding_variance for each in sample)
    row["p"] = 1.0
    for end, outward in (("low", -1), ("high", 1)):
        limits = [getattr(each, end) for each in sample]
        mean = fmean(limits)
        error = _standard_error(limits, least_variance)
        row[end] = mean + outward * t_quantile(count) * error
        is_clear_of_zero = outward * mean < 0
        if is_clear_of_zero and error > 0:
            row["p"] = float(2 * stdtr(count - 1, -abs(mean) / error))
    return row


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
    tested = []
    for row in rows:
        if row[key] is None:
            row |= {"p_holm": None, "reading": ONE_SEED if row["n"] < 2 else NO_VARIANCE}
        else:
            tested.append(row)

    corrected = holm([row[key] for row in tested], unlisted)
    for row, p in zip(tested, corrected, strict=True):
        row["p_holm"] = max(p, floor)
        if row["p_holm"] >= LEVEL:
            row["reading"] = UNDETECTABLE
        else:
            row["reading"] = "lower" if row["mean"] < 0 else "higher"


def withhold_verdict(row: Row) -> None:
    """For a difference that leaves out diverged runs, and so rests on an arm's luckier seeds."""
    row |= {"p_holm": None, "reading": DIVERGED}


def is_detected(row: Row) -> bool:
    return row["p_holm"] is not None and bool(row["p_holm"] < LEVEL)


def exponential(row: Row) -> Row:
    """A loss as a perplexity, or a difference of logs as a ratio."""
    ends = {key: row[key] for key in ("mean", "low", "high") if row[key] is not None}
    return row | {key: math.exp(end) if end < 700 else math.inf for key, end in ends.items()}
