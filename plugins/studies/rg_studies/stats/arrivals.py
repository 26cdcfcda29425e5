"""How soon a run reaches a target validation loss, in steps and in seconds of training.

An arrival is interval-censored: all that is known is that it came after one evaluation, and no
later than the next. A straight line between the two gives an estimate, but a loss seldom falls in
a straight line, so intervals and tests use the two limits. A run that never reaches the target is
right-censored at the time when it ended.
"""

import math
from collections.abc import Collection

import attrs

from .intervals import Interval, t_interval
from .t_tests import Censored, censored_t_test

CLOCKS = ("steps", "seconds")


@attrs.frozen
class Arrival:
    """When a run reached the target. If it never did, the times are when it ended."""

    reached: bool
    steps: Censored
    seconds: Censored | None = None  # None if the run has no record of its times

    def time(self, clock: str) -> Censored | None:
        return self.steps if clock == "steps" else self.seconds


def between(start: float, end: float, steps: int, share: float) -> Censored:
    """An arrival in the `steps` steps from `start` to `end`, at about `share` of the way."""
    earliest = min(end, start + (end - start) / steps)  # the end of the first of those steps
    estimate = max(earliest, start + share * (end - start))
    uniform_variance = (end - start) ** 2 / 12
    return Censored(estimate, earliest, end, rounding_variance=uniform_variance)


def log_ratio(one: Censored, other: Censored) -> Censored:
    """The log of one time over another, with the widest limits that theirs allow."""
    # By the delta method, a small error in a time moves its log by that error over the time.
    variance = one.rounding_variance / one.high**2 + other.rounding_variance / other.high**2
    return Censored(
        estimate=math.log(one.estimate / other.estimate),
        low=math.log(one.low / other.high),
        high=math.log(one.high / other.low),
        rounding_variance=variance,
    )


def mean_time(arrivals: Collection[Arrival], clock: str) -> Interval:
    """An arm's mean time to the target.

    A mean over only the runs that arrived would flatter the arm. So the interval has no values
    unless every run arrived, and has a record on this clock.
    """
    times = []
    for arrival in arrivals:
        time = arrival.time(clock)
        if time is None or not arrival.reached:
            return t_interval([])
        times.append(time)

    test = censored_t_test(times)
    low = None if test.low is None else max(test.low, 0.0)
    return Interval(test.mean, low, test.high, test.n)
