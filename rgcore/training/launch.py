"""One launch of a run: from a spec and a folder to a trainer, and from there to the results."""

from typing import TYPE_CHECKING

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
from .probing.stored import StoredModel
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
# The fields of a launch that may change the last bits of a result.
_ENVIRONMENT = ("device", "device_name", "threads", "ranks", "versions", "plugins")


def launch(
    spec: Spec, folder: RunFolder, registry: Registry, allowed: "Permissions", ranks: Ranks
) -> list[Row]:
    """Train. Nothing on disk changes until the spec has proved sound. Returns the summary."""
    stopwatch = Stopwatch()
    device = ranks.device(spec.train.device)
    asked_analysis = unstructure(spec.analysis)
    stored = ResumeCheck.if_resuming(folder, allowed.resume)
    if stored:
        spec = stored.with_added_fits(spec)
    if spec.train.precision == "bfloat16" and device.type == "cpu" and not cpu_has_bfloat16():
        note('This CPU has no bfloat16 instructions, so train.precision = "float32" is far faster.')

    with configured(spec.train, device):
        experiment = Experiment(spec, device)
        _check_room_for_captures(experiment, folder, stored, allowed)
        manifest = _new_manifest(experiment, registry, asked_analysis, ranks)
        writer = RunWriter(
            folder, spec.for_analysis(), experiment.pipeline, registry, device, _FILES
        )
        writer.stopwatch = stopwatch
        trainer = Trainer(experiment, writer, ranks)

        with writer.claimed(allowed.refusal):
            _resume_or_begin(trainer, manifest, allowed)
            return _train_and_finish(trainer, manifest.data["identity"])


def _train_and_finish(trainer: Trainer, data_identity: str) -> list[Row]:
    checkpoints = Checkpoints(trainer)
    with stop_on_signals() as stop:
        call_followers(trainer.ranks, trainer.learner, data_identity)
        status = trainer.run(checkpoints.save, stop)

    checkpoints.save_results(status)
    if status == "interrupted":
        write_log_tables(trainer.writer.folder)
    return trainer.writer.finish(status, report=status != "interrupted")


def _check_room_for_captures(
    experiment: Experiment, folder: RunFolder, stored: ResumeCheck | None, allowed: "Permissions"
) -> None:
    files = [file for file in folder.captures.rglob("*") if file.is_file()]
    held = sum(file.stat().st_size for file in files)

    allow_large = allowed.allow_large_capture
    if stored and held and (stored.manifest.steps or 0) >= experiment.steps:
        allow_large = True  # the user has allowed this much already
    needed = experiment.capture_bytes()
    check_storage(needed, folder.captures, allow_large=allow_large, reclaimed=held)


def _new_manifest(
    experiment: Experiment, registry: Registry, asked_analysis: Table, ranks: Ranks
) -> Manifest:
    spec = experiment.spec
    now = Launch.now(spec, registry, experiment.device)
    charts = []
    for intervention in experiment.interventions:
        charts += list(intervention.charts)
    return Manifest.new(
        "training",
        spec,
        experiment.matrices.values(),
        attrs.evolve(now, code=training_code(spec, []), ranks=ranks.world_size),
        steps=experiment.steps,
        horizon=experiment.horizon,
        steps_per_epoch=experiment.steps_per_epoch,
        data=data_record(spec, experiment.dataset),
        model=experiment.model_identity(),
        precision=spec.train.precision,
        launch_analysis=asked_analysis,
        charts=charts,
    )


def _resume_or_begin(trainer: Trainer, manifest: Manifest, allowed: "Permissions") -> None:
    """Open the run folder, which the writer has claimed."""
    # The stored run is read and checked again, now that nobody else can change it.
    stored = ResumeCheck.if_resuming(trainer.writer.folder, allowed.resume)
    if stored:
        stored.continuation(trainer.experiment.spec, allowed.allow_changed_code)
        stored.check_identity("data", manifest.data)
        stored.check_identity("model", manifest.model)
        stored.folder.check_record_links()
        if stored.has_checkpoint():
            _resume(stored, trainer, manifest)
            return
        note("There is no checkpoint yet, so the run starts afresh.")
    trainer.writer.begin(manifest, lambda trial: _rehearse(trainer.experiment, trial))


def _rehearse(experiment: Experiment, writer: RunWriter) -> None:
    """Take one step of a twin, with its evaluation, capture and checkpoint.

    A spec that fails at its first step then fails before it has replaced another run.
    """
    with own_generators():
        twin = Experiment(experiment.spec, experiment.device)
        twin.dataset = experiment.dataset  # which is loaded
        trainer = Trainer(twin, writer, Ranks())
        trainer.run(Checkpoints(trainer).save, stop=lambda: True)


def _resume(stored: ResumeCheck, trainer: Trainer, new: Manifest) -> None:
    """Load the stored run's checkpoint, and rewind its folder to that step."""
    folder = stored.folder
    old = stored.manifest
    writer = trainer.writer
    experiment = trainer.experiment

    folder.check_records_present()
    state = load_checkpoint(folder.checkpoint)
    step = state["step"]
    if experiment.steps <= step and new.steps != old.steps:
        raise InputError(f"{folder.path} has reached step {step}; train.max_steps must be later.")
    trainer.load_state_dict(state)  # before anything is removed, since it may fail

    _note_changed_environment(old.launch, new.launch)
    new.earlier_launches = [*old.earlier_launches, old.launch]
    new.analysis = old.analysis
    new.step = step
    new.seconds = old.seconds
    note_feedback(new, experiment.spec, old.spectra_read)

    same_test = folder.analysis(old.analysis).record.test == writer.record.test
    if same_test and stored.has_analysis(writer.spec):
        writer.rewind(new, state["log"])
    else:
        # The manifest describes the old analysis until the new one is whole.
        new.spec = new.spec | {"analysis": old.spec["analysis"]}
        writer.rewind(new, state["log"])
        model = StoredModel(folder, writer.registry, is_trusted=True)  # the user has the same spec
        replace_analysis(writer, allow_gaps=True, model=model)

    if not experiment.plan.sampling.samples(step):  # it was sampled only for having been the last
        writer.results.forget_after(step - 1)
    trainer.observation.observer.load_state_dict(state["observer"], step, writer.sink)
    note(f"Resuming from step {step}.")


def _note_changed_environment(old: Launch, new: Launch) -> None:
    changed = [key for key in _ENVIRONMENT if getattr(old, key) != getattr(new, key)]
    if changed:
        note(f"Changed since the last launch: {', '.join(changed)}. The last bits may differ.")
