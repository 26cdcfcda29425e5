"""Works out which runs of a study are still to do, and has them done."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import attrs

from rgcore.base.console import note
from rgcore.base.files import safe_name
from rgcore.plugin.options import Component
from rgcore.plugin.registry import Registry
from rgcore.spec.sections import Spec
from rgcore.spec.structure import unstructure
from rgcore.store.folder import RunFolder
from rgcore.training.resume import ResumeCheck, data_record

from ..arms import Study
from ..executor import Executor, SweepInfo
from .board import watch
from .folder import SweepFolder
from .local import run_locally
from .task import SweepTask


def run_sweep(
    study: Study,
    out: Path,
    registry: Registry,
    *,
    executor: Component | None,
    jobs: int | None,
    allow_large_capture: bool,
    allow_changed_code: bool,
) -> list[dict[str, Any]]:
    """Returns the state of each run. Whatever can be refused is refused before any run starts.

    With no `executor`, the runs are on this machine.
    """
    folder = SweepFolder(out)
    folder.check_claim()
    study = folder.with_known_names(study)
    specs = {
        folder.task(arm.name, seed): attrs.evolve(arm.spec, seed=seed)
        for seed in study.seeds  # seed by seed, so that a partial sweep already has matched runs
        for arm in study.arms
    }
    todo = []
    for task, spec in specs.items():
        ended = _ended(task, spec, allow_changed_code)
        if not ended or ended.pending_analysis(spec, registry):
            table = unstructure(spec)
            todo.append(attrs.evolve(task, table=table, allow_changed_code=allow_changed_code))
    earlier = _earlier_runs(folder, study, allow_changed_code)
    cluster = _build(executor, folder, study, jobs) if executor and todo else None
    if todo:
        _check_plan(study, todo, out, allow_large_capture, on_cluster=cluster is not None)
    _prepare_data(specs | earlier)
    with folder.claimed(study, [*earlier, *specs]) as job_ids:
        for task in specs:
            task.error_file.unlink(missing_ok=True)
        if todo:
            updates = cluster.run(todo, job_ids) if cluster else run_locally(todo, jobs or 1)
            watch(list(specs), updates)
    return [task.state() | {"run": task.folder} for task in specs]


def _build(executor: Component, folder: SweepFolder, study: Study, jobs: int | None) -> Executor:
    logs = folder.path.absolute() / safe_name(executor.label)
    threads = max(arm.spec.train.threads or 1 for arm in study.arms)
    resources = study.settings.slurm
    return executor.build(SweepInfo(logs=logs, jobs=jobs, threads=threads, resources=resources))


def _ended(task: SweepTask, spec: Spec, changed_code: bool) -> ResumeCheck | None:
    """The task's run, if it has ended. Refuses one that this spec would not have made."""
    if not (folder := RunFolder(task.folder)).exists():
        return None
    stored = ResumeCheck(folder)
    return stored if stored.has_ended(stored.continuation(spec, changed_code)) else None


def _earlier_runs(folder: SweepFolder, study: Study, changed_code: bool) -> dict[SweepTask, Spec]:
    """Seeds that the spec no longer lists stay in the sweep if they have ended as it asks."""
    arms, kept = {arm.name: arm.spec for arm in study.arms}, {}
    for task in folder.tasks():
        if task.arm in arms and task.seed not in study.seeds:
            spec = attrs.evolve(arms[task.arm], seed=task.seed)
            if _ended(task, spec, changed_code):
                kept[task] = spec
            else:
                note(f"{task.arm}, seed {task.seed}, has not ended, and leaves the sweep.")
    return kept


def _prepare_data(specs: dict[SweepTask, Spec]) -> None:
    """Load each data set once, here: a job may have no network, and the data may have changed."""
    records: dict[str, dict[str, Any]] = {}
    for task, spec in specs.items():
        if (key := json.dumps(unstructure(spec.data))) not in records:
            records[key] = data_record(spec, spec.data.build())
        if (run := RunFolder(task.folder)).exists():
            ResumeCheck(run).check_identity("data", records[key])


def _check_plan(
    study: Study, todo: list[SweepTask], out: Path, allow_large: bool, on_cluster: bool
) -> None:
    """Builds each arm once, which also finds the mistakes that only a built model shows."""
    from rgcore.training.preview import preview
    from rgcore.writing.capture_plan import check_storage

    new = Counter(task.arm for task in todo if not RunFolder(task.folder).exists())
    arms = {task.arm for task in todo}
    size = sum(
        preview(a.spec, on_cluster=on_cluster)["capture_bytes"] * new[a.name]
        for a in study.arms
        if a.name in arms
    )
    check_storage(size, out, allow_large=allow_large)
