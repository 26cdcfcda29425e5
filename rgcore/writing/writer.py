"""The life cycle of a run folder, for training, the recorder, inspection and replay alike."""

import contextlib
import copy
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import attrs
import torch

from ..analysis.pipeline import Pipeline
from ..analysis.pool import AnalysisPool
from ..analysis.rows import Result
from ..base.console import Row, note
from ..base.errors import DamagedError, RgError, describe
from ..base.files import remove_if_empty
from ..base.stopwatch import Stopwatch
from ..kernels.devices import analysis_gpus
from ..plugin.analysis import Sink
from ..plugin.registry import Registry
from ..spec.sections import AnalysisSpec
from ..spec.structure import code_of, unstructure
from ..store.analyses import AnalysisRecord, StoredAnalysis
from ..store.captures import check_no_other_captures, forget_captures
from ..store.folder import RESULT_TABLES, RunFolder, analysis_files
from ..store.life import tell_plugins
from ..store.log import Log
from ..store.manifest import Manifest
from ..store.non_finite import NonFiniteWarnings, find_non_finite
from ..store.recipe import deciding
from ..store.run import Run
from .publish import publish
from .tracking import Tracking

_ALWAYS_WRITTEN = (
    *("manifest.json", "spec.toml", "report.html", *(f"{table}.csv" for table in RESULT_TABLES)),
    *analysis_files(1),
)
_WRITTEN_BY_KIND = {
    "training": (
        *("checkpoint.pt", "final.safetensors", "best.safetensors"),
        *("log/metrics.jsonl", "metrics.csv"),
    ),
    "recording": ("log/metrics.jsonl", "log/skipped.jsonl", "log/events.jsonl"),
    "inspection": ("log/skipped.jsonl", "log/metrics.jsonl", *analysis_files(0)),
}


