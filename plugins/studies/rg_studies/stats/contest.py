"""The tests that may name a winner: each family at its best setting against each other.

A contest asks up to three questions: who has the lowest loss, and who reaches a target soonest in
steps and in seconds. The chance of any false winner is held at the level in four stages:

1. Each match's p-value is adjusted for the choice of settings, in `matches`.
2. Holm's correction covers the matches of each question.
3. A gate covers the questions: none is answered unless some match is significant after
   Bonferroni's correction over the matches of them all.
4. The level itself, from `looks`, allows for comparing again after more seeds.
"""

import functools
from collections.abc import Sequence
from statistics import fmean

import attrs

from .arrivals import CLOCKS
from .families import LOSS, Family, Setting
from .looks import level_at
from .matches import Match, Result, play
from .multiplicity import WITHHELD, WITHHELD_FOR_FAILURE, holm_verdicts, pairs
from .tuning import Tuning, summarise_tuning


class Contest:
    """The families of a comparison, ranked and tested."""

    def __init__(self, families: Sequence[Family], has_target: bool = False) -> None:
        self.families = families
        self.entrants = sorted(_entrants(families), key=_rank)

        # The setting that ends lowest need not be the soonest, so each clock chooses its own.
        self._racers: dict[str, list[Family]] = {}
        if has_target:
            for clock in CLOCKS:
                timed = [family for family in self.entrants if family.is_timed_in(clock)]
                self._racers[clock] = [attrs.evolve(family, metric=clock) for family in timed]

        questions = [_ask(self.entrants, LOSS)]
        for clock, racers in self._racers.items():
            questions.append(_ask(racers, clock))

        gate = _global_p(questions)
        self.results: list[Result] = []
        for question in questions:
            self.results += _answer(question, gate)

    @functools.cached_property
    def tuned(self) -> list[Tuning]:
        """How each family was tuned."""
        return summarise_tuning(self.families)

    @property
    def entered_arms(self) -> list[str]:
        """The best setting of each entrant, with the leader first."""
        return [entrant.best.arm for entrant in self.entrants]

    @property
    def racing_arms(self) -> list[str]:
        """The settings that race on either clock."""
        return [setting.arm for clock in CLOCKS for setting in self.soonest(clock)]

    def on(self, metric: str) -> list[Result]:
        """The results for "val_loss", "steps" or "seconds"."""
        return [result for result in self.results if result.metric == metric]

    def soonest(self, clock: str) -> list[Setting]:
        """The setting with which each entrant races on this clock."""
        return [family.best for family in self._racers.get(clock, [])]


def _entrants(families: Sequence[Family]) -> list[Family]:
    """The families that have a complete run. If there is only one, its settings compete."""
    entrants = [family for family in families if family.candidates]
    if len(entrants) != 1:
        return entrants
    return [Family(setting.arm, [setting]) for setting in entrants[0].settings if setting.losses]


def _rank(entrant: Family) -> tuple[bool, bool, float]:
    """An arm of one run has no interval, and one that has diverged cannot win, so neither leads."""
    best = entrant.best
    losses = best.fresh or best.losses
    return len(best.fresh) < 2, best.diverged > 0, fmean(losses.values())


@attrs.frozen
class _Question:
    """The matches that say who is ahead in one metric."""

    matches: list[Match]
    unlisted: int  # pairs that were not played, but count in a correction


def _ask(entrants: Sequence[Family], metric: str) -> _Question:
    listed, unlisted = pairs(entrants)
    return _Question(play(listed, metric), unlisted)


def _global_p(questions: Sequence[_Question]) -> float:
    """Bonferroni's p-value for the hypothesis that no entrants differ in any metric.

    Without this gate, three questions would triple the chance of a winner among identical arms.
    """
    p_values = []
    unlisted = 0
    for question in questions:
        adjusted = [match.selection_adjusted_p for match in question.matches]
        p_values += [p for p in adjusted if p is not None]
        unlisted += question.unlisted
    return min(1.0, min(p_values, default=1.0) * (len(p_values) + unlisted))


def _answer(question: _Question, gate: float) -> list[Result]:
    matches = question.matches
    tests = [attrs.evolve(match.at_best, p=match.selection_adjusted_p) for match in matches]
    verdicts = holm_verdicts(tests, question.unlisted, floor=gate, level_at=level_at)

    results = []
    for match, verdict in zip(matches, verdicts, strict=True):
        if match.leader.best.diverged:
            verdict = WITHHELD
        elif match.leader.best.failed:
            verdict = WITHHELD_FOR_FAILURE
        results.append(Result(match, verdict, len(matches) + question.unlisted))
    return results
