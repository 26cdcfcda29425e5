"""Paired t-tests between arms, in every outcome and spectral figure.

These describe the arms, and name no winner: Holm's correction is over the pairs of arms, for one
quantity at a time.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import attrs

from rg_reports.api import TAIL_EXCESS, FigureKey
from rgcore.base.console import Row

from ...stats.families import Seed
from ...stats.multiplicity import Verdict, holm_verdicts, pairs
from ...stats.t_tests import TTest, paired_t_tests
from .outcomes import Outcomes, Quantity, shared_outcomes
from .spectral import ArmTrajectories, Trajectories, figure_keys

LAST = "last"  # the checkpoint of a spectral contrast: the last sampled step that has the figure


@attrs.frozen
class Contrast:
    """One arm minus another, in one quantity. This is a row of contrasts.csv."""

    arm: str
    versus: str
    quantity: Quantity
    test: TTest
    verdict: Verdict
    figure: FigureKey | None = None  # of a spectral contrast

    def row(self) -> Row:
        return {
            "arm": self.arm,
            "versus": self.versus,
            **self.quantity._asdict(),
            **self.test.columns(),
            **(self.figure._asdict() if self.figure else {}),
            **self.verdict.columns(),
        }


@attrs.frozen
class _Sample:
    """A contrast before its test: a difference for each seed that the two arms share."""

    arm: str
    versus: str
    quantity: Quantity
    differences: list[float]
    figure: FigureKey | None = None


def outcome_contrasts(
    outcomes: Mapping[str, Mapping[Seed, Outcomes]], ranking: Sequence[str]
) -> list[Contrast]:
    """For each pair of arms, a contrast in each quantity that both have."""
    listed, unlisted = pairs(ranking)
    samples = []
    for arm, versus in listed:
        seeds = [seed for seed in outcomes[arm] if seed in outcomes[versus]]
        if not seeds:
            continue
        ours = shared_outcomes([outcomes[arm][seed] for seed in seeds])
        theirs = shared_outcomes([outcomes[versus][seed] for seed in seeds])
        for quantity in ours:
            if quantity in theirs:
                paired = zip(ours[quantity], theirs[quantity], strict=True)
                differences = [own - rival for own, rival in paired]
                samples.append(_Sample(arm, versus, quantity, differences))
    return _test(samples, unlisted)


def spectral_contrasts(arms: ArmTrajectories, shapes: Mapping[str, object]) -> list[Contrast]:
    """For each pair of arms, a contrast at the end of each figure's curve.

    Where two arms' `shapes` differ, noise would differ in every figure but the tail excess.
    """
    keys = figure_keys(arms)
    listed, _ = pairs(list(arms))  # so few arms are followed that none is unlisted
    samples = []
    for arm, versus in listed:
        for key in keys:
            if shapes[arm] != shapes[versus] and key.figure != TAIL_EXCESS.name:
                continue
            differences = _final_differences(arms[arm], arms[versus], key)
            if differences:
                metric = ":".join(part for part in key if part)
                samples.append(_Sample(arm, versus, Quantity(LAST, metric), differences, key))
    return _test(samples, unlisted=0)


def _final_differences(
    ours: Mapping[Seed, Trajectories], theirs: Mapping[Seed, Trajectories], key: FigureKey
) -> list[float]:
    differences = []
    for seed, own in ours.items():
        rival = theirs.get(seed, {})
        if key in own and key in rival:
            difference = own[key].end.minus(rival[key].end)
            if difference is not None:
                differences.append(difference)
    return differences


def _test(samples: Sequence[_Sample], unlisted: int) -> list[Contrast]:
    tests = paired_t_tests([sample.differences for sample in samples])

    indices_by_quantity = defaultdict(list)
    for index, sample in enumerate(samples):
        indices_by_quantity[sample.quantity].append(index)
    verdicts: dict[int, Verdict] = {}
    for indices in indices_by_quantity.values():
        corrected = holm_verdicts([tests[index] for index in indices], unlisted)
        verdicts.update(zip(indices, corrected, strict=True))

    return [
        Contrast(each.arm, each.versus, each.quantity, tests[index], verdicts[index], each.figure)
        for index, each in enumerate(samples)
    ]
