"""Analyses all the steps of a source of weights, and goes on where that was interrupted.

The run's journal gets a line only when a whole step is finished, and one step of a large model
may take an hour. So finished matrices are also saved every few seconds, in an analysis of their
own. A later launch takes its samples from there, and removes that analysis when it is done.
"""

import functools
import time
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..analysis.pool import CPU, Job
from ..analysis.rows import Result, Sample
from ..base.console import note, progress
from ..sources.source import Measurement, WeightSource, measurements
from ..store.folder import analysis_files
from .stored_samples import StoredSample, samples_of

if TYPE_CHECKING:
    from .writer import RunWriter

UNFINISHED = 0  # the number of the analysis that holds matrices until their step is done
UNFINISHED_FILES = analysis_files(UNFINISHED)
SECONDS_BETWEEN_SAVES = 5


class SourceAnalysis:
    """The work of `RunWriter.analyse`."""

    def __init__(self, writer: "RunWriter", source: WeightSource) -> None:
        self._writer = writer
        self._source = source

    def unmatched(self, step: int) -> list[str]:
        """The matrices of that step for which the source cannot give every spectrum."""
        planned = measurements(self._source, self._writer.pipeline, step)
        return [measurement.matrix.name for measurement in planned if measurement.missing]

    def rehearse(self) -> None:
        """Measure and fit the smallest matrix of each step."""
        for step in self._source.steps():
            possible = self._possible(step)
            if not possible:
                continue
            smallest = min(possible, key=lambda measurement: measurement.matrix.entries)
            for sample in smallest.samples(CPU):
                self._writer.pipeline.fit(sample)

    def run(self, title: str) -> None:
        """Analyse all that the writer's folder does not have yet."""
        writer = self._writer
        finished = {line["step"] for line in writer.results.journal}
        saved = _SavedMatrices(writer)
        left = {step: self._possible(step) for step in self._source.steps() if step not in finished}

        fresh: list[Measurement] = []
        for planned in left.values():
            fresh += [measurement for measurement in planned if not saved.has(measurement)]
        if finished or not saved.is_empty:
            note(f"Resuming, with {len(fresh):,} matrices to go.")

        work_done = 0
        matrices_done = 0

        def on_done(measurement: Measurement, results: list[Result]) -> None:
            nonlocal work_done, matrices_done
            work_done += _work(measurement)
            matrices_done += 1
            # Warn now, since the step's other matrices may take an hour yet.
            writer.warnings.see_fits(measurement.step, [row for _, row in results])
            advance(work_done, f"{matrices_done:,} of {len(fresh):,} matrices")
            saved.add(measurement.step, results)

        def job(measurement: Measurement) -> Job:
            if saved.has(measurement):
                samples = saved.samples(measurement)
                return Job(0, lambda device: samples)
            when_done = functools.partial(on_done, measurement)
            return Job(measurement.matrix.entries, measurement.samples, when_done)

        with progress(title, sum(map(_work, fresh))) as advance:
            try:
                with writer.stopwatch.phase("analysis"):
                    for step, planned in left.items():
                        probed = self._source.probed(step, writer.pipeline)
                        writer.pool.submit(step, [*map(job, planned), Job(0, _giving(probed))])
                    writer.pool.drain()
            except KeyboardInterrupt:
                saved.save()
                raise
        writer.folder.remove_analysis(UNFINISHED)

    def _possible(self, step: int) -> list[Measurement]:
        """The measurements of that step for which the source can give any spectrum."""
        planned = measurements(self._source, self._writer.pipeline, step)
        return [measurement for measurement in planned if measurement.earlier]


def _giving(samples: list[Sample]) -> Callable[[object], list[Sample]]:
    return lambda device: samples


def _work(measurement: Measurement) -> int:
    """A number in proportion to the time that it takes, for the progress bar."""
    per_spectrum = 10**7  # whatever the matrix's size
    if not measurement.matrix.is_factored:
        short, long = measurement.matrix.sides
        per_spectrum += short**2 * long  # the Gram matrix
        per_spectrum += 2 * short**3  # its eigenvalues
        per_spectrum += 200 * short * long  # reading, converting and shuffling
    return len(measurement.earlier) * per_spectrum


class _SavedMatrices:
    """The finished matrices of steps that are not finished.

    The lines of their journal are numbered 0, 1, 2 and so on, since one step has many lines.
    """

    def __init__(self, writer: "RunWriter") -> None:
        self._writer = writer
        self._analysis = writer.folder.analysis(UNFINISHED)
        self._lines = 0
        self._saved_at = time.monotonic()
        self._unsaved: dict[int, list[Result]] = defaultdict(list)  # by step
        # Those of an earlier launch, by step and matrix.
        self._stored: dict[tuple[int, str], list[StoredSample]] = defaultdict(list)
        if UNFINISHED in writer.folder.analysis_numbers():
            self._read_earlier_launch()

    @property
    def is_empty(self) -> bool:
        return not self._stored

    def has(self, measurement: Measurement) -> bool:
        return (measurement.step, measurement.matrix.name) in self._stored

    def samples(self, measurement: Measurement) -> list[Sample]:
        settings = self._writer.results.record.settings
        stored = self._stored[measurement.step, measurement.matrix.name]
        return [sample.load(settings) for sample in stored]

    def add(self, step: int, results: list[Result]) -> None:
        self._unsaved[step] += results
        if time.monotonic() - self._saved_at > SECONDS_BETWEEN_SAVES:
            self.save()

    def save(self) -> None:
        if self._lines == 0:
            self._analysis = self._writer.folder.new_analysis(UNFINISHED, self._writer.record)
        # Any step before the last two is in the run's own journal by now, or is very quick.
        for step in sorted(self._unsaved)[-2:]:
            self._analysis.append(self._lines, self._unsaved[step])
            self._lines += 1
        self._unsaved.clear()
        self._saved_at = time.monotonic()

    def _read_earlier_launch(self) -> None:
        for line, rows in self._analysis.by_step():
            self._lines = line + 1
            for sample in samples_of(self._analysis, line, rows, stale_code={}):
                self._stored[sample.row.step, sample.row.matrix].append(sample)
        self._analysis.forget_after(self._lines - 1)  # the last line may be torn
