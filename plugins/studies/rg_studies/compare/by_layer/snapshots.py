"""The models that are compared: each is a run at one step."""

import functools
from collections.abc import Sequence

import attrs
import numpy as np

from rg_reports.api import FigureKey, Fits, read_fits, type_names
from rgcore import Column, FitRow, InputError, Run, open_run
from rgcore.base.console import Row
from rgcore.seams.runs import NonFinite

from ..figures import with_exponents
from ..grouping import distinct_names
from ..members import UNTRAINED, Member, trained


@attrs.define(eq=False)
class Snapshot:
    """The fits of a recording, an inspection or a training run, at one step."""

    name: str
    run: Run
    steps: list[int]  # the sampled steps, up to this one
    rows: list[FitRow]  # the fits of this step
    means: dict[FigureKey, dict[int, float]]  # each figure's mean over the matrices, by step
    is_latest: bool = True  # whether the run has no later sample

    @property
    def step(self) -> int:
        return self.steps[-1]

    @functools.cached_property
    def fits(self) -> dict[str, dict[str, FitRow]]:
        """By spectrum, and then by matrix."""
        fits: dict[str, dict[str, FitRow]] = {}
        for row in self.rows:
            fits.setdefault(row.spectrum, {})[row.matrix] = row
        return fits

    @functools.cached_property
    def types(self) -> dict[str, str]:
        """The layer type of each matrix that has one, as the run's own report names it."""
        typed = {row.matrix: row.columns for row in self.rows if row.columns.get("type")}
        return type_names(typed)

    @functools.cached_property
    def values(self) -> dict[tuple[str, str], np.ndarray]:
        """The ascending values behind each fit that has any, by spectrum and matrix."""
        spectra = self.run.spectra(self.rows)
        return {(each.row.spectrum, each.row.matrix): each.values for each in spectra}

    @functools.cached_property
    def non_finite(self) -> NonFinite | None:
        """What has gone NaN or infinite by this step, and has stayed so."""
        found = self.run.non_finite
        if found is None or not found.lasts:
            return None
        # A loss may have gone wrong after the last sample, which no later snapshot covers.
        return found if self.is_latest or found.step <= self.step else None

    @functools.cached_property
    def skipped(self) -> dict[str, str]:
        """Why each tensor that has no fit was skipped."""
        return {row["tensor"]: row["reason"] for row in self.run.rows("skipped")}

    def row(self) -> Row:
        """Its row of models.csv."""
        return {
            "model": self.name,
            "kind": self.run.kind,
            "step": self.step,
            "status": "non-finite" if self.non_finite else self.run.status,
            "matrices": len({row.matrix for row in self.rows}),
            "folder": str(self.run.path),
        }


def are_models(members: Sequence[Member]) -> bool:
    """Whether to compare layer by layer. One training run may stand among the models."""
    untrained = [member for member in members if member.status == UNTRAINED]
    training_runs = trained(members)
    if not untrained or len(training_runs) > 1 or any(member.sweep for member in members):
        return False
    return not training_runs or any(member.is_named for member in untrained)


def read_snapshots(members: Sequence[Member]) -> list[Snapshot]:
    """Each run at its last analysed step. A series on its own gives its first step and its last."""
    paths = [member.path for member in members]
    runs = [open_run(path).snapshot() for path in paths]
    columns = shared_columns(runs)
    if len(runs) == 1:
        return _first_and_last(runs[0], columns)

    options = [[path.name, f"{path.parent.name}/{path.name}", str(path)] for path in paths]
    snapshots = []
    for name, run in zip(distinct_names(options), runs, strict=True):
        fits = _fits_of(run, columns)
        snapshots.append(Snapshot(name, run, fits.steps, fits.last, fits.means()))
    return snapshots


def shared_columns(runs: Sequence[Run]) -> list[Column]:
    """The figures that any of the runs follows."""
    return with_exponents(column for run in runs for column in run.columns)


def _first_and_last(run: Run, columns: Sequence[Column]) -> list[Snapshot]:
    fits = _fits_of(run, columns)
    steps = fits.steps
    if len(steps) == 1:
        raise InputError(
            f"{run.path} holds one model at one step. Name another to compare it with."
        )
    return [
        Snapshot(f"step {steps[0]}", run, steps[:1], fits.first, means={}, is_latest=False),
        Snapshot(f"step {steps[-1]}", run, steps, fits.last, fits.means()),
    ]


def _fits_of(run: Run, columns: Sequence[Column]) -> Fits:
    fits = read_fits(run, columns)
    if not fits.steps:
        raise InputError(
            f"{run.path} has no fits yet, so it cannot be compared. "
            "If it is a quick look, inspect the model again without --quick."
        )
    return fits
