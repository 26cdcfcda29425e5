"""Whether a spectrum differs from its null, over a window of sampled steps.

Neighbouring steps share weights and momentum, so averaging them may gain nothing. The yardstick is
therefore the null's scatter at a single step, never divided by the number of steps. If one step
passes a limit with chance p, the median of any number of steps, however correlated, passes it with
chance at most 2p (Markov's inequality). More steps only make the estimate of the scatter firmer.
"""

import math
from collections.abc import Sequence
from statistics import fmean, median

import numpy as np

from ..base.console import Row
from ..plugin.analysis import DIFFERS, INCONCLUSIVE, SAME
from .rows import FitRow, NullTest

QUANTILE = 0.995  # of Student's t, for each limit
MIN_FREEDOM = 2
MIN_SHAPE_DRAWS = 3
MAX_LIMIT = math.log(4)  # a test that would miss a fourfold difference cannot say "same"
UNCHANGED = 1e-6


def unchanged(real: np.ndarray, draw: np.ndarray) -> bool:
    """Whether a null has left the spectrum as it was, which makes it no test at all."""
    return len(real) == len(draw) and bool(np.abs(real - draw).max() <= UNCHANGED * np.ptp(real))


def null_test(real: np.ndarray, draws: Sequence[np.ndarray], alphas: list[float]) -> NullTest:
    """Values are matched by their rank from the top."""
    count = min(len(values) for values in (real, *draws))
    if count == 0 or not draws:
        return NullTest(alphas)
    logs = np.log([values[-count:] for values in draws])
    centre, n = logs.mean(0), len(draws)
    offsets, scatter = np.log(real[-count:]) - centre, None
    if n >= MIN_SHAPE_DRAWS:
        # A draw is part of the centre and the real spectrum is not; this puts them on one footing.
        scatter = (math.sqrt((n + 1) / (n - 1)) * np.abs(logs - centre).mean(1)).tolist()
    return NullTest(alphas, float(np.abs(offsets).mean()), float(np.median(offsets)), scatter)


def judge(rows: Sequence[FitRow], null: str) -> Row:
    """The verdict columns for one matrix and spectrum, from its rows in a window."""
    tests = [(row.fit.alpha, row.nulls[null]) for row in rows if null in row.nulls]
    exponent = _judge_exponent(tests, len(rows))
    return {"null": null} | exponent | _judge_spectrum([test for _, test in tests], len(rows))


def _limit(groups: Sequence[Sequence[float]]) -> float | None:
    """How far from the groups' centre one more draw may fall, from their pooled scatter."""
    from scipy.special import stdtrit

    total = sum(map(len, groups))
    freedom = total - len(groups)
    if freedom < MIN_FREEDOM:
        return None
    squares = sum(np.var(group) * len(group) for group in groups)
    return float(stdtrit(freedom, QUANTILE) * math.sqrt(squares / freedom * (1 + 1 / total)))


def _verdict(outside: bool, limit: float) -> str:
    return DIFFERS if outside else SAME if limit <= MAX_LIMIT else INCONCLUSIVE


def _judge_exponent(tests: Sequence[tuple[float | None, NullTest]], steps: int) -> Row:
    fitted = [(alpha, test.alphas) for alpha, test in tests if test.alphas]
    both = [(alpha, draws) for alpha, draws in fitted if alpha is not None]
    enough = 2 * len(both) >= steps
    # The error of an exponent is in proportion to alpha - 1, so its log is near to normal.
    groups = [[math.log(a - 1) for a in draws] for _, draws in (both if enough else fitted)]
    if not groups:
        return {"verdict": INCONCLUSIVE}
    centre, limit = median(y for group in groups for y in group), _limit(groups)
    columns: Row = {"null_alpha_median": 1 + math.exp(centre), "verdict": INCONCLUSIVE}
    if limit is not None:
        low, high = 1 + math.exp(centre - limit), 1 + math.exp(centre + limit)
        columns |= {"null_alpha_low": low, "null_alpha_high": high}
        if enough:
            columns["verdict"] = _verdict(not low <= median(a for a, _ in both) <= high, limit)
    return columns


def _judge_spectrum(tests: Sequence[NullTest], steps: int) -> Row:
    distances = [test.distance for test in tests if test.distance is not None]
    columns: Row = {"spectrum_verdict": INCONCLUSIVE}
    if not distances or 2 * len(distances) < steps:
        return columns
    columns["spectrum_effect"] = median(distances)
    columns["scale_ratio"] = math.exp(median(t.log_scale for t in tests if t.log_scale is not None))
    scattered = [
        (test.distance, list(map(math.log, test.null_distances)))
        for test in tests
        if test.distance is not None and test.null_distances and min(test.null_distances) > 0
    ]
    groups = [logs for _, logs in scattered]
    if 2 * len(groups) >= steps and (limit := _limit(groups)) is not None:
        excess = median(distance / math.exp(fmean(logs)) for distance, logs in scattered)
        columns["null_effect"] = median(math.exp(fmean(logs)) for logs in groups)
        columns["spectrum_verdict"] = _verdict(excess > math.exp(limit), limit)
    return columns
