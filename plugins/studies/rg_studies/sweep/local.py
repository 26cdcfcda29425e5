"""Runs tasks in spawned processes on this machine. Each worker loads torch only once."""

import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import IO

from rgcore import note
from rgcore.seams.specs import stop_on_signals

from ..executor import Task
from .task import SweepTask

SECONDS_BETWEEN_LOOKS = 0.5
STDERR = 2  # the file descriptor


def run_locally(tasks: Sequence[SweepTask], jobs: int) -> Iterator[tuple[set[Task], set[Task]]]:
    """Yields (active, waiting) now and then. A signal lets the active runs checkpoint."""
    threads = max(1, _usable_cores() // jobs)
    waiting = deque(tasks)
    workers = [_Worker(slot, threads) for slot in range(min(jobs, len(tasks)))]
    with stop_on_signals() as stop:
        try:
            while True:
                if stop():
                    waiting.clear()
                    for worker in workers:
                        worker.interrupt()

                for worker in workers:
                    if waiting and worker.task is None:
                        worker.give(waiting.popleft())

                busy = {worker.pipe: worker for worker in workers if worker.task}
                yield {worker.task for worker in workers if worker.task}, set(waiting)
                if not busy:
                    return

                ready = wait(list(busy), SECONDS_BETWEEN_LOOKS)
                for pipe in busy.keys() & ready:
                    busy[pipe].collect()
        finally:
            for worker in workers:
                worker.close()
            for worker in workers:
                worker.process.join()


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class _Worker:
    """A process that runs one task after another.

    It may end before a task has opened its log, as when it cannot import the caller's script. So
    its standard error goes to a file, whose text is moved to the log when the task is over.
    """

    def __init__(self, slot: int, threads: int) -> None:
        self._slot = slot
        self._threads = threads
        self._interrupted = False
        self._stderr = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115, closed by close()
        self._log_start = 0  # where this attempt at the task begins in its log, in bytes
        self.task: SweepTask | None = None
        self._spawn()

    def _spawn(self) -> None:
        context = multiprocessing.get_context("spawn")  # a forked child cannot use tensorstore
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, self._slot, self._threads))
        with _stderr_to(self._stderr):
            self.process.start()
        theirs.close()

    def give(self, task: SweepTask) -> None:
        """Starts a task, in a new process if the last one has died."""
        if not self.process.is_alive():
            self._spawn()
        self.task = task
        self._log_start = task.log_file.stat().st_size if task.log_file.is_file() else 0
        with contextlib.suppress(ConnectionError):  # it has died already, which `collect` reports
            self.pipe.send(task)

    def collect(self) -> None:
        """Takes back a task that has ended. If its process died, records that as a failure."""
        task = self.task
        assert task is not None
        self.task = None
        try:
            self.pipe.recv()
        except (EOFError, OSError):
            self.process.join()
            self._move_stderr_to_log(task)
            if not self._interrupted:
                task.fail(self._cause_of_death(task))
        else:
            self._move_stderr_to_log(task)

    def _move_stderr_to_log(self, task: SweepTask) -> None:
        self._stderr.seek(0)
        text = self._stderr.read().decode(errors="replace")
        self._stderr.seek(0)
        self._stderr.truncate()
        with contextlib.suppress(OSError), task.open_log() as log:  # the disk may be full
            log.write(text)

    def _cause_of_death(self, task: SweepTask) -> str:
        status = self.process.exitcode
        assert status is not None
        if status >= 0:
            cause = f"Its process exited with status {status}."
        elif -status == signal.SIGKILL:
            cause = "Its process was killed, which the system does when memory runs out."
        else:
            cause = f"Its process ended on signal {-status} ({signal.strsignal(-status)})."

        written = task.log_file.read_bytes()[self._log_start :] if task.log_file.is_file() else b""
        lines = written.decode(errors="replace").strip().splitlines()
        if not lines:
            return cause
        return f"{cause} The last line of {task.log_file} is: {lines[-1]}"

    def interrupt(self) -> None:
        """Asks the running task to checkpoint and stop. It is asked only once."""
        if self.task and not self._interrupted:
            self._interrupted = True
            note(f"Stopping {self.task.arm}, seed {self.task.seed}, at its next step.")
            self.process.terminate()

    def close(self) -> None:
        self.interrupt()
        self.pipe.close()
        self._stderr.close()


@contextlib.contextmanager
def _stderr_to(file: IO[bytes]) -> Iterator[None]:
    """For a child to inherit: multiprocessing has no other way to redirect it from the start."""
    sys.stderr.flush()
    own = os.dup(STDERR)
    os.dup2(file.fileno(), STDERR)
    try:
        yield
    finally:
        os.dup2(own, STDERR)
        os.close(own)


def _serve(pipe: Connection, slot: int, threads: int) -> None:
    """A worker's main loop: executes each task from the pipe, and answers when it has ended."""
    if hasattr(os, "setpgrp"):
        os.setpgrp()  # Ctrl-C then reaches only the parent, which passes it on once
    os.environ["OMP_NUM_THREADS"] = str(threads)
    os.environ["OPENBLAS_NUM_THREADS"] = str(threads)
    threading.Thread(target=_stop_with_parent, daemon=True).start()

    with contextlib.suppress(EOFError, OSError):
        while True:
            task = pipe.recv()
            task.execute(threads, slot)
            pipe.send(None)


def _stop_with_parent() -> None:
    """If the sweep's own process is killed, this run checkpoints and stops too."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
