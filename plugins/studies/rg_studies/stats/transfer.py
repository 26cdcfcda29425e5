"""Whether a family's best learning rate holds still as a key, such as the width, changes.

Each seed gives its own estimate of the best rate at each value of the key. Those estimates are
independent, so their logs get an ordinary t-interval, and two values get a paired t-test.
"""

import enum
import functools
import math
from collections.abc import Mapping, Sequence

import attrs

from .families import Family, Seed, Setting
from .intervals import LEVEL, Interval, t_interval
from .t_tests import Censored, TTest, censored_t_test

STILL_WITHIN = 2  # a factor; grids of rates are seldom finer than this
WIDEST_STEP = 4  # between rates; over a wider one, a parabola says little of the curve's shape
STEP_SLACK = 1.1  # grids are written in round numbers, such as 0.003, 0.0063 and 0.0125


class Drift(enum.StrEnum):
    """What may be said of a best rate, in the words of the tables."""

    STILL = "holds still"
    MOVES = "moves"
    UNSETTLED = "not settled"
    ONE_SEED = "one seed: no test"
    UNTESTED = "no test"


@attrs.frozen(eq=False)
class RateCurve:
    """One family's loss against the rate, at one value of the key."""

    value: float
    settings: Mapping[float, Setting]  # by rate, ascending; only those that have an ended run

    @functools.cached_property
    def best_rate(self) -> float | None:
        """The rate of least mean loss, among those at which no run was lost."""
        if not self._stable:
            return None
        return next(rate for rate, each in self._stable.items() if each is self._family.best)

    @functools.cached_property
    def seed_optima(self) -> dict[Seed, Censored]:
        """The log of the best rate, as each seed that all the stable rates share would have it."""
        if len(self.settings) < 2 or not self._stable:
            return {}
        return {seed: self._optimum(seed) for seed in self._family.seeds}

    @functools.cached_property
    def optimum(self) -> Interval:
        """The geometric mean of the seeds' best rates. At an edge, the outer limit is unknown."""
        interval = censored_t_test(list(self.seed_optima.values())).exp()
        low = None if self.may_be_lower else interval.low
        high = None if self.may_be_higher else interval.high
        return Interval(interval.mean, low, high, interval.n)

    @property
    def at_edge(self) -> bool:
        """Whether nothing was tried beyond the best rate. A rate that diverged was tried."""
        if self.best_rate is None:
            return False
        return self.best_rate in (min(self.settings), max(self.settings))

    @property
    def may_be_lower(self) -> bool:
        """Whether the mean, or any seed, is best at the lowest rate tried."""
        return min(self.settings, default=None) in self._chosen_rates

    @property
    def may_be_higher(self) -> bool:
        """Whether the mean, or any seed, is best at the highest rate tried."""
        return max(self.settings, default=None) in self._chosen_rates

    def is_worse(self, rate: float | None) -> bool:
        """Whether a rate diverged here, or has a detectably higher loss than the best rate."""
        if rate is None or rate not in self.settings or self.best_rate is None:
            return False
        if rate not in self._stable:
            return self.settings[rate].diverged > 0
        losses = self._stable[rate].losses
        least = self._stable[self.best_rate].losses
        excess = [losses[seed] - least[seed] for seed in self._family.seeds]
        low = t_interval(excess).low
        return low is not None and low > 0

    @property
    def has_valley(self) -> bool:
        """Whether the loss is shown to rise on both sides of the best rate, as noise does not."""
        if self.best_rate is None:
            return False
        below = [rate for rate in self.settings if rate < self.best_rate]
        above = [rate for rate in self.settings if rate > self.best_rate]
        return any(map(self.is_worse, below)) and any(map(self.is_worse, above))

    @property
    def is_coarse(self) -> bool:
        """Whether the rates beside the best one are too far off to place the optimum.

        That error is the same on every seed, so the interval over seeds does not show it.
        """
        if self.best_rate is None:
            return False
        for rate in self._around(self.best_rate):
            # Toward a rate that diverged there is no parabola: the optimum may be anywhere between.
            widest = WIDEST_STEP if rate in self._stable else STILL_WITHIN
            step = max(rate / self.best_rate, self.best_rate / rate)
            if step > widest * STEP_SLACK:
                return True
        return False

    @functools.cached_property
    def _stable(self) -> dict[float, Setting]:
        return {rate: each for rate, each in self.settings.items() if each.is_sound}

    @functools.cached_property
    def _family(self) -> Family:
        return Family("", list(self._stable.values()))

    @functools.cached_property
    def _chosen_rates(self) -> set[float]:
        if self.best_rate is None:
            return set()
        return {self.best_rate, *map(self._best_rate_on, self.seed_optima)}

    def _best_rate_on(self, seed: Seed) -> float:
        return min(self._stable, key=lambda rate: self._stable[rate].losses[seed])

    def _around(self, rate: float) -> list[float]:
        """A rate, and its neighbours among those that were tried."""
        rates = list(self.settings)
        index = rates.index(rate)
        return rates[max(0, index - 1) : index + 2]

    def _optimum(self, seed: Seed) -> Censored:
        """The vertex of the parabola, in the log of the rate, through the three lowest points."""
        best = self._best_rate_on(seed)
        near = self._around(best)
        logs = [math.log(rate) for rate in near]

        if len(near) == 3 and all(rate in self._stable for rate in near):
            losses = [self._stable[rate].losses[seed] for rate in near]
            return Censored.exactly(_vertex(logs, losses))

        # Without a loss on both sides, the optimum is rounded to the grid, on which seeds tie.
        gap = (logs[-1] - logs[0]) / (len(near) - 1)
        rounded = Censored.exactly(math.log(best))
        return attrs.evolve(rounded, rounding_variance=gap**2 / 12)


