"""Analyses a run again, from its captures where it has them and else from its stored spectra."""

import contextlib
import functools
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

from ..analysis.analyzer import Analyzer, Described, Job, measure_stored
from ..analysis.method import Method, Sample
from ..analysis.sampling import GRADIENT, Sampling
from ..base.console import note, progress
from ..base.errors import DamagedError, InputError
from ..base.lease import BusyError
from ..plugin.analysis import Sink, Unavailable
from ..spec.sections import AnalysisSpec
from ..spec.structure import code_of, unstructure
from ..store.analyses import StoredAnalysis, StoredSpectra
from ..store.folder import Manifest, RunFolder
from ..training.resume import analysis_behind, feedback
from .capture_plan import analysed_matrices
from .publish import publish

Row = dict[str, Any]
FIT_SETTINGS = ("fitter", "drop_largest", "bootstrap")


def analyze_run(
    run: RunFolder,
    spec: AnalysisSpec,
    *,
    skip_damaged: bool = False,
    launch_analysis: dict[str, Any] | None = None,
) -> list[Row]:
    """The `rg analyze` command. Returns the summary. `launch_analysis` is for `rg run`."""
    method = Method(spec.analysis, spec.seed)
    with contextlib.suppress(BusyError), run.lease.held():
        manifest = run.manifest()
        if manifest["kind"] == "training":
            if launch_analysis or manifest["analysis"] == 1:  # 0.2.0 kept no record of it
                manifest["launch_analysis"] = launch_analysis or manifest["spec"]["analysis"]
            manifest["feedback"] = feedback(manifest)
        replace_analysis(Replay(run, manifest, spec, method, skip_damaged=skip_damaged))
        return publish(run)
    with tempfile.TemporaryDirectory() as scratch:
        replay = Replay(run, run.manifest(), spec, method, skip_damaged=skip_damaged)
        summary = publish(run, replay.into(RunFolder(scratch), 1))
    note("The run is still going. When it ends, its own analysis will replace this one.")
    return summary


def replace_analysis(replay: "Replay") -> None:
    """Build beside the current analysis; writing the manifest is what switches over."""
    run, manifest = replay.run, replay.manifest
    earlier, number = run.analyses(manifest["analysis"]), manifest["analysis"] + 1
    try:
        settings = replay.into(run, number).settings
    except BaseException:
        run.remove_analysis(number)
        raise
    manifest["analysis"], manifest["spec"]["analysis"] = number, settings
    run.write_manifest(manifest)
    read = manifest.get("feedback")
    # spec.toml must go on giving these weights.
    if not read or read == analysis_behind(manifest["spec"], manifest.get("spectra_read")):
        run.write_spec(manifest["spec"])
    # Others may hold the only copy of some spectra, so they stay.
    with run.publishing():
        for old_number, old in earlier.items():
            if _without_fit(old.settings) == _without_fit(settings) and not replay.skip_damaged:
                run.remove_analysis(old_number)


def _without_fit(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in FIT_SETTINGS}


class _Shelf:
    """An earlier analysis, read once from start to end."""

    def __init__(self, stored: StoredAnalysis, wanted: Mapping[str, Any]) -> None:
        self.stored, self.code, old = stored, stored.code, stored.settings
        serves = (
            all(item in old[key] for key in ("nulls", "metrics") for item in wanted[key])
            and (old["null_draws"] >= wanted["null_draws"] or not wanted["nulls"])
            and old["max_rounding"] == wanted["max_rounding"]
        )
        same = [spectrum for spectrum in wanted["spectra"] if serves and spectrum in old["spectra"]]
        self._labels = {s.get("label", s["use"].rpartition(":")[2]) for s in same}
        self._records = iter(stored.journal)
        self._record: Row = {"step": -1}

    def rows_at(self, step: int) -> dict[tuple[str, str], Row]:
        while self._record["step"] < step:
            self._record = next(self._records, {"step": float("inf")})
        rows = self._record["rows"] if self._record["step"] == step else []
        return {
            (row["matrix"], row["spectrum"]): row
            for row in rows
            if row["spectrum"] in self._labels and row["status"] != "damaged"
        }


