"""Holm's correction for many tests, and the verdict that a corrected p-value allows."""

import enum
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import attrs

from rgcore.base.console import Row

from .intervals import LEVEL
from .t_tests import TTest

T = TypeVar("T")
MAX_FOR_ALL_PAIRS = 40


class Reading(enum.StrEnum):
    """What may be said of the first arm of a pair, in the words of the tables."""

    LOWER = "lower"
    HIGHER = "higher"
    SOONER = "sooner"
    LATER = "later"
    UNDETECTABLE = "no detectable difference"
    ONE_SEED = "one seed: no interval"
    NO_VARIANCE = "the same in every seed: no test"
    DIVERGED = "runs diverged: no winner"
    FAILED = "runs failed: no winner"


@attrs.frozen
class Verdict:
    """The outcome of a test after Holm's correction."""

    p_holm: float | None
    reading: Reading
    level: float = LEVEL

    @property
    def is_significant(self) -> bool:
        return self.p_holm is not None and self.p_holm < self.level

    def columns(self) -> Row:
        return {"p_holm": self.p_holm, "reading": self.reading.value}


# For a difference that leaves out diverged runs, and so rests on an arm's luckier seeds.
WITHHELD = Verdict(None, Reading.DIVERGED)
# Likewise for runs that ended in an error, whose cause may lie in the arm.
WITHHELD_FOR_FAILURE = Verdict(None, Reading.FAILED)


def pairs(ranking: Sequence[T]) -> tuple[list[tuple[T, T]], int]:
    """The pairs to test, and the number of pairs that are left unlisted.

    Of very many arms, only the leader is tested against each other one. The data chose the leader,
    so a correction must count the unlisted pairs too.
    """
    if len(ranking) <= MAX_FOR_ALL_PAIRS:
        return list(itertools.combinations(ranking, 2)), 0
    leader, *others = ranking
    return [(leader, other) for other in others], math.comb(len(others), 2)


def holm(p_values: Sequence[float], unlisted: int = 0) -> list[float]:
    """Holm's step-down adjusted p-values. The `unlisted` tests count as if their p were 1."""
    count = len(p_values) + unlisted
    ascending = sorted(range(len(p_values)), key=lambda index: p_values[index])

    adjusted = [1.0] * len(p_values)
    running_maximum = 0.0
    for rank, index in enumerate(ascending):
        running_maximum = max(running_maximum, (count - rank) * p_values[index])
        adjusted[index] = min(1.0, running_maximum)
    return adjusted


def holm_verdicts(
    tests: Sequence[TTest],
    unlisted: int = 0,
    floor: float = 0.0,
    level_at: Callable[[int], float] = lambda seeds: LEVEL,
) -> list[Verdict]:
    """A verdict for each test, with the family-wise error rate over them all held at the level.

    Tests without a p-value take no part in the correction. No adjusted p is below `floor`.
    """
    p_values = [test.p for test in tests if test.p is not None]
    adjusted = iter(holm(p_values, unlisted))

    verdicts = []
    for test in tests:
        if test.p is None:
            reason = Reading.ONE_SEED if test.n < 2 else Reading.NO_VARIANCE
            verdicts.append(Verdict(None, reason, level_at(test.n)))
        else:
            verdicts.append(_verdict(max(next(adjusted), floor), test.mean, level_at(test.n)))
    return verdicts


def _verdict(p_holm: float, mean: float, level: float) -> Verdict:
    if p_holm >= level:
        return Verdict(p_holm, Reading.UNDETECTABLE, level)
    return Verdict(p_holm, Reading.LOWER if mean < 0 else Reading.HIGHER, level)