def _vertex(x: Sequence[float], y: Sequence[float]) -> float:
    """Where the parabola through three points is lowest. The middle point is the lowest of them."""
    left_slope = (y[1] - y[0]) / (x[1] - x[0])
    right_slope = (y[2] - y[1]) / (x[2] - x[1])
    if left_slope == right_slope:
        return x[1]
    # A parabola's slope is linear, and equals that of a chord at the chord's middle.
    left = (x[0] + x[1]) / 2
    right = (x[1] + x[2]) / 2
    return left + (right - left) * left_slope / (left_slope - right_slope)


@attrs.frozen
class Shift:
    """How far the best rate moves from one value of the key to a larger one."""

    start: RateCurve
    end: RateCurve
    log_ratio: TTest

    @classmethod
    def between(cls, start: RateCurve, end: RateCurve) -> "Shift":
        """Pairs the two curves' optima by seed."""
        differences = []
        for seed, before in start.seed_optima.items():
            after = end.seed_optima.get(seed)
            if after:
                change = after.estimate - before.estimate
                variance = before.rounding_variance + after.rounding_variance
                differences.append(Censored(change, change, change, variance))
        return cls(start, end, censored_t_test(differences))

    @property
    def may_be_lower(self) -> bool:
        """Whether a best rate beyond the edge of a grid could make the true factor lower."""
        return self.start.may_be_higher or self.end.may_be_lower

    @property
    def may_be_higher(self) -> bool:
        """Whether a best rate beyond the edge of a grid could make the true factor higher."""
        return self.start.may_be_lower or self.end.may_be_higher

    @property
    def factor(self) -> Interval:
        """The ratio of the two best rates. A limit that lies past a grid's edge is unknown."""
        ratio = self.log_ratio.exp()
        low = None if self.may_be_lower else ratio.low
        high = None if self.may_be_higher else ratio.high
        return Interval(ratio.mean, low, high, ratio.n)

    @property
    def is_small(self) -> bool:
        """Whether the whole interval lies within the tolerance, and both optima are well placed."""
        for curve in (self.start, self.end):
            if curve.may_be_lower or curve.may_be_higher or curve.is_coarse or not curve.has_valley:
                return False
        low = self.log_ratio.low
        high = self.log_ratio.high
        if low is None or high is None:
            return False
        return max(-low, high) < math.log(STILL_WITHIN)

    @property
    def has_cost(self) -> bool:
        """Whether one value's best rate is shown to be worse at the other value."""
        return self.end.is_worse(self.start.best_rate) or self.start.is_worse(self.end.best_rate)

    def is_large(self, level: float) -> bool:
        """Whether it is detectable, and beyond the tolerance, wherever past an edge a rate lies."""
        test = self.log_ratio
        if test.p is None or test.p >= level or abs(test.mean) < math.log(STILL_WITHIN):
            return False
        if not self.has_cost:
            return False
        if test.mean > 0:
            return not self.may_be_lower
        return not self.may_be_higher


@attrs.frozen(eq=False)
class Transfer:
    """One family's curves, at each value of the key. These are the rows of transfer.csv."""

    family: str
    curves: Sequence[RateCurve]  # by ascending value
    family_count: int = 1  # how many families are tested, for Bonferroni's correction

    @functools.cached_property
    def shifts(self) -> list[Shift]:
        """From the smallest value that has a best rate, where one would tune, to each other."""
        tuned = [curve for curve in self.curves if curve.seed_optima]
        return [Shift.between(tuned[0], curve) for curve in tuned[1:]]

    @property
    def test_count(self) -> int:
        """How many shifts the correction allows for, over all the families."""
        return self.family_count * len(self.shifts)

    @property
    def large_shifts(self) -> list[Shift]:
        """The shifts that show the rate to move, after the correction."""
        return [shift for shift in self.shifts if shift.is_large(LEVEL / self.test_count)]

    @property
    def drift(self) -> Drift:
        """A rate holds still only if it is shown to, at every value."""
        if not self.shifts:
            return Drift.UNTESTED
        if all(shift.log_ratio.n < 2 for shift in self.shifts):
            return Drift.ONE_SEED
        # A rate at which a run failed is left out of its curve, though it may be the best.
        if any(each.failed for curve in self.curves for each in curve.settings.values()):
            return Drift.UNSETTLED
        if self.large_shifts:
            return Drift.MOVES
        has_no_gap = len(self.shifts) == len(self.curves) - 1
        if has_no_gap and all(shift.is_small for shift in self.shifts):
            return Drift.STILL
        return Drift.UNSETTLED
