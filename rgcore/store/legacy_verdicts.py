"""The verdicts of releases up to 0.2.0, which their runs keep until they are analysed again.

They test Clauset's alpha and the distance to the null against the draws' scatter at one step.
"""

import math
from collections.abc import Sequence
from statistics import fmean, median

from ..analysis.rows import FitRow, NullTest
from ..analysis.verdicts import effects, prediction_limit
from ..base.console import Row
from ..plugin.analysis import DIFFERS, INCONCLUSIVE, SAME

MAX_LIMIT = math.log(4)  # a test that would miss a fourfold difference cannot say "same"


def judge(rows: Sequence[FitRow], null: str) -> Row:
    tests = [(row.fit.alpha, row.nulls[null]) for row in rows if null in row.nulls]
    shapes = [test for _, test in tests]
    columns = {"null": null} | effects(shapes, len(rows)) | _exponent(tests, len(rows))
    return columns | {"spectrum_verdict": _shape(shapes, len(rows))}


def _verdict(outside: bool, limit: float) -> str:
    return DIFFERS if outside else SAME if limit <= MAX_LIMIT else INCONCLUSIVE


def _exponent(tests: Sequence[tuple[float | None, NullTest]], steps: int) -> Row:
    fitted = [(alpha, test.alphas) for alpha, test in tests if test.alphas]
    both = [(alpha, draws) for alpha, draws in fitted if alpha is not None]
    enough = 2 * len(both) >= steps
    # The error of an exponent is in proportion to alpha - 1, so its log is near to normal.
    groups = [[math.log(a - 1) for a in draws] for _, draws in (both if enough else fitted)]
    if not groups:
        return {"verdict": INCONCLUSIVE}
    centre, limit = median(y for group in groups for y in group), prediction_limit(groups)
    columns: Row = {"null_alpha_median": 1 + math.exp(centre), "verdict": INCONCLUSIVE}
    if limit is not None:
        low, high = 1 + math.exp(centre - limit), 1 + math.exp(centre + limit)
        columns |= {"null_alpha_low": low, "null_alpha_high": high}
        if enough:
            columns["verdict"] = _verdict(not low <= median(a for a, _ in both) <= high, limit)
    return columns


def _shape(tests: Sequence[NullTest], steps: int) -> str:
    scattered = [
        (test.distance, list(map(math.log, test.null_distances)))
        for test in tests
        if test.distance is not None and test.null_distances and min(test.null_distances) > 0
    ]
    limit = prediction_limit([logs for _, logs in scattered])
    if limit is None or 2 * len(scattered) < steps:
        return INCONCLUSIVE
    excess = median(distance / math.exp(fmean(logs)) for distance, logs in scattered)
    return _verdict(excess > math.exp(limit), limit)


def window_ends(steps: Sequence[int], size: int) -> set[int]:
    """Up to 0.3.0, a window could reach back to a tenth of its last step."""
    ends: list[int] = []
    room = 0
    for step in reversed(steps):
        if room == 0 or 10 * step < ends[-1]:
            ends.append(step)
            room = size
        room -= 1
    return set(ends)
