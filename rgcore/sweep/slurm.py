"""Runs tasks as Slurm job arrays, through submitit.

Progress is read from the run folders and from squeue, never from results or from sacct: a cluster
without accounting could not say that a job was killed.
"""

import getpass
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from typing import Any

from ..console import note
from ..errors import InputError, RgError
from ..extras import require
from ..process import tune_process
from ..training import stopping
from .folder import SweepFolder
from .task import Task

DEFAULTS = {"timeout_min": 240, "name": "rg"}  # at the time limit, a job requeues itself
MAX_REQUEUES = 1000
MAX_ARRAY = 1000
MAX_SECONDS_BETWEEN_POLLS = 15
MAX_SILENT_SECONDS = 300
_UNPREFIXED = (*DEFAULTS, "mem_gb", "nodes", "cpus_per_task", "gpus_per_node", "tasks_per_node")


class _Job:
    def __call__(self, task: Task) -> None:
        tune_process()
        warned = []

        def stop_first(*arguments: Any) -> None:
            warned.append(arguments)
            stopping.requested.set()

        # On the signal that warns of preemption or the time limit, submitit would exit at once.
        requeue: Any = signal.signal(signal.SIGUSR2, stop_first)
        task.execute(int(os.environ.get("SLURM_CPUS_PER_TASK", 1)))
        if warned and task.state()["status"] == "interrupted":
            requeue(*warned[0])

    def checkpoint(self, task: Task) -> Any:
        return require("submitit", "slurm").helpers.DelayedSubmission(self, task)


def make_executor(folder: SweepFolder, resources: dict[str, Any], jobs: int | None) -> Any:
    submitit = require("submitit", "slurm")
    if not (shutil.which("sbatch") and shutil.which("squeue")):
        raise InputError("Slurm's sbatch and squeue are not on PATH. Run this on a login node.")
    executor = submitit.AutoExecutor(
        folder.path.absolute() / "slurm", cluster="slurm", slurm_max_num_timeout=MAX_REQUEUES
    )
    parameters = {
        key if key in _UNPREFIXED else f"slurm_{key.removeprefix('slurm_')}": value
        for key, value in (resources | ({"array_parallelism": jobs} if jobs else {})).items()
    }
    defaults = {"name": DEFAULTS["name"]} if "slurm_time" in parameters else DEFAULTS
    try:
        executor.update_parameters(**(defaults | parameters))
    except (ValueError, NameError, TypeError, AssertionError) as error:
        raise InputError(f"sweep.slurm: {error}") from error
    return executor


def run_on_slurm(
    tasks: Sequence[Task], folder: SweepFolder, executor: Any
) -> Iterator[tuple[set[Task], set[Task]]]:
    """Yields (active, waiting) until none of the tasks' jobs is in the queue."""
    queue = _queue()
    jobs = {task: job for task, job in folder.job_of(list(tasks)).items() if job in queue}
    new = [task for task in tasks if task not in jobs]
    for start in range(0, len(new), MAX_ARRAY):
        batch = new[start : start + MAX_ARRAY]
        try:
            submitted = executor.map_array(_Job(), batch)
        except require("submitit.core.utils", "slurm").FailedJobError as error:
            raise RgError(f"Slurm refused the jobs: {str(error).strip()}") from error
        jobs |= {task: job.job_id for task, job in zip(batch, submitted, strict=True)}
        folder.note_jobs(jobs)
    note("The jobs go on if you press Ctrl-C. The same command watches them again.")
    started = time.monotonic()
    while True:
        queue = _queue()
        queued = {task for task, job in jobs.items() if job in queue}
        waiting = {task for task in queued if queue[jobs[task]] == "PENDING"}
        for task in jobs.keys() - queued:
            if task.state()["status"] == "missing":
                task.fail(f"Job {jobs[task]} ended before its run began; see {executor.folder}.")
        jobs = {task: jobs[task] for task in queued}
        yield queued - waiting, waiting
        if not jobs:
            return
        time.sleep(min(MAX_SECONDS_BETWEEN_POLLS, 1 + (time.monotonic() - started) / 60))


def _queue() -> dict[str, str]:
    """The state of each of this user's jobs."""
    command = ["squeue", "--noheader", "--array", "--all", "--format=%i %T"]
    command.append(f"--user={getpass.getuser()}")
    deadline = time.monotonic() + MAX_SILENT_SECONDS
    while (answer := subprocess.run(command, capture_output=True, text=True)).returncode:
        if time.monotonic() > deadline:
            raise RgError(f"squeue does not answer: {answer.stderr.strip()}")
        time.sleep(MAX_SECONDS_BETWEEN_POLLS)
    return dict(map(str.split, answer.stdout.splitlines()))