class RunWriter:
    """Inside `claimed`: `begin` or `reopen`; then analyse, log and `commit`; then `finish`.

    Making one writes nothing. `home` is the device that the weights are on, if they are live.
    """

    manifest: Manifest
    results: StoredAnalysis

    def __init__(
        self,
        folder: RunFolder,
        spec: AnalysisSpec,
        pipeline: Pipeline,
        registry: Registry,
        home: torch.device | None = None,
    ) -> None:
        self.registry = registry
        self.folder, self.spec, self.pipeline, self._home = folder, spec, pipeline, home
        self.sink: Sink | None = (
            spec.capture.sink.build(folder.captures) if spec.capture.sink else None
        )
        self.tracking = Tracking(spec.trackers, folder, pipeline.columns)
        self.log = Log(folder, self.tracking.add_metrics, self.tracking.wound_back)
        self.warnings = NonFiniteWarnings()
        self.stopwatch = Stopwatch()
        self.gpus = analysis_gpus(spec.analysis.device, home)
        self._earlier_seconds: dict[str, float] = {}
        self._is_running = False

    @property
    def record(self) -> AnalysisRecord:
        """Of the analysis that this writer makes."""
        analysis = self.spec.analysis
        return AnalysisRecord(
            deciding(unstructure(analysis)), code_of(analysis), self.pipeline.columns
        )

    @contextlib.contextmanager
    def claimed(self, refusal: str | None = None) -> Iterator[Self]:
        """Be the folder's one writer. With a `refusal`, it must hold no run yet."""
        self.folder.check_claim(refusal)
        self.folder.check_analysis_links()
        pool = AnalysisPool(self.pipeline, self._store, self.gpus)
        with pool as self.pool, self.folder.lease.held():
            self.folder.check_claim(refusal)  # again, now that nobody else can be first
            try:
                yield self
            except GeneratorExit:  # a recorder that was dropped unclosed
                raise
            except BaseException as error:
                if self._is_running:
                    with contextlib.suppress(OSError, RgError):  # the disk may be full
                        self.save_manifest(status=status_after(error), error=describe(error))
                self.tracking.close(status_after(error))
                raise

    def begin(self, manifest: Manifest, rehearse: Callable[["RunWriter"], None]) -> None:
        """Start from nothing. An earlier run goes only once `rehearse` has worked elsewhere."""
        folder, use = self.folder, manifest.spec["capture"]["use"]
        folder.ledger.check([*_ALWAYS_WRITTEN, *_WRITTEN_BY_KIND[manifest.kind]])
        folder.check_record_links()
        check_no_other_captures(folder, use, self.sink)
        if folder.exists():
            with tempfile.TemporaryDirectory(prefix=".rehearsal-", dir=folder.path) as scratch:
                untracked = attrs.evolve(self.spec, trackers=())
                trial = RunWriter(
                    RunFolder(scratch), untracked, self.pipeline, Registry(), self._home
                )
                with trial.claimed():
                    trial.begin(copy.copy(manifest), rehearse)
                    rehearse(trial)
            self._clear(use)
        folder.ledger.claim("manifest.json", "spec.toml")
        self._start(manifest)
        self.results = folder.new_analysis(manifest.analysis, self.record)
        tell_plugins(self.registry, "rg_run_started", Run(folder))

    def reopen(self, manifest: Manifest, rows: Mapping[str, int]) -> None:
        """Go on from `manifest.step`, when the tables had so many rows. All later goes."""
        folder = self.folder
        folder.check_record_links()
        self._earlier_seconds = manifest.seconds
        self._start(manifest)  # "running" from here on, since what follows removes things
        folder.ledger.remove("final.safetensors")
        folder.remove_leftovers()
        self.log.rewind(rows)
        if self.sink:
            self.sink.forget_after(manifest.step)
        for stored in folder.analyses(manifest.analysis).values():
            stored.forget_after(manifest.step)
        self.results = folder.analysis(manifest.analysis)
        tell_plugins(self.registry, "rg_run_started", Run(folder))

    def commit(self) -> dict[str, int]:
        """Return once all that was handed over is on disk, with the count of each table's rows."""
        with self.stopwatch.phase("analysis"):
            self.pool.drain()
        if self.sink:
            with self.stopwatch.phase("capture"):
                self.sink.commit()
        counts = self.log.commit()
        self.tracking.flush()
        return counts

    def save_manifest(self, **changes: Any) -> None:
        for key, value in changes.items():
            setattr(self.manifest, key, value)
        self.manifest.seconds = self.stopwatch.totals(self._earlier_seconds)
        self.folder.write_manifest(self.manifest)

    def finish(self, status: str, *, report: bool = True) -> list[Row]:
        """Returns the summary, if it has written the tables and the report."""
        self.commit()
        if self.sink:
            self.sink.close()
        if status == "complete" and self.manifest.kind == "recording":
            non_finite = find_non_finite(self.folder)
            if non_finite and non_finite.lasts:
                note(f"The job in {self.folder.path} has diverged. {non_finite.sentence}")
                status = "diverged"
        self.save_manifest()
        with self.stopwatch.phase("report"):  # until it is there, a crash leaves the run resumable
            summary = publish(self.folder, self.registry, status=status) if report else []
        self.save_manifest(status=status)
        self._is_running = False
        self.tracking.close(status)
        return summary

    def _store(self, step: int, results: list[Result]) -> None:
        rows = [row for _, row in results]
        self.warnings.see_fits(step, rows)
        # An analysis that is being built beside the current one is sent once it has replaced it.
        if self._is_running and self.results.folder.name == str(self.manifest.analysis):
            self.tracking.add_fits(step, rows)
        self.results.append(step, results)

    def _start(self, manifest: Manifest) -> None:
        self.manifest, self._is_running = manifest, True
        self.save_manifest(status="running", error=None)
        self.folder.write_spec(manifest.spec)
        self.tracking.start(manifest)

    def _clear(self, use: str) -> None:
        """Remove the earlier run, but for its manifest. A user's own files stay."""
        folder = self.folder
        folder.ledger.remove("checkpoint.pt")  # first, so that no crash can leave it resumable
        with contextlib.suppress(DamagedError):
            old = folder.manifest()
            old.status, old.error, old.fingerprint = "failed", "it was being overwritten", None
            folder.write_manifest(old)
        forget_captures(folder, use, self.sink)
        remove_if_empty(folder.captures)
        for number in folder.analysis_numbers():
            folder.remove_analysis(number)
        folder.remove_leftovers()
        folder.ledger.remove(*folder.ledger.names() - {"manifest.json"})


def status_after(error: BaseException) -> str:
    return "interrupted" if isinstance(error, KeyboardInterrupt | SystemExit) else "failed"
