"""Measured figures with their standard errors, and the t-tests that findings make of them."""

import math
from collections.abc import Sequence

import attrs
import numpy as np

from rgcore.base.console import Row

# A matrix's interval comes from eight windows or more. Taking it for a normal one, and then testing
# with the degrees of freedom of eight, errs on the safe side twice.
NORMAL_95 = 1.96
MIN_FREEDOM = 7
MEDIAN_ERROR = 1.25  # the standard error of a median, over that of a mean
MAD_TO_DEVIATION = 1.4826  # for normal values


@attrs.frozen
class Estimate:
    """A value and its standard error."""

    value: float
    error: float
    freedom: int = MIN_FREEDOM  # of the t distribution that value / error has by chance

    @classmethod
    def of_row(cls, row: Row, column: str) -> "Estimate | None":
        """From a column with a 95% interval in COLUMN_low and COLUMN_high, if the row has one."""
        cells = [row.get(column + ending) for ending in ("", "_low", "_high")]
        numbers = [cell for cell in cells if cell is not None and math.isfinite(cell)]
        if len(numbers) < len(cells):
            return None
        value, low, high = numbers
        return cls(value, (high - low) / 2 / NORMAL_95)

    @property
    def p(self) -> float:
        """The chance of a value so far from 0, on either side, if the true one were 0."""
        from scipy.special import stdtr  # slow to load, so not at the top

        if self.error == 0:
            return 1.0  # there is no scatter to test against
        return float(2 * stdtr(self.freedom, -abs(self.value) / self.error))

    @property
    def interval(self) -> tuple[float, float]:
        """The ends of its 95% interval."""
        margin = NORMAL_95 * self.error
        return self.value - margin, self.value + margin

    def minus(self, other: "Estimate") -> "Estimate":
        """The difference of two independent estimates, with Welch's degrees of freedom."""
        error = math.hypot(self.error, other.error)
        spread = self.error**4 / self.freedom + other.error**4 / other.freedom
        freedom = int(error**4 / spread) if spread else MIN_FREEDOM
        return Estimate(self.value - other.value, error, freedom)

    def in_words(self) -> str:
        """Such as "0.21 (0.18 to 0.24)"."""
        low, high = self.interval
        return f"{decimals(self.value)} ({decimals(low)} to {decimals(high)})"


def decimals(value: float) -> str:
    """To two places, and never as -0.00."""
    return f"{round(value, 2) + 0:.2f}"


def robust_deviation(values: np.ndarray) -> float:
    """A standard deviation that a few outliers do not move."""
    return MAD_TO_DEVIATION * float(np.median(np.abs(values - np.median(values))))


def pooled(estimates: Sequence[Estimate]) -> Estimate:
    """The median of several matrices' figures.

    Its error is the larger of what their own errors give and what their scatter gives. So a few
    matrices that agree by luck prove nothing, and one that stands apart does not speak for all.
    """
    count = len(estimates)
    values = np.array([each.value for each in estimates])
    deviation, freedom = _larger_scatter(estimates, robust_deviation(values), count - 1)
    if count > 2:  # of one or two values, the median is the mean
        deviation *= MEDIAN_ERROR
    return Estimate(float(np.median(values)), deviation / math.sqrt(count), freedom)


def slope(places: Sequence[int], estimates: Sequence[Estimate]) -> Estimate:
    """Of the least-squares line through three or more estimates, with errors as in `pooled`."""
    offsets = np.array(places) - np.mean(places)
    values = np.array([each.value for each in estimates])
    rise = offsets @ values / (offsets @ offsets)
    residuals = values - values.mean() - rise * offsets

    spare = len(values) - 2
    deviation, freedom = _larger_scatter(estimates, math.sqrt(residuals @ residuals / spare), spare)
    return Estimate(float(rise), deviation / math.sqrt(offsets @ offsets), freedom)


def rank_correlation(values: Sequence[float]) -> float:
    """Spearman's correlation of values with their order. scipy.stats would take 0.4 s to load."""
    ranks = np.argsort(np.argsort(values))
    return float(np.corrcoef(np.arange(len(values)), ranks)[0, 1])


def _larger_scatter(
    estimates: Sequence[Estimate], deviation: float, freedom: int
) -> tuple[float, int]:
    """This deviation among the estimates, or their own typical error, with its degrees of freedom.

    The deviation counts only above that error, so it is at least as well known as one error is.
    """
    error = math.sqrt(sum(each.error**2 for each in estimates) / len(estimates))
    if error >= deviation:
        return error, sum(each.freedom for each in estimates)
    return deviation, max(freedom, MIN_FREEDOM)
