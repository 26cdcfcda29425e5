"""Runs tasks as Slurm job arrays, through submitit.

A task is *waiting* while squeue lists its job as PENDING, *running* while squeue lists it in any
other state, and over once squeue does not list it. Its run folder then says how it went. Neither
submitit's results nor sacct are read: a cluster without accounting could not say that a job was
killed.
"""

import contextlib
import getpass
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rgcore import Executor, InputError, JobIds, RgError, SweepInfo, Task, note, require

from .job import Job
from .resources import given_options, submitit_parameters

MAX_REQUEUES = 1000
MAX_ARRAY = 1000
MAX_SECONDS_BETWEEN_POLLS = 15
MAX_SILENT_SECONDS = 300
# In a path, Slurm or submitit would take these characters for a pattern or an escape.
_NOT_PLAIN = re.compile(r"[%\\\x00-\x1f]")
# sbatch's options whose variable is not SBATCH_ and the option's own name.
_VARIABLES = {"time": "TIMELIMIT", "mem": "MEM_PER_NODE", "array": "ARRAY_INX"}


class JobArrays(Executor):
    """Job arrays, with the resources in [sweep.slurm]. A preempted job requeues itself."""

    def __init__(self, sweep: SweepInfo) -> None:
        known = require("submitit", "slurm").SlurmExecutor._valid_parameters()
        options = given_options(sweep.resources, sweep.jobs, known)
        self.parameters = submitit_parameters(options, sweep.threads, known)
        self._logs = sweep.logs
        self._given = frozenset(options)
        if not all(shutil.which(program) for program in ("sbatch", "squeue", "srun")):
            raise InputError(
                "Slurm's sbatch, squeue and srun are not on PATH. Run this on a login node."
            )

    def run(self, tasks: Sequence[Task], job_ids: JobIds) -> Iterator[tuple[set[Task], set[Task]]]:
        """Submit the tasks, and yield the running and the waiting ones until all are over."""
        jobs = self._ensure_queued(tasks, job_ids)
        note("The jobs go on if you press Ctrl-C. The same command watches them again.")

        started = time.monotonic()
        while True:
            queue = _queue()
            for task, job in jobs.items():
                if job not in queue and task.status() == "missing":
                    task.fail(f"Job {job} ended before its run began; see {self._logs}.")
            jobs = {task: job for task, job in jobs.items() if job in queue}
            if not jobs and not _queued_jobs(job_ids):
                self._remove_link()

            waiting = {task for task, job in jobs.items() if queue[job] == "PENDING"}
            running = jobs.keys() - waiting
            yield running, waiting
            if not jobs:
                return
            # Short sweeps end promptly, and long ones do not burden the scheduler.
            minutes = (time.monotonic() - started) / 60
            time.sleep(min(MAX_SECONDS_BETWEEN_POLLS, 1 + minutes))

    def _ensure_queued(self, tasks: Sequence[Task], job_ids: JobIds) -> dict[Task, str]:
        """Each task's job: the one that an earlier command left in the queue, or a new one."""
        queue = _queue()
        earlier = job_ids.read()
        jobs = {task: earlier[task.name] for task in tasks if earlier.get(task.name) in queue}

        unsubmitted = [task for task in tasks if task not in jobs]
        for start in range(0, len(unsubmitted), MAX_ARRAY):
            array = unsubmitted[start : start + MAX_ARRAY]
            submitted = self._submit(array, _queued_jobs(job_ids))
            jobs.update(zip(array, submitted, strict=True))
            job_ids.update({task.name: jobs[task] for task in array})
        return jobs

    def _submit(self, tasks: Sequence[Task], queued_jobs: Iterable[str]) -> list[str]:
        """Submit one array, and return its jobs. `queued_jobs` are the sweep's other jobs."""
        self._logs.mkdir(parents=True, exist_ok=True)
        if not self._plain_logs.exists():
            self._plain_logs.symlink_to(self._logs)

        parameters = self._parameters_after(queued_jobs)
        python = shlex.quote(sys.executable)
        if not parameters.get("use_srun", True):
            python = f"exec {python}"  # the job must take the shell's place to hear the warning

        submitit = require("submitit", "slurm")
        executor = submitit.SlurmExecutor(self._plain_logs, MAX_REQUEUES, python=python)
        executor.update_parameters(**parameters)
        try:
            with _without_variables_for(self._given | {"array", "signal"}):
                return [job.job_id for job in executor.map_array(Job(), tasks)]
        except submitit.core.utils.FailedJobError as error:
            raise RgError(f"Slurm refused the jobs: {str(error).strip()}") from error

    def _parameters_after(self, queued_jobs: Iterable[str]) -> dict[str, Any]:
        """The parameters of an array that joins these jobs in the queue.

        Slurm limits the running jobs of each array on its own. To keep a limit for the whole
        sweep, a new array waits for the earlier ones.
        """
        parameters = self.parameters.copy()
        arrays = sorted({job.partition("_")[0] for job in queued_jobs})  # a job is ARRAY_INDEX
        if arrays and "array_parallelism" in self._given:
            dependency = "afterany:" + ":".join(arrays)
            if parameters.get("dependency"):
                dependency = f"{parameters['dependency']},{dependency}"
            parameters["dependency"] = dependency
        return parameters

    @property
    def _plain_logs(self) -> Path:
        """The logs' folder, or the place for a link to it: submitit has no way to escape a path."""
        if _is_plain(self._logs):
            return self._logs
        # The nearest folder is the likeliest to be shared with the nodes too.
        folder = next(path for path in self._logs.parents if _is_plain(path))
        if not os.access(folder, os.W_OK):
            folder = Path.home()
        digest = hashlib.sha256(bytes(self._logs)).hexdigest()
        return folder / f".rg-slurm-{digest[:12]}"

    def _remove_link(self) -> None:
        link = self._plain_logs
        if link != self._logs and link.is_symlink():
            link.unlink()


def _is_plain(path: Path) -> bool:
    return not _NOT_PLAIN.search(str(path))


@contextlib.contextmanager
def _without_variables_for(options: Iterable[str]) -> Iterator[None]:
    """Hide the options' variables, since one such as SBATCH_PARTITION overrules the script."""
    hidden = {}
    for option in options:
        variable = "SBATCH_" + _VARIABLES.get(option, option.upper())
        if variable in os.environ:
            hidden[variable] = os.environ.pop(variable)
    try:
        yield
    finally:
        os.environ.update(hidden)


def _queued_jobs(job_ids: JobIds) -> set[str]:
    """The whole sweep's jobs in the queue, whichever command submitted them."""
    return set(job_ids.read().values()) & _queue().keys()


def _queue() -> dict[str, str]:
    """The state of each of this user's jobs. A busy scheduler gets some minutes to answer."""
    user = getpass.getuser()
    command = ["squeue", "--noheader", "--array", "--all", "--format=%i %T", f"--user={user}"]
    deadline = time.monotonic() + MAX_SILENT_SECONDS
    while True:
        answer = subprocess.run(command, capture_output=True, text=True)
        if answer.returncode == 0:
            return dict(line.split() for line in answer.stdout.splitlines())
        if time.monotonic() > deadline:
            raise RgError(f"squeue does not answer: {answer.stderr.strip()}")
        time.sleep(MAX_SECONDS_BETWEEN_POLLS)
