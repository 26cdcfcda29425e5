"""Analyses a series of checkpoints into a run folder."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..analysis.analyzer import Analyzer, Described, Job, check_analysis_memory, measure_stored
from ..analysis.method import Method, Sample
from ..base.console import progress
from ..base.errors import InputError
from ..base.stopwatch import Stopwatch
from ..plugin.registry import Registry
from ..plugin.training import select
from ..sources.layouts import Checkpoint
from ..sources.series import step_numbers
from ..spec.sections import AnalysisSpec
from ..spec.structure import code_of
from ..store.folder import RunFolder
from ..store.log import Log
from ..store.manifest import new_manifest


def check_no_cadence(spec: AnalysisSpec) -> None:
    if spec.analysis.every or spec.analysis.every_epochs:
        raise InputError("An inspection takes every checkpoint, so analysis.every has no meaning.")


class Inspection:
    """Making one checks everything, and writes nothing."""

    def __init__(self, checkpoints: Sequence[Checkpoint], spec: AnalysisSpec) -> None:
        self.checkpoints, self.spec = checkpoints, spec
        self.steps = step_numbers([checkpoint.label for checkpoint in checkpoints])
        self.method = Method(spec.analysis, spec.seed)
        check_no_cadence(spec)
        if not self.method.spectra:
            raise InputError("analysis.spectra is empty, so there is nothing to inspect.")
        for chosen, spectrum in self.method.spectra:
            if spectrum.needs_gradient:
                raise InputError(f"{chosen.label} needs gradients, which checkpoints do not hold.")
            needed = 2 if spectrum.lag == "start" else 1 + spectrum.lag
            if len(checkpoints) < needed:
                raise InputError(f"{chosen.label} compares checkpoints, so it needs {needed}.")
        for checkpoint in checkpoints:
            if not checkpoint.matrices:
                examples = list(checkpoint.skipped.items())[:5]
                reasons = "".join(f"\n  {name}: {reason}" for name, reason in examples)
                raise InputError(f"{checkpoint.label} holds no weight matrix.{reasons}")
        names = dict.fromkeys(name for checkpoint in checkpoints for name in checkpoint.matrices)
        selected = select(names, spec.analysis.matrices, "matrices")
        for checkpoint in checkpoints:
            checkpoint.keep(selected)
            check_analysis_memory(self.method, checkpoint.matrices.values())

    def rehearse(self) -> None:
        """Show that the work can start: measure and fit the smallest matrix of each checkpoint."""
        for index in range(len(self.checkpoints)):
            if job := min(self._jobs(index), key=lambda job: job.entries, default=None):
                for sample in job.work():
                    self.method.fit(sample)

    def write(self, run: RunFolder, registry: Registry) -> None:
        """The caller holds the folder. It is left "running", for the caller to publish."""
        stopwatch, log = Stopwatch(), Log(run)
        matrices = {name: m for each in self.checkpoints for name, m in each.matrices.items()}
        manifest = new_manifest("inspection", self.spec, matrices, registry, torch.device("cpu"))
        manifest |= {"window": 1, "sources": [each.label for each in self.checkpoints]}
        results = run.begin(manifest, code_of(self.spec.analysis), None)
        total, done = sum(len(each.matrices) for each in self.checkpoints), 0

        def counted(jobs: Iterator[Job]) -> Iterator[Job]:
            nonlocal done
            for job in jobs:
                yield job
                advance(done := done + 1)

        with (
            Analyzer(self.method, results) as analyzer,
            progress("matrices", total) as advance,
            stopwatch.phase("analysis"),
        ):
            for index, step in enumerate(self.steps):
                analyzer.submit(step, counted(self._jobs(index)))
            analyzer.drain()
        for row in self._skipped():
            log.add("skipped", row)
        log.commit()
        run.write_manifest(manifest | {"step": self.steps[-1], "seconds": stopwatch.totals({})})

    def _earlier(self, index: int) -> dict[str, int | None]:
        """For each spectrum that exists by then, the index of the checkpoint to compare with."""
        places: dict[str, int | None] = {}
        for chosen, spectrum in self.method.spectra:
            earlier = 0 if spectrum.lag == "start" else index - spectrum.lag
            if not spectrum.lag or 0 <= earlier < index:
                places[chosen.label] = earlier if spectrum.lag else None
        return places

    def _comparable(self, matrix: Described, earlier: int | None) -> bool:
        other = matrix if earlier is None else self.checkpoints[earlier].matrices.get(matrix.name)
        return other is not None and other.shape == matrix.shape

    def _jobs(self, index: int) -> Iterator[Job]:
        for matrix in self.checkpoints[index].matrices.values():
            references = {
                label: None if earlier is None else self.steps[earlier]
                for label, earlier in self._earlier(index).items()
                if self._comparable(matrix, earlier)
            }
            if references:
                yield Job(matrix.entries, functools.partial(self._work, index, matrix, references))

    def _work(self, index: int, matrix: Described, references: dict[str, Any]) -> list[Sample]:
        def read(step: int, name: str) -> Tensor:
            return self.checkpoints[self.steps.index(step)].read(name)

        samples = measure_stored(self.method, self.steps[index], matrix, references, read)
        for sample in samples:
            sample.columns |= {"checkpoint": self.checkpoints[index].label}
        return samples

    def _skipped(self) -> Iterator[dict[str, Any]]:
        """Each tensor and reason once, at the first checkpoint that has it."""
        seen = set()
        for index, checkpoint in enumerate(self.checkpoints):
            unmatched = {
                name: "it has no flow: the earlier checkpoint lacks it, or has another shape"
                for name, matrix in checkpoint.matrices.items()
                if not all(self._comparable(matrix, e) for e in self._earlier(index).values())
            }
            for name, reason in (checkpoint.skipped | unmatched).items():
                if (name, reason) not in seen:
                    seen.add((name, reason))
                    yield {"step": self.steps[index], "tensor": name, "reason": reason}
