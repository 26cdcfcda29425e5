"""Analyses a run again, from its captures where it has them and else from its stored spectra."""

import functools
import tempfile
from collections.abc import Iterator

import attrs
import torch

from ..analysis.limits import analysed_matrices
from ..analysis.pipeline import Pipeline
from ..analysis.pool import Job
from ..analysis.rows import Sample
from ..analysis.sampling import Sampling
from ..base.console import Row, note, progress
from ..base.errors import DamagedError, InputError
from ..base.lease import BusyError
from ..kernels.isolation import default_settings
from ..plugin.analysis import Unavailable
from ..plugin.registry import Registry
from ..sources.captured import Captured
from ..sources.source import Measurement, measurements
from ..spec.sections import CADENCE_KEYS, AnalysisSpec
from ..spec.structure import Table, code_of, unstructure
from ..store.analyses import StoredAnalysis
from ..store.folder import RunFolder
from ..store.manifest import Manifest
from ..store.recipe import FIT_KEYS, analysis_behind, deciding, label_of
from .publish import publish
from .stored_samples import EarlierAnalysis, StoredSample
from .writer import RunWriter


@default_settings()
def analyze_run(
    run: RunFolder,
    spec: AnalysisSpec,
    registry: Registry,
    *,
    skip_damaged: bool = False,
    asked: Table | None = None,
) -> list[Row]:
    """The `rg analyze` command. Returns the summary. `asked` is the analysis of an `rg run`."""
    run.check_records_present()
    spec = attrs.evolve(spec, trackers=())
    writer = RunWriter(run, spec, Pipeline(spec.analysis, spec.seed), registry)
    try:
        return _analyze_in_place(writer, skip_damaged, asked)
    except BusyError:
        return _analyze_live_run(writer, skip_damaged)


def _analyze_in_place(writer: RunWriter, skip_damaged: bool, asked: Table | None) -> list[Row]:
    with writer.claimed():
        writer.manifest = writer.folder.manifest()
        writer.manifest.launch_analysis = asked or writer.manifest.launch_analysis
        replace_analysis(writer, skip_damaged=skip_damaged)
        return publish(writer.folder, writer.registry)


def _analyze_live_run(writer: RunWriter, skip_damaged: bool) -> list[Row]:
    """The run has another writer, so the analysis is built elsewhere, and only published here."""
    run = writer.folder
    writer.manifest = run.manifest()
    with tempfile.TemporaryDirectory() as scratch:
        beside = RunWriter(RunFolder(scratch), writer.spec, writer.pipeline, writer.registry)
        with beside.claimed():
            _Replay(writer, skip_damaged).write(beside, 1)
        summary = publish(run, writer.registry, beside.results)
    note("The run is still going. When it ends, its own analysis will replace this one.")
    return summary


def replace_analysis(
    writer: RunWriter, *, skip_damaged: bool = False, allow_gaps: bool = False
) -> None:
    """Build beside the current analysis; writing the manifest is what switches over.

    A row that the run has neither weights nor spectra for is refused, unless `allow_gaps`.
    """
    run = writer.folder
    manifest = writer.manifest
    earlier = run.analyses(manifest.analysis)
    number = manifest.analysis + 1
    try:
        _Replay(writer, skip_damaged).write(writer, number, allow_gaps)
    except BaseException:
        run.remove_analysis(number)
        raise
    manifest.analysis = number
    manifest.spec = manifest.spec | {"analysis": unstructure(writer.spec.analysis)}
    run.write_manifest(manifest)
    writer.tracking.forget_fits()
    if manifest.feedback == analysis_behind(manifest.spec, manifest.spectra_read):
        run.write_spec(manifest.spec)  # otherwise it would no longer give these weights
    with run.publishing():
        for old_number, old in earlier.items():
            if _is_superseded(old, writer):
                run.remove_analysis(old_number)


def _is_superseded(old: StoredAnalysis, writer: RunWriter) -> bool:
    """Whether all of `old` can be made again from the analysis that `writer` has just stored."""
    new = writer.results
    same_code = old.record.test == new.record.test and not old.record.edited(new.record.code)
    return _same_spectra(old, writer) and same_code and old.sampled() <= new.sampled()


def _same_spectra(stored: StoredAnalysis, writer: RunWriter) -> bool:
    return deciding(stored.record.settings, FIT_KEYS) == deciding(writer.record.settings, FIT_KEYS)


