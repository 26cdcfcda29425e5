"""Families of arms that differ in their settings alone, and the choice of each one's best."""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, TypeGuard

import attrs

from .arrivals import Arrival
from .t_tests import Censored

Seed = int
LOSS = "val_loss"
RATE = "optimizer.lr"


def is_rate(key: str) -> bool:
    """Whether a dotted key is a learning rate, as optimizer.lr and optimizer.min_lr are."""
    return key.startswith("optimizer.") and key.endswith((".lr", "_lr"))


def is_number(value: object) -> TypeGuard[float]:
    """Whether a spec's value can lie on an axis."""
    return isinstance(value, int | float) and not isinstance(value, bool)


def keys_that_differ(specs: Sequence[Mapping[str, Any]], held: Sequence[str]) -> list[str]:
    """The keys in which two specs differ although they agree in the `held` keys."""
    first_with: dict[str, Mapping[str, Any]] = {}
    keys = set()
    for spec in specs:
        first = first_with.setdefault(repr([spec.get(key) for key in held]), spec)
        keys |= {key for key in {*spec, *first} if spec.get(key) != first.get(key)}
    return sorted(keys)


@attrs.frozen(eq=False)
class Setting:
    """An arm that has been tried: one or more of its runs are complete, or have diverged."""

    arm: str
    losses: Mapping[Seed, float]  # the best validation loss of each complete run
    values: Mapping[str, Any] = attrs.Factory(dict)  # of its spec, by dotted key
    diverged: int = 0  # a count of runs
    arrivals: Mapping[Seed, Arrival] = attrs.Factory(dict)  # of the diverged runs too
    chosen_on: frozenset[Seed] = frozenset()  # the seeds on which a qualification chose it
    failed: int = 0  # a count of runs that ended in an error

    @property
    def runs(self) -> int:
        return len(self.losses) + self.lost

    @property
    def lost(self) -> int:
        """How many runs diverged or failed. The runs that are left may be the luckier ones."""
        return self.diverged + self.failed

    @property
    def is_sound(self) -> bool:
        """Whether it has a loss, and has lost no run."""
        return bool(self.losses) and not self.lost

    @property
    def fresh(self) -> dict[Seed, float]:
        """The losses on seeds that took no part in a qualification's choice."""
        return {seed: loss for seed, loss in self.losses.items() if seed not in self.chosen_on}

    def time(self, seed: Seed, clock: str) -> Censored:
        """When a run reached the target or ended, on a clock that it has a record of."""
        time = self.arrivals[seed].time(clock)
        assert time is not None
        return time

    def scores(self, metric: str) -> Mapping[Seed, float]:
        """Each run's loss, or the log of its time to the target. Less is better."""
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
        """The settings that may be chosen.

        A setting that has diverged would be judged by its luckier runs, so it is a candidate only
        if all the others have diverged too.
        """
        scored = [setting for setting in self.settings if setting.losses]
        stable = [setting for setting in scored if not setting.diverged]
        return stable or scored

    @functools.cached_property
    def seeds(self) -> list[Seed]:
        """The seeds that all the candidates have. These choose among them."""
        first, *others = self._scores.values()
        return [seed for seed in first if all(seed in scores for scores in others)]

    @functools.cached_property
    def ranking(self) -> list[Setting]:
        """The candidates, best first."""
        return self._ranked_on(self.seeds)

    @property
    def best(self) -> Setting:
        return self.ranking[0]

    @functools.cached_property
    def chosen_without(self) -> dict[Seed, Setting]:
        """Leave-one-out cross-validation: for each seed, the setting that is best on the others."""
        chosen = {}
        for held_out in self._scores[self.best]:
            others = [seed for seed in self.seeds if seed != held_out]
            if len(self.candidates) == 1:
                chosen[held_out] = self.best
            elif others:
                chosen[held_out] = self._ranked_on(others)[0]
        return chosen

    @property
    def held_out_losses(self) -> list[float]:
        """The family's loss on each seed, at a setting that the seed did not help to choose."""
        losses = []
        for seed, setting in self.chosen_without.items():
            if seed in setting.fresh:
                losses.append(setting.losses[seed])
        return losses

    @functools.cached_property
    def axes(self) -> dict[str, list[float]]:
        """The numbers that were tried for each key that varies, ascending. The rate comes first."""
        tried = defaultdict(set)
        for setting in self.settings:
            for key, value in setting.values.items():
                is_option = "." in key  # and not a derived figure, such as steps_per_epoch
                if is_number(value) and is_option:
                    tried[key].add(value)

        keys = sorted(tried, key=lambda key: (key != RATE, key))
        return {key: sorted(tried[key]) for key in keys if len(tried[key]) > 1}

    def keys_beside(self, key: str) -> list[str]:
        """What else varies while this key is held, so that a plot along it takes a minimum."""
        keys = keys_that_differ([setting.values for setting in self.settings], [key])
        options = [name for name in keys if "." in name]
        # The other derived figures only follow an option, or the length of training.
        return [*options, "steps"] if "steps" in keys else options

    def is_timed_in(self, clock: str) -> bool:
        """Whether every run that could be chosen has a record on this clock."""
        for setting in self.candidates:
            if any(arrival.time(clock) is None for arrival in setting.arrivals.values()):
                return False
        return True

    @functools.cached_property
    def _scores(self) -> dict[Setting, Mapping[Seed, float]]:
        return {setting: setting.scores(self.metric) for setting in self.candidates}

    def _ranked_on(self, seeds: Sequence[Seed]) -> list[Setting]:
        """The candidates, best first. With no seeds in common, each is judged on its own.

        Divergences count first. In a race the runs that never arrive count next, since their
        times are only lower limits. The mean score decides the rest.
        """

        def rank(setting: Setting) -> tuple[int, int, float]:
            scores = self._scores[setting]
            judged_on = seeds or list(scores)
            mean_score = fmean([scores[seed] for seed in judged_on])
            return setting.diverged, self._count_missed(setting, judged_on), mean_score

        return sorted(self.candidates, key=rank)

    def _count_missed(self, setting: Setting, judged_on: Sequence[Seed]) -> int:
        """In a race, how many runs never reach the target, apart from the held-out seed's."""
        if self.metric == LOSS:
            return 0
        held_out = set(self.seeds) - set(judged_on)
        missed = {seed for seed, arrival in setting.arrivals.items() if not arrival.reached}
        return len(missed - held_out)
