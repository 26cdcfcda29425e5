"""All that differs in the run folders of earlier releases. No other module knows of it.

A folder is migrated as it is read, and never on disk, so that it opens from a read-only place.

| Up to | What differs | Here |
|---|---|---|
| 0.2.0 | The manifest does not say which fits fed back into training | `upgraded_manifest` |
| 0.2.0 | settings.json has no columns, and no versions of the rules | `upgraded_settings` |
| 0.2.0 | Verdicts come from version 1 of the null test | `judge_v1` |
| 0.3.0 | settings.json has digests of the bundled plugins | `upgraded_settings` |
| 0.3.0 | Summaries use version 1 of the rule for windows | `window_ends_v1` |

A run keeps its old verdicts until it is analysed again. They are derived from its journal, and not
read from its verdicts.csv: a run that crashed has no such file, and that of release 0.1.0 holds
verdicts that its draws were too scattered to support.
"""

import math
from collections.abc import Callable, Sequence
from statistics import fmean, median
from typing import Any

from ..analysis.rows import FitRow, NullTest
from ..analysis.verdicts import effects, prediction_limit
from ..base.console import Row
from ..contracts.analysis import DIFFERS, INCONCLUSIVE, SAME
from .recipe import analysis_behind, label_of

_SETTINGS_OF_OLD_RELEASES: dict[str, Any] = {
    "code": {},
    "columns": [
        {"name": "max_angle", "title": "largest angle, radians"},
        {"name": "erg_gap", "title": "ERG gap", "level": 0},
        {"name": "num_traps", "title": "traps"},
    ],
    "test": 1,
    "windows": 1,
}
_MAX_LIMIT = math.log(4)  # a test that would miss a fourfold difference cannot say "same"


def upgraded_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """The contents of manifest.json, with the keys that old training runs lack."""
    if manifest["kind"] != "training" or "feedback" in manifest:
        return manifest
    spec = manifest["spec"]

    spectra_read = []
    if spec["interventions"]:  # any of them may have read any fit
        spectra_read = [label_of(spectrum) for spectrum in spec["analysis"]["spectra"]]
    was_analysed_again = manifest["analysis"] != 1
    return manifest | {
        "spectra_read": spectra_read,
        "feedback": analysis_behind(spec, spectra_read),
        "launch_analysis": None if was_analysed_again else spec["analysis"],
    }


def upgraded_settings(stored: dict[str, Any], bundled: Callable[[], set[str]]) -> dict[str, Any]:
    """The contents of settings.json. `bundled` names the run's plugins that came with rg."""
    settings = _SETTINGS_OF_OLD_RELEASES | stored
    code = dict(settings["code"])
    if code:
        for name in bundled():
            code.pop(name, None)
    return settings | {"code": code}


def window_ends_v1(steps: Sequence[int], size: int) -> set[int]:
    """The last step of each window. One holds `size` steps, back to a tenth of its last."""
    ends: list[int] = []
    room = 0
    for step in reversed(steps):
        if room == 0 or 10 * step < ends[-1]:
            ends.append(step)
            room = size
        room -= 1
    return set(ends)


def judge_v1(rows: Sequence[FitRow], null: str) -> Row:
    """Test Clauset's alpha, and the distance to the null, against the scatter of the draws."""
    tested = [row for row in rows if null in row.nulls]
    tests = [row.nulls[null] for row in tested]
    alphas = [row.fit.alpha for row in tested]

    columns: Row = {"null": null}
    columns |= effects(tests, len(rows))
    columns |= _judge_exponent(alphas, tests, len(rows))
    columns["spectrum_verdict"] = _judge_shape(tests, len(rows))
    return columns


def _judge_exponent(alphas: Sequence[float | None], tests: Sequence[NullTest], steps: int) -> Row:
    """Whether the median alpha lies in the prediction interval of the draws' alphas."""
    with_draws = [
        (alpha, test.alphas) for alpha, test in zip(alphas, tests, strict=True) if test.alphas
    ]
    with_both = [(alpha, draws) for alpha, draws in with_draws if alpha is not None]
    has_enough = 2 * len(with_both) >= steps
    used = with_both if has_enough else with_draws
    if not used:
        return {"verdict": INCONCLUSIVE}

    # The error of an exponent is in proportion to alpha - 1, so its log is near to normal.
    logs_by_step = []
    for _, draws in used:
        logs_by_step.append([math.log(draw - 1) for draw in draws])
    centre = median(log for logs in logs_by_step for log in logs)
    limit = prediction_limit(logs_by_step)

    columns: Row = {"null_alpha_median": 1 + math.exp(centre), "verdict": INCONCLUSIVE}
    if limit is None:
        return columns
    low = 1 + math.exp(centre - limit)
    high = 1 + math.exp(centre + limit)
    columns |= {"null_alpha_low": low, "null_alpha_high": high}
    if has_enough:
        is_inside = low <= median(alpha for alpha, _ in with_both) <= high
        columns["verdict"] = _verdict(not is_inside, limit)
    return columns


def _judge_shape(tests: Sequence[NullTest], steps: int) -> str:
    """Whether the spectrum is further from the draws than they are from each other."""
    logs_by_step = []
    ratios = []  # of the spectrum's distance to the geometric mean of the draws' distances
    for test in tests:
        if test.distance is not None and test.null_distances and min(test.null_distances) > 0:
            logs = [math.log(distance) for distance in test.null_distances]
            logs_by_step.append(logs)
            ratios.append(test.distance / math.exp(fmean(logs)))

    limit = prediction_limit(logs_by_step)
    if limit is None or 2 * len(ratios) < steps:
        return INCONCLUSIVE
    return _verdict(median(ratios) > math.exp(limit), limit)


def _verdict(is_outside: bool, limit: float) -> str:
    if is_outside:
        return DIFFERS
    return SAME if limit <= _MAX_LIMIT else INCONCLUSIVE
