"""Gives each matrix its own core or GPU, and hands the results on in step order."""

import queue
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Self

import attrs
import torch

from ..base.errors import is_out_of_memory
from ..kernels.threads import core_count, worker_pool
from ..plugin.analysis import Unavailable
from .pipeline import Pipeline
from .rows import Result, Sample

MAX_WORKERS = 16
# A job takes some tens of bytes for each entry. One of over half this runs alone, on every core.
MAX_ENTRIES_AT_ONCE = 2**25
JOBS_ON_A_GPU = 2  # one is read and fitted while the other computes
CPU = torch.device("cpu")


@attrs.frozen
class Job:
    """The spectra of one matrix at one step."""

    entries: int  # that it has to read
    measure: Callable[[torch.device], list[Sample]]
    on_done: Callable[[list[Result]], None] = lambda results: None  # in the submitting thread


class AnalysisPool:
    """Runs jobs in bounded memory. `store(step, results)` is called as each step is finished."""

    def __init__(
        self,
        pipeline: Pipeline,
        store: Callable[[int, list[Result]], None],
        gpus: Sequence[torch.device] = (),
        max_entries: int = MAX_ENTRIES_AT_ONCE,
    ) -> None:
        """`max_entries` is how many the CPU's jobs may hold at once."""
        self._max_entries = max_entries
        self._pipeline, self._store, self.gpus = pipeline, store, gpus
        self._free_gpus: queue.SimpleQueue[torch.device] = queue.SimpleQueue()
        for gpu in [*gpus] * JOBS_ON_A_GPU:
            self._free_gpus.put(gpu)
        self._workers = JOBS_ON_A_GPU * len(gpus) or min(MAX_WORKERS, core_count())
        self._threads = worker_pool(self._workers)
        self._steps: deque[tuple[int, list[Future[list[Result]]]]] = deque()
        self._running: dict[Future[list[Result]], Job] = {}

    def submit(self, step: int, jobs: Iterable[Job]) -> None:
        """Returns once the last job is under way or next in line."""
        # The largest go first, so that no worker is left with one when the others have finished.
        by_size = sorted(enumerate(jobs), key=lambda each: -each[1].entries)
        started = {place: self._start(job) for place, job in by_size}
        self._steps.append((step, [started[place] for place in sorted(started)]))
        while self._steps and all(future.done() for future in self._steps[0][1]):
            self._store_oldest()

    def add_finished(self, step: int, results: list[Result]) -> None:
        """Results that were computed elsewhere, such as by other ranks."""
        self.drain()
        self._store(step, results)

    def drain(self) -> None:
        while self._steps:
            self._store_oldest()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _start(self, job: Job) -> Future[list[Result]]:
        alone = not self.gpus and 2 * job.entries > MAX_ENTRIES_AT_ONCE
        while self._running and (alone or not self._has_room(job)):
            self._collect()
        if alone:
            future: Future[list[Result]] = Future()
            with torch.no_grad():
                future.set_result(self._run(job))
        else:
            future = self._threads.submit(self._run, job)
        self._running[future] = job
        return future

    def _has_room(self, job: Job) -> bool:
        entries = job.entries + sum(each.entries for each in self._running.values())
        fits = bool(self.gpus) or entries <= self._max_entries
        return fits and len(self._running) < 4 * self._workers

    def _collect(self) -> None:
        for future in wait(self._running, return_when=FIRST_COMPLETED).done:
            self._running.pop(future).on_done(future.result())

    def _store_oldest(self) -> None:
        step, futures = self._steps.popleft()
        for future in futures:
            while future in self._running:
                self._collect()
        self._store(step, [result for future in futures for result in future.result()])

    def _run(self, job: Job) -> list[Result]:
        samples = (self._on_a_gpu(job) if self.gpus else None) or job.measure(CPU)
        return [(sample, self._pipeline.fit(sample)) for sample in samples]

    def _on_a_gpu(self, job: Job) -> list[Sample] | None:
        """None if the matrix does not fit there, or if a plugin works only on the CPU."""
        gpu = self._free_gpus.get()
        try:
            samples = job.measure(gpu)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return None
        finally:
            self._free_gpus.put(gpu)
        problems = [each.values.status for each in samples if isinstance(each.values, Unavailable)]
        return None if "error" in problems else samples