class Replay:
    def __init__(
        self,
        run: RunFolder,
        manifest: Manifest,
        spec: AnalysisSpec,
        method: Method,
        *,
        skip_damaged: bool = False,
        allow_gaps: bool = False,
    ) -> None:
        self.run, self.manifest, self.method = run, manifest, method
        self.skip_damaged, self.settings = skip_damaged, unstructure(spec.analysis)
        self.sink: Sink | None = (
            spec.capture.sink.build(run.captures) if spec.capture.sink else None
        )
        self.held = self.sink.contents() if self.sink else {}
        self.sampling = Sampling.of(method, manifest["steps"], manifest["steps_per_epoch"])
        described = {matrix["name"]: Described(**matrix) for matrix in manifest["matrices"]}
        self.matrices = analysed_matrices(method, described)
        earlier = run.analyses(manifest["analysis"]).values()
        self.shelves = [_Shelf(old, self.settings) for old in earlier]
        self.code = code_of(spec.analysis)
        self.measuring_code = code_of(
            *spec.analysis.spectra, *spec.analysis.nulls, *spec.analysis.metrics
        )
        self.stale: dict[str, str] = {}  # the earlier digests of plugins whose spectra are kept
        current = manifest["spec"]["analysis"]
        same_spectra = _without_fit(current) == _without_fit(self.settings)
        self.refit_only = same_spectra and current != self.settings
        # Gaps that the current analysis has too are no reason to refuse.
        self.allow_gaps, self.gaps = allow_gaps or same_spectra, 0

    def into(self, folder: RunFolder, number: int) -> StoredAnalysis:
        steps = self._steps()
        results = folder.new_analysis(number, self.settings, self.code)
        with (
            Analyzer(self.method, results) as analyzer,
            progress("analysis", len(steps)) as advance,
        ):
            for done, step in enumerate(steps):
                analyzer.submit(step, self._jobs(step))
                advance(done)
            analyzer.drain()
        if self.gaps:
            note(f"{self.gaps:,} rows are left out: the run holds no weights or spectra for them.")
        if self.stale:
            results.write_settings(self.settings, self.code | self.stale)
            note(
                f"The code of {', '.join(self.stale)} has changed, but the run holds no weights to "
                "build its spectra from. These fits are of the spectra that the earlier code made."
            )
        return results

    def _edited(self, shelf: _Shelf) -> dict[str, str]:
        """The plugins that have changed since they made those spectra, with their digests then."""
        return {n: was for n, was in shelf.code.items() if self.measuring_code.get(n, was) != was}

    def _steps(self) -> list[int]:
        analysed = {record["step"] for s in self.shelves for record in s.stored.journal}
        if self.manifest["kind"] == "inspection":
            return sorted(analysed)
        return list(self.sampling.steps(max([0, *self.held, *analysed])))

    def _jobs(self, step: int) -> Iterator[Job]:
        shelved: dict[tuple[str, str], tuple[Row, Any, dict[str, str]]] = {}
        for shelf in reversed(self.shelves):
            spectra = functools.cache(functools.partial(shelf.stored.spectra, step))
            edited = self._edited(shelf)
            shelved |= {key: (row, spectra, edited) for key, row in shelf.rows_at(step).items()}
        references = self.sampling.references(step)
        if self.manifest["kind"] == "inspection":  # its lags count checkpoints, not steps
            references = dict.fromkeys(self.sampling.lags)
        for matrix in self.matrices:
            fresh, kept = {}, {}
            for label, earlier in references.items():
                found = shelved.get((matrix.name, label))
                serves = found and self.refit_only and not found[2]
                if self._captured(step, matrix, label, earlier) and not serves:
                    fresh[label] = earlier
                elif found:
                    kept[label] = self._restore(found[0], found[1]())
                    self.stale |= found[2]
                else:
                    self._gap(step, matrix.name, label)
            work = functools.partial(self._work, step, matrix, fresh, kept)
            yield Job(matrix.entries if fresh else 0, work)

    def _captured(self, step: int, matrix: Described, label: str, earlier: int | None) -> bool:
        needed = [(at, name) for at in (step, earlier) if at is not None for name in matrix.tensors]
        if label in self.sampling.gradient_spectra:
            needed.append((step, matrix.name + GRADIENT))
        return all(name in self.held.get(at, ()) for at, name in needed)

    def _gap(self, step: int, matrix: str, label: str) -> None:
        if not self.allow_gaps:
            raise InputError(
                f"{label} of {matrix} at step {step} needs weights that {self.run.path} did not "
                "capture, and no stored spectra match these settings. The earlier results stand."
            )
        self.gaps += self.manifest["kind"] != "inspection"

    def _restore(self, row: Row, spectra: StoredSpectra) -> Sample:
        sample = Sample(row["step"], row["matrix"], row["spectrum"], row["measured"])
        values = spectra.values(sample.matrix, sample.spectrum)
        sample.values = Unavailable(row["status"], row["reason"]) if values is None else values
        for chosen, _ in self.method.nulls:
            if draws := spectra.draws(sample.matrix, sample.spectrum, chosen.label):
                sample.draws[chosen.label] = draws[: self.method.settings.null_draws]
        return sample

    def _work(
        self, step: int, matrix: Described, fresh: dict[str, int | None], kept: dict[str, Sample]
    ) -> list[Sample]:
        samples = []
        if fresh and self.sink:
            gradient = not self.sampling.gradient_spectra.isdisjoint(fresh)
            read = matrix.narrowing(self.sink.read)
            try:
                samples = measure_stored(self.method, step, matrix, fresh, read, gradient)
            except DamagedError as error:
                if not self.skip_damaged:
                    advice = "The earlier results stand. --skip-damaged analyses the rest."
                    raise DamagedError(f"{error} {advice}") from error
                damage = Unavailable("damaged", str(error))
                samples = [Sample(step, matrix.name, x, matrix.columns(), damage) for x in fresh]
        by_label = kept | {sample.spectrum: sample for sample in samples}
        return [by_label[label] for label in self.sampling.lags if label in by_label]
