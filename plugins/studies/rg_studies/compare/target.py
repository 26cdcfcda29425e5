"""How soon a run reaches a target validation loss, in steps and in seconds of training.

All that is known of an arrival is that it came after one evaluation, and no later than the next.
A straight line between the two gives an estimate, but a loss seldom falls in a straight line, so
intervals and tests use the two limits.
"""

import itertools
import math
from collections.abc import Sequence

import attrs

from rgcore.base.console import Row
from rgcore.base.errors import DamagedError, InputError

from .gather import Trained
from .intervals import Bracket, bracketed_test, interval_keys

CLOCKS = ("steps", "seconds")


@attrs.frozen
class Arrival:
    """When a run reached the target. If it never did, these are when it ended."""

    reached: bool
    steps: Bracket
    seconds: Bracket | None = None  # None if the run has no record of its times

    def time(self, clock: str) -> Bracket | None:
        return self.steps if clock == "steps" else self.seconds

    def columns(self) -> Row:
        """For runs.csv."""
        row: Row = {"target_reached": self.reached}
        row["target_earliest"] = int(self.steps.low) if self.reached else None
        row["target_seen_at"] = int(self.steps.high) if self.reached else None
        for clock in CLOCKS:
            time = self.time(clock)
            row[f"target_{clock}"] = time.estimate if time and self.reached else None
        return row


def between(start: float, end: float, steps: int, share: float) -> Bracket:
    """An arrival in the `steps` steps from `start` to `end`, at about that share of the way."""
    earliest = min(end, start + (end - start) / steps)  # the end of the first of those steps
    estimate = max(earliest, start + share * (end - start))
    return Bracket(estimate, earliest, end, rounding_variance=(end - start) ** 2 / 12)


def exactly(time: float) -> Bracket:
    return Bracket(time, time, time)


def arrival(member: Trained, rows: Sequence[Row], target: float) -> Arrival:
    """From the rows of its metrics on which the run is scored."""
    if rows and rows[0]["val_loss"] <= target:
        raise InputError(
            f"{member.run.path} starts at a validation loss of {rows[0]['val_loss']:.4g}, so it "
            f"needs no training to reach --target {target:g}. Choose a lower target."
        )
    seconds = _seconds(member)
    for before, after in itertools.pairwise(rows):
        if after["val_loss"] <= target:
            return _crossing(before, after, target, seconds)

    last_step = member.manifest.steps or member.manifest.step
    last_second = max(seconds.values(), default=0)
    return Arrival(False, exactly(last_step), exactly(last_second) if last_second else None)


def _crossing(before: Row, after: Row, target: float, seconds: dict[int, float]) -> Arrival:
    share = (before["val_loss"] - target) / (before["val_loss"] - after["val_loss"])
    start = before["step"]
    end = after["step"]
    in_steps = between(start, end, end - start, share)
    if not seconds.get(end):
        return Arrival(True, in_steps)
    return Arrival(True, in_steps, between(seconds[start], seconds[end], end - start, share))


def _seconds(member: Trained) -> dict[int, float]:
    """By step; empty unless every row of metrics has its time."""
    try:
        seconds = {row["step"]: row["seconds"] for row in member.run.read_table("timing")}
    except DamagedError:
        return {}
    return seconds if all(row["step"] in seconds for row in member.metrics) else {}


def log_ratio(one: Bracket, other: Bracket) -> Bracket:
    """The log of one time over another."""
    return Bracket(
        estimate=math.log(one.estimate / other.estimate),
        low=math.log(one.low / other.high),
        high=math.log(one.high / other.low),
        # A small error in a time moves its log by that error over the time.
        rounding_variance=sum(time.rounding_variance / time.high**2 for time in (one, other)),
    )


def target_row(arrivals: Sequence[Arrival]) -> Row:
    """Of one arm. A mean over only the runs that arrived would flatter it, so it has none then."""
    reached = sum(each.reached for each in arrivals)
    row: Row = {"runs": len(arrivals), "reached": reached}
    for clock in CLOCKS:
        times = [each.time(clock) for each in arrivals if each.reached]
        known = [time for time in times if time is not None]
        found = bracketed_test(known if len(known) == len(arrivals) else [])
        if found["low"] is not None:
            found["low"] = max(found["low"], 0.0)
        ends = found["mean"], found["low"], found["high"]
        row |= dict(zip(interval_keys(clock), ends, strict=True))
    return row
