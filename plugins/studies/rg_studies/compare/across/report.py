"""Adds the results across a key to a comparison's findings, tables and page."""

from collections.abc import Iterator

import attrs

from rg_reports.api import NOTHING, Claim, Section
from rgcore.base.console import Row

from ...stats.intervals import t_interval
from ...stats.transfer import Drift, RateCurve, Transfer
from ..by_seed.report import report_arms
from ..output import Output, shortened
from ..phrases import interval_text, some
from . import sentences
from .panels import coordinate_panels, loss_panel, rate_panel
from .study import Across

_URGENT = ("alert", "diverged")  # the kinds of finding that stay in front


def report_across(across: Across) -> Output:
    """All that `rg compare --across` writes and prints."""
    output = report_arms(across.comparison)
    claims = []
    remarks = []
    for transfer in across.transfers:
        text = sentences.headline(transfer, across.name)
        detail = " ".join(sentences.details(transfer, across.name))
        if transfer.drift in (Drift.STILL, Drift.MOVES):
            panel = loss_panel(across, transfer)
            claims.append(Claim("transfer", transfer.family, text, panel, detail))
        else:
            remarks.append(f"{text} {detail}".strip())

    checks = {family: check for family, check in across.checks.items() if check.applies}
    for family, check in checks.items():
        if check.verdict == "not checked":
            remarks.append(f"{family}: {check.sentence}")
        else:
            panel = next(iter(coordinate_panels(across, [family])), None)
            claims.append(Claim("coordinates", family, f"{family}: {check.sentence}", panel))

    tables = {**output.tables, "transfer": list(_rows(across))}
    if checks:
        tables["coordinates"] = [
            {"family": family, **row} for family, check in checks.items() for row in check.rows()
        ]

    urgent = [claim for claim in output.findings if claim.kind in _URGENT]
    others = [claim for claim in output.findings if claim.kind not in (*_URGENT, NOTHING)]
    findings = [*urgent, *claims, *others]
    if findings:
        undecided = [claim for claim in output.findings if claim.kind == NOTHING]
        remarks += [f"{claim.text} {claim.detail}".strip() for claim in undecided]
    else:
        findings = list(output.findings)
    caveats = list(output.caveats)
    if across.confounded:
        caveats.append(
            f"The arms change {some(across.confounded)} together with {across.key}, so what is "
            f"said of {across.name} is the effect of changing them together."
        )
    if across.left_out:
        caveats.append(
            f"transfer.csv leaves out the arms that have no {across.key} or no learning rate: "
            f"{some(across.left_out)}."
        )

    title = f"The best rate at each value of {across.key}"
    table = _screen_table(across)
    return attrs.evolve(
        output,
        title=f"Comparison across {across.key}",
        findings=findings,
        remarks=[*remarks, *output.remarks],
        caveats=caveats,
        tables=tables,
        sections=[_section(across, title, table), _coordinate_section(across), *output.sections],
        printed={title: table, **output.printed},
        short_table=title,
    )


def _section(across: Across, title: str, table: list[Row]) -> Section:
    panels = [loss_panel(across, transfer) for transfer in across.transfers]
    text = (
        "A dot marks the rate of least mean loss, and bands are 95% intervals over the seeds. The "
        "fitted rate is the lowest point of a parabola through each seed's best rate and its two "
        "neighbours. Its factor is against the smallest value."
    )
    drawn = [panel for panel in (*panels, rate_panel(across)) if panel]
    return shortened(Section(title, text, table, panels=drawn))


def _coordinate_section(across: Across) -> Section:
    text = "Sizes in the first steps of training. A flat line is a layer that is scaled rightly."
    return shortened(Section("Coordinate check", text, panels=coordinate_panels(across)))


def _rows(across: Across) -> Iterator[Row]:
    for transfer in across.transfers:
        yield from _family_rows(transfer, across.key)


def _family_rows(transfer: Transfer, key: str) -> Iterator[Row]:
    shifts = {shift.end: shift for shift in transfer.shifts}
    for curve in transfer.curves:
        best = None if curve.best_rate is None else curve.settings[curve.best_rate]
        loss = t_interval(list(best.losses.values()) if best else [])
        shift = shifts.get(curve)
        factor = shift.factor if shift else t_interval([])
        yield {
            "family": transfer.family,
            "value": curve.value,
            "lr": curve.best_rate,
            "at_edge": curve.at_edge,
            "key": key,
            "arm": best.arm if best else None,
            **loss.named_columns("loss"),
            **curve.optimum.named_columns("fitted_lr"),
            **factor.named_columns("factor"),
            "carried_cost": sentences.carried_cost(shift) if shift else None,
            "reading": transfer.drift.value,
            "gap": sentences.gap_in(curve, transfer),
        }


def _screen_table(across: Across) -> list[Row]:
    rows: list[Row] = []
    for transfer in across.transfers:
        factors = {shift.end: shift.factor for shift in transfer.shifts}
        for curve in transfer.curves:
            row = {
                "family": transfer.family,
                across.key: curve.value,
                "best rate": curve.best_rate,
                "fitted": interval_text(curve.optimum),
                "factor": interval_text(factors.get(curve)),
                "note": _note(curve, transfer),
            }
            rows.append(row)
    return rows


def _note(curve: RateCurve, transfer: Transfer) -> str | None:
    """Why a row's best rate may not be the true one."""
    gap = sentences.gap_in(curve, transfer)
    if gap:
        return gap
    if len(curve.settings) == 1:
        return "the only rate tried"
    return "at the grid's edge" if curve.at_edge else None
