"""Findings about the course of training: what is wrong, and where the loss went."""

import math
from collections.abc import Sequence

import numpy as np

from rgcore.base.console import Row
from rgcore.seams.runs import NON_FINITE_VECTOR

from ..figures import Panel
from ..training_panels import LOSS, is_finite, training_panels
from ..wording import listed
from .claim import Claim
from .estimates import robust_deviation
from .evidence import Evidence

MAX_ALERTS = 3
MIN_LOSS_CHANGE = 0.02  # as a share of the loss
MIN_DEVIATIONS = 5  # of the loss's jitter from row to row
MIN_ROWS_FOR_JITTER = 6
# In order of preference.
_LOSSES = {"val_loss": "validation loss", "train_loss": "training loss", "loss": "loss"}


def about_alerts(alerts: Sequence[Row], owner: str = "") -> list[Claim]:
    """The earliest of the watch's alerts, since a later one is often only a consequence.

    In a comparison, `owner` names the run that they are of.
    """
    claims: list[Claim] = []
    for alert in alerts[:MAX_ALERTS]:
        text = f"{owner}: {alert['message']}" if owner else alert["message"]
        if len(claims) == MAX_ALERTS - 1 and len(alerts) > MAX_ALERTS:
            text += f" The run's alerts.csv has {len(alerts) - MAX_ALERTS:,} more."
        claims.append(Claim("alert", alert.get("where") or "", text))
    return claims


def about_non_finite(evidence: Evidence) -> Claim | None:
    """That weights or losses are NaN or infinite now."""
    broken = [row["matrix"] for row in evidence.last_rows if _is_broken(row)]
    where = ", ".join(broken[:MAX_ALERTS])
    found = evidence.non_finite
    if broken and (found is None or evidence.run.n_analysed_steps == 1):
        return Claim("non-finite", where, f"There is NaN or infinity in {listed(broken)}.")
    if found and found.lasts:
        text = f"From step {found.step:,} on, the weights or a loss are NaN or infinite."
        if broken:
            text += f" The last step has such values in {listed(broken)}."
        return Claim("non-finite", where, text, _loss_panel(evidence))

    record = evidence.run.record
    if record.status == "diverged":  # rg run stops before it samples or logs such a step
        text = f"Training diverged after step {record.step:,}."
        return Claim("non-finite", "", text, _loss_panel(evidence))
    return None


def about_vectors(evidence: Evidence) -> Claim | None:
    """That a bias or another vector is NaN or infinite, which no matrix's figures would show."""
    skipped = evidence.run.rows("skipped")
    broken = [row["tensor"] for row in skipped if row["reason"] == NON_FINITE_VECTOR]
    if not broken:
        return None
    text = f"There is NaN or infinity in {listed(broken)}."
    return Claim("non-finite", ", ".join(broken[:MAX_ALERTS]), text)


def _is_broken(row: Row) -> bool:
    return row.get("status") == "non-finite" or not math.isfinite(row.get("norm") or 0)


def about_loss(evidence: Evidence) -> Claim | None:
    """That the loss has fallen or risen: the validation loss, if there is one."""
    for column in _LOSSES:
        rows = [row for row in evidence.metrics if is_finite(row.get(column))]
        if len(rows) > 1:
            text = _loss_in_words(rows, column)
            return Claim("loss", column, text, _loss_panel(evidence)) if text else None
    return None


def _loss_panel(evidence: Evidence) -> Panel | None:
    panels = training_panels(evidence.run, evidence.metrics)
    return next((panel for panel in panels if panel.title == LOSS), None)


def _loss_in_words(rows: Sequence[Row], column: str) -> str:
    """Empty if the loss has only jittered."""
    losses = np.array([row[column] for row in rows])
    least_change = MIN_LOSS_CHANGE * abs(losses[-1])
    if len(losses) >= MIN_ROWS_FOR_JITTER:
        # Second differences, so that a steady fall is not taken for jitter. Halved, they scatter
        # about as much as the difference of two rows.
        jitter = robust_deviation(np.diff(losses, n=2)) / 2
        least_change = max(least_change, MIN_DEVIATIONS * jitter)
    if abs(losses[-1] - losses[0]) <= least_change:
        return ""

    first = rows[0]
    last = rows[-1]
    verb = "fell" if last[column] < first[column] else "rose"
    text = (
        f"The {_LOSSES[column]} {verb} from {first[column]:.4g} at step {first['step']:,} to "
        f"{last[column]:.4g} at step {last['step']:,}"
    )
    accuracy = last.get(column.replace("loss", "accuracy"))
    if isinstance(accuracy, int | float) and 0 < accuracy <= 1:
        text += f", where the accuracy is {accuracy:.2%}"
    text += "."

    best = rows[int(losses.argmin())]
    if best is not first and last[column] - best[column] > least_change:
        text += f" It was lowest at step {best['step']:,}, at {best[column]:.4g}."
    return text
