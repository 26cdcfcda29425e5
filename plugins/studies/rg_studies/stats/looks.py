"""The level of a contest's tests, for people who add seeds and compare again.

A test at 5% after every seed from the third to the tenth names a false winner in about 18% of
studies. So the 5% is spent over all the looks that could be taken. Run folders do not say which
were taken, so the level depends on the number of seeds alone.
"""

import math

from .intervals import t_critical
from .t_tests import TTest

USUAL_SEEDS = 3  # most studies end here, so this look gets most of the level
USUAL_LEVEL = 0.035
OTHER_LEVEL = 0.003
LAST_EVEN_LOOK = 10  # after it the level shrinks, since the looks might never end

POWER = 0.8  # the chance of detection at which a number of seeds "would settle" a lead
MOST_SEEDS = 100


def level_at(seeds: int) -> float:
    """The level below which a corrected p-value names a winner on this many seeds."""
    if seeds == USUAL_SEEDS:
        return USUAL_LEVEL
    return OTHER_LEVEL * LAST_EVEN_LOOK / max(seeds, LAST_EVEN_LOOK)


def more_seeds(test: TTest, correction: float) -> int | None:
    """How many more seeds would detect this gap, if the gap and its noise are as they seem.

    `correction` is the factor on its p-value. None stands for more than `MOST_SEEDS` in all.
    """
    from scipy.special import stdtrit  # Student's quantile function

    if test.high is None or test.mean == 0:
        return None
    error = (test.high - test.mean) / t_critical((test.arms - 1) * (test.n - 1))
    for seeds in range(test.n + 1, MOST_SEEDS + 1):
        degrees = (test.arms - 1) * (seeds - 1)
        critical = stdtrit(degrees, 1 - level_at(seeds) / correction / 2)
        expected_t = abs(test.mean) / error * math.sqrt(seeds / test.n)
        if expected_t >= critical + stdtrit(degrees, POWER):
            return seeds - test.n
    return None
