"""One family against another, each at its best setting, with allowance for that choice.

Choosing a setting on the seeds that then score it flatters a family, and the more so the more
settings it has. `Match.selection_adjusted_p` has the rules that make up for this bias.
"""

import enum
import math
from collections.abc import Mapping, Sequence

import attrs

from rgcore.base.console import Row

from .arrivals import log_ratio
from .families import LOSS, Family, Seed, Setting
from .intervals import LEVEL
from .looks import level_at, more_seeds
from .multiplicity import Reading, Verdict
from .shared_variance import Pair, shared_tests
from .t_tests import Censored, TTest, censored_t_test, paired_t_tests


class Bound(enum.StrEnum):
    """What is known of a speed-up if some runs never reach the target."""

    AT_LEAST = "at least"  # a run of the rival never does
    AT_MOST = "at most"  # a run of the family itself never does
    UNKNOWN = "unknown"  # both have such a run


@attrs.frozen
class Match:
    """The paired tests between two families. A difference is `family` minus `versus`.

    The differences are in loss or, in a race, in the log of the time to the target.
    """

    family: Family
    versus: Family
    at_best: TTest  # with each family at its best setting
    held_out: TTest  # with each seed scored at the settings that the other seeds choose
    bounds: frozenset[Bound]  # of the differences at the best settings
    held_out_bounds: frozenset[Bound]

    @property
    def leader(self) -> Family:
        """The family that has the better mean."""
        return self.family if self.at_best.mean < 0 else self.versus

    @property
    def budget_ratio(self) -> float:
        """How many times as many settings the leader could choose from. It is at least 1."""
        trailer = self.versus if self.leader is self.family else self.family
        return max(1.0, len(self.leader.candidates) / len(trailer.candidates))

    @property
    def selection_adjusted_p(self) -> float | None:
        """The p-value of the lead, before the correction for the number of matches."""
        if self.at_best.p is None:
            return None

        # A leader that loses runs, or that misses the target, is judged on its luckier runs.
        leader_misses = Bound.AT_MOST if self.leader is self.family else Bound.AT_LEAST
        if self.leader.best.lost or leader_misses in self.bounds | self.held_out_bounds:
            return 1.0

        # The lead must point the same way under cross-validation.
        if self.held_out.p is None or self.held_out.mean * self.at_best.mean <= 0:
            return 1.0

        # The best of 3k settings is the best of one of three sets of k, so Bonferroni's factor
        # for three times the budget is 3.
        p = min(1.0, self.budget_ratio * self.at_best.p)

        # The cross-validated test must be significant too. It is a second hurdle for the same
        # claim, so it needs no correction of its own.
        if self.held_out.p >= LEVEL:
            return max(p, self.held_out.p)
        return p


@attrs.frozen
class Speedup:
    """The rival's time to the target over an arm's own, so that more than 1 is sooner."""

    arm: str
    versus_arm: str
    factor: float
    low: float | None
    high: float | None
    bound: Bound | None
    verdict: Verdict

    def reversed(self) -> "Speedup":
        """The same result, as the rival sees it."""
        bounds = {Bound.AT_LEAST: Bound.AT_MOST, Bound.AT_MOST: Bound.AT_LEAST}
        readings = {Reading.SOONER: Reading.LATER, Reading.LATER: Reading.SOONER}
        reading = readings.get(self.verdict.reading, self.verdict.reading)
        return Speedup(
            arm=self.versus_arm,
            versus_arm=self.arm,
            factor=1 / self.factor,
            low=None if self.high is None else 1 / self.high,
            high=None if self.low is None else 1 / self.low,
            bound=None if self.bound is None else bounds.get(self.bound, self.bound),
            verdict=attrs.evolve(self.verdict, reading=reading),
        )


@attrs.frozen
class Result:
    """A match with its verdict after the correction. This is a row of winners.csv."""

    match: Match
    verdict: Verdict
    match_count: int  # in its question, and so in Holm's correction

    @property
    def metric(self) -> str:
        """The loss, or the clock of a race."""
        return self.match.family.metric

    @property
    def arm(self) -> str:
        return self.match.family.best.arm

    @property
    def versus_arm(self) -> str:
        return self.match.versus.best.arm

    @property
    def difference(self) -> TTest:
        return self.match.at_best

    @property
    def more_seeds(self) -> int | None:
        """For a gap in loss that went undetected, about how many more seeds would detect it."""
        if self.metric != LOSS or self.verdict.reading != Reading.UNDETECTABLE:
            return None
        return more_seeds(self.difference, self.match_count * self.match.budget_ratio)

    @property
    def bound(self) -> Bound | None:
        if len(self.match.bounds) > 1:
            return Bound.UNKNOWN
        return next(iter(self.match.bounds), None)

    @property
    def speedup(self) -> Speedup:
        """The result of a race. A limit that censored runs make meaningless is left out."""
        log_time = self.difference
        low = None
        high = None
        if log_time.high is not None and self.bound != Bound.AT_MOST:
            low = -log_time.high
        if log_time.low is not None and self.bound != Bound.AT_LEAST:
            high = -log_time.low
        ratio = attrs.evolve(log_time, mean=-log_time.mean, low=low, high=high).exp()

        readings = {Reading.LOWER: Reading.SOONER, Reading.HIGHER: Reading.LATER}
        reading = readings.get(self.verdict.reading, self.verdict.reading)
        verdict = attrs.evolve(self.verdict, reading=reading)
        return Speedup(
            self.arm, self.versus_arm, ratio.mean, ratio.low, ratio.high, self.bound, verdict
        )

    def row(self) -> Row:
        match = self.match
        row = {
            "family": match.family.name,
            "versus": match.versus.name,
            "metric": self.metric,
            "arm": self.arm,
            "versus_arm": self.versus_arm,
            "bound": None if self.bound is None else self.bound.value,
            **self.difference.columns(),
            "held_out_mean": match.held_out.mean_or_none,
            "held_out_p": match.held_out.p,
            "budget_ratio": match.budget_ratio,
            "p_chosen": match.selection_adjusted_p,
            **self.verdict.columns(),
            "level": level_at(self.difference.n),
            "pooled_arms": self.difference.arms,
            "more_seeds": self.more_seeds,
        }
        if self.metric == LOSS:
            return row
        return row | self._speedup_columns()

    def _speedup_columns(self) -> Row:
        """The cells in which a race gives a ratio of times, in place of a difference of logs."""
        speedup = self.speedup
        columns = {"metric": f"{self.metric}_speedup", **speedup.verdict.columns()}
        if self.bound == Bound.UNKNOWN:
            blank = ("mean", "low", "high", "p", "held_out_mean", "held_out_p")
            return columns | dict.fromkeys(blank)

        columns |= {"mean": speedup.factor, "low": speedup.low, "high": speedup.high}
        if self.match.held_out.n:
            columns["held_out_mean"] = math.exp(-self.match.held_out.mean)
        return columns


