"""Every result of a comparison of arms. The run is the unit of replication throughout."""

from collections import defaultdict
from statistics import fmean

import attrs

from rgcore import Column, note
from rgcore.seams.runs import TRIMMED_ALPHA

from ...stats.arrivals import Arrival
from ...stats.contest import Contest
from ...stats.families import Family, Seed, Setting
from ...stats.intervals import Interval, t_interval
from ...stats.multiplicity import WITHHELD, WITHHELD_FOR_FAILURE
from ..grouping import Arms
from ..members import Trained, complete, ended
from .contrasts import Contrast, outcome_contrasts, spectral_contrasts
from .differences import check_same_data, find_differences
from .evaluations import SharedEvaluations
from .outcomes import (
    BEST_LOSS,
    Outcomes,
    Quantity,
    arrival_of,
    outcomes_of,
    perplexity_of,
    shared_outcomes,
)
from .pooled import PooledSummary, pool_summaries
from .spectral import mean_curves, read_trajectories

# Following a spectrum reads every fit of a run. So of more than a few arms, only the families' best
# settings are followed, up to a limit.
FEW_ARMS = 6
MAX_FOLLOWED = 12


@attrs.frozen
class Estimate:
    """An arm's mean of one quantity. This is a row of arms.csv."""

    arm: str
    quantity: Quantity
    interval: Interval


class Comparison:
    """An arm's figures are over its complete runs, and a pair's over the seeds that it shares."""

    def __init__(self, arms: Arms, target: float | None = None) -> None:
        # The runs.
        self.members = arms
        self.complete = {arm: complete(runs) for arm, runs in arms.items() if complete(runs)}
        used = [run for runs in self.complete.values() for run in runs]
        check_same_data(used)
        self.seeds = list(dict.fromkeys(run.seed for run in used))
        self.columns = _plugin_columns(used)
        self.differences = find_differences(arms)

        # What is measured of each, by arm and then by seed.
        self.target = target
        self.evaluations = SharedEvaluations(arms)
        self.outcomes = {arm: self._outcomes_of(arm) for arm in self.complete}
        self.arrivals = {} if target is None else self._arrivals(target)

        # Who wins.
        self.ranking = sorted(self.complete, key=self._rank)
        self.contest = Contest(self._families(), has_target=target is not None)

        # The other outcomes.
        self.estimates = self._estimates()
        self.contrasts = self._contrasts()

        # The spectra.
        columns = {arm: self._columns_of(arm) for arm in self.complete}
        self.summaries: list[PooledSummary] = []
        for arm, runs in self.complete.items():
            self.summaries += pool_summaries(arm, runs, columns[arm])

        self.followed = self._followed()
        trajectories = {
            arm: read_trajectories(self.complete[arm], columns[arm]) for arm in self.followed
        }
        self.curves = mean_curves(trajectories)
        self.shapes = {arm: _shapes_of(self.complete[arm][0]) for arm in self.followed}
        self.spectral_contrasts = spectral_contrasts(trajectories, self.shapes)

    def _outcomes_of(self, arm: str) -> dict[Seed, Outcomes]:
        return {run.seed: outcomes_of(run, self.evaluations.of(run)) for run in self.complete[arm]}

    def _arrivals(self, target: float) -> dict[str, dict[Seed, Arrival]]:
        arrivals: dict[str, dict[Seed, Arrival]] = defaultdict(dict)
        for arm, members in self.members.items():
            for run in ended(members):
                arrivals[arm][run.seed] = arrival_of(run, self.evaluations.of(run), target)
        return dict(arrivals)

    def _losses(self, arm: str) -> dict[Seed, float]:
        return {seed: run[BEST_LOSS] for seed, run in self.outcomes.get(arm, {}).items()}

    def _has_diverged(self, arm: str) -> bool:
        return any(run.status == "diverged" for run in ended(self.members[arm]))

    def _count_failed(self, arm: str) -> int:
        return sum(run.status == "failed" for run in self.members[arm])

    def _rank(self, arm: str) -> tuple[bool, bool, float]:
        """An arm of one run has no interval, and one that has diverged shows its luckier runs."""
        losses = self._losses(arm)
        return len(losses) == 1, self._has_diverged(arm), fmean(losses.values())

    def _families(self) -> list[Family]:
        settings_by_family = defaultdict(list)
        for arm, members in self.members.items():
            runs = ended(members)
            if not runs:
                continue
            losses = self._losses(arm)
            setting = Setting(
                arm,
                losses,
                values=runs[0].recipe,
                diverged=len(runs) - len(losses),
                arrivals=self.arrivals.get(arm, {}),
                chosen_on=runs[0].chosen_on,
                failed=self._count_failed(arm),
            )
            settings_by_family[runs[0].family].append(setting)
        return [Family(name, settings) for name, settings in settings_by_family.items()]

    def _estimates(self) -> list[Estimate]:
        estimates = []
        for arm, by_seed in self.outcomes.items():
            for quantity, values in shared_outcomes(list(by_seed.values())).items():
                interval = t_interval(values)
                estimates.append(Estimate(arm, quantity, interval))

                perplexity = perplexity_of(quantity.metric, self.complete[arm][0])
                if perplexity:
                    exponential = Quantity(quantity.checkpoint, perplexity)
                    estimates.append(Estimate(arm, exponential, interval.exp()))
        return estimates

    def _contrasts(self) -> list[Contrast]:
        diverged = {arm for arm in self.complete if self._has_diverged(arm)}
        failed = {arm for arm in self.complete if self._count_failed(arm)}
        contrasts = []
        for contrast in outcome_contrasts(self.outcomes, self.ranking):
            if contrast.test.n > 1 and diverged & {contrast.arm, contrast.versus}:
                contrast = attrs.evolve(contrast, verdict=WITHHELD)
            elif contrast.test.n > 1 and failed & {contrast.arm, contrast.versus}:
                contrast = attrs.evolve(contrast, verdict=WITHHELD_FOR_FAILURE)
            contrasts.append(contrast)

            # A difference of losses is the log of a ratio of perplexities.
            perplexity = perplexity_of(contrast.quantity.metric, self.complete[contrast.arm][0])
            if perplexity:
                ratio = Quantity(contrast.quantity.checkpoint, f"{perplexity}_ratio")
                contrasts.append(attrs.evolve(contrast, quantity=ratio, test=contrast.test.exp()))
        return contrasts

    def _followed(self) -> list[str]:
        if len(self.ranking) <= FEW_ARMS:
            return self.ranking
        return self.contest.entered_arms[:MAX_FOLLOWED]

    def _columns_of(self, arm: str) -> list[Column]:
        """Runs that were trimmed differently share all their figures but the trimmed one."""
        pooled = [run for run in self.complete[arm] if run.pools_spectra]
        trims = {run.analysis.settings["drop_largest"] for run in pooled} - {0}
        if len(trims) < 2:
            return self.columns
        note(f"The runs of {arm} differ in analysis.drop_largest, so it has no trimmed alpha.")
        return [column for column in self.columns if column.name != TRIMMED_ALPHA.name]


def _shapes_of(member: Trained) -> frozenset[tuple[int, int]]:
    """The shapes that its matrices have."""
    return frozenset(matrix.sides for matrix in member.run.matrices)


def _plugin_columns(runs: list[Trained]) -> list[Column]:
    """The plugins' figures that any of the runs summarises."""
    by_name = {}
    for run in runs:
        for column in run.analysis.columns:
            by_name[column.name] = column
    return list(by_name.values())
