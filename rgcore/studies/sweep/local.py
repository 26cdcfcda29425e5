"""Runs tasks in spawned processes on this machine. Each worker loads torch only once."""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, wait

from ...base.console import note
from ...plugin.executors import Task
from ...training.stopping import stop_on_signals
from .task import SweepTask

SECONDS_BETWEEN_LOOKS = 0.5


def run_locally(tasks: Sequence[SweepTask], jobs: int) -> Iterator[tuple[set[Task], set[Task]]]:
    """Yields (active, waiting) now and then. A signal lets the active runs checkpoint."""
    threads, waiting = max(1, _usable_cores() // jobs), deque(tasks)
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
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Worker:
    """A process that runs one task after another."""

    def __init__(self, slot: int, threads: int) -> None:
        self._arguments, self._interrupted = (slot, threads), False
        self.task: SweepTask | None = None
        self._spawn()

    def _spawn(self) -> None:
        context = multiprocessing.get_context("spawn")  # a forked child cannot use tensorstore
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, *self._arguments))
        self.process.start()
        theirs.close()

    def give(self, task: SweepTask) -> None:
        if not self.process.is_alive():
            self._spawn()
        self.task = task
        self.pipe.send(task)

    def collect(self) -> None:
        assert self.task is not None
        try:
            self.pipe.recv()
        except (EOFError, OSError):
            self.process.join()
            if not self._interrupted:
                code = self.process.exitcode
                self.task.fail(f"Its process died with status {code}; memory may have run out.")
        self.task = None

    def interrupt(self) -> None:
        if self.task and not self._interrupted:
            self._interrupted = True
            note(f"Stopping {self.task.arm}, seed {self.task.seed}, at its next step.")
            self.process.terminate()

    def close(self) -> None:
        self.interrupt()
        self.pipe.close()


def _serve(pipe: Connection, slot: int, threads: int) -> None:
    if hasattr(os, "setpgrp"):
        os.setpgrp()  # Ctrl-C then reaches only the parent, which passes it on once
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = str(threads)
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    with contextlib.suppress(EOFError, OSError):
        while True:
            pipe.recv().execute(threads, slot)
            pipe.send(None)


def _stop_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