class _Replay:
    """Decides, row by row, between the weights that `writer`'s run holds and its spectra."""

    def __init__(self, writer: RunWriter, skip_damaged: bool) -> None:
        run, manifest, analysis = writer.folder, writer.manifest, writer.spec.analysis
        self._path, self._pipeline, self._skip_damaged = run.path, writer.pipeline, skip_damaged
        self._record, stored = writer.record, list(run.analyses(manifest.analysis).values())
        code = code_of(*analysis.spectra, *analysis.nulls, *analysis.metrics)
        self._earlier = [EarlierAnalysis(each, self._record.settings, code) for each in stored]
        self._current = current = run.analysis(manifest.analysis)
        self._same_spectra = _same_spectra(current, writer)
        # With nothing changed at all, the point is to measure again.
        self._only_refit = self._same_spectra and current.record.settings != self._record.settings
        self._stale_code: dict[str, str] = {}
        self._gaps = 0

        held = {at: set(x) for at, x in (writer.sink.contents() if writer.sink else {}).items()}
        analysed = {line["step"] for each in stored for line in each.journal}
        matrices = analysed_matrices(self._pipeline, {m.name: m for m in manifest.matrices})
        last, self._is_inspection = max([0, *held, *analysed]), manifest.kind == "inspection"
        sampling = Sampling.of(self._pipeline, manifest.steps, manifest.steps_per_epoch)
        self._steps = (
            sorted(analysed)
            if self._is_inspection
            else self._sampled(sampling, manifest, {*held, *analysed})
        )
        self._is_recording, self._end = manifest.kind == "recording", manifest.steps
        # Captures are written in the background, so a live or crashed run's fits may be ahead.
        self._captured_until = max(held) if held and manifest.status == "running" else last
        # An inspection's first checkpoints have no rows if every spectrum has a lag.
        unanalysed = range(len(analysed) - len(manifest.sources), 0)
        timeline = [*unanalysed, *self._steps] if self._is_inspection else range(last + 1)
        read = writer.sink.read if writer.sink else lambda step, name: torch.empty(0)
        self._source = Captured(timeline, matrices, held, read)

    def _sampled(self, sampling: Sampling, manifest: Manifest, known: set[int]) -> list[int]:
        """`known` are the steps that the run has weights or spectra of."""
        planned = set(sampling.steps(max(known, default=0)))
        if manifest.kind != "recording":
            return sorted(planned - ({0} - known))  # releases up to 0.2.0 did not sample step 0
        # A job may begin late, or pass over steps; its recorder then samples the next one.
        was, now = self._current.record.settings, self._record.settings
        if all(was.get(key) == now.get(key) for key in CADENCE_KEYS):
            return sorted(planned & known | {line["step"] for line in self._current.journal})
        first = min(known, default=0)
        return sorted(step for step in planned if step >= first)

    def write(self, writer: RunWriter, number: int, allow_gaps: bool = False) -> None:
        writer.results = writer.folder.new_analysis(number, self._record)
        with progress("analysis", len(self._steps)) as advance:
            for done, step in enumerate(self._steps):
                # Gaps that the current analysis has too are no reason to refuse.
                writer.pool.submit(step, self._jobs(step, allow_gaps or self._same_spectra))
                advance(done)
            writer.pool.drain()
        if self._gaps and not self._is_inspection:
            note(f"{self._gaps:,} rows are left out: the run holds no weights or spectra for them.")
        if self._stale_code:
            code = self._record.code | self._stale_code
            writer.results.write_record(attrs.evolve(self._record, code=code))
            note(
                f"The code of {', '.join(self._stale_code)} has changed, but the run holds no "
                "weights to build its spectra from. These fits are of the earlier code's spectra."
            )

    def _jobs(self, step: int, allow_gaps: bool) -> Iterator[Job]:
        stored = {
            (each.row.matrix, each.row.spectrum): each
            for analysis in reversed(self._earlier)
            for each in analysis.at(step)
        }
        may_lack = allow_gaps or step > self._captured_until
        for measurement in measurements(self._source, self._pipeline, step):
            matrix, fresh, kept = measurement.matrix, {}, []
            for label in (*measurement.earlier, *measurement.missing):
                found = stored.get((matrix.name, label))
                if self._should_measure(measurement, label, found):
                    fresh[label] = measurement.earlier[label]
                elif found:
                    kept.append(found.load(self._record.settings))
                    self._stale_code |= found.stale_code
                elif may_lack or self._was_unforeseen(measurement, label):
                    self._gaps += 1
                else:
                    raise InputError(
                        f"{label} of {matrix.name} at step {step} needs weights that {self._path} "
                        "did not capture, and no stored spectra match these settings. The earlier "
                        "results stand."
                    )
            work = functools.partial(self._samples, attrs.evolve(measurement, earlier=fresh), kept)
            yield Job(matrix.entries if fresh else 0, work)

    def _was_unforeseen(self, each: Measurement, label: str) -> bool:
        """Whether a recorder learnt of this sample too late to keep the step that its lag needs."""
        if not (self._is_recording and self._source.holds(each.step, each.matrix)):
            return False
        recorded = self._current.record.settings["spectra"]
        same = {label_of(x) for x in self._record.settings["spectra"] if x in recorded}
        return label in each.missing and (each.step == self._end or label in same)

    def _should_measure(self, each: Measurement, label: str, found: StoredSample | None) -> bool:
        tensor = self._pipeline.published.get(label)
        has_tensor = not tensor or self._source.has_published(each.step, each.matrix, tensor)
        can = label in each.earlier and has_tensor
        return can and not (found and self._only_refit and not found.stale_code)

    def _samples(self, each: Measurement, kept: list[Sample], device: torch.device) -> list[Sample]:
        try:
            fresh = each.samples(device) if each.earlier else []
        except DamagedError as error:
            if not self._skip_damaged:
                advice = "The earlier results stand. --skip-damaged analyses the rest."
                raise DamagedError(f"{error} {advice}") from error
            place, damage = (each.step, each.matrix.name), Unavailable("damaged", str(error))
            fresh = [Sample(*place, label, each.columns(label), damage) for label in each.earlier]
        order = list(self._pipeline.lags)
        return sorted([*fresh, *kept], key=lambda sample: order.index(sample.spectrum))
