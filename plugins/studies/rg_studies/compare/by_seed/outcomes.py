"""What is measured of one run: its scores at two checkpoints, and its time to a target."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from rgcore import DamagedError, InputError
from rgcore.base.console import Row

from ...stats.arrivals import Arrival, between
from ...stats.t_tests import Censored
from ..members import Trained

# These columns of metrics.csv say how the last few steps went, and are no outcome of the run.
_NO_OUTCOMES = ("step", "epoch", "batch_loss", "grad_norm", "update_ratio")
_SCORE_PREFIXES = ("train_", "val_", "test_")
_WHOLE_RUN_PREFIXES = ("clip_fraction", "max_")


class Quantity(NamedTuple):
    """A response variable of the comparison."""

    checkpoint: str  # "best", "final", or "run" for a figure of the whole run
    metric: str


BEST_LOSS = Quantity("best", "val_loss")  # the one quantity by which arms are ranked
Outcomes = dict[Quantity, float]


def outcomes_of(run: Trained, evaluations: Sequence[Row]) -> Outcomes:
    """Validation loss alone selects the best checkpoint, from among the given evaluations."""
    best = min(evaluations, key=lambda row: row["val_loss"])
    final = run.metrics[-1]

    values = {}
    for checkpoint, row in (("best", best), ("final", final)):
        for metric, value in row.items():
            # A perplexity's interval comes from that of its loss.
            if metric.startswith(_SCORE_PREFIXES) and not metric.endswith("_perplexity"):
                values[Quantity(checkpoint, metric)] = value

    values[Quantity("run", "best_step")] = best["step"]
    values[Quantity("run", "drift")] = final["val_loss"] - best["val_loss"]
    for metric, value in final.items():
        if metric.startswith(_WHOLE_RUN_PREFIXES):
            values[Quantity("run", metric)] = value

    for metric in plugin_metrics(final):
        values[Quantity("final", metric)] = final[metric]
    for event in run.run.rows("events"):  # the first of each kind counts
        values.setdefault(Quantity("run", f"{event['event']}_step"), event["step"])

    return {quantity: value for quantity, value in values.items() if value is not None}


def shared_outcomes(runs: Sequence[Outcomes]) -> dict[Quantity, list[float]]:
    """Each quantity that all of these runs have, with its value in each."""
    shared = [quantity for quantity in runs[0] if all(quantity in run for run in runs)]
    return {quantity: [run[quantity] for run in runs] for quantity in shared}


def plugin_metrics(row: Row) -> list[str]:
    """The columns that interventions gave a row of metrics, but for those of the whole run."""
    others = (*_SCORE_PREFIXES, *_WHOLE_RUN_PREFIXES, "lr_")
    return [key for key in row if key not in _NO_OUTCOMES and not key.startswith(others)]


def perplexity_of(metric: str, run: Trained) -> str | None:
    """The name of the perplexity that goes with a loss, if the run reports one."""
    name = metric.replace("_loss", "_perplexity")
    if name != metric and name in run.metrics[-1]:
        return name
    return None


def arrival_of(run: Trained, evaluations: Sequence[Row], target: float) -> Arrival:
    """When the run's validation loss first fell to the target, as these evaluations show it."""
    if evaluations and evaluations[0]["val_loss"] <= target:
        raise InputError(
            f"{run.path} starts at a validation loss of {evaluations[0]['val_loss']:.4g}, so it "
            f"needs no training to reach --target {target:g}. Choose a lower target."
        )

    seconds = _seconds_by_step(run)
    for before, after in itertools.pairwise(evaluations):
        if after["val_loss"] <= target:
            return _crossing(before, after, target, seconds)

    last_step = Censored.exactly(run.manifest.steps or run.manifest.step)
    last_second = max(seconds.values(), default=0)
    if not last_second:
        return Arrival(False, last_step)
    return Arrival(False, last_step, Censored.exactly(last_second))


def _crossing(before: Row, after: Row, target: float, seconds: dict[int, float]) -> Arrival:
    share = (before["val_loss"] - target) / (before["val_loss"] - after["val_loss"])
    start = before["step"]
    end = after["step"]
    in_steps = between(start, end, end - start, share)
    if not seconds.get(end):
        return Arrival(True, in_steps)
    return Arrival(True, in_steps, between(seconds[start], seconds[end], end - start, share))


def _seconds_by_step(run: Trained) -> dict[int, float]:
    """The training time so far. It is empty unless every row of metrics has its time."""
    try:
        seconds = {row["step"]: row["seconds"] for row in run.run.rows("timing")}
    except DamagedError:
        return {}
    return seconds if all(row["step"] in seconds for row in run.metrics) else {}
