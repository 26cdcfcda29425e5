"""The tests that may name a winner: each family at its best setting against each other.

Choosing a setting on the seeds that then score it flatters a family, and the more so the more
settings it has. So a lead must also hold on held-out seeds, and a larger budget is paid for.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from ...base.console import Row
from .intervals import LEVEL, decide, exponential, paired, pairs
from .target import CLOCKS, Arrival
from .tuning import Family, Setting, tuned_rows

LOSS = "val_loss"
# What a speed-up is, if the other, this family, or both have a run that never reaches the target.
AT_LEAST, AT_MOST, UNKNOWN = "at least", "at most", "unknown"


class Contest:
    """`rows` is winners.csv. If there is one family, each of its settings is an entrant."""

    def __init__(self, families: Sequence[Family], has_target: bool = False) -> None:
        self.families = families
        entrants = [family for family in families if family.candidates]
        if len(entrants) == 1:
            entrants = [Family(each.arm, [each]) for each in entrants[0].settings if each.losses]
        # One run gives no interval, so it cannot lead those that have.
        self.entrants = sorted(
            entrants, key=lambda each: (len(each.best.fresh) < 2, _mean_loss(each.best))
        )
        listed, unlisted = pairs(self.entrants)
        questions = [
            [row for one, other in listed if (row := _match(one, other, metric))]
            for metric in (LOSS, *CLOCKS * has_target)
        ]
        # Three questions must not triple the chance of a false winner among identical arms. So
        # none is answered unless some test survives a correction over them all.
        every = [r["p_chosen"] for rows in questions for r in rows if r["p_chosen"] is not None]
        floor = min(1.0, min(every, default=1.0) * (len(every) + unlisted * len(questions)))
        for rows in questions:
            decide(rows, unlisted, "p_chosen", floor)
        self.rows = [
            row if row["metric"] == LOSS else _as_speedup(row) for rows in questions for row in rows
        ]

    @functools.cached_property
    def tuned(self) -> list[Row]:
        """tuned.csv"""
        return list(tuned_rows(self.families))

    def on(self, metric: str) -> list[Row]:
        """The rows of "val_loss", "steps_speedup" or "seconds_speedup"."""
        return [row for row in self.rows if row["metric"] == metric]


def _mean_loss(setting: Setting) -> float:
    return fmean((setting.fresh or setting.losses).values())


def _match(one: Family, other: Family, metric: str) -> Row | None:
    """None if they share no seed, or a run has no record of its seconds."""
    seeds = [*one.best.losses] if metric == LOSS else [*one.best.arrivals]
    differences, bounds = _differences(
        dict.fromkeys(seeds, one.best), dict.fromkeys(seeds, other.best), metric
    )
    if not differences:
        return None
    test = held_out = paired(differences)
    bound = UNKNOWN if len(bounds) > 1 else next(iter(bounds), None)
    if len(one.candidates) > 1 or len(other.candidates) > 1:
        differences, more = _differences(one.chosen_without, other.chosen_without, metric)
        held_out = paired(differences) if differences else {"mean": None, "p": None}
        bounds |= more
    ahead, behind = (one, other) if test["mean"] < 0 else (other, one)
    # The best of 3k settings is the best of one of three sets of k, so Bonferroni's bound is 3.
    budget = max(1.0, len(ahead.candidates) / len(behind.candidates))
    p = None
    if test["p"] is not None:
        # Whoever has failed to reach the target cannot be the sooner.
        has_failed = (AT_MOST if ahead is one else AT_LEAST) in bounds
        p = 1.0 if has_failed else _confirmed(min(1.0, budget * test["p"]), test["mean"], held_out)
    return (
        {"family": one.name, "versus": other.name, "metric": metric}
        | {"arm": one.best.arm, "versus_arm": other.best.arm, "bound": bound}
        | test
        | {"held_out_mean": held_out["mean"], "held_out_p": held_out["p"]}
        | {"budget_ratio": budget, "p_chosen": p}
    )


def _confirmed(p: float, mean: float, held_out: Row) -> float:
    """A lead stands if the held-out seeds show it too. They need no correction of their own."""
    if held_out["p"] is None or held_out["mean"] * mean <= 0:
        return 1.0
    return p if held_out["p"] < LEVEL else max(p, held_out["p"])


def _differences(
    ours: Mapping[Any, Setting], theirs: Mapping[Any, Setting], metric: str
) -> tuple[list[float], set[str]]:
    """Seed by seed, in loss or in the log of the time; and which bounds that puts on a speed-up.

    A run that never reaches the target enters with the time at which it ended.
    """
    differences, bounds = [], set()
    for seed, one in ours.items():
        other = theirs.get(seed)
        if other is None or seed in one.chosen_on or seed in other.chosen_on:
            continue
        if metric == LOSS:
            if seed in one.losses and seed in other.losses:
                differences.append(one.losses[seed] - other.losses[seed])
        elif seed in one.arrivals and seed in other.arrivals:
            both: tuple[Arrival, Arrival] = one.arrivals[seed], other.arrivals[seed]
            first, second = (getattr(each, metric) for each in both)
            if first is None or second is None:
                return [], set()
            differences.append(math.log(first / second))
            sides = zip((AT_MOST, AT_LEAST), both, strict=True)
            bounds |= {bound for bound, each in sides if not each.reached}
    return differences, bounds


def _as_speedup(row: Row) -> Row:
    """From the log of the family's time over the other's, to the other's over the family's."""
    low, high = (None if row[end] is None else -row[end] for end in ("high", "low"))
    ends = {"mean": -row["mean"], "low": low, "high": high}
    ends |= {AT_LEAST: {"high": None}, AT_MOST: {"low": None}}.get(row["bound"], {})
    held_out = None if row["held_out_mean"] is None else math.exp(-row["held_out_mean"])
    reading = {"lower": "sooner", "higher": "later"}.get(row["reading"], row["reading"])
    renamed = {"metric": f"{row['metric']}_speedup", "held_out_mean": held_out, "reading": reading}
    blank = ("mean", "low", "high", "p", "held_out_mean", "held_out_p") * (row["bound"] == UNKNOWN)
    return exponential(row | ends) | renamed | dict.fromkeys(blank)