@attrs.frozen
class _Sample:
    """The differences between two families, seed by seed."""

    differences: list[Censored]
    seeds: frozenset[Seed]
    bounds: frozenset[Bound]


def play(listed: Sequence[tuple[Family, Family]], metric: str) -> list[Match]:
    """A match for each of these pairs of families that shares a seed."""
    played = []
    at_best = []
    held_out = []
    for family, versus in listed:
        sample = _sample_at_best(family, versus)
        if not sample.differences:
            continue
        played.append((family, versus))
        at_best.append(sample)
        if len(family.candidates) == len(versus.candidates) == 1:
            held_out.append(sample)  # nothing was chosen
        else:
            held_out.append(_sample(family.chosen_without, versus.chosen_without, metric))

    tests = _test([*at_best, *held_out], metric)
    if metric == LOSS:
        for start, samples in ((0, at_best), (len(played), held_out)):
            for index, test in _with_shared_variance(played, samples).items():
                tests[start + index] = test

    matches = []
    for index, (family, versus) in enumerate(played):
        match = Match(
            family,
            versus,
            at_best=tests[index],
            held_out=tests[len(played) + index],
            bounds=at_best[index].bounds,
            held_out_bounds=held_out[index].bounds,
        )
        matches.append(match)
    return matches


def _test(samples: Sequence[_Sample], metric: str) -> list[TTest]:
    if metric != LOSS:
        return [censored_t_test(sample.differences) for sample in samples]
    exact = [[each.estimate for each in sample.differences] for sample in samples]
    return paired_t_tests(exact)


def _with_shared_variance(
    played: Sequence[tuple[Family, Family]], samples: Sequence[_Sample]
) -> dict[int, TTest]:
    """Sharper tests, by index, for the matches among families that all ran on the same seeds."""
    if not played:
        return {}
    seeds = max((sample.seeds for sample in samples), key=len)
    indices: dict[Pair, int] = {}
    for index, (family, versus) in enumerate(played):
        if samples[index].seeds == seeds and family.best.is_sound and versus.best.is_sound:
            indices[frozenset((family.name, versus.name))] = index

    names = {name for pair in indices for name in pair}
    if len(indices) != math.comb(len(names), 2):
        return {}
    differences = {
        pair: [each.estimate for each in samples[index].differences]
        for pair, index in indices.items()
    }
    return {indices[pair]: test for pair, test in shared_tests(differences).items()}


def _sample_at_best(family: Family, versus: Family) -> _Sample:
    seeds = family.best.scores(family.metric)
    ours = dict.fromkeys(seeds, family.best)
    theirs = dict.fromkeys(seeds, versus.best)
    return _sample(ours, theirs, family.metric)


def _sample(ours: Mapping[Seed, Setting], theirs: Mapping[Seed, Setting], metric: str) -> _Sample:
    """Pairs the runs of two sides. Each side gives the setting at which a seed is scored.

    A seed that chose an arm in a qualification is left out. A run that never reaches the target
    enters with the time at which it ended, which puts a bound on the speed-up.
    """
    differences = {}
    bounds = set()
    for seed, one in ours.items():
        other = theirs.get(seed)
        if other is None or seed in one.chosen_on or seed in other.chosen_on:
            continue

        if metric == LOSS:
            if seed in one.losses and seed in other.losses:
                differences[seed] = Censored.exactly(one.losses[seed] - other.losses[seed])
        elif seed in one.arrivals and seed in other.arrivals:
            differences[seed] = log_ratio(one.time(seed, metric), other.time(seed, metric))
            if not one.arrivals[seed].reached:
                bounds.add(Bound.AT_MOST)
            if not other.arrivals[seed].reached:
                bounds.add(Bound.AT_LEAST)
    return _Sample(list(differences.values()), frozenset(differences), frozenset(bounds))
