"""Paired t-tests that share their variance among a few arms.

On three seeds a pair's own variance has two degrees of freedom, and its test finds almost nothing.
Four arms together have six. But a plain pooled variance is too small for an arm that is noisier
than the rest, which then wins by chance. Three rules keep the error rate:

1. Only a few arms share. Among many, one noisy arm hardly moves the pool.
2. A pair is tested against the noise of its noisier arm, if that is above the pool's.
3. Arms that are clearly noisier than the rest keep their own tests, and stay out of the pool.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from statistics import fmean

from .intervals import standard_error, t_critical
from .t_tests import TTest, has_variance, two_sided_p

FEWEST_ARMS = 3
MOST_ARMS = 6
UNEQUAL_NOISE = 0.0002  # the level of the F-test that keeps an arm out of the pool

Pair = frozenset[str]  # the names of two arms


def shared_tests(samples: Mapping[Pair, Sequence[float]]) -> dict[Pair, TTest]:
    """A test for each pair that may share, given the differences of every pair on the same seeds.

    The result is empty if none may.
    """
    arms = sorted({arm for pair in samples for arm in pair})
    # Arms that never differ, or always by the same, would add degrees of freedom but no evidence.
    if not FEWEST_ARMS <= len(arms) <= MOST_ARMS or not all(map(has_variance, samples.values())):
        return {}

    seeds = len(next(iter(samples.values())))
    variances = {pair: standard_error(sample) ** 2 for pair, sample in samples.items()}  # of means
    pool = _alike_in_noise(arms, variances, seeds)
    if len(pool) < FEWEST_ARMS:
        return {}

    pooled = _pooled(pool, variances)
    noise = {arm: _noise(arm, pool, variances) for arm in pool}
    degrees = (len(pool) - 1) * (seeds - 1)
    tests = {}
    for one, other in itertools.combinations(pool, 2):
        pair = frozenset((one, other))
        error = math.sqrt(max(pooled, noise[one], noise[other]))
        mean = fmean(samples[pair])
        reach = t_critical(degrees) * error
        p = two_sided_p(mean / error, degrees)
        tests[pair] = TTest(mean, mean - reach, mean + reach, seeds, p, arms=len(pool))
    return tests


def _pooled(arms: Sequence[str], variances: Mapping[Pair, float]) -> float:
    """The mean over the pairs, which a two-way analysis of variance by arm and seed gives too."""
    return fmean(variances[frozenset(pair)] for pair in itertools.combinations(arms, 2))


def _noise(arm: str, others: Sequence[str], variances: Mapping[Pair, float]) -> float:
    """The mean variance of an arm's differences from the others."""
    return fmean(variances[frozenset((arm, other))] for other in others if other != arm)


def _alike_in_noise(arms: Sequence[str], variances: Mapping[Pair, float], seeds: int) -> list[str]:
    """The quietest arms, up to the first that is clearly noisier than those before it."""
    ranked = sorted(arms, key=lambda arm: _noise(arm, arms, variances))
    pool = ranked[:2]
    for arm in ranked[2:]:
        limit = _f_critical(seeds - 1, (len(pool) - 1) * (seeds - 1))
        if _noise(arm, pool, variances) > limit * _pooled(pool, variances):
            break
        pool.append(arm)
    return pool


@functools.cache
def _f_critical(numerator_degrees: int, denominator_degrees: int) -> float:
    from scipy.special import fdtri  # the quantile function of the F distribution

    return float(fdtri(numerator_degrees, denominator_degrees, 1 - UNEQUAL_NOISE))
