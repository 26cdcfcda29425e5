"""The one writer of a run folder. Training, recording, inspection and `rg analyze` all use it.

A writer goes through these states, in this order:

1. Made. It has built its sink and trackers, and has written nothing.
2. Claimed, inside `with writer.claimed():`. It holds the folder's lease, so that no other process
   can write there. The caller may now read the folder and decide what to do with it.
3. Running, after `begin` (a new run) or `rewind` (an earlier run goes on). The manifest says
   "running". Weights come in through `analyse` or `observe`, and other rows through `log`.
   Each `commit` is a point that a later launch can rewind to.
4. Finished, after `finish`. The tables are written, and the manifest has the final status.

If an exception leaves `claimed` while the writer is running, the manifest says "failed" or
"interrupted". If the process is killed, it still says "running", and readers see from the lease
that the run has crashed.
"""

import contextlib
import copy
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import attrs
import torch

from ..analysis.limits import check_analysis_memory
from ..analysis.pipeline import Pipeline
from ..analysis.pool import CPU, AnalysisPool, Job
from ..analysis.rows import Result
from ..base.console import Row, finite_json
from ..base.errors import DamagedError, RgError, describe
from ..base.files import remove_if_empty, user_path
from ..base.stopwatch import Stopwatch
from ..contracts.analysis import Lag, SampledFit, Sink
from ..contracts.weights import GRADIENT, MatrixRef
from ..kernels.devices import analysis_gpus
from ..plugin.options import chosen_step
from ..plugin.registry import Registry
from ..sources.source import WeightSource
from ..spec.sections import AnalysisSpec
from ..spec.structure import code_of, unstructure
from ..store.analyses import AnalysisRecord, StoredAnalysis
from ..store.captures import check_no_other_captures, forget_captures
from ..store.folder import RESULT_TABLES, RunFolder, analysis_files
from ..store.life import tell_plugins
from ..store.log import Log
from ..store.manifest import Kind, Launch, Manifest, listed_by_plugins
from ..store.non_finite import NonFinite, NonFiniteWarnings, find_non_finite
from ..store.recipe import deciding
from ..store.run import Run
from ..store.weights import save_weights, untied_on_cpu
from .backlog import Backlog
from .capture_plan import tensor_names
from .observer import Observer, Snapshot
from .publish import publish
from .source_analysis import SourceAnalysis
from .tracking import Tracking

_FILES_OF_EVERY_RUN = (
    "manifest.json",
    "spec.toml",
    *(f"{table}.csv" for table in RESULT_TABLES),
    *analysis_files(1),
)


@attrs.frozen
class SpectrumNeeds:
    """What a spectrum asks of the weights that it is given."""

    label: str
    lag: Lag  # how many steps back it compares with: 0 for none, or "start" for the first
    tensor: str | None  # what it reads in place of the weights, such as the gradient

    @property
    def chosen_step(self) -> int | None:
        """The step that it compares with, if its lag names one."""
        return chosen_step(self.lag)


