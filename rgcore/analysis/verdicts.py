"""Whether a spectrum differs from its null, over a window of sampled steps.

Neighbouring steps share weights and momentum, so averaging them may gain nothing. The yardstick is
therefore the scatter at a single step, never divided by the number of steps.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from statistics import geometric_mean, median
from typing import NamedTuple

import attrs
import numpy as np

from ..base.console import Row
from ..contracts.analysis import DIFFERS, INCONCLUSIVE, SAME
from . import steady
from .rows import FitRow, NullTest

FALSE_DISCOVERIES = 0.01  # the q below which a spectrum differs
NEGLIGIBLE = 0.01  # of a statistic; only the part of a difference beyond this is tested
NEGLIGIBLE_TILT = 1e-3  # likewise, of the values in a tail against its foot
MAX_SCATTER = 0.4  # a test that would miss a fourfold difference cannot say "same"
MODEL_DRAWS = 10  # how many draws the modelled scatter counts for, beside the measured one
FREEDOM = 60  # of Student's t, which allows for the error of the scatter itself
FREEDOM_OF_A_SPACING = 5  # fewer, where only a few of the draws' spacings show the scatter
PEAK_FREEDOM = 20  # fewer, since the largest value has Tracy and Widom's long upper tail
# Below the first p, a spectrum differs even among a thousand matrices of noise. Above the second,
# it is well short of differing even alone.
DOUBTFUL = (1e-5, 0.02)
UNCHANGED = 1e-6
_HILLS = len(steady.HILL_DEPTHS)
# Each statistic's share of its verdict's false alarms. Only the peak sees a lone spike.
_WEIGHTS = np.array([1 / 3, 1 / 3, 1 / 3, 1 / 6, 1 / 2, 1 / 6, 1 / 6])


class _Comparison(NamedTuple):
    """A window against its null. Each field has a number for each of `steady.statistics`."""

    expected: np.ndarray  # under the null
    shifts: np.ndarray  # of the real spectrum from that
    scatter: np.ndarray  # of such a shift, by chance
    p: np.ndarray


def unchanged(real: np.ndarray, draw: np.ndarray) -> bool:
    """Whether a null has left the spectrum as it was, which makes it no test at all."""
    return len(real) == len(draw) and bool(np.abs(real - draw).max() <= UNCHANGED * np.ptp(real))


def null_test(
    real: np.ndarray,
    draws: Sequence[np.ndarray],
    alphas: list[float],
    two_sided: bool,
    groups: float = 1.0,
) -> NullTest:
    """At one step. Values are matched by their rank from the top.

    `groups` is how many independent matrices a draw behaves like.
    """
    count = min(len(values) for values in (real, *draws))
    if count == 0 or not draws:
        return NullTest(alphas)
    own = np.log(real[-count:])
    logs = np.log([values[-count:] for values in draws])  # [draws, count]
    centre = logs.mean(0)
    n = len(draws)
    test = NullTest(
        alphas,
        distance=float(np.abs(own - centre).mean()),
        log_scale=float(np.median(own - centre)),
    )
    if n > 2:
        # A draw is part of the centre and the real spectrum is not; this puts them on one footing.
        distances = np.sqrt((n + 1) / (n - 1)) * np.abs(logs - centre).mean(1)
        test = attrs.evolve(test, null_distances=distances.tolist())
    if count < steady.MIN_VALUES:
        return test
    drawn = np.array([steady.statistics(each)[0] for each in logs])
    scatter = steady.chance_scatter(centre, two_sided, n) * math.sqrt(groups)
    return attrs.evolve(
        test,
        draws=n,
        observed=steady.statistics(own)[0].tolist(),
        expected=drawn.mean(0).tolist(),
        variance=drawn.var(0).tolist(),
        scatter=scatter.tolist(),
        freedom=_freedom(count, n),
    )


def peak_is_doubtful(test: NullTest) -> bool:
    """Whether the verdict on shape hangs on the peak, so narrowly that more draws could turn it.

    The peak is one value, so it gains the most from further draws.
    """
    if not test.draws:
        return False
    p = _compare([test]).p
    low, high = DOUBTFUL
    return bool(p[steady.PEAK] < high and p[_HILLS:].min() > low)


def judge(rows: Sequence[FitRow], null: str) -> Row:
    """The effects and p-values of one matrix and spectrum in a window. `decide` finishes them."""
    tests = [row.nulls[null] for row in rows if null in row.nulls]
    columns: Row = {"null": null} | effects(tests, len(rows)) | _null_alpha(tests)
    columns |= {"verdict": INCONCLUSIVE, "spectrum_verdict": INCONCLUSIVE}
    tests = [test for test in tests if test.draws]
    if not tests or 2 * len(tests) < len(rows):
        return columns
    expected, shifts, scatter, p = _compare(tests)
    hill = int(p[:_HILLS].argmin())
    shape = _HILLS + int(p[_HILLS:].argmin())
    if p[hill] >= FALSE_DISCOVERIES:  # no depth stands out, so show the usual one
        hill = steady.HILL_DEPTHS.index(4)
    # Under pure weight decay the tail is only rounding, which scatters widely and means nothing.
    can_tell = scatter[:_HILLS].min() <= MAX_SCATTER or columns["spectrum_effect"] < NEGLIGIBLE
    return columns | {
        "hill_depth": 1 / steady.HILL_DEPTHS[hill],
        "hill_observed": 1 + math.exp(expected[hill] + shifts[hill]),
        "hill_null": 1 + math.exp(expected[hill]),
        "p": min(1.0, float(p[:_HILLS].min())),
        "verdict": SAME if can_tell else INCONCLUSIVE,
        "shape_statistic": steady.SHAPES[shape - _HILLS],
        "shape_ratio": math.exp(shifts[shape]),
        "spectrum_p": min(1.0, float(p[shape])),
        "spectrum_verdict": SAME if scatter[_HILLS:].min() <= MAX_SCATTER else INCONCLUSIVE,
    }


def decide(summary: Sequence[Row]) -> None:
    """Add q, by Benjamini and Hochberg over the matrices of each spectrum, and let it decide."""
    # scipy.stats gives the same q, but importing it would add 0.4 s to every report.
    for prefix in ("", "spectrum_"):
        families = defaultdict(list)
        for row in summary:
            if row[f"{prefix}p"] is not None:
                families[row["spectrum"], row["null"]].append(row)
        for family in families.values():
            _benjamini_hochberg(family, prefix)


def _benjamini_hochberg(family: Sequence[Row], prefix: str) -> None:
    """A row's q is the least p * count / rank among the rows whose p is at least its own."""
    ascending = sorted(family, key=operator.itemgetter(f"{prefix}p"))
    q = 1.0
    for rank in range(len(family), 0, -1):
        row = ascending[rank - 1]
        q = min(q, row[f"{prefix}p"] * len(family) / rank)
        row[f"{prefix}q"] = q
        if q < FALSE_DISCOVERIES:
            row[f"{prefix}verdict"] = DIFFERS


