"""What runs on a node.

Slurm warns a job with SIGUSR2 before it preempts it, or before its time is up. The job then stops
its run at a checkpoint and requeues itself, and the next attempt resumes the run.
"""

import os
import signal
from typing import Any

from rgcore import Task, require

# A job's ranks meet at one of these ports, which are below those that Linux hands out.
FIRST_PORT = 20_000
PORTS = 10_000


class Job:
    """The callable that submitit pickles, and runs once on each rank."""

    def __call__(self, task: Task) -> None:
        warnings = []  # the arguments of each call of the handler

        def stop_at_checkpoint(signal_number: int, frame: Any) -> None:
            warnings.append((signal_number, frame))
            task.stop()

        # submitit's own handler would requeue and exit at once, so it waits until the run stops.
        requeue: Any = signal.signal(signal.SIGUSR2, stop_at_checkpoint)
        _set_rank_variables()
        threads = int(os.environ.get("SLURM_CPUS_PER_TASK", 1))
        task.execute(threads)
        if warnings and task.status() == "interrupted":
            requeue(*warnings[0])

    def checkpoint(self, task: Task) -> Any:
        """Tell submitit what the requeued job is to run: the same task."""
        return require("submitit", "slurm").helpers.DelayedSubmission(self, task)


def _set_rank_variables() -> None:
    """Set the variables that torchrun would. Slurm's tasks of a job are the ranks of its run."""
    job = require("submitit", "slurm").JobEnvironment()
    # With gpus_per_task, each rank sees its own GPU alone.
    local_rank = 0 if "SLURM_GPUS_PER_TASK" in os.environ else job.local_rank
    os.environ["WORLD_SIZE"] = str(job.num_tasks)
    os.environ["RANK"] = str(job.global_rank)
    os.environ["LOCAL_RANK"] = str(local_rank)

    if job.num_tasks > 1:
        port = FIRST_PORT + int(os.environ["SLURM_JOB_ID"]) % PORTS
        os.environ["MASTER_ADDR"] = job.hostnames[0] if job.num_nodes > 1 else "127.0.0.1"
        os.environ["MASTER_PORT"] = str(port)
