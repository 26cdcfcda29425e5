"""The exact Clauset-Shalizi-Newman fit, without a full pass over most candidates.

The KS distance on some of a tail's points is a lower bound on the true one. Candidates whose bound
is already worse than a known distance are dropped, and the rest are probed at more points.
"""

import numpy as np

from ..analysis.contracts import Fit

FIRST_PROBES = 8
BLOCK = 2**16  # array elements at a time: stays in cache
ROUNDING = 1e-13


def candidates(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The logs of the values, the index of each possible xmin, and its alpha."""
    logs = np.log(values) - np.log(values[0])
    above = np.arange(len(values) - 1, 0, -1)
    # sum(log(x / xmin)) as a sum of gaps: no term is negative, so nothing cancels.
    sums = np.cumsum((np.diff(logs) * above)[::-1])[::-1]
    starts = np.flatnonzero(np.diff(values, prepend=0))[:-2]
    with np.errstate(divide="ignore"):
        return logs, starts, 1 + (len(values) - starts) / sums[starts]


def outside_range(n_values: int, alphas: np.ndarray, alpha_min: float, alpha_max: float) -> Fit:
    if len(alphas) == 0:
        return Fit("degenerate", n_values, reason="there are only two distinct values")
    side = f"above {alpha_max:g}" if alphas.min() > alpha_max else f"below {alpha_min:g}"
    if alphas.min() <= alpha_max and alphas.max() >= alpha_min:
        side = f"outside {alpha_min:g} to {alpha_max:g}"
    return Fit("at-bound", n_values, reason=f"every candidate tail has alpha {side}")


def fit(values: np.ndarray, alpha_min: float = 1.01, alpha_max: float = 10.0) -> Fit:
    logs, starts, alphas = candidates(values)
    inside = (alphas >= alpha_min) & (alphas <= alpha_max)
    if not inside.any():
        return outside_range(len(values), alphas, alpha_min, alpha_max)
    starts, alphas = starts[inside], alphas[inside]
    probes, best = FIRST_PROBES, np.inf
    while True:
        longest = len(values) - starts[0]
        if probes >= longest or len(starts) * longest <= BLOCK // 8:
            break
        bounds = _distances(logs, starts, alphas, probes)
        lead = slice(at := int(bounds.argmin()), at + 1)
        best = min(best, _distances(logs, starts[lead], alphas[lead], longest)[0])
        alive = bounds <= best + ROUNDING
        starts, alphas, probes = starts[alive], alphas[alive], probes * 4
    distances = _distances(logs, starts, alphas, longest)
    winner = int(distances.argmin())  # the first of equals has the smallest xmin
    start = int(starts[winner])
    return Fit(
        "ok",
        len(values),
        alpha=float(alphas[winner]),
        xmin=float(values[start]),
        ks=float(distances[winner]),
        n_tail=len(values) - start,
    )


def _distances(logs: np.ndarray, starts: np.ndarray, alphas: np.ndarray, probes: int) -> np.ndarray:
    """Each candidate's KS distance on `probes` points spread over its tail; exact if no fewer."""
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
