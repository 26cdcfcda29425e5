"""Findings about single spectra: how they stand to their nulls, and the best fitted tail."""

from collections.abc import Sequence
from statistics import median

import numpy as np

from rgcore.base.console import Row
from rgcore.seams.runs import DIFFERS, SAME

from .. import wording
from ..figures import Panel
from ..fits import EFFECT
from ..layer_panels import strip_panel
from ..overview import Overview
from ..page import Finding
from ..spectrum_panels import Curves, read_curves, tail_panel
from ..wording import number
from .evidence import Evidence


def about_nulls(evidence: Evidence) -> Finding:
    """How far the spectra lie from their nulls, and then the verdicts."""
    summary = evidence.summary
    panel = _effect_panel(evidence.overviews)
    if panel is None:
        return Finding(wording.overall(summary))

    text = f"{wording.effect(summary)} {_outcome_of_tests(summary)}"
    detail = f"A null is a randomised copy of the matrix. {wording.counts(summary)}"
    return Finding(text, panel, detail)


def _effect_panel(overviews: Sequence[Overview]) -> Panel | None:
    """The distances from the null: by spectrum, or by type if only one spectrum was tested."""
    tested = []
    effects = {}
    for overview in overviews:
        own = [row[EFFECT.name] for row in overview.rows if row[EFFECT.name] is not None]
        if own:
            tested.append(overview)
            effects[overview.spectrum] = own
    if not tested:
        return None
    if len(tested) == 1:
        return tested[0].effect_by_type

    nearest_first = sorted(effects, key=lambda spectrum: median(effects[spectrum]))
    groups = {spectrum: np.array(effects[spectrum]) for spectrum in nearest_first}
    return strip_panel(f"{EFFECT.title}, by spectrum", EFFECT, groups, colours={})


def _outcome_of_tests(summary: Sequence[Row]) -> str:
    differing = _with_verdict(summary, DIFFERS)
    if not differing:
        if _with_verdict(summary, SAME):
            return "There is no evidence of a difference in any."
        return "No test is conclusive."

    farthest = max(differing, key=lambda row: row[EFFECT.name] or 0)
    name = wording.subject(farthest)
    if farthest[EFFECT.name]:
        name += f" ({wording.apart(farthest[EFFECT.name])})"
    if len(differing) == 1:
        return f"The one that differs is {name}."
    return f"Of those that differ, the farthest is {name}."


def _with_verdict(summary: Sequence[Row], verdict: str) -> list[Row]:
    """The rows that have this verdict in either of their two tests."""
    return [row for row in summary if verdict in (row["verdict"], row["spectrum_verdict"])]


def about_best_tail(evidence: Evidence) -> Finding | None:
    """The best fitted tail, beside its null."""
    row = _best_tail(evidence.summary)
    if row is None:
        return None
    curves = _latest_curves(evidence, row["matrix"], row["spectrum"])
    if curves is None:
        return None

    alpha = f"alpha {number(row['alpha_median'])}"
    if row["null_alpha_median"]:
        alpha += f", where its null has {number(row['null_alpha_median'])}"
    text = f"{_why_chosen(row, evidence.summary)} is in {wording.subject(row)}: {alpha}."

    detail = wording.sentence(row)
    if row["n_steps"] > 1:
        detail = f"{wording.scope([row])}: {detail}"
    return Finding(text, tail_panel(curves), detail)


def _best_tail(summary: Sequence[Row]) -> Row | None:
    """Of the long tails, the one of least KS distance; without any, the one of most values."""
    fitted = [row for row in summary if wording.has_exponent(row)]
    long = [row for row in fitted if row["tail"] == "long"]
    if long:
        return min(long, key=lambda row: row["ks_median"] or 0)
    return max(fitted, key=lambda row: row["n_tail_median"] or 0, default=None)


def _latest_curves(evidence: Evidence, matrix: str, spectrum: str) -> Curves | None:
    for overview in evidence.overviews:
        landmarks = overview.history.landmarks.get(matrix)
        if overview.spectrum == spectrum and landmarks:
            newest_first = reversed(landmarks.rows())
            return next(read_curves(evidence.run, newest_first), None)
    return None


def _why_chosen(best: Row, summary: Sequence[Row]) -> str:
    if best["tail"] == "short":
        return "No tail is long enough to be evidence of a power law. The one of most values"
    if best["tail"] != "long":
        return "The tail of most values"

    n_long = sum(row["tail"] == "long" for row in summary)
    return f"The best fitted of the {n_long} long tails" if n_long > 1 else "The one long tail"
