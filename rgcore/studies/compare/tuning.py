"""Families of arms that differ in their settings alone, and the best setting of each."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

import attrs

from ...base.console import Row
from ...spec.values import show
from .gather import is_rate
from .intervals import decide, named_interval, paired, pairs
from .target import Arrival

RATE = "optimizer.lr"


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


@attrs.frozen(eq=False)
class Family:
    """The settings at which one method was tried."""

    name: str
    settings: Sequence[Setting]

    @functools.cached_property
    def candidates(self) -> list[Setting]:
        """A setting that has diverged would be judged by its luckier runs, so it comes last."""
        scored = [each for each in self.settings if each.losses]
        return [each for each in scored if not each.diverged] or scored

    @functools.cached_property
    def seeds(self) -> list[Any]:
        """Those that choose, which all the candidates have."""
        first, *others = self.candidates
        return [seed for seed in first.losses if all(seed in each.losses for each in others)]

    @functools.cached_property
    def best(self) -> Setting:
        """Of the least mean loss on those seeds; if they share none, each on its own."""
        seeds = self.seeds
        return min(
            self.candidates, key=lambda each: fmean(each.losses[s] for s in seeds or each.losses)
        )

    @functools.cached_property
    def chosen_without(self) -> dict[Any, Setting]:
        """For each seed, the setting that is best on the other seeds."""
        if len(self.candidates) == 1:
            return dict.fromkeys([*self.best.losses, *self.best.arrivals], self.best)
        later = (seed for seed in self.best.losses if self.seeds and seed not in self.seeds)
        chosen = dict.fromkeys(later, self.best)
        if len(self.seeds) > 1:
            sums = {each: sum(map(each.losses.__getitem__, self.seeds)) for each in self.candidates}
            for seed in self.seeds:
                chosen[seed] = min(sums, key=lambda each: sums[each] - each.losses[seed])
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
    rows, unlisted = [], 0
    for family in families:
        others = (each for each in family.candidates if each is not family.best)
        listed, more = pairs([family.best, *others])
        unlisted += more
        for one, other in listed:
            shared = [loss - other.losses[s] for s, loss in one.losses.items() if s in other.losses]
            test = paired(shared) if shared else {"p": None}
            rows.append({"arm": one.arm, "versus": other.arm} | test)
    decide(rows, unlisted)
    return rows


def _rivals(families: Sequence[Family]) -> dict[str, Row]:
    """By the best arm of each family, the setting that is hardest to tell from it."""
    bests, against = {family.best.arm for family in families}, defaultdict(list)
    for row in setting_contrasts(families):
        if row["arm"] in bests:
            against[row["arm"]].append(row)
    hardest = {
        arm: max(rows, key=lambda row: (row["reading"] != "lower", row["p"] is None, row["p"] or 0))
        for arm, rows in against.items()
    }
    return {
        arm: {
            "rival": row["versus"],
            "p_holm": 1.0 if row["reading"] == "higher" else row["p_holm"],
        }
        for arm, row in hardest.items()
    }