class RunWriter:
    """Writes one run folder. The module's docstring gives the order of the calls.

    `home` is the device that the weights are on, if they are live. `files` are the further files
    that this kind of run writes. A new run is refused if a user's own file has such a name.
    """

    manifest: Manifest  # once it is running
    results: StoredAnalysis  # the analysis that fits are added to, once it is running
    pool: AnalysisPool  # while it is claimed

    def __init__(
        self,
        folder: RunFolder,
        spec: AnalysisSpec,
        pipeline: Pipeline,
        registry: Registry,
        home: torch.device | None = None,
        files: Sequence[str] = (),
    ) -> None:
        self.folder = folder
        self.spec = spec
        self.pipeline = pipeline
        self.registry = registry
        self._home = home
        self._files = files

        self.sink: Sink | None = None
        if spec.capture.sink:
            self.sink = spec.capture.sink.build(folder.captures)
        self.tracking = Tracking(spec.trackers, folder, pipeline.columns)
        self.log = Log(folder, self.tracking.add_metrics, self.tracking.wound_back)
        self.warnings = NonFiniteWarnings()
        self.stopwatch = Stopwatch()
        self.gpus = analysis_gpus(spec.analysis.device, home)

        self._backlog = Backlog()
        self._earlier_seconds: dict[str, float] = {}  # that earlier launches spent on each phase
        self._is_running = False

    @classmethod
    def at(
        cls,
        path: str | os.PathLike[str],
        spec: AnalysisSpec,
        registry: Registry,
        home: torch.device | None = None,
        files: Sequence[str] = (),
    ) -> Self:
        """A writer for the folder at `path`, which builds its own pipeline from the spec."""
        pipeline = Pipeline(spec.analysis, spec.seed)
        return cls(RunFolder(path), spec, pipeline, registry, home, files)

    # Before the run. None of these writes anything.

    @property
    def record(self) -> AnalysisRecord:
        """The settings and code of the analysis that this writer makes."""
        analysis = self.spec.analysis
        settings = deciding(unstructure(analysis))
        return AnalysisRecord(settings, code_of(analysis), self.pipeline.columns)

    def needs(self) -> list[SpectrumNeeds]:
        """What each spectrum of the spec asks of the weights."""
        return [
            SpectrumNeeds(label, lag, self.pipeline.published.get(label))
            for label, lag in self.pipeline.lags.items()
        ]

    def check_memory(self, matrices: Iterable[MatrixRef]) -> None:
        """Refuse matrices that are too large to analyse on this machine."""
        check_analysis_memory(self.pipeline, matrices)

    def new_manifest(
        self,
        kind: Kind,
        matrices: Iterable[MatrixRef],
        device: torch.device | None = None,
        **fields: Any,
    ) -> Manifest:
        """The manifest of a run that starts now. By default its device is that of the analysis."""
        if device is None:
            device = self.gpus[0] if self.gpus else CPU
        launch = Launch.now(self.spec, self.registry, device)
        return Manifest.new(kind, self.spec, matrices, launch, **fields)

    def own_files(self) -> set[Path]:
        """The files of rg's that the folder holds now, and that `begin` would remove."""
        return {user_path(self.folder.path / name) for name in self.folder.ledger.names()}

    def stored_manifest(self) -> Manifest | None:
        """The manifest of the run that the folder holds now. None if it is absent or damaged."""
        if not self.folder.exists():
            return None
        try:
            return self.folder.manifest()
        except DamagedError:
            return None

    def can_add_to(self, stored: Manifest) -> bool:
        """Whether the stored run's analysis has the very settings and code of this writer's."""
        current = self.folder.analyses(stored.analysis).get(stored.analysis)
        return current is not None and current.record == self.record

    # Starting.

    @contextlib.contextmanager
    def claimed(self, refusal: str | None = None) -> Iterator[Self]:
        """Be the folder's one writer.

        With a `refusal`, a folder that already holds a run is refused, with that text as advice.
        """
        self.folder.check_claim(refusal)
        self.folder.check_analysis_links()
        self.pool = AnalysisPool(self.pipeline, self._store, self.gpus)
        with self.pool, self.folder.lease.held():
            self.folder.check_claim(refusal)  # again, now that nobody else can be first
            try:
                yield self
            except GeneratorExit:  # the writer was dropped unclosed, which counts as a crash
                raise
            except BaseException as error:
                self._record_failure(error)
                raise

    def begin(self, manifest: Manifest, rehearse: Callable[["RunWriter"], None]) -> None:
        """Start a new run, in place of any that the folder holds.

        The earlier run is removed only after `rehearse` has worked on a writer in a scratch
        folder, so that a mistake in the new spec costs nothing.
        """
        folder = self.folder
        sink_name = manifest.spec["capture"]["use"]
        folder.ledger.check(self._reserved_files())
        folder.check_record_links()
        check_no_other_captures(folder, sink_name, self.sink)

        if folder.exists():
            self._rehearse(manifest, rehearse)
            self._remove_earlier_run(sink_name)

        folder.ledger.claim("manifest.json", "spec.toml")
        self._start(manifest)
        self.results = folder.new_analysis(manifest.analysis, self.record)
        tell_plugins(self.registry, "rg_run_started", Run(folder))

    def rewind(self, manifest: Manifest, rows: Mapping[str, int]) -> None:
        """Go on with the folder's run from `manifest.step`, and forget all that came later.

        `rows` has the number of rows to keep in each table, as `commit` returned it at that step.
        """
        folder = self.folder
        folder.check_record_links()
        self._earlier_seconds = manifest.seconds
        self._start(manifest)  # it says "running" first, since what follows removes things

        folder.ledger.remove("final.safetensors")
        folder.remove_leftovers()
        self.log.rewind(rows)
        if self.sink:
            self.sink.forget_after(manifest.step)
        for stored in folder.analyses(manifest.analysis).values():
            stored.forget_after(manifest.step)

        self.results = folder.analysis(manifest.analysis)
        tell_plugins(self.registry, "rg_run_started", Run(folder))

    # Running.

    def rehearse(self, source: WeightSource) -> None:
        """Show that `analyse` can start, on the smallest matrix of each step. Nothing is stored."""
        SourceAnalysis(self, source).rehearse()

    def analyse(self, source: WeightSource, title: str = "analysis") -> None:
        """Analyse every step of `source` that the folder lacks, under a progress bar."""
        SourceAnalysis(self, source).run(title)

    def unmatched(self, source: WeightSource, step: int) -> list[str]:
        """The matrices of a step that lack a spectrum, since `source` lacks its earlier step."""
        return SourceAnalysis(self, source).unmatched(step)

    def observe(
        self,
        observer: Observer,
        step: int,
        published: Snapshot | None = None,
        failures: Mapping[str, str] | None = None,
    ) -> None:
        """Capture the live weights of this step, and queue their analysis, as the plan says.

        `published` has the tensors that go with the matrices, from `Observer.copy`. `failures` has
        the error of each kind of tensor, such as "momentum", whose publisher raised.
        """
        plan = observer.plan
        stored = plan.captured if plan.stores(step) else []
        analysed = plan.analysed if plan.sampling.needs(step) else []

        with self.stopwatch.phase("capture"):
            weights = observer.copy_matrices([*stored, *analysed])
            others = dict(published or {})
            if GRADIENT in plan.published and plan.sampling.samples(step):
                others |= observer.copy_gradients(analysed)
            if stored and self.sink:
                captured = {name: weights[name] for name in tensor_names(stored)}
                self.sink.append(step, captured | others)

        if analysed:
            observer.keep(step, weights | others)
            if plan.sampling.samples(step):
                self._queue(step, observer.jobs(step, failures or {}), observer.kept_bytes())
        observer.forget_unneeded(step)

    def latest_fit(self, matrix: str, spectrum: str) -> SampledFit | None:
        """The newest fit of that spectrum. It waits for all that has been observed."""
        self._submit_backlog(wait=True)
        row = self.results.latest(matrix, spectrum)
        if row is None:
            return None
        columns = finite_json(row.flat())  # as it would be read back after a resume
        return SampledFit(**attrs.asdict(row.fit), step=row.step, columns=columns)

    def save_final(self, state: Mapping[str, torch.Tensor], step: int) -> None:
        """Write a state dict as final.safetensors, unless a user's own file has that name."""
        for path in self.folder.ledger.claim_vacant(["final.safetensors"]).values():
            save_weights(path, untied_on_cpu(state, copy=False), step)

    def commit(self) -> dict[str, int]:
        """Wait until all that was handed over is on disk. Returns each table's count of rows."""
        self._submit_backlog(wait=True)
        if self.sink:
            with self.stopwatch.phase("capture"):
                self.sink.commit()
        counts = self.log.commit()
        self.tracking.flush()
        return counts

    def save_manifest(self, **changes: Any) -> None:
        """Write the manifest, with these fields changed and the time spent so far."""
        for key, value in changes.items():
            setattr(self.manifest, key, value)
        self.manifest.seconds = self.stopwatch.totals(self._earlier_seconds)
        self.folder.write_manifest(self.manifest)

    def non_finite(self) -> NonFinite | None:
        """What the committed fits and losses show of NaN and infinity, if anything."""
        return find_non_finite(self.folder)

    def finish(self, status: str, *, report: bool = True) -> list[Row]:
        """End the run. With `report`, write the derived files too, and return the summary."""
        self.commit()
        if self.sink:
            self.sink.close()
        self.save_manifest()

        # The status is written last, so that a crash in the report leaves the run resumable.
        summary: list[Row] = []
        with self.stopwatch.phase("report"):
            if report:
                summary = publish(self.folder, self.registry, status=status)
            elif status == "complete":  # an interrupted run gets its tables when it ends
                tell_plugins(self.registry, "rg_temporary_run_finished", self.run())
        self.save_manifest(status=status)
        self._is_running = False
        self.tracking.close(status)
        return summary

    def run(self, scratch: tempfile.TemporaryDirectory[str] | None = None) -> Run:
        """The folder as users read it. A `scratch` folder lasts as long as the result does."""
        return Run(self.folder, scratch)

    def _queue(self, step: int, jobs: list[Job], size: int) -> None:
        self._backlog.add(step, jobs, size)
        if self.gpus or self.manifest.launch.device != "cpu":
            self._submit_backlog(wait=False)
        elif self._backlog.is_full:
            self._submit_backlog(wait=True)

    def _submit_backlog(self, wait: bool) -> None:
        with self.stopwatch.phase("analysis"):
            self._backlog.submit_to(self.pool)
            if wait:
                self.pool.drain()

    def _store(self, step: int, results: list[Result]) -> None:
        """Called by the pool, for each step in order, once all its matrices are fitted."""
        rows = [row for _, row in results]
        self.warnings.see_fits(step, rows)
        # An analysis that is being built beside the current one is sent once it has replaced it.
        if self._is_running and self.results.folder.name == str(self.manifest.analysis):
            self.tracking.add_fits(step, rows)
        self.results.append(step, results)

    def _reserved_files(self) -> list[str]:
        derived = listed_by_plugins(self.registry, "rg_derived_files")
        return [*_FILES_OF_EVERY_RUN, *self._files, *derived]

    def _start(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self._is_running = True
        self.save_manifest(status="running", error=None)
        self.folder.write_spec(manifest.spec)
        self.tracking.start(manifest)

    def _record_failure(self, error: BaseException) -> None:
        status = status_after(error)
        if self._is_running:
            with contextlib.suppress(OSError, RgError):  # the disk may be full
                self.save_manifest(status=status, error=describe(error))
        self.tracking.close(status)

    def _rehearse(self, manifest: Manifest, rehearse: Callable[["RunWriter"], None]) -> None:
        """Begin the same run in a scratch folder, where no tracker or plugin hears of it."""
        untracked = attrs.evolve(self.spec, trackers=())
        with tempfile.TemporaryDirectory(prefix=".rehearsal-", dir=self.folder.path) as scratch:
            trial = RunWriter(RunFolder(scratch), untracked, self.pipeline, Registry(), self._home)
            with trial.claimed():
                trial.begin(copy.copy(manifest), rehearse)
                rehearse(trial)

    def _remove_earlier_run(self, sink_name: str) -> None:
        """Remove all of rg's files but the manifest. A user's own files stay."""
        folder = self.folder

        # These two come first, so that no crash can leave a partly removed run resumable.
        folder.ledger.remove("checkpoint.pt")
        earlier = self.stored_manifest()
        if earlier is not None:
            earlier.status = "failed"
            earlier.error = "it was being overwritten"
            earlier.fingerprint = None
            folder.write_manifest(earlier)

        forget_captures(folder, sink_name, self.sink)
        remove_if_empty(folder.captures)
        for number in folder.analysis_numbers():
            folder.remove_analysis(number)
        folder.remove_leftovers()
        remaining = folder.ledger.names() - {"manifest.json"}
        folder.ledger.remove(*remaining)


def status_after(error: BaseException) -> str:
    """The status of a run that this exception has stopped."""
    if isinstance(error, KeyboardInterrupt | SystemExit):
        return "interrupted"
    return "failed"