def effects(tests: Sequence[NullTest], steps: int) -> Row:
    """How far the whole spectrum lies from the null's."""
    distances = [test.distance for test in tests if test.distance is not None]
    if not distances or 2 * len(distances) < steps:
        return {}
    scales = (test.log_scale for test in tests if test.log_scale is not None)
    columns = {"spectrum_effect": median(distances), "scale_ratio": math.exp(median(scales))}
    chance = [t.null_distances for t in tests if t.null_distances and min(t.null_distances) > 0]
    if 2 * len(chance) >= steps:
        columns["null_effect"] = median(map(geometric_mean, chance))
    return columns


def prediction_limit(groups: Sequence[Sequence[float]]) -> float | None:
    """How far from the groups' centre one more draw falls 99 times in 100, by their scatter."""
    from scipy.special import stdtrit

    total = sum(map(len, groups))
    freedom = total - len(groups)
    if freedom < 2:
        return None
    squares = sum(np.var(group) * len(group) for group in groups)
    return float(stdtrit(freedom, 0.995) * math.sqrt(squares / freedom * (1 + 1 / total)))


def _null_alpha(tests: Sequence[NullTest]) -> Row:
    """Clauset's alpha of the draws, to set beside the real one. No verdict reads it."""
    # The error of an exponent is in proportion to alpha - 1, so its log is near to normal.
    logs: list[float] = []
    for test in tests:
        logs.extend(math.log(alpha - 1) for alpha in test.alphas)
    if not logs:
        return {}

    centre = median(logs)
    columns = {"null_alpha_median": 1 + math.exp(centre)}
    limit = prediction_limit([logs])
    if limit is not None:
        columns["null_alpha_low"] = 1 + math.exp(centre - limit)
        columns["null_alpha_high"] = 1 + math.exp(centre + limit)
    return columns


def _freedom(values: int, draws: int) -> list[int]:
    """For each statistic. The shortest tail of Hill's exponent sets it for all but the peak."""
    spacings = draws * max(values // max(steady.HILL_DEPTHS), 4)
    freedom = [min(FREEDOM, FREEDOM_OF_A_SPACING * spacings)] * len(_WEIGHTS)
    freedom[steady.PEAK] = PEAK_FREEDOM
    return freedom


def _compare(tests: Sequence[NullTest]) -> _Comparison:
    """The medians over a window's steps, held against the scatter of a single step."""
    expected = np.median([test.expected for test in tests], axis=0)
    shifts = np.median([np.subtract(test.observed or (), test.expected or ()) for test in tests], 0)
    scatter = _scatter(tests)
    # Tests that release 0.3.0 stored have no such numbers, and keep the p that they had.
    freedom = np.min([test.freedom or [FREEDOM] * len(shifts) for test in tests], axis=0)
    return _Comparison(expected, shifts, scatter, _p_values(shifts, expected, scatter, freedom))


def _scatter(tests: Sequence[NullTest]) -> np.ndarray:
    """Of a real statistic less the draws' mean, under the null. Draws can only widen it."""
    modelled = np.median([test.scatter for test in tests], axis=0) ** 2
    squares = np.sum([np.multiply(test.variance or (), test.draws) for test in tests], axis=0)
    draws = sum(test.draws for test in tests)
    blended = (MODEL_DRAWS * modelled + squares) / (MODEL_DRAWS + draws - len(tests))
    return np.sqrt(np.maximum(modelled, blended) * (1 + 1 / draws))


def _p_values(
    shifts: np.ndarray, expected: np.ndarray, scatter: np.ndarray, freedom: np.ndarray
) -> np.ndarray:
    """Each is already corrected for the others of its verdict, so it may pass 1."""
    from scipy.special import stdtr

    negligible = np.full(len(shifts), NEGLIGIBLE)
    # A steep tail spans little, so the same tilt of its values moves its exponent further.
    lesser_exponents = np.exp(expected[:_HILLS] + np.minimum(shifts[:_HILLS], 0))
    negligible[:_HILLS] += NEGLIGIBLE_TILT * lesser_exponents

    sizes = np.abs(shifts)
    sides = np.full(len(shifts), 2)
    # The peak is tested on one side, since the others see a peak that is too low.
    sizes[steady.PEAK] = shifts[steady.PEAK]
    sides[steady.PEAK] = 1
    t = (sizes - negligible) / np.maximum(scatter, 1e-12)
    return sides * stdtr(freedom, -t) / _WEIGHTS
