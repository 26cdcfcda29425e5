"""The exact Clauset-Shalizi-Newman fit, without a full pass over most candidates.

Each distinct value is a candidate for xmin. Its tail, the values from it upwards, gets the alpha of
maximum likelihood, and the candidate with the least Kolmogorov-Smirnov (KS) distance wins.

Measuring every distance in full takes quadratic time. But the KS distance on some of a tail's
points, called probes, is a lower bound on the true one. So candidates whose bound is already worse
than a known distance are dropped, and the rest are probed at more points.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rgcore import Fit

from .alpha_range import AlphaRange

FIRST_PROBES = 8
BLOCK = 2**16  # array elements at a time, so that they stay in the cache
SMALL_BLOCK = BLOCK // 8
ROUNDING = 1e-13  # by which a computed bound may exceed the distance that it bounds

# From (starts, alphas, probes) to each tail's KS distance on that many of its points.
# The distance is exact for a tail that has no more points than there are probes.
Distances = Callable[[np.ndarray, np.ndarray, int], np.ndarray]


class Candidates(NamedTuple):
    """The possible tails of some ascending values."""

    logs: np.ndarray  # [values]: ln(x / the smallest value)
    starts: np.ndarray  # [candidates]: the index of each xmin
    mean_logs: np.ndarray  # [candidates]: the mean of ln(x / xmin) over each tail

    def continuous_alphas(self) -> np.ndarray:
        """Each tail's alpha of maximum likelihood, under the continuous law with no xmax."""
        return 1 + 1 / self.mean_logs


def fit(values: np.ndarray, allowed: AlphaRange) -> Fit:
    """Fit the continuous law with no xmax to ascending, positive values."""
    candidates = find_candidates(values)
    distances = functools.partial(_ks_distances, candidates.logs)
    return best_fit(values, candidates.starts, candidates.continuous_alphas(), distances, allowed)


def find_candidates(values: np.ndarray) -> Candidates:
    """One candidate for each distinct value but the two largest."""
    logs = np.log(values) - np.log(values[0])

    # sum(ln(x / xmin)) is a sum of the gaps between neighbours, each times the number of values
    # above it. No term of that sum is negative, so nothing cancels.
    values_above = np.arange(len(values) - 1, 0, -1)
    weighted_gaps = np.diff(logs) * values_above
    sums = np.cumsum(weighted_gaps[::-1])[::-1]

    # Values so close that their logs are equal count as one, or a tail's alpha could be infinite.
    starts = np.flatnonzero(np.diff(logs, prepend=-1))[:-2]
    tail_sizes = len(values) - starts
    return Candidates(logs, starts, sums[starts] / tail_sizes)


def best_fit(
    values: np.ndarray,
    starts: np.ndarray,
    alphas: np.ndarray,
    distances: Distances,
    allowed: AlphaRange,
) -> Fit:
    """The candidate of least KS distance or, if its alpha is not allowed, the best allowed one."""
    if len(starts) == 0:
        return Fit("degenerate", len(values), reason="there are only two distinct values")

    best = _least_distance(values, starts, alphas, distances)
    if not allowed.excludes(best):
        return best

    in_range = allowed.contains(alphas)
    best_in_range = None
    if in_range.any():
        best_in_range = _least_distance(values, starts[in_range], alphas[in_range], distances)
    return allowed.at_bound(best, best_in_range)


def _least_distance(
    values: np.ndarray, starts: np.ndarray, alphas: np.ndarray, distances: Distances
) -> Fit:
    """Prune the candidates by their lower bounds, and measure those that are left in full."""
    probes = FIRST_PROBES
    least_known = np.inf
    while True:
        longest_tail = len(values) - starts[0]
        is_cheap_in_full = len(starts) * longest_tail <= SMALL_BLOCK
        if probes >= longest_tail or is_cheap_in_full:
            break

        # The most promising candidate's exact distance is the one that the others must beat.
        bounds = distances(starts, alphas, probes)
        leader = int(bounds.argmin())
        only_leader = slice(leader, leader + 1)
        leaders_distance = distances(starts[only_leader], alphas[only_leader], longest_tail)[0]
        least_known = min(least_known, leaders_distance)

        could_win = bounds <= least_known + ROUNDING
        starts = starts[could_win]
        alphas = alphas[could_win]
        probes *= 4

    exact = distances(starts, alphas, longest_tail)
    winner = int(exact.argmin())  # the first of equals has the smallest xmin
    start = int(starts[winner])
    return Fit(
        "ok",
        len(values),
        alpha=float(alphas[winner]),
        xmin=float(values[start]),
        ks=float(exact[winner]),
        n_tail=len(values) - start,
    )


def _ks_distances(
    logs: np.ndarray, starts: np.ndarray, alphas: np.ndarray, probes: int
) -> np.ndarray:
    """The `Distances` of the continuous law with no xmax, on evenly spaced ranks of each tail."""
    quantiles = (np.arange(probes) + 0.5) / probes
    distances = np.empty(len(starts))
    block_size = max(1, BLOCK // probes)
    for first in range(0, len(starts), block_size):
        block = slice(first, first + block_size)
        start = starts[block, None]  # [candidates, 1]
        tail_size = len(logs) - start
        ranks = (tail_size * quantiles).astype(np.intp)  # [candidates, probes]

        # The law's share above x is (x / xmin)^(1 - alpha), and the data's share below x is
        # rank / size. In a perfect fit they add up to 1. This is the hot loop, so it is in place.
        shares = logs.take(start + ranks)
        shares -= logs[start]
        shares *= 1 - alphas[block, None]
        np.exp(shares, out=shares)
        shares += ranks / tail_size
        distances[block] = np.maximum(shares.max(1) - 1, 1 - shares.min(1))
    return distances
