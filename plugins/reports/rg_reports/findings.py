"""The findings that a run's report opens with."""

import math
from collections.abc import Sequence
from statistics import median

import numpy as np

from rgcore.base.console import Row
from rgcore.plugin.analysis import DIFFERS, SAME

from . import wording
from .figures import Panel
from .history import EFFECT
from .layer_panels import strips
from .overview import Overview
from .page import Finding
from .spectrum_panels import Curves, tail_panel
from .wording import number

_LOSSES = {"val_loss": "validation loss", "train_loss": "training loss", "loss": "the loss"}


def about_loss(metrics: Sequence[Row], panels: Sequence[Panel]) -> Finding | None:
    """Where the loss ended: the validation loss, if there is one."""
    for key, name in _LOSSES.items():
        rows = [row for row in metrics if is_finite(row.get(key))]
        if not rows:
            continue
        first = rows[0]
        last = rows[-1]
        best = min(rows, key=lambda row: row[key])
        text = f"At step {last['step']:,}, {name} is {last[key]:.4g}"
        accuracy = last.get(key.replace("loss", "accuracy"))
        if isinstance(accuracy, int | float) and 0 < accuracy <= 1:
            text += f" and accuracy {accuracy:.2%}"
        details = []
        if first is not last:
            details.append(f"It was {first[key]:.4g} at step {first['step']:,}.")
        if best is not first and best[key] < last[key]:
            details.append(f"Its lowest was {best[key]:.4g}, at step {best['step']:,}.")
        return Finding(f"{text}.", _loss_panel(panels), " ".join(details))
    return None


def about_non_finite(step: int, panels: Sequence[Panel]) -> Finding:
    """In place of all other findings, which would read as if the model were sound."""
    return Finding(
        f"From step {step:,} on, the weights or a loss are NaN or infinite.",
        _loss_panel(panels),
        "The plots and tables below show what was still finite.",
    )


def is_finite(value: object) -> bool:
    """Whether a cell holds a number that can be plotted."""
    return isinstance(value, int | float) and math.isfinite(value)


def _loss_panel(panels: Sequence[Panel]) -> Panel | None:
    return next((panel for panel in panels if panel.title == "loss"), None)


def about_layers(overviews: Sequence[Overview]) -> list[Finding | None]:
    """By type, by depth and by step: of the weights, or else of the spectrum fitted most often."""
    if not overviews:
        return []

    def claim(overview: Overview) -> tuple[bool, int]:
        fitted = int(np.isfinite(overview.history.values["alpha"]).sum())
        return overview.name == "weight-esd" and fitted > 0, fitted

    lead = max(overviews, key=claim)
    return [lead.heaviest(), lead.depth(), lead.over_steps()]


def about_nulls(final: Sequence[Row], overviews: Sequence[Overview]) -> Finding:
    """How far the spectra lie from their nulls, and then the verdicts."""
    tested = {
        overview: effects
        for overview in overviews
        if (effects := [x for row in overview.rows if (x := row[EFFECT.name]) is not None])
    }
    if not tested:
        return Finding(wording.overall(final))
    if len(tested) == 1:
        panel = next(iter(tested)).effect_by_type
    else:
        ordered = sorted(tested, key=lambda overview: median(tested[overview]))
        groups = {overview.name: np.array(tested[overview]) for overview in ordered}
        panel = strips(f"{EFFECT.title}, by spectrum", EFFECT, groups, {})
    text = wording.effect(final)
    differing = [row for row in final if DIFFERS in (row["verdict"], row["spectrum_verdict"])]
    if differing:
        row = max(differing, key=lambda row: row[EFFECT.name] or 0)
        which = (
            "Of those that differ, the farthest" if len(differing) > 1 else "The one that differs"
        )
        size = f" ({wording.apart(row[EFFECT.name])})" if row[EFFECT.name] else ""
        text += f" {which} is {wording.subject(row)}{size}."
    elif any(SAME in (row["verdict"], row["spectrum_verdict"]) for row in final):
        text += " There is no evidence of a difference in any."
    else:
        text += " No test is conclusive."
    detail = f"A null is a randomised copy of the matrix. {wording.counts(final)}"
    return Finding(text, panel, detail)


def best_tail(final: Sequence[Row]) -> Row | None:
    """Of the long tails, the one of least KS distance; without any, the one of most values."""
    fitted = [row for row in final if wording.has_exponent(row)]
    if long := [row for row in fitted if row["tail"] == "long"]:
        return min(long, key=lambda row: row["ks_median"] or 0)
    return max(fitted, key=lambda row: row["n_tail_median"] or 0, default=None)


def about_tail(final: Sequence[Row], row: Row, curves: Curves) -> Finding:
    """The `best_tail`, beside its null."""
    null = row["null_alpha_median"]
    alpha = f"alpha {number(row['alpha_median'])}" + (
        f", where its null has {number(null)}" if null else ""
    )
    if row["tail"] == "long":
        long = sum(each["tail"] == "long" for each in final)
        start = f"The best fitted of the {long} long tails" if long > 1 else "The one long tail"
    elif row["tail"] == "short":
        start = "No tail is long enough to be evidence of a power law. The one of most values"
    else:
        start = "The tail of most values"
    text = f"{start} is in {wording.subject(row)}: {alpha}."
    medians = f"{wording.scope([row])}: " if row["n_steps"] > 1 else ""
    return Finding(text, tail_panel(curves), medians + wording.sentence(row))
