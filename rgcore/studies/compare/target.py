"""How soon a run reaches a target validation loss, in steps and in seconds of training."""

import itertools
from collections.abc import Iterable, Sequence

import attrs

from ...base.console import Row
from ...base.errors import DamagedError, InputError
from .gather import Trained
from .intervals import named_interval

CLOCKS = ("steps", "seconds")


@attrs.frozen
class Arrival:
    """When a run reached the target. If it never did, these are when it ended."""

    reached: bool
    steps: float
    seconds: float | None = None  # None if the run has no record of its times
    seen_at: int | None = None  # the first evaluated step at or under the target

    def columns(self) -> Row:
        """For runs.csv."""
        times = {f"target_{x}": getattr(self, x) if self.reached else None for x in CLOCKS}
        return {"target_reached": self.reached, "target_seen_at": self.seen_at} | times


def arrival(member: Trained, target: float) -> Arrival:
    """The loss is taken to move in a straight line between evaluations.

    Whole evaluation intervals would make runs tie, and a t-test takes ties for certainty.
    """
    rows = [row for row in member.metrics if row["val_loss"] is not None]
    if rows and rows[0]["val_loss"] <= target:
        raise InputError(
            f"{member.run.path} starts at a validation loss of {rows[0]['val_loss']:.4g}, so it "
            f"needs no training to reach --target {target:g}. Choose a lower target."
        )
    seconds = _seconds(member)
    for before, row in itertools.pairwise(rows):
        if row["val_loss"] <= target:
            share = (before["val_loss"] - target) / (before["val_loss"] - row["val_loss"])
            start, end = before["step"], row["step"]
            time = seconds[start] + share * (seconds[end] - seconds[start]) if seconds else None
            return Arrival(True, start + share * (end - start), time or None, end)
    last = member.manifest.steps or member.manifest.step
    return Arrival(False, last, max(seconds.values(), default=0) or None)


def _seconds(member: Trained) -> dict[int, float]:
    """By step; empty unless every row of metrics has its time."""
    try:
        seconds = {row["step"]: row["seconds"] for row in member.run.read_table("timing")}
    except DamagedError:
        return {}
    return seconds if all(row["step"] in seconds for row in member.metrics) else {}


def target_row(arrivals: Sequence[Arrival]) -> Row:
    """Of one arm. A mean over only the runs that arrived would flatter it, so it has none then."""
    reached = sum(each.reached for each in arrivals)
    row: Row = {"runs": len(arrivals), "reached": reached}
    for clock in CLOCKS:
        times = _all_known(getattr(each, clock) for each in arrivals)
        row |= named_interval(clock, times if reached == len(arrivals) else [])
        del row[f"{clock}_n"]
    return row


def _all_known(times: Iterable[float | None]) -> list[float]:
    listed = list(times)
    return [] if None in listed else [time for time in listed if time is not None]
