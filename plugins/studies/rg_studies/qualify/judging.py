"""Whether an arm passes a stage, and how it scores.

Judging sees a run only as a `Trace`, which has no room for a test metric or a spectrum.
"""

from collections.abc import Sequence
from statistics import fmean, stdev
from typing import NamedTuple

import attrs

from rgcore.base.console import Row

from ..compare.members import Trained

ROWS_BEFORE_A_JUMP = 3  # an update ratio is set against the largest of this many before it


@attrs.frozen
class Trace:
    """All of a run that qualification may look at."""

    seed: int
    diverged: bool
    val_losses: list[float]
    update_ratios: list[tuple[int, float]]  # a step, and the largest ratio since the one before

    @classmethod
    def of(cls, run: Trained, evaluations: Sequence[Row]) -> "Trace":
        """The run as it would have been logged with only these evaluations."""
        steps = {row["step"] for row in evaluations}
        ratios = []
        largest = 0.0
        for row in run.metrics:
            largest = max(largest, row.get("update_ratio") or 0.0)
            if row["step"] in steps and largest:
                ratios.append((row["step"], largest))
                largest = 0.0
        losses = [row["val_loss"] for row in evaluations]
        return cls(run.seed, run.status == "diverged", losses, ratios)

    @property
    def best_loss(self) -> float:
        return min(self.val_losses)

    @property
    def drift(self) -> float:
        return self.val_losses[-1] - self.best_loss

    def fault(self, max_drift: float, max_jump: float) -> str | None:
        """Why the run fails, if it does."""
        if self.diverged:
            return "went non-finite"
        if self.drift > max_drift:
            return f"ended {self.drift:.3g} above its lowest validation loss"

        earlier: list[float] = []
        for step, ratio in self.update_ratios:
            usual = max(earlier[-ROWS_BEFORE_A_JUMP:], default=None)
            if usual is not None and ratio > max_jump * usual:
                return f"its update-to-weight ratio jumped {ratio / usual:.3g}-fold by step {step}"
            earlier.append(ratio)
        return None


class Scores(NamedTuple):
    """What arms are ranked by. Each score breaks the ties of the one before."""

    mean_best: float
    worst_seed: float
    deviation: float
    drift: float

    def first_difference(self, other: "Scores") -> str:
        """In words, the score that decides between two arms."""
        names = ("mean best validation loss", "worst seed", "standard deviation", "drift")
        for name, ours, theirs in zip(names, self, other, strict=True):
            if ours != theirs:
                return name
        return "order alone"


@attrs.frozen
class Judgement:
    """An arm passes if none of its runs has a fault."""

    passed: bool
    reason: str
    scores: Scores | None  # None if a run has diverged


def judge(traces: Sequence[Trace], max_drift: float, max_jump: float) -> Judgement:
    """Judges one arm by its runs."""
    faults = []
    for trace in traces:
        fault = trace.fault(max_drift, max_jump)
        if fault:
            faults.append(f"seed {trace.seed}: {fault}")

    has_diverged = any(trace.diverged for trace in traces)
    scores = None if has_diverged else _scores(traces)
    return Judgement(not faults, "; ".join(faults), scores)


def _scores(traces: Sequence[Trace]) -> Scores:
    bests = [trace.best_loss for trace in traces]
    return Scores(
        mean_best=fmean(bests),
        worst_seed=max(bests),
        deviation=stdev(bests) if len(bests) > 1 else 0.0,
        drift=fmean(trace.drift for trace in traces),
    )
