"""One launch of a run: from a spec and a folder to a trainer that is ready to step."""

from typing import TYPE_CHECKING, Any

import attrs

from ..base.console import Row, note
from ..base.errors import InputError
from ..base.stopwatch import Stopwatch
from ..kernels.devices import cpu_has_bfloat16
from ..kernels.isolation import own_generators
from ..plugin.registry import Registry
from ..spec.sections import Spec
from ..spec.structure import Table, unstructure
from ..store.folder import RunFolder
from ..store.manifest import Launch, Manifest
from ..store.weights import load_checkpoint
from ..writing.capture_plan import check_storage
from ..writing.publish import write_log_tables
from ..writing.replay import replace_analysis
from ..writing.writer import RunWriter
from .checkpoints import Checkpoints, note_feedback
from .device import configured
from .experiment import Experiment
from .follower import call_followers
from .loop import Trainer
from .ranks import Ranks
from .resume import ResumeCheck, data_record, training_code
from .stopping import stop_on_signals

if TYPE_CHECKING:
    from .start import Permissions

# What a training run writes, beyond the files of every run.
_FILES = (
    "checkpoint.pt",
    "final.safetensors",
    "best.safetensors",
    "log/metrics.jsonl",
    "metrics.csv",
)


def launch(
    spec: Spec, folder: RunFolder, registry: Registry, allowed: "Permissions", ranks: Ranks
) -> list[Row]:
    """Train. Nothing on disk changes until the spec has proved sound. Returns the summary."""
    stopwatch, device, asked = Stopwatch(), ranks.device(spec.train.device), spec.analysis
    if stored := ResumeCheck(folder) if allowed.resume and folder.exists() else None:
        # A bootstrap or a trimmed fit that `rg analyze` has added stays.
        added = {key: stored.merged_analysis(spec)[key] for key in ("bootstrap", "drop_largest")}
        spec = attrs.evolve(spec, analysis=attrs.evolve(asked, **added))
    if spec.train.precision == "bfloat16" and device.type == "cpu" and not cpu_has_bfloat16():
        note('This CPU has no bfloat16 instructions, so train.precision = "float32" is far faster.')
    with configured(spec.train, device):
        experiment = Experiment(spec, device)
        held = sum(file.stat().st_size for file in folder.captures.rglob("*") if file.is_file())
        was_allowed = bool(stored and held and (stored.manifest.steps or 0) >= experiment.steps)
        large = allowed.allow_large_capture or was_allowed
        check_storage(
            experiment.capture_bytes(), folder.captures, allow_large=large, reclaimed=held
        )
        manifest = _manifest(experiment, registry, unstructure(asked), ranks.count)
        writer = RunWriter(
            folder, spec.for_analysis(), experiment.pipeline, registry, device, _FILES
        )
        writer.stopwatch = stopwatch
        trainer = Trainer(experiment, writer, ranks)
        with writer.claimed(allowed.refusal):
            stored = ResumeCheck(folder) if allowed.resume and folder.exists() else None
            if not (stored and _resume(stored, trainer, manifest, allowed.allow_changed_code)):
                writer.begin(manifest, lambda trial: _rehearse(experiment, trial))
            checkpoints = Checkpoints(trainer)
            with stop_on_signals() as stop:
                call_followers(ranks, trainer.learner, manifest.data["identity"])
                status = trainer.run(checkpoints.save, stop)
            checkpoints.save_results(status)
            if status == "interrupted":
                write_log_tables(folder)
            return writer.finish(status, report=status != "interrupted")


def _manifest(experiment: Experiment, registry: Registry, asked: Table, ranks: int) -> Manifest:
    spec = experiment.spec
    now = Launch.now(spec, registry, experiment.device)
    return Manifest.new(
        "training",
        spec,
        experiment.matrices.values(),
        attrs.evolve(now, code=training_code(spec, []), ranks=ranks),
        steps=experiment.steps,
        horizon=experiment.horizon,
        steps_per_epoch=experiment.steps_per_epoch,
        data=data_record(spec, experiment.dataset),
        model=experiment.model_identity(),
        precision=spec.train.precision,
        launch_analysis=asked,
        charts=[chart for each in experiment.interventions for chart in each.charts],
    )


def _rehearse(experiment: Experiment, writer: RunWriter) -> None:
    """One step of a twin, with its evaluation, capture and checkpoint."""
    with own_generators():
        twin = Experiment(experiment.spec, experiment.device)
        twin.dataset = experiment.dataset  # which is loaded
        trainer = Trainer(twin, writer, Ranks())
        trainer.run(Checkpoints(trainer).save, stop=lambda: True)


def _resume(stored: ResumeCheck, trainer: Trainer, new: Manifest, changed_code: bool) -> bool:
    """Wind the stored run back to its checkpoint, and load that. False if it never had one."""
    folder = stored.folder
    old = stored.manifest
    writer = trainer.writer
    spec = trainer.experiment.spec
    stored.continuation(spec, changed_code)  # again, now that nobody else can change it
    stored.check_identity("data", new.data)
    stored.check_identity("model", new.model)
    folder.check_record_links()
    if not folder.checkpoint.exists() or folder.ledger.foreign([folder.checkpoint.name]):
        if old.step > 0:
            raise InputError(
                f"{folder.checkpoint} is gone, so the run cannot go on from step {old.step}. "
                "Restore it; or, to train from step 0, pass --overwrite or move the run away."
            )
        note("There is no checkpoint yet, so the run starts afresh.")
        return False
    folder.check_records_present()
    state: dict[str, Any] = load_checkpoint(folder.checkpoint)
    step = state["step"]
    if trainer.experiment.steps <= step and new.steps != old.steps:
        raise InputError(f"{folder.path} has reached step {step}; train.max_steps must be later.")
    trainer.load_state_dict(state)  # before anything is removed, since it may fail
    keys = ("device", "device_name", "threads", "ranks", "versions", "plugins")
    changed = [key for key in keys if getattr(old.launch, key) != getattr(new.launch, key)]
    if changed:
        note(f"Changed since the last launch: {', '.join(changed)}. The last bits may differ.")
    new.earlier_launches = [*old.earlier_launches, old.launch]
    new.analysis = old.analysis
    new.step = step
    new.seconds = old.seconds
    note_feedback(new, spec, old.spectra_read)
    same_test = folder.analysis(old.analysis).record.test == writer.record.test
    same_analysis = same_test and stored.has_analysis(writer.spec)
    if not same_analysis:
        new.spec = new.spec | {"analysis": old.spec["analysis"]}  # until the other is there
    writer.rewind(new, state["log"])
    if not same_analysis:
        replace_analysis(writer, allow_gaps=True)
    if not trainer.experiment.plan.sampling.samples(step):  # sampled only for having been the last
        writer.results.forget_after(step - 1)
    trainer.observer.load_state_dict(state["observer"], step)
    note(f"Resuming from step {step}.")
    return True
