"""Whether a spectrum differs from its null, over a window of sampled steps.

Neighbouring steps share weights and momentum, so averaging them may gain nothing. The yardstick is
therefore the null's scatter at a single step, never divided by the number of steps. If one step
passes a limit with chance p, the median of any number of steps, however correlated, passes it with
chance at most 2p (Markov's inequality). More steps only make the estimate of the scatter firmer.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, median
from typing import Any

import numpy as np

from ..plugin.analysis import DIFFERS, INCONCLUSIVE, SAME

QUANTILE = 0.995  # of Student's t, for each limit
MIN_FREEDOM = 2
MIN_SHAPE_DRAWS = 3
MAX_LIMIT = math.log(4)  # a test that would miss a fourfold difference cannot say "same"
UNCHANGED = 1e-6
Row = Mapping[str, Any]


def unchanged(real: np.ndarray, draw: np.ndarray) -> bool:
    """Whether a null has left the spectrum as it was, which makes it no test at all."""
    return len(real) == len(draw) and bool(np.abs(real - draw).max() <= UNCHANGED * np.ptp(real))


def compare_spectra(real: np.ndarray, draws: Sequence[np.ndarray]) -> dict[str, Any]:
    """Distances at one step: the mean abs(log ratio) of values matched by rank from the top."""
    count = min(len(values) for values in (real, *draws))
    if count == 0 or not draws:
        return {}
    logs = np.log([values[-count:] for values in draws])
    centre, n = logs.mean(0), len(draws)
    offsets = np.log(real[-count:]) - centre
    result: dict[str, Any] = {
        "distance": float(np.abs(offsets).mean()),
        "log_scale": float(np.median(offsets)),
    }
    if n >= MIN_SHAPE_DRAWS:
        # A draw is part of the centre and the real spectrum is not; this puts them on one footing.
        fair = math.sqrt((n + 1) / (n - 1))
        result["null_distances"] = (fair * np.abs(logs - centre).mean(1)).tolist()
    return result


def judge(rows: Sequence[Row], null: str) -> dict[str, Any]:
    """The verdict columns for one matrix and spectrum, from its rows in a window."""
    tests = [(row, row["nulls"][null]) for row in rows if null in row.get("nulls", {})]
    return {"null": null} | _judge_exponent(tests, len(rows)) | _judge_spectrum(tests, len(rows))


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


def _judge_exponent(tests: Sequence[tuple[Row, Row]], steps: int) -> dict[str, Any]:
    fitted = [(row["alpha"], test["alphas"]) for row, test in tests if test["alphas"]]
    both = [(alpha, draws) for alpha, draws in fitted if alpha is not None]
    enough = 2 * len(both) >= steps
    # The error of an exponent is in proportion to alpha - 1, so its log is near to normal.
    groups = [[math.log(a - 1) for a in draws] for _, draws in (both if enough else fitted)]
    if not groups:
        return {"verdict": INCONCLUSIVE}
    centre, limit = median(y for group in groups for y in group), _limit(groups)
    columns: dict[str, Any] = {"null_alpha_median": 1 + math.exp(centre), "verdict": INCONCLUSIVE}
    if limit is not None:
        low, high = 1 + math.exp(centre - limit), 1 + math.exp(centre + limit)
        columns |= {"null_alpha_low": low, "null_alpha_high": high}
        if enough:
            columns["verdict"] = _verdict(not low <= median(a for a, _ in both) <= high, limit)
    return columns


def _judge_spectrum(tests: Sequence[tuple[Row, Row]], steps: int) -> dict[str, Any]:
    compared = [test for _, test in tests if "distance" in test]
    columns: dict[str, Any] = {"spectrum_verdict": INCONCLUSIVE}
    if not compared or 2 * len(compared) < steps:
        return columns
    columns["spectrum_effect"] = median(test["distance"] for test in compared)
    columns["scale_ratio"] = math.exp(median(test["log_scale"] for test in compared))
    scattered = [test for test in compared if min(test.get("null_distances", [0])) > 0]
    groups = [list(map(math.log, test["null_distances"])) for test in scattered]
    if 2 * len(groups) >= steps and (limit := _limit(groups)) is not None:
        typical = [math.exp(fmean(group)) for group in groups]
        excess = median(t["distance"] / usual for t, usual in zip(scattered, typical, strict=True))
        columns["null_effect"] = median(typical)
        columns["spectrum_verdict"] = _verdict(excess > math.exp(limit), limit)
    return columns
