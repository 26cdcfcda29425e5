"""The tests that may name a winner: each family at its best setting against each other.

Choosing a setting on the seeds that then score it flatters a family, and the more so the more
settings it has. So a lead must also hold on held-out seeds, and a larger budget is paid for.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import attrs

from rgcore.base.console import Row

from .intervals import (
    LEVEL,
    Bracket,
    bracketed_test,
    decide,
    exponential,
    paired_tests,
    pairs,
    withhold_verdict,
)
from .target import CLOCKS, exactly, log_ratio
from .tuning import LOSS, Family, Setting, tuned_rows

# What a speed-up is, if the other, this family, or both have a run that never reaches the target.
AT_LEAST, AT_MOST, UNKNOWN = "at least", "at most", "unknown"


class Contest:
    """`rows` is winners.csv. If there is one family, each of its settings is an entrant."""

    def __init__(self, families: Sequence[Family], has_target: bool = False) -> None:
        self.families = families
        entrants = [family for family in families if family.candidates]
        if len(entrants) == 1:
            entrants = [Family(each.arm, [each]) for each in entrants[0].settings if each.losses]
        self.entrants = sorted(entrants, key=_rank)

        # The setting that ends lowest need not be the soonest, so each clock chooses its own.
        self.racers: dict[str, list[Family]] = {}
        for clock in CLOCKS if has_target else ():
            timed = [each for each in self.entrants if each.is_timed_in(clock)]
            self.racers[clock] = [attrs.evolve(each, metric=clock) for each in timed]

        questions = [_Question(each) for each in (self.entrants, *self.racers.values())]
        floor = _least_p_over_all(questions)
        self.rows = [row for question in questions for row in question.decided(floor)]

    @functools.cached_property
    def tuned(self) -> list[Row]:
        """tuned.csv"""
        return list(tuned_rows(self.families))

    def on(self, metric: str) -> list[Row]:
        """The rows of "val_loss", "steps_speedup" or "seconds_speedup"."""
        return [row for row in self.rows if row["metric"] == metric]

    def soonest(self, clock: str) -> list[Setting]:
        """The setting with which each entrant races on that clock."""
        return [family.best for family in self.racers.get(clock, [])]


def _rank(entrant: Family) -> tuple[bool, bool, float]:
    """An arm of one run has no interval, and one that has diverged cannot win, so neither leads."""
    best = entrant.best
    return len(best.fresh) < 2, best.diverged > 0, fmean((best.fresh or best.losses).values())


@attrs.frozen
class _Differences:
    """Seed by seed, in loss or in the log of the time."""

    by_seed: list[Bracket]
    bounds: set[str]  # that runs which never reach the target put on a speed-up


class _Match:
    """Two families, at their best settings and at those that the other seeds choose."""

    def __init__(self, one: Family, other: Family) -> None:
        self.one = one
        self.other = other
        seeds = [*one.best.scores(one.metric)]
        ours = dict.fromkeys(seeds, one.best)
        theirs = dict.fromkeys(seeds, other.best)
        self.at_best = _differences(ours, theirs, one.metric)
        self.held_out = self.at_best
        if len(one.candidates) > 1 or len(other.candidates) > 1:
            self.held_out = _differences(one.chosen_without, other.chosen_without, one.metric)

    def ahead(self, test: Row) -> Family:
        return self.one if test["mean"] < 0 else self.other

    def row(self, test: Row, held_out: Row) -> Row:
        ahead = self.ahead(test)
        behind = self.other if ahead is self.one else self.one
        # The best of 3k settings is the best of one of three sets of k, so Bonferroni's bound is 3.
        budget = max(1.0, len(ahead.candidates) / len(behind.candidates))
        bound_if_short = AT_MOST if ahead is self.one else AT_LEAST
        fell_short = bound_if_short in self.at_best.bounds | self.held_out.bounds

        if test["p"] is None:
            p = None
        elif fell_short or ahead.best.diverged:
            p = 1.0
        else:
            p = _confirmed(min(1.0, budget * test["p"]), test["mean"], held_out)

        bounds = self.at_best.bounds
        return {
            "family": self.one.name,
            "versus": self.other.name,
            "metric": self.one.metric,
            "arm": self.one.best.arm,
            "versus_arm": self.other.best.arm,
            "bound": UNKNOWN if len(bounds) > 1 else next(iter(bounds), None),
            **test,
            "held_out_mean": held_out["mean"],
            "held_out_p": held_out["p"],
            "budget_ratio": budget,
            "p_chosen": p,
        }


class _Question:
    """Who is ahead in one metric: a row for each pair of entrants that shares a seed."""

    def __init__(self, entrants: Sequence[Family]) -> None:
        listed, self.unlisted = pairs(entrants)
        matches = [_Match(one, other) for one, other in listed]
        self._matches = [match for match in matches if match.at_best.by_seed]

        samples = [match.at_best.by_seed for match in self._matches]
        samples += [match.held_out.by_seed for match in self._matches]
        if entrants and entrants[0].metric in CLOCKS:
            tests = [bracketed_test(sample) for sample in samples]
        else:
            tests = paired_tests([[each.estimate for each in sample] for sample in samples])
        count = len(self._matches)
        self.rows = list(map(_Match.row, self._matches, tests[:count], tests[count:]))

    def decided(self, floor: float) -> list[Row]:
        """The rows as they stand in winners.csv."""
        decide(self.rows, self.unlisted, "p_chosen", floor)
        for match, row in zip(self._matches, self.rows, strict=True):
            if match.ahead(row).best.diverged:
                withhold_verdict(row)
        return [row if row["metric"] == LOSS else _as_speedup(row) for row in self.rows]


def _least_p_over_all(questions: Sequence[_Question]) -> float:
    """Three questions must not triple the chance of a false winner among identical arms.

    So none is answered unless some test survives a correction over them all.
    """
    rows = [row for question in questions for row in question.rows]
    p_values = [row["p_chosen"] for row in rows if row["p_chosen"] is not None]
    count = len(p_values) + sum(question.unlisted for question in questions)
    return min(1.0, min(p_values, default=1.0) * count)


def _confirmed(p: float, mean: float, held_out: Row) -> float:
    """A lead stands if the held-out seeds show it too. They need no correction of their own."""
    if held_out["p"] is None or held_out["mean"] * mean <= 0:
        return 1.0
    return p if held_out["p"] < LEVEL else max(p, held_out["p"])


def _differences(
    ours: Mapping[Any, Setting], theirs: Mapping[Any, Setting], metric: str
) -> _Differences:
    """Each side gives, for a seed, the setting at which that seed is scored.

    A run that never reaches the target enters with the time at which it ended.
    """
    found = _Differences([], set())
    for seed, one in ours.items():
        other = theirs.get(seed)
        if other is None or seed in one.chosen_on or seed in other.chosen_on:
            continue
        if metric == LOSS:
            if seed in one.losses and seed in other.losses:
                found.by_seed.append(exactly(one.losses[seed] - other.losses[seed]))
        elif seed in one.arrivals and seed in other.arrivals:
            found.by_seed.append(log_ratio(one.time(seed, metric), other.time(seed, metric)))
            if not one.arrivals[seed].reached:
                found.bounds.add(AT_MOST)
            if not other.arrivals[seed].reached:
                found.bounds.add(AT_LEAST)
    return found


def _as_speedup(row: Row) -> Row:
    """From the log of the family's time over the other's, to the other's over the family's."""
    negated = {"mean": -row["mean"], "low": None, "high": None}
    if row["n"] > 1 and row["bound"] != AT_MOST:
        negated["low"] = -row["high"]
    if row["n"] > 1 and row["bound"] != AT_LEAST:
        negated["high"] = -row["low"]

    speedup = exponential(row | negated)
    speedup["metric"] = f"{row['metric']}_speedup"
    speedup["reading"] = {"lower": "sooner", "higher": "later"}.get(row["reading"], row["reading"])
    if row["held_out_mean"] is not None:
        speedup["held_out_mean"] = math.exp(-row["held_out_mean"])
    if row["bound"] == UNKNOWN:
        speedup |= dict.fromkeys(("mean", "low", "high", "p", "held_out_mean", "held_out_p"))
    return speedup
