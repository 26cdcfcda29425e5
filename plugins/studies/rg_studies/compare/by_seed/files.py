"""A comparison of arms as the rows of its CSV files."""

from collections.abc import Iterator

from rgcore.base.console import Row

from ...stats.arrivals import CLOCKS, Arrival, mean_time
from ..members import Member, Trained
from .comparison import Comparison


def file_tables(comparison: Comparison) -> dict[str, list[Row]]:
    """The rows of each table, by the name of its file."""
    contrasts = comparison.contrasts + comparison.spectral_contrasts
    tables = {
        "runs": list(_runs(comparison)),
        "differences": list(_differences(comparison)),
        "arms": list(_arms(comparison)),
        "contrasts": [contrast.row() for contrast in contrasts],
        "tuned": [tuning.row() for tuning in comparison.contest.tuned],
        "winners": [result.row() for result in comparison.contest.results],
        "spectra": [each.row() for each in comparison.summaries if each.subject.matrix],
        "blocks": [each.row() for each in comparison.summaries if not each.subject.matrix],
        "curves": list(_curves(comparison)),
    }
    if comparison.target is not None:
        tables["target"] = list(_target(comparison))
    return tables


def _runs(comparison: Comparison) -> Iterator[Row]:
    for arm, members in comparison.members.items():
        for member in members:
            yield _run(comparison, arm, member)


def _run(comparison: Comparison, arm: str, member: Member) -> Row:
    row: Row = {
        "arm": arm,
        "seed": member.seed,
        "status": member.status,
        "used": member.status == "complete",
        "note": member.note,
        "folder": str(member.path),
    }
    if not isinstance(member, Trained):
        return row

    if member.status == "complete":
        for quantity, value in comparison.outcomes[arm][member.seed].items():
            row[f"{quantity.checkpoint}_{quantity.metric}"] = value
    if member.has_ended and comparison.target is not None:
        row |= _arrival_columns(comparison.arrivals[arm][member.seed])
    return row


def _arrival_columns(arrival: Arrival) -> Row:
    columns: Row = {
        "target_reached": arrival.reached,
        "target_earliest": None,
        "target_seen_at": None,
        "target_steps": None,
        "target_seconds": None,
    }
    if arrival.reached:
        columns["target_earliest"] = int(arrival.steps.low)
        columns["target_seen_at"] = int(arrival.steps.high)
        columns["target_steps"] = arrival.steps.estimate
        if arrival.seconds:
            columns["target_seconds"] = arrival.seconds.estimate
    return columns


def _differences(comparison: Comparison) -> Iterator[Row]:
    for key, by_arm in comparison.differences.items():
        for arm, value in by_arm.items():
            yield {"key": key, "arm": arm, "value": value}


def _arms(comparison: Comparison) -> Iterator[Row]:
    for estimate in comparison.estimates:
        yield {"arm": estimate.arm, **estimate.quantity._asdict(), **estimate.interval.columns()}


def _curves(comparison: Comparison) -> Iterator[Row]:
    for curve in comparison.curves:
        label = {"arm": curve.arm, **curve.key._asdict()}
        for step, interval in curve.by_step.items():
            yield {**label, "step": step, **interval.columns()}


def _target(comparison: Comparison) -> Iterator[Row]:
    for arm, by_seed in comparison.arrivals.items():
        arrivals = by_seed.values()
        row: Row = {
            "arm": arm,
            "target": comparison.target,
            "runs": len(arrivals),
            "reached": sum(arrival.reached for arrival in arrivals),
        }
        for clock in CLOCKS:
            time = mean_time(arrivals, clock)
            row[clock] = time.mean_or_none
            row[f"{clock}_low"] = time.low
            row[f"{clock}_high"] = time.high
        yield row
