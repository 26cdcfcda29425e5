"""Findings about single spectra: which differ from their nulls, and the best fitted long tail."""

from collections.abc import Sequence

import numpy as np

from rgcore.base.console import Row
from rgcore.seams.runs import DIFFERS

from ..figures import Panel
from ..fits import EFFECT
from ..layer_panels import strip_panel
from ..spectrum_panels import read_curves, tail_panel
from ..wording import listed, number, subject
from .claim import LEVEL, Claim
from .evidence import Evidence

_TESTS = {"verdict": "p", "spectrum_verdict": "spectrum_p"}  # the columns of each test


def _passes(row: Row, verdict: str, summary: Sequence[Row]) -> bool:
    """A verdict allows some false discoveries in each spectrum. A finding allows none in all."""
    p = row[_TESTS[verdict]]
    return row[verdict] == DIFFERS and p is not None and p < LEVEL / len(_TESTS) / len(summary)


def about_nulls(summary: Sequence[Row]) -> Claim | None:
    """That these spectra are not those of noise."""
    tested = [row for row in summary if row[EFFECT.name] is not None]
    certain = [row for row in tested if any(_passes(row, test, summary) for test in _TESTS)]
    if not certain:
        return None
    farthest = max(certain, key=lambda row: row[EFFECT.name])
    distance = number(farthest[EFFECT.name], digits=2)

    if len(certain) == 1:
        text = f"The {subject(farthest)} differs from its null, at a distance of {distance}."
    else:
        spectra = listed(list(dict.fromkeys(row["spectrum"] for row in certain)))
        count = len({row["matrix"] for row in certain})
        matrices = f"{count:,} matrices" if count > 1 else farthest["matrix"]
        text = (
            f"There is more than noise in the {spectra} of {matrices}. The farthest from its null "
            f"is the {subject(farthest)}, at a distance of {distance}."
        )
    text += " The distance is the mean absolute log ratio between the two spectra."
    if farthest["verdict"] != DIFFERS:  # the table beside this sentence would seem to deny it
        text += (
            " The evidence is this spectrum's shape or scale. Its verdict tests only the tail's"
            " exponent."
        )
    return Claim("nulls", farthest["matrix"], text, _distance_panel(tested))


def _distance_panel(rows: Sequence[Row]) -> Panel:
    groups = {}
    for spectrum in dict.fromkeys(row["spectrum"] for row in rows):
        distances = [row[EFFECT.name] for row in rows if row["spectrum"] == spectrum]
        groups[spectrum] = np.array(distances)
    return strip_panel(f"{EFFECT.title}, by spectrum", EFFECT, groups, colours={})


def about_long_tail(evidence: Evidence) -> Claim | None:
    """The best fitted of the tails that are long, freely fitted, and unlike their null's."""
    summary = evidence.summary
    long = [
        row
        for row in summary
        if row["tail"] == "long" and row["status"] == "ok" and _passes(row, "verdict", summary)
    ]
    if not long:
        return None
    best = min(long, key=lambda row: row["ks_median"] or 0)

    text = (
        f"The {subject(best)} has a long tail with a power-law exponent (alpha) of "
        f"{number(best['alpha_median'])}. A randomised copy has a different exponent. The tail has "
        f"{best['n_tail_median']:,.0f} values and spans {best['decades_median']:.1f} decades."
    )
    if len(long) > 1:
        text += f" Of {len(long):,} such tails, this one fits a power law best."

    key = (best["matrix"], best["spectrum"])
    fits = [row for row in evidence.last_fits if (row.matrix, row.spectrum) == key]
    curves = next(read_curves(evidence.run, fits), None)
    return Claim("power-law", best["matrix"], text, tail_panel(curves) if curves else None)
