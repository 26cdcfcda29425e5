"""Works out which runs of a study are still to do, and has them done."""

from collections import Counter
from pathlib import Path

import attrs

from rgcore import Component, note, safe_name
from rgcore.seams.runs import is_run
from rgcore.seams.specs import (
    Registry,
    Spec,
    check_plan,
    has_ended,
    needs_analysis,
    prepare_data,
    unstructure,
)

from ..arms import Study
from ..executor import Executor, SweepInfo
from .board import watch
from .folder import SweepFolder
from .local import run_locally
from .task import SweepTask, TaskState

Specs = dict[SweepTask, Spec]


def run_sweep(
    study: Study,
    out: Path,
    registry: Registry,
    *,
    executor: Component | None,
    jobs: int | None,
    allow_large_capture: bool,
    allow_changed_code: bool,
) -> list[TaskState]:
    """Returns the state of each run. With no `executor`, the runs are on this machine."""
    folder = SweepFolder(out)
    folder.check_claim()
    study = folder.with_known_names(study)
    specs = _specs_of(study, folder)
    todo = _still_to_do(specs, registry, allow_changed_code)
    earlier = _earlier_runs(folder, study, allow_changed_code)

    # Whatever can be refused is refused before any run starts.
    cluster = None
    if todo:
        if executor:
            cluster = _build(executor, folder, study, jobs)
        check_plan(
            _new_runs(study, todo),
            out,
            allow_large_capture=allow_large_capture,
            on_cluster=cluster is not None,
        )
    # The data is loaded here, since a job may have no network.
    prepare_data({task.folder: spec for task, spec in (specs | earlier).items()})

    with folder.claimed(study, [*earlier, *specs]) as job_ids:
        for task in specs:
            task.error_file.unlink(missing_ok=True)
        if todo:
            updates = cluster.run(todo, job_ids) if cluster else run_locally(todo, jobs or 1)
            watch(list(specs), updates)
    return [task.state() for task in specs]


def _specs_of(study: Study, folder: SweepFolder) -> Specs:
    """The runs go seed by seed, so that a partial sweep already has matched runs."""
    specs = {}
    for seed in study.seeds:
        for arm in study.arms:
            specs[folder.task(arm.name, seed)] = attrs.evolve(arm.spec, seed=seed)
    return specs


def _still_to_do(specs: Specs, registry: Registry, allow_changed_code: bool) -> list[SweepTask]:
    """The tasks that have training or analysis left, each with its whole spec."""
    todo = []
    for task, spec in specs.items():
        is_trained = has_ended(task.folder, spec, allow_changed_code=allow_changed_code)
        if not is_trained or needs_analysis(task.folder, spec, registry):
            table = unstructure(spec)
            todo.append(attrs.evolve(task, table=table, allow_changed_code=allow_changed_code))
    return todo


def _earlier_runs(folder: SweepFolder, study: Study, allow_changed_code: bool) -> Specs:
    """Seeds that the spec no longer lists stay in the sweep if they have ended as it asks."""
    arm_specs = {arm.name: arm.spec for arm in study.arms}
    kept = {}
    for task in folder.tasks():
        if task.arm not in arm_specs or task.seed in study.seeds:
            continue
        spec = attrs.evolve(arm_specs[task.arm], seed=task.seed)
        if has_ended(task.folder, spec, allow_changed_code=allow_changed_code):
            kept[task] = spec
        else:
            note(f"{task.arm}, seed {task.seed}, has not ended, and leaves the sweep.")
    return kept


def _new_runs(study: Study, todo: list[SweepTask]) -> list[tuple[Spec, int]]:
    """The spec of each arm that has work left, and how many of its runs have yet to begin."""
    unfinished = {task.arm for task in todo}
    new = Counter(task.arm for task in todo if not is_run(task.folder))
    return [(arm.spec, new[arm.name]) for arm in study.arms if arm.name in unfinished]


def _build(executor: Component, folder: SweepFolder, study: Study, jobs: int | None) -> Executor:
    info = SweepInfo(
        logs=folder.path.absolute() / safe_name(executor.label),
        jobs=jobs,
        threads=max(arm.spec.train.threads or 1 for arm in study.arms),
        resources=study.settings.slurm,
    )
    return executor.build(info)
