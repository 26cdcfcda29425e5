"""Two-sided t-tests of whether the mean of paired differences is zero."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import attrs

from rgcore.base.console import Row

from .intervals import Interval, standard_error, t_critical, t_interval

ROUNDING = 1e-9  # differences that agree to this share of their size count as equal


@attrs.frozen
class TTest(Interval):
    """A mean difference with its interval, and the p-value before any correction."""

    p: float | None  # None if the sample is too small or has no variance
    arms: int = 2  # how many arms its variance was estimated from

    def columns(self) -> Row:
        return super().columns() | {"p": self.p}


def paired_t_tests(samples: Sequence[Sequence[float]]) -> list[TTest]:
    """One test for each sample, which holds a difference between two arms for each seed."""
    from scipy import stats  # slow to load, so not at the top

    # A call costs scipy far more than a sample does, and a large sweep has thousands of samples.
    # So all the samples of one size are tested in one call.
    indices_by_size = defaultdict(list)
    for index, sample in enumerate(samples):
        if has_variance(sample):
            indices_by_size[len(sample)].append(index)

    p_values: dict[int, float] = {}
    for indices in indices_by_size.values():
        batch = [samples[index] for index in indices]  # [samples, seeds]
        result = stats.ttest_1samp(batch, 0.0, axis=1)
        p_values.update(zip(indices, result.pvalue.tolist(), strict=True))

    tests = []
    for index, sample in enumerate(samples):
        interval = t_interval(sample)
        if index in p_values:
            test = TTest(interval.mean, interval.low, interval.high, interval.n, p_values[index])
        else:
            test = _without_variance(interval)
        tests.append(test)
    return tests


def has_variance(sample: Sequence[float]) -> bool:
    """Whether the differences vary by more than rounding."""
    if len(sample) < 2:
        return False
    return max(sample) - min(sample) > ROUNDING * abs(fmean(sample))


def _without_variance(interval: Interval) -> TTest:
    """The result for a sample whose differences are all the same.

    Counts, such as of traps, can differ by the same in every seed by chance. Such a sample says
    nothing of the variance, so it gets neither limits nor a p-value.
    """
    arms_are_identical = interval.n > 1 and interval.mean == 0
    if arms_are_identical:
        return TTest(interval.mean, interval.low, interval.high, interval.n, p=1.0)
    return TTest(interval.mean, None, None, interval.n, p=None)


@attrs.frozen
class Censored:
    """An interval-censored measurement: it is known only to lie between two limits."""

    estimate: float
    low: float
    high: float
    rounding_variance: float = 0.0  # of either limit, which has been rounded to a grid

    @classmethod
    def exactly(cls, value: float) -> "Censored":
        return cls(value, value, value)


def censored_t_test(sample: Sequence[Censored]) -> TTest:
    """An interval and a p-value that hold wherever the true values lie between their limits.

    The interval runs from below the mean of the lower limits to above the mean of the upper
    limits. The t-test is of the limits that are nearer to zero. Limits on a coarse grid often tie,
    so their variance is taken to be at least the variance of the rounding.
    """
    count = len(sample)
    if count == 0:
        return TTest(math.nan, None, None, 0, p=None)
    mean = fmean(each.estimate for each in sample)
    if count == 1:
        return TTest(mean, None, None, 1, p=None)

    least_variance = fmean(each.rounding_variance for each in sample)
    lows = [each.low for each in sample]
    highs = [each.high for each in sample]
    mean_low = fmean(lows)
    mean_high = fmean(highs)
    error_low = standard_error(lows, least_variance)
    error_high = standard_error(highs, least_variance)

    if mean_low > 0 and error_low > 0:
        p = two_sided_p(mean_low / error_low, count - 1)
    elif mean_high < 0 and error_high > 0:
        p = two_sided_p(mean_high / error_high, count - 1)
    else:
        p = 1.0  # the limits allow a mean of zero

    critical = t_critical(count - 1)
    return TTest(mean, mean_low - critical * error_low, mean_high + critical * error_high, count, p)


def two_sided_p(t: float, degrees_of_freedom: int) -> float:
    """The chance of a t at least as far from zero."""
    from scipy.special import stdtr  # Student's distribution function

    return float(2 * stdtr(degrees_of_freedom, -abs(t)))
