"""The exact Clauset-Shalizi-Newman fit, without a full pass over most candidates.

The KS distance on some of a tail's points is a lower bound on the true one. Candidates whose bound
is already worse than a known distance are dropped, and the rest are probed at more points.
"""

import functools
from collections.abc import Callable

import numpy as np

from rgcore import Fit

FIRST_PROBES = 8
BLOCK = 2**16  # array elements at a time: stays in cache
ROUNDING = 1e-13
# (starts, alphas, probes) to each tail's KS distance on that many of its points; exact if no fewer.
Distances = Callable[[np.ndarray, np.ndarray, int], np.ndarray]


def fit(values: np.ndarray, alpha_min: float | None = None, alpha_max: float | None = None) -> Fit:
    logs, starts, mean_logs = candidates(values)
    distances = functools.partial(_distances, logs)
    return best_fit(values, starts, 1 + 1 / mean_logs, distances, alpha_min, alpha_max)


def candidates(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The logs of the values, the index of each possible xmin, and its tail's mean ln(x / xmin)."""
    logs = np.log(values) - np.log(values[0])
    above = np.arange(len(values) - 1, 0, -1)
    # sum(log(x / xmin)) as a sum of gaps: no term is negative, so nothing cancels.
    sums = np.cumsum((np.diff(logs) * above)[::-1])[::-1]
    # Values so close that their logs are equal count as one, or a tail's alpha could be infinite.
    starts = np.flatnonzero(np.diff(logs, prepend=-1))[:-2]
    return logs, starts, sums[starts] / (len(values) - starts)


def best_fit(
    values: np.ndarray,
    starts: np.ndarray,
    alphas: np.ndarray,
    distances: Distances,
    alpha_min: float | None,
    alpha_max: float | None,
) -> Fit:
    """The candidate of least KS distance; if the range shuts it out, the best one inside."""
    if len(starts) == 0:
        return Fit("degenerate", len(values), reason="there are only two distinct values")
    free = _least_distance(values, starts, alphas, distances)
    if not binds(free, alpha_min, alpha_max):
        return free
    inside = in_range(alphas, alpha_min, alpha_max)
    kept = None
    if inside.any():
        kept = _least_distance(values, starts[inside], alphas[inside], distances)
    return at_bound(free, kept, alpha_min, alpha_max)


def in_range(alphas: np.ndarray, alpha_min: float | None, alpha_max: float | None) -> np.ndarray:
    return (alphas >= (alpha_min or -np.inf)) & (alphas <= (alpha_max or np.inf))


def binds(free: Fit, alpha_min: float | None, alpha_max: float | None) -> bool:
    """Whether the range shuts out the winner among all candidates."""
    return not in_range(np.asarray(free.alpha), alpha_min, alpha_max)


def at_bound(free: Fit, kept: Fit | None, alpha_min: float | None, alpha_max: float | None) -> Fit:
    assert free.alpha is not None
    above = alpha_max is not None and free.alpha > alpha_max
    bound = f"above alpha_max = {alpha_max:g}" if above else f"below alpha_min = {alpha_min:g}"
    reason = f"the best fit has alpha {free.alpha:.5g}, {bound}"
    if kept is None:
        return Fit("at-bound", free.n_values, reason=f"{reason}, and no tail is in range")
    return Fit("at-bound", kept.n_values, kept.alpha, kept.xmin, kept.ks, kept.n_tail, reason)


def _least_distance(
    values: np.ndarray, starts: np.ndarray, alphas: np.ndarray, distances: Distances
) -> Fit:
    probes, best = FIRST_PROBES, np.inf
    while True:
        longest = len(values) - starts[0]
        if probes >= longest or len(starts) * longest <= BLOCK // 8:
            break
        bounds = distances(starts, alphas, probes)
        lead = slice(at := int(bounds.argmin()), at + 1)
        best = min(best, distances(starts[lead], alphas[lead], longest)[0])
        alive = bounds <= best + ROUNDING
        starts, alphas, probes = starts[alive], alphas[alive], probes * 4
    exact = distances(starts, alphas, longest)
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


def _distances(logs: np.ndarray, starts: np.ndarray, alphas: np.ndarray, probes: int) -> np.ndarray:
    shares = (np.arange(probes) + 0.5) / probes
    out = np.empty(len(starts))
    rows = max(1, BLOCK // probes)
    for first in range(0, len(starts), rows):
        block = slice(first, first + rows)
        start = starts[block, None]
        size = len(logs) - start
        ranks = (size * shares).astype(np.intp)  # [candidates, probes]
        gaps = logs.take(start + ranks)
        gaps -= logs[start]
        gaps *= 1 - alphas[block, None]
        np.exp(gaps, out=gaps)
        gaps += ranks / size
        out[block] = np.maximum(gaps.max(1) - 1, 1 - gaps.min(1))
    return out
