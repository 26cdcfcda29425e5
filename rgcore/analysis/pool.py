"""Gives each matrix its own core or GPU, and hands the results on in step order.

A job goes one of three ways. A small one takes one core, beside others. One for a GPU takes a
thread that feeds that GPU. A large one, or one that has failed on a GPU, runs alone in the
submitting thread, which has every core.
"""

import queue
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Self

import attrs
import torch

from ..base.console import note
from ..base.errors import describe, is_out_of_memory
from ..contracts.analysis import Unavailable
from ..kernels import devices
from ..kernels.threads import core_count, worker_pool
from .pipeline import Pipeline
from .rows import Result, Sample

MAX_WORKERS = 16
# A job takes some tens of bytes for each entry. One of over half this runs alone, on every core.
MAX_ENTRIES_AT_ONCE = 2**25
JOBS_ON_A_GPU = 2  # one is read and fitted while the other computes
JOBS_FOR_EACH_WORKER = 4  # under way or next in line, so that no worker waits for the submitter
CPU = torch.device("cpu")


@attrs.frozen
class Job:
    """The spectra of one matrix at one step."""

    entries: int  # that it has to read
    measure: Callable[[torch.device], list[Sample]]
    on_done: Callable[[list[Result]], None] = lambda results: None  # in the submitting thread


@attrs.define
class _Submitted:
    """A job, and its results once it has them."""

    job: Job
    results: list[Result] | None = None


class _FailedOnGpu(Exception):
    """The matrix does not fit on the GPU, or a plugin's code has failed there."""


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
        self.gpus = gpus
        self._pipeline = pipeline
        self._store = store
        self._max_entries = max_entries

        self._free_gpus: queue.SimpleQueue[torch.device] = queue.SimpleQueue()
        for _ in range(JOBS_ON_A_GPU):
            for gpu in gpus:
                self._free_gpus.put(gpu)
        if gpus:
            self._workers = JOBS_ON_A_GPU * len(gpus)
        else:
            self._workers = min(MAX_WORKERS, core_count())
        self._threads = worker_pool(self._workers)

        self._steps: deque[tuple[int, list[_Submitted]]] = deque()
        self._running: dict[Future[list[Result]], _Submitted] = {}
        self._has_told_of_fallback = False

    def submit(self, step: int, jobs: Iterable[Job]) -> None:
        """Returns once the last job is under way or next in line."""
        submitted = [_Submitted(job) for job in jobs]
        # The largest go first, so that no worker is left with one when the others have finished.
        for each in sorted(submitted, key=lambda each: -each.job.entries):
            self._start(each)
        self._steps.append((step, submitted))

        self._collect(timeout=0)
        while self._steps and self._oldest_is_finished():
            self._store_oldest()

    def add_finished(self, step: int, results: list[Result]) -> None:
        """Results that were computed elsewhere, such as by other ranks."""
        self.drain()
        self._store(step, results)

    def drain(self) -> None:
        """Wait for every job, and store every step."""
        while self._steps:
            while not self._oldest_is_finished():
                self._collect()
            self._store_oldest()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _start(self, submitted: _Submitted) -> None:
        job = submitted.job
        if not self.gpus and 2 * job.entries > MAX_ENTRIES_AT_ONCE:
            while self._running:
                self._collect()
            with torch.no_grad():
                results = self._run_on_cpu(job)
            self._finish(submitted, results)
            return

        while self._running and not self._has_room(job):
            self._collect()
        if self.gpus:
            devices.load_linear_algebra(self.gpus[0])
            future = self._threads.submit(self._run_on_gpu, job)
        else:
            future = self._threads.submit(self._run_on_cpu, job)
        self._running[future] = submitted

    def _has_room(self, job: Job) -> bool:
        if len(self._running) >= JOBS_FOR_EACH_WORKER * self._workers:
            return False
        if self.gpus:
            return True
        held = sum(each.job.entries for each in self._running.values())
        return held + job.entries <= self._max_entries

    def _collect(self, timeout: float | None = None) -> None:
        """Wait until a running job has ended, and take the results of all that have."""
        ended, _ = wait(self._running, timeout, return_when=FIRST_COMPLETED)
        for future in ended:
            submitted = self._running.pop(future)
            try:
                results = future.result()
            except _FailedOnGpu as failure:
                results = self._redo_on_cpu(submitted.job, str(failure))
            self._finish(submitted, results)

    def _finish(self, submitted: _Submitted, results: list[Result]) -> None:
        submitted.results = results
        submitted.job.on_done(results)

    def _oldest_is_finished(self) -> bool:
        _, submitted = self._steps[0]
        return all(each.results is not None for each in submitted)

    def _store_oldest(self) -> None:
        step, submitted = self._steps.popleft()
        results: list[Result] = []
        for each in submitted:
            results += each.results or []
        self._store(step, results)

    def _run_on_cpu(self, job: Job) -> list[Result]:
        return self._fitted(job.measure(CPU))

    def _run_on_gpu(self, job: Job) -> list[Result]:
        gpu = self._free_gpus.get()
        try:
            samples = job.measure(gpu)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            failure: str | None = describe(error)
        else:
            failure = _first_error(samples)
        finally:
            self._free_gpus.put(gpu)

        # Raised out here, since the traceback of the first error holds on to the GPU's tensors.
        if failure:
            raise _FailedOnGpu(failure)
        return self._fitted(samples)

    def _redo_on_cpu(self, job: Job, failure: str) -> list[Result]:
        """The manifest names the GPU, so these rows say where they were really computed."""
        with torch.no_grad():
            samples = job.measure(CPU)
        if _first_error(samples) == failure:  # so the GPU was not the cause
            return self._fitted(samples)

        for sample in samples:
            sample.columns = sample.columns | {"redone_on": "cpu"}
        if samples and not self._has_told_of_fallback:
            self._has_told_of_fallback = True
            note(
                f"{samples[0].matrix} failed on the GPU ({failure}), so it was analysed on the "
                "CPU. Any others like it will be too; the column redone_on of fits.csv marks them."
            )
        return self._fitted(samples)

    def _fitted(self, samples: list[Sample]) -> list[Result]:
        return [(sample, self._pipeline.fit(sample)) for sample in samples]


def _first_error(samples: list[Sample]) -> str | None:
    """The reason of the first sample whose spectrum, null or metric has raised."""
    for sample in samples:
        if isinstance(sample.values, Unavailable) and sample.values.status == "error":
            return sample.values.reason
    return None
