"""Analyses a series of checkpoints into a run folder, and goes on where that was interrupted."""

import functools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator

import torch

from rgcore.analysis.limits import check_analysis_memory
from rgcore.analysis.pipeline import Pipeline
from rgcore.analysis.pool import CPU, Job
from rgcore.analysis.rows import Result, Sample
from rgcore.base.console import Row, note, progress
from rgcore.base.errors import InputError
from rgcore.plugin.weights import GRADIENT, MatrixRef
from rgcore.sources.source import Measurement, measurements
from rgcore.spec.sections import check_no_cadence
from rgcore.writing.stored_samples import StoredSample, samples_of
from rgcore.writing.writer import RunWriter

from .checkpoints import CheckpointSeries

UNFINISHED = 0  # the number of the analysis that holds matrices until their checkpoint is done
SECONDS_BETWEEN_SAVES = 5
NO_FLOW = "it has no flow: the earlier checkpoint lacks it, or has another shape"


class Inspection:
    """Making one checks everything, and writes nothing."""

    def __init__(self, series: CheckpointSeries, pipeline: Pipeline) -> None:
        check_no_cadence(pipeline.settings)
        if not pipeline.spectra:
            raise InputError("analysis.spectra is empty, so there is nothing to inspect.")
        for label, lag in pipeline.lags.items():
            if label in pipeline.published:
                needs = "gradients" if pipeline.published[label] == GRADIENT else "a step of rg run"
                raise InputError(f"{label} needs {needs}, which checkpoints do not hold.")
            if len(series.steps()) < (needed := 2 if lag == "start" else 1 + lag):
                raise InputError(f"{label} compares checkpoints, so it needs {needed}.")
        check_analysis_memory(pipeline, series.selected())
        series.narrow()
        self.series, self._pipeline = series, pipeline
        self._plan = {step: list(measurements(series, pipeline, step)) for step in series.steps()}

    def matrices(self) -> list[MatrixRef]:
        every = (matrix for step in self._plan for matrix in self.series.matrices(step))
        return list({matrix.name: matrix for matrix in every}.values())

    def rehearse(self, writer: RunWriter) -> None:
        """Show that the work can start, on the smallest matrix of each checkpoint."""
        for planned in self._plan.values():
            possible = (each for each in planned if each.earlier)
            if smallest := min(possible, key=lambda each: each.matrix.entries, default=None):
                for sample in smallest.samples(CPU):
                    self._pipeline.fit(sample)

    def write(self, writer: RunWriter) -> None:
        """Analyse all that the writer's folder does not have yet."""
        for row in self._metrics():
            writer.log.add("metrics", row)
        for row in self._skipped():
            writer.log.add("skipped", row)
        finished = {line["step"] for line in writer.results.journal}
        unfinished = _Unfinished(writer)
        left = {
            step: [each for each in planned if each.earlier]
            for step, planned in self._plan.items()
            if step not in finished
        }
        fresh = [each for planned in left.values() for each in planned if not unfinished.has(each)]
        if finished or unfinished.stored:
            note(f"Resuming, with {len(fresh):,} matrices to go.")
        done = count = 0

        def on_done(each: Measurement, results: list[Result]) -> None:
            nonlocal done, count
            done += _work(each)
            count += 1
            # The checkpoint's other matrices may take an hour yet.
            writer.warnings.see_fits(each.step, [row for _, row in results])
            advance(done, f"{count:,} of {len(fresh):,} matrices")
            unfinished.add(results)

        def job(each: Measurement) -> Job:
            if unfinished.has(each):
                return Job(0, unfinished.loader(each))
            return Job(each.matrix.entries, each.samples, functools.partial(on_done, each))

        with progress("inspecting", sum(map(_work, fresh))) as advance:
            try:
                with writer.stopwatch.phase("analysis"):
                    for step, planned in left.items():
                        writer.pool.submit(step, map(job, planned))
                    writer.pool.drain()
            except KeyboardInterrupt:
                unfinished.save()
                raise
        writer.folder.remove_analysis(UNFINISHED)

    def _metrics(self) -> list[Row]:
        by_step: dict[int, Row] = defaultdict(dict)
        for checkpoint in self.series.checkpoints:
            for row in checkpoint.metrics:
                by_step[row["step"]] |= row
        return [by_step[step] for step in sorted(by_step)]

    def _skipped(self) -> Iterator[Row]:
        """Each tensor and reason once, at the first checkpoint that has it."""
        seen = set()
        for step, planned in self._plan.items():
            unmatched = {each.matrix.name: NO_FLOW for each in planned if each.missing}
            for name, reason in (self.series.skipped(step) | unmatched).items():
                if (name, reason) not in seen:
                    seen.add((name, reason))
                    yield {"step": step, "tensor": name, "reason": reason}


def _work(each: Measurement) -> int:
    """In proportion to the time: a Gram matrix, its eigenvalues, and a little for any matrix."""
    short, long = (0, 0) if each.matrix.is_factored else each.matrix.sides
    return len(each.earlier) * (short**2 * (long + 2 * short) + 200 * short * long + 10**7)


class _Unfinished:
    """Saves finished matrices every few seconds, since one checkpoint may take an hour."""

    def __init__(self, writer: RunWriter) -> None:
        self._writer, self._saved_at, self._lines = writer, time.monotonic(), 0
        self._unsaved: dict[int, list[Result]] = defaultdict(list)  # by step
        self.stored: dict[tuple[int, str], list[StoredSample]] = defaultdict(list)
        self._analysis = writer.folder.analysis(UNFINISHED)
        if UNFINISHED in writer.folder.analysis_numbers():
            for line, rows in self._analysis.by_step():
                self._lines = line + 1
                for each in samples_of(self._analysis, line, rows, {}):
                    self.stored[each.row.step, each.row.matrix].append(each)
            self._analysis.forget_after(self._lines - 1)  # a torn last line

    def has(self, each: Measurement) -> bool:
        return (each.step, each.matrix.name) in self.stored

    def loader(self, each: Measurement) -> Callable[[torch.device], list[Sample]]:
        settings = self._writer.results.record.settings
        samples = [stored.load(settings) for stored in self.stored[each.step, each.matrix.name]]
        return lambda device: samples

    def add(self, results: list[Result]) -> None:
        self._unsaved[results[0][1].step] += results
        if time.monotonic() - self._saved_at > SECONDS_BETWEEN_SAVES:
            self.save()

    def save(self) -> None:
        if not self._lines:
            self._analysis = self._writer.folder.new_analysis(UNFINISHED, self._writer.record)
        for step in sorted(self._unsaved)[-2:]:  # any before those are finished, or very quick
            self._analysis.append(self._lines, self._unsaved[step])
            self._lines += 1
        self._unsaved.clear()
        self._saved_at = time.monotonic()
