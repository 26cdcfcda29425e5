"""Families of arms that differ in their settings alone, and the best setting of each."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

import attrs

from rgcore.base.console import Row
from rgcore.spec.values import show

from .gather import is_rate
from .intervals import Bracket, decide, named_interval, paired_tests, pairs
from .target import Arrival

RATE = "optimizer.lr"
LOSS = "val_loss"


@attrs.frozen(eq=False)
class Setting:
    """An arm that has been tried: one or more of its runs are complete, or have diverged."""

    arm: str
    losses: Mapping[Any, float]  # the best validation loss of each complete run, by seed
    values: Mapping[str, Any] = attrs.Factory(dict)  # of its spec, by dotted key
    diverged: int = 0
    arrivals: Mapping[Any, Arrival] = attrs.Factory(dict)  # by seed, diverged runs too
    chosen_on: frozenset[Any] = frozenset()  # the seeds on which a qualification chose it

    @property
    def fresh(self) -> dict[Any, float]:
        """The losses on seeds that took no part in a qualification's choice."""
        return {seed: loss for seed, loss in self.losses.items() if seed not in self.chosen_on}

    def time(self, seed: Any, clock: str) -> Bracket:
        """When a run reached the target or ended, on a clock that it has a record of."""
        time = self.arrivals[seed].time(clock)
        assert time is not None
        return time

    def scores(self, metric: str) -> Mapping[Any, float]:
        """By seed, the loss or the log of the time to the target. Less is better."""
        if metric == LOSS:
            return self.losses
        return {seed: math.log(self.time(seed, metric).estimate) for seed in self.arrivals}


@attrs.frozen(eq=False)
class Family:
    """The settings at which one method was tried."""

    name: str
    settings: Sequence[Setting]
    metric: str = LOSS  # what its best setting is chosen by: the loss, "steps" or "seconds"

    @functools.cached_property
    def candidates(self) -> list[Setting]:
        """A setting that has diverged would be judged by its luckier runs, so it comes last."""
        scored = [each for each in self.settings if each.losses]
        return [each for each in scored if not each.diverged] or scored

    def is_timed_in(self, clock: str) -> bool:
        """Whether every run that could be chosen has a record on that clock."""
        runs = (run for each in self.candidates for run in each.arrivals.values())
        return all(run.time(clock) is not None for run in runs)

    @functools.cached_property
    def _scores(self) -> dict[Setting, Mapping[Any, float]]:
        return {each: each.scores(self.metric) for each in self.candidates}

    @functools.cached_property
    def seeds(self) -> list[Any]:
        """Those that choose, which all the candidates have."""
        first, *others = self._scores.values()
        return [seed for seed in first if all(seed in scores for scores in others)]

    def _ranked_on(self, seeds: Sequence[Any]) -> list[Setting]:
        """The candidates, best first. With no seeds, each is judged on its own.

        Divergences count first. In a race the runs that never arrive count next, since their
        times are only lower limits. The mean score decides the rest.
        """

        def rank(setting: Setting) -> tuple[int, int, float]:
            scores = self._scores[setting]
            judged_on = seeds or list(scores)
            short = 0
            if self.metric != LOSS:
                held_out = set(self.seeds) - set(judged_on)
                runs = [run for seed, run in setting.arrivals.items() if seed not in held_out]
                short = sum(not run.reached for run in runs)
            return setting.diverged, short, fmean([scores[seed] for seed in judged_on])

        return sorted(self.candidates, key=rank)

    @functools.cached_property
    def ranking(self) -> list[Setting]:
        return self._ranked_on(self.seeds)

    @property
    def best(self) -> Setting:
        return self.ranking[0]

    @functools.cached_property
    def chosen_without(self) -> dict[Any, Setting]:
        """For each seed, the setting that is best on the other seeds."""
        chosen = {}
        for seed in self._scores[self.best]:
            others = [other for other in self.seeds if other != seed]
            if len(self.candidates) == 1:
                chosen[seed] = self.best
            elif others:
                chosen[seed] = self._ranked_on(others)[0]
        return chosen

    @property
    def held_out(self) -> list[float]:
        """The family's loss on each seed, at a setting that the seed did not help to choose."""
        chosen = self.chosen_without.items()
        return [each.losses[seed] for seed, each in chosen if seed in each.fresh]

    @functools.cached_property
    def axes(self) -> dict[str, list[float]]:
        """The numbers that were tried for each key that varies, ascending; the rate first."""
        tried = defaultdict(set)
        for each in self.settings:
            for key, value in each.values.items():
                if isinstance(value, int | float) and not isinstance(value, bool) and "." in key:
                    tried[key].add(value)
        keys = sorted(tried, key=lambda key: (key != RATE, key))
        return {key: sorted(tried[key]) for key in keys if len(tried[key]) > 1}

    @property
    def edges(self) -> list[str]:
        """In words, each key whose best value has nothing tried beyond it."""
        found = []
        for key, tried in self.axes.items():
            value = self.best.values.get(key)
            # Nothing lies below a decay of 0, or below "every 1 step".
            is_floor = value == 0 or (value == 1 and isinstance(value, int) and not is_rate(key))
            if value == tried[-1] or (value == tried[0] and not is_floor):
                end = "highest" if value == tried[-1] else "lowest"
                found.append(f"{key} = {show(value)} is the {end} tried")
        return found


def tuned_rows(families: Sequence[Family]) -> Iterator[Row]:
    """tuned.csv. A family none of whose runs is complete has a row with no arm."""
    rivals = _rivals([family for family in families if family.candidates])
    for family in families:
        diverged = sum(each.diverged for each in family.settings)
        runs = diverged + sum(len(each.losses) for each in family.settings)
        budget = {"tried": len(family.settings), "runs": runs, "diverged": diverged}
        if not family.candidates:
            yield {"family": family.name, "arm": None, "at_edge": False} | budget
            continue
        best, edges = family.best, family.edges
        yield (
            {"family": family.name, "arm": best.arm, "at_edge": bool(edges)}
            | budget
            | {"edge": "; ".join(edges), "lr": best.values.get(RATE)}
            | named_interval("loss", list(best.losses.values()))
            | named_interval("held_out_loss", family.held_out)
            | rivals.get(best.arm, {"rival": None, "p_holm": None})
        )


def setting_contrasts(families: Sequence[Family]) -> list[Row]:
    """In loss, between the candidates of each family. One correction covers all the families."""
    matches = []
    unlisted = 0
    for family in families:
        listed, more = pairs(family.ranking)
        matches += listed
        unlisted += more

    samples = [
        [loss - other.losses[seed] for seed, loss in one.losses.items() if seed in other.losses]
        for one, other in matches
    ]
    rows = [
        {"arm": one.arm, "versus": other.arm} | test
        for (one, other), test in zip(matches, paired_tests(samples), strict=True)
    ]
    decide(rows, unlisted)
    return rows


def _rivals(families: Sequence[Family]) -> dict[str, Row]:
    """By the best arm of each family, the runner-up and the test of the best's lead over it."""
    tests = {(row["arm"], row["versus"]): row for row in setting_contrasts(families)}
    rivals = {}
    for family in families:
        if len(family.ranking) > 1:
            best, runner_up = family.ranking[:2]
            test = tests[best.arm, runner_up.arm]
            # On seeds that the rest of the family lacks, the runner-up may be the one that leads.
            has_no_lead = test["reading"] == "higher" or best.diverged
            p = 1.0 if has_no_lead else test["p_holm"]
            rivals[best.arm] = {"rival": runner_up.arm, "p_holm": p}
    return rivals
