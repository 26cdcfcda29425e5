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

from rgcore import Executor, InputError, JobIds, RgError, SweepInfo, Task, note, require

from .resources import given_options, submitit_parameters

MAX_REQUEUES = 1000
MAX_ARRAY = 1000
MAX_SECONDS_BETWEEN_POLLS = 15
MAX_SILENT_SECONDS = 300
FIRST_PORT, PORTS = 20_000, 10_000  # where ranks meet; below those that Linux hands out
_NOT_PLAIN = re.compile(r"[%\\\x00-\x1f]")  # in a path, a pattern or an escape to Slurm or submitit
_VARIABLES = {"time": "TIMELIMIT", "mem": "MEM_PER_NODE", "array": "ARRAY_INX"}


class _Job:
    """What a node runs."""

    def __call__(self, task: Task) -> None:
        warned = []

        def stop_first(*arguments: Any) -> None:
            warned.append(arguments)
            task.stop()

        # On the signal that warns of preemption or the time limit, submitit would exit at once.
        requeue: Any = signal.signal(signal.SIGUSR2, stop_first)
        _describe_ranks()
        task.execute(int(os.environ.get("SLURM_CPUS_PER_TASK", 1)))
        if warned and task.status() == "interrupted":
            requeue(*warned[0])

    def checkpoint(self, task: Task) -> Any:
        return require("submitit", "slurm").helpers.DelayedSubmission(self, task)


def _describe_ranks() -> None:
    """In the variables that torchrun would set. The tasks of a job are the ranks of its run."""
    job = require("submitit", "slurm").JobEnvironment()
    os.environ.update(
        WORLD_SIZE=str(job.num_tasks),
        RANK=str(job.global_rank),
        # With gpus_per_task, each task sees its own GPU alone.
        LOCAL_RANK=str(0 if "SLURM_GPUS_PER_TASK" in os.environ else job.local_rank),
    )
    if job.num_tasks > 1:
        port = FIRST_PORT + int(os.environ["SLURM_JOB_ID"]) % PORTS
        address = job.hostnames[0] if job.num_nodes > 1 else "127.0.0.1"
        os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(port))


class JobArrays(Executor):
    """Hands tasks to sbatch, and follows their jobs in the queue."""

    def __init__(self, sweep: SweepInfo) -> None:
        known = require("submitit", "slurm").SlurmExecutor._valid_parameters()
        options = given_options(sweep.resources, sweep.jobs, known)
        self.parameters = submitit_parameters(options, sweep.threads, known)
        self._logs, self._given = sweep.logs, frozenset(options)
        if not all(map(shutil.which, ("sbatch", "squeue", "srun"))):
            raise InputError(
                "Slurm's sbatch, squeue and srun are not on PATH. Run this on a login node."
            )

    def run(self, tasks: Sequence[Task], job_ids: JobIds) -> Iterator[tuple[set[Task], set[Task]]]:
        queue, earlier = _queue(), job_ids.read()
        jobs = {task: earlier[task.name] for task in tasks if earlier.get(task.name) in queue}
        new = [task for task in tasks if task not in jobs]
        for start in range(0, len(new), MAX_ARRAY):
            batch = new[start : start + MAX_ARRAY]
            jobs |= dict(zip(batch, self._submit(batch, _queued_jobs(job_ids)), strict=True))
            job_ids.update({task.name: jobs[task] for task in batch})
        note("The jobs go on if you press Ctrl-C. The same command watches them again.")
        started = time.monotonic()
        while True:
            queue = _queue()
            queued = {task for task, job in jobs.items() if job in queue}
            waiting = {task for task in queued if queue[jobs[task]] == "PENDING"}
            for task in jobs.keys() - queued:
                if task.status() == "missing":
                    task.fail(f"Job {jobs[task]} ended before its run began; see {self._logs}.")
            jobs = {task: jobs[task] for task in queued}
            if not jobs and not _queued_jobs(job_ids):
                self._remove_link()
            yield queued - waiting, waiting
            if not jobs:
                return
            time.sleep(min(MAX_SECONDS_BETWEEN_POLLS, 1 + (time.monotonic() - started) / 60))

    @property
    def _plain_logs(self) -> Path:
        """The logs' folder, or the place for a link to it: submitit has no way to escape a path."""
        if not _NOT_PLAIN.search(str(self._logs)):
            return self._logs
        # The nearest folder is the likeliest to be shared with the nodes too.
        nearest = next(path for path in self._logs.parents if not _NOT_PLAIN.search(str(path)))
        name = f".rg-slurm-{hashlib.sha256(bytes(self._logs)).hexdigest()[:12]}"
        return (nearest if os.access(nearest, os.W_OK) else Path.home()) / name

    def _submit(self, tasks: Sequence[Task], others: Iterable[str]) -> list[str]:
        """One array; returns its jobs. `others` are the jobs that the sweep has in the queue."""
        self._logs.mkdir(parents=True, exist_ok=True)
        if not self._plain_logs.exists():
            self._plain_logs.symlink_to(self._logs)
        parameters = self.parameters.copy()
        arrays = sorted({job.partition("_")[0] for job in others})
        if arrays and "array_parallelism" in self._given:  # Slurm limits each array on its own
            conditions = [parameters.get("dependency"), "afterany:" + ":".join(arrays)]
            parameters["dependency"] = ",".join(filter(None, conditions))
        # Without srun, the job must take the shell's place to hear the warning.
        python = ("" if parameters.get("use_srun", True) else "exec ") + shlex.quote(sys.executable)
        submitit = require("submitit", "slurm")
        executor = submitit.SlurmExecutor(self._plain_logs, MAX_REQUEUES, python=python)
        executor.update_parameters(**parameters)
        try:
            with _without_variables_for(self._given | {"array", "signal"}):
                return [job.job_id for job in executor.map_array(_Job(), tasks)]
        except submitit.core.utils.FailedJobError as error:
            raise RgError(f"Slurm refused the jobs: {str(error).strip()}") from error

    def _remove_link(self) -> None:
        if self._plain_logs != self._logs and self._plain_logs.is_symlink():
            self._plain_logs.unlink()


@contextlib.contextmanager
def _without_variables_for(options: Iterable[str]) -> Iterator[None]:
    """sbatch lets a variable such as SBATCH_PARTITION overrule the script."""
    names = ["SBATCH_" + _VARIABLES.get(option, option.upper()) for option in options]
    hidden = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)


def _queued_jobs(job_ids: JobIds) -> set[str]:
    """Of the whole sweep, whichever command submitted them."""
    return set(job_ids.read().values()) & _queue().keys()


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
