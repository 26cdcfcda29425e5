"""Runs tasks as Slurm job arrays, through submitit.

Progress is read from the run folders and from squeue, never from results or from sacct: a cluster
without accounting could not say that a job was killed.
"""

import contextlib
import getpass
import hashlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs

from ...base.console import note
from ...base.errors import InputError, RgError
from ...base.extras import require
from ...base.process import tune_process
from ...training import stopping
from .folder import SweepFolder
from .resources import given_options, submitit_parameters
from .task import Task

MAX_REQUEUES = 1000
MAX_ARRAY = 1000
MAX_SECONDS_BETWEEN_POLLS = 15
MAX_SILENT_SECONDS = 300
_NOT_PLAIN = re.compile(r"[%\\\x00-\x1f]")  # in a path, a pattern or an escape to Slurm or submitit
_VARIABLES = {"time": "TIMELIMIT", "mem": "MEM_PER_NODE", "array": "ARRAY_INX"}


class _Job:
    """What a node runs."""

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


@attrs.frozen
class Executor:
    """Hands tasks to sbatch. Making one writes nothing."""

    logs: Path
    parameters: dict[str, Any]
    given: frozenset[str]  # the options that the user chose

    @property
    def plain_logs(self) -> Path:
        """`logs`, or the place for a link to it: submitit has no way to escape a path."""
        if not _NOT_PLAIN.search(str(self.logs)):
            return self.logs
        # The nearest folder is the likeliest to be shared with the nodes too.
        nearest = next(path for path in self.logs.parents if not _NOT_PLAIN.search(str(path)))
        name = f".rg-slurm-{hashlib.sha256(bytes(self.logs)).hexdigest()[:12]}"
        return (nearest if os.access(nearest, os.W_OK) else Path.home()) / name

    def submit(self, tasks: Sequence[Task], others: Iterable[str]) -> list[str]:
        """One array; returns its jobs. `others` are the jobs that the sweep has in the queue."""
        self.logs.mkdir(parents=True, exist_ok=True)
        if not self.plain_logs.exists():
            self.plain_logs.symlink_to(self.logs)
        parameters = self.parameters.copy()
        arrays = sorted({job.partition("_")[0] for job in others})
        if arrays and "array_parallelism" in self.given:  # Slurm limits each array on its own
            conditions = [parameters.get("dependency"), "afterany:" + ":".join(arrays)]
            parameters["dependency"] = ",".join(filter(None, conditions))
        # Without srun, the job must take the shell's place to hear the warning.
        python = ("" if parameters.get("use_srun", True) else "exec ") + shlex.quote(sys.executable)
        submitit = require("submitit", "slurm")
        executor = submitit.SlurmExecutor(self.plain_logs, MAX_REQUEUES, python=python)
        executor.update_parameters(**parameters)
        try:
            with _without_variables_for(self.given | {"array", "signal"}):
                return [job.job_id for job in executor.map_array(_Job(), tasks)]
        except submitit.core.utils.FailedJobError as error:
            raise RgError(f"Slurm refused the jobs: {str(error).strip()}") from error

    def remove_link(self) -> None:
        if self.plain_logs != self.logs and self.plain_logs.is_symlink():
            self.plain_logs.unlink()


@contextlib.contextmanager
def _without_variables_for(options: Iterable[str]) -> Iterator[None]:
    """sbatch lets a variable such as SBATCH_PARTITION overrule the script."""
    names = ["SBATCH_" + _VARIABLES.get(option, option.upper()) for option in options]
    hidden = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)


def make_executor(
    folder: SweepFolder, resources: dict[str, Any], jobs: int | None, threads: int = 1
) -> Executor:
    """A job gets `threads` CPUs, unless `resources` says otherwise."""
    known = require("submitit", "slurm").SlurmExecutor._valid_parameters()
    options = given_options(resources, jobs, known)
    parameters = submitit_parameters(options, threads, known)
    if not all(map(shutil.which, ("sbatch", "squeue", "srun"))):
        raise InputError(
            "Slurm's sbatch, squeue and srun are not on PATH. Run this on a login node."
        )
    return Executor(folder.path.absolute() / "slurm", parameters, frozenset(options))


def run_on_slurm(
    tasks: Sequence[Task], folder: SweepFolder, executor: Executor
) -> Iterator[tuple[set[Task], set[Task]]]:
    """Yields (active, waiting) until none of the tasks' jobs is in the queue."""
    queue = _queue()
    jobs = {task: job for task, job in folder.job_of(list(tasks)).items() if job in queue}
    new = [task for task in tasks if task not in jobs]
    for start in range(0, len(new), MAX_ARRAY):
        batch = new[start : start + MAX_ARRAY]
        jobs |= dict(zip(batch, executor.submit(batch, _queued_jobs(folder)), strict=True))
        folder.note_jobs(jobs)
    note("The jobs go on if you press Ctrl-C. The same command watches them again.")
    started = time.monotonic()
    while True:
        queue = _queue()
        queued = {task for task, job in jobs.items() if job in queue}
        waiting = {task for task in queued if queue[jobs[task]] == "PENDING"}
        for task in jobs.keys() - queued:
            if task.state()["status"] == "missing":
                task.fail(f"Job {jobs[task]} ended before its run began; see {executor.logs}.")
        jobs = {task: jobs[task] for task in queued}
        if not jobs and not _queued_jobs(folder):
            executor.remove_link()
        yield queued - waiting, waiting
        if not jobs:
            return
        time.sleep(min(MAX_SECONDS_BETWEEN_POLLS, 1 + (time.monotonic() - started) / 60))


def _queued_jobs(folder: SweepFolder) -> set[str]:
    """Of the whole sweep, whichever command submitted them."""
    return set(folder.record()["jobs"].values()) & _queue().keys()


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
