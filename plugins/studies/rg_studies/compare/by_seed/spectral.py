"""Spectral figures, such as alpha, by step: averaged within each run, and then over the runs."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import fmean

import attrs

from rg_reports.api import FigureKey, Fits, read_fits
from rgcore import Column, DamagedError, note

from ...stats.families import Seed
from ...stats.intervals import Interval, t_interval
from ..figures import with_exponents
from ..members import Trained


@attrs.frozen
class Endpoint:
    """One run's figure at the last step that has it.

    That step may come before the run's last: a final rate of 0 leaves no update to fit.
    """

    step: int
    run_end: int  # the run's last sampled step
    samples_left: int  # how many sampled steps come after `step`
    by_matrix: dict[str, float]

    def minus(self, other: "Endpoint") -> float | None:
        """The mean difference over the matrices that both have, if the moments are alike.

        Runs of one length must have the figure at the same step. Runs of different lengths must
        be equally near their ends.
        """
        if self.run_end == other.run_end:
            are_alike = self.step == other.step
        else:
            are_alike = self.samples_left == other.samples_left

        shared = [matrix for matrix in self.by_matrix if matrix in other.by_matrix]
        if not are_alike or not shared:
            return None
        return fmean([self.by_matrix[matrix] - other.by_matrix[matrix] for matrix in shared])


@attrs.frozen
class Trajectory:
    """One figure of one run."""

    means: dict[int, float]  # over the matrices, by step
    end: Endpoint


Trajectories = dict[FigureKey, Trajectory]  # of one run
ArmTrajectories = Mapping[str, Mapping[Seed, Trajectories]]


def trajectories_of(fits: Fits) -> Trajectories:
    """All that a comparison keeps of a run's fits, so that many runs fit in memory."""
    steps = fits.steps
    trajectories = {}
    for key, means in fits.means().items():
        last = max(means)
        samples_left = len(steps) - 1 - steps.index(last)
        end = Endpoint(last, steps[-1], samples_left, fits.by_matrix(key, last))
        trajectories[key] = Trajectory(means, end)
    return trajectories


def read_trajectories(runs: Iterable[Trained], columns: list[Column]) -> dict[Seed, Trajectories]:
    """The figures of each run whose spectra may be pooled."""
    by_seed = {}
    for member in runs:
        if not member.pools_spectra:
            continue
        try:
            by_seed[member.seed] = trajectories_of(read_fits(member.run, with_exponents(columns)))
        except DamagedError as error:
            note(f"{error} That run is left out of the spectral curves and contrasts.")
    return by_seed


def figure_keys(arms: ArmTrajectories) -> list[FigureKey]:
    """The figures that any run has. Those over all matrices come first."""
    keys: dict[FigureKey, None] = {}
    for runs in arms.values():
        for run in runs.values():
            keys |= dict.fromkeys(run)

    overall = [key for key in keys if key.type is None]
    by_type = [key for key in keys if key.type is not None]
    if len({key.type for key in by_type}) < 2:
        return overall  # a lone type would only repeat them
    return overall + by_type


@attrs.frozen
class Curve:
    """One arm's figure against step. These are the rows of curves.csv."""

    arm: str
    key: FigureKey
    by_step: dict[int, Interval]  # ascending; each interval is over the seeds

    @functools.cached_property
    def steps(self) -> list[int]:
        return list(self.by_step)

    @property
    def first(self) -> Interval:
        return self.by_step[self.steps[0]]

    @property
    def last(self) -> Interval:
        return self.by_step[self.steps[-1]]


def mean_curves(arms: ArmTrajectories) -> list[Curve]:
    """A curve for each figure and each arm that has it."""
    curves = []
    for key in figure_keys(arms):
        for arm, runs in arms.items():
            own = [run[key] for run in runs.values() if key in run]
            if own:
                curves.append(Curve(arm, key, _over_seeds(own)))
    return curves


def _over_seeds(trajectories: Iterable[Trajectory]) -> dict[int, Interval]:
    values_by_step = defaultdict(list)
    for trajectory in trajectories:
        for step, mean in trajectory.means.items():
            values_by_step[step].append(mean)
    return {step: t_interval(values_by_step[step]) for step in sorted(values_by_step)}
