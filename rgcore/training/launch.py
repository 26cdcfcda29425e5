"""One launch of a run, from claiming its folder to its report."""

import contextlib
import time
from collections.abc import Callable, Iterable
from typing import Any

import attrs

from ..analysis.analyzer import Analyzer
from ..base.console import note, progress
from ..base.errors import InputError, describe
from ..base.stopwatch import Stopwatch
from ..plugin.registry import Registry
from ..spec.sections import Spec
from ..spec.structure import code_of, unstructure
from ..store.folder import Manifest, RunFolder
from ..store.log import Log
from ..store.manifest import new_manifest
from ..store.weights import load_checkpoint, save_checkpoint, save_weights, weights_of
from ..writing.capture_plan import check_storage
from ..writing.observer import Observer
from ..writing.publish import publish, write_log_tables
from ..writing.replay import Replay, replace_analysis
from .device import choose_device, configured
from .experiment import Experiment
from .loop import Trainer, restore
from .resume import (
    analysis_behind,
    check_identity,
    continuation,
    data_record,
    feedback,
    training_code,
    wanted_analysis,
)
from .stopping import stop_on_signals

SECONDS_BETWEEN_TABLES = 30


def launch(
    spec: Spec,
    run: RunFolder,
    registry: Registry,
    refusal: str | None,
    changed_code: bool,
    *,
    resume: bool,
    allow_large: bool,
) -> list[dict[str, Any]]:
    """Train. Nothing on disk changes until the spec has proved sound. Returns the summary."""
    stopwatch, device = Stopwatch(), choose_device(spec.train.device)
    asked = unstructure(spec.analysis)
    if resume and run.exists():
        spec = _with_added_fits(spec, run.manifest())
    with configured(spec.train, device):
        experiment = Experiment(spec, device)
        held = sum(file.stat().st_size for file in run.captures.rglob("*") if file.is_file())
        allowed = allow_large or (resume and held > 0 and _same_length(run, experiment))
        check_storage(experiment.capture_bytes(), run.captures, allow_large=allowed, reclaimed=held)
        data = data_record(spec, dataset := experiment.dataset)

        def manifest() -> Manifest:
            return _manifest(experiment, registry, data) | {"launch_analysis": asked}

        with run.claimed(refusal):
            if resume and run.exists():
                continuation(run, run.manifest(), spec, changed_code)  # now that we hold it
                this = _Launch(experiment, run, manifest(), stopwatch)
                if state := this.reopen():
                    return this.train(state)
            if run.exists():
                with run.rehearsal() as scratch:
                    _Launch(experiment, scratch, manifest(), Stopwatch()).rehearse()
                experiment = Experiment(spec, device)
                experiment.dataset = dataset
            return _Launch(experiment, run, manifest(), stopwatch).train(None)


def _with_added_fits(spec: Spec, manifest: Manifest) -> Spec:
    """A bootstrap or a trimmed fit that `rg analyze` has added stays."""
    wanted = wanted_analysis(manifest, spec)
    added = {key: wanted[key] for key in ("bootstrap", "drop_largest")}
    return attrs.evolve(spec, analysis=attrs.evolve(spec.analysis, **added))


def _same_length(run: RunFolder, experiment: Experiment) -> bool:
    return run.exists() and bool(run.manifest()["steps"] >= experiment.steps)


def _manifest(experiment: Experiment, registry: Registry, data: dict[str, Any]) -> Manifest:
    spec = experiment.spec
    return new_manifest("training", spec, experiment.matrices, registry, experiment.device) | {
        "steps": experiment.steps,
        "horizon": experiment.horizon,
        "steps_per_epoch": experiment.steps_per_epoch,
        "data": data,
        "model": experiment.model_identity(),
        "precision": spec.train.precision,
        "code": training_code(spec, []),
        "spectra_read": [],
        "feedback": {},
        "earlier_launches": [],
        "charts": [attrs.asdict(c) for each in experiment.interventions for c in each.charts],
    }


