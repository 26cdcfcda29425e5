"""Works out which runs of a study are still to do, and has them done."""

from collections import Counter
from pathlib import Path
from typing import Any

import attrs

from ..folder.run_folder import RunFolder
from ..spec.structure import unstructure
from ..training.resume import check_recipe, has_ended
from .arms import Study
from .board import watch
from .folder import SweepFolder
from .local import run_locally
from .slurm import make_executor, run_on_slurm
from .task import Task


def run_sweep(
    study: Study, out: Path, *, executor: str, jobs: int | None, allow_large: bool
) -> list[dict[str, Any]]:
    """Returns the state of each run. Whatever can be refused is refused before any run starts."""
    folder = SweepFolder(out)
    folder.check_claim()
    tasks, todo = [], []
    for seed in study.seeds:  # seed by seed, so that a partial sweep already has matched runs
        for arm in study.arms:
            spec = attrs.evolve(arm.spec, seed=seed, sweep=None)
            tasks.append(task := folder.task(arm.name, seed, unstructure(spec)))
            if (run := RunFolder(task.folder)).exists():
                check_recipe(run, manifest := run.manifest(), spec)
                same_analysis = manifest["spec"]["analysis"] == task.table["analysis"]
                if has_ended(manifest, spec) and same_analysis:
                    task.error_file.unlink(missing_ok=True)
                    continue
            todo.append(task)
    if todo:
        _check_plan(study, todo, out, allow_large)
    with folder.claimed(study):
        for task in todo:
            task.error_file.unlink(missing_ok=True)
        if todo and executor == "slurm":
            threads = max(arm.spec.train.threads or 1 for arm in study.arms)
            resources = {"cpus_per_task": threads} | study.settings.slurm
            watch(tasks, run_on_slurm(todo, folder, make_executor(folder, resources, jobs)))
        elif todo:
            watch(tasks, run_locally(todo, jobs or 1))
    return [task.state() | {"run": task.folder} for task in tasks]


def _check_plan(study: Study, todo: list[Task], out: Path, allow_large: bool) -> None:
    """Builds each arm once, which also finds the mistakes that only a built model shows."""
    from ..analysis.capture_plan import check_storage
    from ..training.preview import preview

    new = Counter(task.arm for task in todo if not RunFolder(task.folder).exists())
    arms = {task.arm for task in todo}
    size = sum(preview(a.spec)["capture_bytes"] * new[a.name] for a in study.arms if a.name in arms)
    check_storage(size, out, allow_large=allow_large)
