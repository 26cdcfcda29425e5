"""A mean over runs, with its Student-t confidence interval."""

import functools
import math
from collections.abc import Sequence
from statistics import fmean
from typing import Self

import attrs

from rgcore.base.console import Row

LEVEL = 0.05  # the significance level, so intervals are 95%
_LARGEST_EXPONENT = 700  # math.exp overflows a little above this


@attrs.frozen
class Interval:
    """The mean of `n` values, and its confidence limits if there are any."""

    mean: float  # NaN if there are no values
    low: float | None
    high: float | None
    n: int

    def exp(self) -> Self:
        """A loss as a perplexity, or a difference of logs as a ratio."""
        return attrs.evolve(
            self,
            mean=_exp(self.mean),
            low=None if self.low is None else _exp(self.low),
            high=None if self.high is None else _exp(self.high),
        )

    @property
    def mean_or_none(self) -> float | None:
        """The mean for a table's cell, which is blank if there are no values."""
        return self.mean if self.n else None

    def columns(self) -> Row:
        """The cells of a row that has this one interval."""
        return {"mean": self.mean_or_none, "low": self.low, "high": self.high, "n": self.n}

    def named_columns(self, name: str) -> Row:
        """The cells of a row that has several intervals."""
        return {
            name: self.mean_or_none,
            f"{name}_low": self.low,
            f"{name}_high": self.high,
            f"{name}_n": self.n,
        }


def t_interval(values: Sequence[float]) -> Interval:
    """The mean and its 95% interval. Fewer than two values give no limits."""
    count = len(values)
    if count == 0:
        return Interval(math.nan, None, None, 0)

    mean = fmean(values)
    if count == 1:
        return Interval(mean, None, None, 1)

    half_width = t_critical(count - 1) * standard_error(values)
    return Interval(mean, mean - half_width, mean + half_width, count)


@functools.cache
def t_critical(degrees_of_freedom: int) -> float:
    """How many standard errors a 95% interval reaches to each side."""
    from scipy import stats  # slow to load, so not at the top

    return float(stats.t.ppf(1 - LEVEL / 2, degrees_of_freedom))


def standard_error(values: Sequence[float], least_variance: float = 0.0) -> float:
    """The standard error of the mean, with a floor under the sample variance."""
    mean = fmean(values)
    variance = math.fsum((value - mean) ** 2 for value in values) / (len(values) - 1)
    return math.sqrt(max(variance, least_variance) / len(values))


def _exp(value: float) -> float:
    return math.exp(value) if value < _LARGEST_EXPONENT else math.inf