class _Launch:
    def __init__(
        self, experiment: Experiment, run: RunFolder, manifest: Manifest, stopwatch: Stopwatch
    ) -> None:
        self.experiment, self.run, self.manifest = experiment, run, manifest
        self.stopwatch, self.log = stopwatch, Log(run)
        self.earlier_seconds: dict[str, float] = {}
        chosen = experiment.spec.capture.sink
        self.sink = chosen.build(run.captures) if chosen else None
        self.tables_written = time.monotonic()
        self.best_written: int | None = None

    def reopen(self) -> dict[str, Any] | None:
        """Check the stored run against this one, and wind it back to its checkpoint."""
        experiment, run, new = self.experiment, self.run, self.manifest
        old, spec = run.manifest(), experiment.spec
        for part in ("data", "model"):
            check_identity(run, old, part, new[part])
        if not run.checkpoint.exists() or run.ledger.foreign([run.checkpoint.name]):
            if old["status"] == "complete":
                raise InputError(f"{run.checkpoint} is gone, so the run cannot be extended.")
            note("There is no checkpoint yet, so the run starts afresh.")
            return None
        state = load_checkpoint(run.checkpoint)
        step = state["step"]
        if experiment.steps <= step and experiment.steps != old["steps"]:
            raise InputError(f"{run.path} has reached step {step}; train.max_steps must be later.")
        restore(experiment, state)  # before anything is removed, since it may fail
        keys = ("started", "device", "device_name", "threads", "versions", "plugins")
        if changed := [key for key in keys[1:] if old[key] != new[key]]:
            note(f"Changed since the last launch: {', '.join(changed)}. The last bits may differ.")
        earlier = {key: old[key] for key in (*keys, "code") if key in old}
        new["earlier_launches"] = [*old["earlier_launches"], earlier]
        unknown = [each.label for each in spec.analysis.spectra] if feedback(old) else []
        self._note_feedback(old.get("spectra_read", unknown))
        new["analysis"], new["step"], self.earlier_seconds = old["analysis"], step, old["seconds"]
        new["spec"]["analysis"], wanted = old["spec"]["analysis"], new["spec"]["analysis"]
        run.write_manifest(new)  # "running" from here on, since what follows removes things

        run.ledger.remove("final.safetensors")
        run.remove_leftovers()
        self.log.rewind(state["log"])
        if self.sink:
            self.sink.forget_after(step)
        for stored in run.analyses(new["analysis"]).values():
            stored.forget_after(step)
        made_by, code = run.analysis(new["analysis"]).code, code_of(spec.analysis)
        if wanted != new["spec"]["analysis"] or made_by | code != code | made_by:
            replace_analysis(
                Replay(run, new, spec.for_analysis(), experiment.method, allow_gaps=True)
            )
        if not experiment.plan.sampling.samples(step):  # sampled only for having been the last
            run.analysis(new["analysis"]).forget_after(step - 1)
        note(f"Resuming from step {step}.")
        return state

    def rehearse(self) -> None:
        """One step, with its evaluation, capture and checkpoint."""
        self.run.begin(self.manifest, {}, self.sink)
        self._run_trainer(None, stop=lambda: True)

    def train(self, state: dict[str, Any] | None) -> list[dict[str, Any]]:
        run, manifest = self.run, self.manifest
        if state is None:
            run.begin(manifest, code_of(self.experiment.spec.analysis), self.sink)
        else:
            run.write_spec(manifest["spec"])
        try:
            with stop_on_signals() as stop:
                status = self._run_trainer(state, stop)
            self._record()
            # Until the report is there, a crash must leave the run resumable.
            with self.stopwatch.phase("report"):
                summary = [] if status == "interrupted" else publish(run, status=status)
            self._record(status=status)
        except BaseException as error:
            status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
            with contextlib.suppress(OSError):  # the disk may be full
                self._record(status=status, error=describe(error))
            raise
        return summary

    def _run_trainer(self, state: dict[str, Any] | None, stop: Callable[[], bool]) -> str:
        experiment, run = self.experiment, self.run
        results = run.analysis(self.manifest["analysis"])
        with Analyzer(experiment.method, results) as analyzer:
            observer = Observer(
                experiment.plan, experiment.method, self.sink, results, analyzer, self.stopwatch
            )
            trainer = Trainer(experiment, observer, self.log, self.stopwatch)
            if state:
                trainer.load_state_dict(state)
                state.clear()
            bar = progress("training", experiment.steps, trainer.step)
            with bar as advance, self.stopwatch.phase("train"):
                status = trainer.run(lambda: self._save(trainer), stop, advance)
            observer.commit()
        if self.sink:
            self.sink.close()
        self.log.commit()
        self._save_best(trainer)
        self._note_feedback(trainer.spectra_read)
        self.manifest |= {"step": trainer.step, "final": trainer.latest}
        if status == "interrupted":
            write_log_tables(run)
        else:
            weights = weights_of(experiment.model.module)
            save_weights(run.claim_file("final.safetensors"), weights, trainer.step)
        return status

    def _save(self, trainer: Trainer) -> None:
        with self.stopwatch.phase("checkpoint"):
            if trainer.spectra_read - set(self.manifest["spectra_read"]):
                self._note_feedback(trainer.spectra_read)
                self._record()  # first, so that no checkpoint has read more than the manifest says
            save_checkpoint(self.run.claim_file("checkpoint.pt"), trainer.state_dict())
            self._save_best(trainer)
            self._record(step=trainer.step)
            if time.monotonic() - self.tables_written > SECONDS_BETWEEN_TABLES:
                write_log_tables(self.run)
                self.tables_written = time.monotonic()

    def _save_best(self, trainer: Trainer) -> None:
        best = self.manifest["best"] = trainer.evaluation.best
        if best and best["step"] != self.best_written:
            weights = trainer.evaluation.best_weights
            save_weights(self.run.claim_file("best.safetensors"), weights, best["step"])
            self.best_written = best["step"]

    def _note_feedback(self, spectra: Iterable[str]) -> None:
        spec, read = self.experiment.spec, sorted({*self.manifest["spectra_read"], *spectra})
        self.manifest |= {"spectra_read": read, "code": training_code(spec, read)}
        self.manifest["feedback"] = analysis_behind(unstructure(spec), read) if read else {}

    def _record(self, **changes: Any) -> None:
        self.manifest |= changes | {"seconds": self.stopwatch.totals(self.earlier_seconds)}
        self.run.write_manifest(self.manifest)
