"""Runs the work for each matrix on its own core, and stores the results in step order."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, Protocol, Self

import attrs
import torch
from torch import Tensor

from ..base.memory import check_memory
from ..kernels.threads import core_count, numpy_threads, worker_pool
from .method import Method, Sample, Stored
from .sampling import GRADIENT

MAX_WORKERS = 16
# A job takes some tens of bytes for each entry. One of over half this runs alone, on every core.
MAX_ENTRIES_AT_ONCE = 2**25
Read = Callable[[int, str], Tensor]  # (step, tensor name)
Result = tuple[Sample, dict[str, Any]]


@attrs.frozen
class Described:
    """A matrix, as the manifest lists it."""

    name: str
    shape: Sequence[int]
    dtype: str
    role: str | None = None
    type: str | None = None
    block: int | None = None
    factors: Sequence[str] = ()

    @property
    def tensors(self) -> Sequence[str]:
        return self.factors or (self.name,)

    @property
    def entries(self) -> int:
        return torch.Size(self.shape).numel()

    def columns(self) -> dict[str, Any]:
        shape = "x".join(map(str, self.shape))
        return {"type": self.type or None, "block": self.block, "shape": shape, "dtype": self.dtype}

    def load(self, read: Read, step: int) -> Stored:
        if self.factors:
            return [read(step, part) for part in self.factors]
        return read(step, self.name)

    def narrowing(self, read: Read) -> Read:
        """For captures: back to the weights' own precision, which decides what is rounding."""
        own = getattr(torch, self.dtype)

        def narrow(step: int, name: str) -> Tensor:
            tensor = read(step, name)
            wider = name == self.name and tensor.dtype.itemsize > own.itemsize
            return tensor.to(own) if wider else tensor

        return narrow


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def check_analysis_memory(method: Method | None, matrices: Iterable[Described]) -> None:
    """With no method, for the cheapest analysis that there is."""
    spectra = [spectrum for _, spectrum in method.spectra] if method else []
    nulls = [null for _, null in method.nulls] if method else []
    tested = [s for s in spectra if any(s.subject in null.subjects for null in nulls)]

    def least_bytes(matrix: Described) -> int:
        rows, width = matrix.shape[0], getattr(torch, matrix.dtype).itemsize
        # The weights, two shuffled copies for a null, and a Gram matrix in the making.
        alone = matrix.entries * width * (3 if tested else 1)
        alone += 12 * min(rows, matrix.entries // rows) ** 2
        if not any(spectrum.lag for spectrum in spectra):
            return int(alone)
        # Both matrices and their difference in float64; for a null, two more.
        doubles = 5 if any(spectrum.lag for spectrum in tested) else 3
        return int(max(alone, matrix.entries * (2 * width + 8 * doubles)))

    if largest := max((m for m in matrices if not m.factors), key=least_bytes, default=None):
        check_memory(
            least_bytes(largest),
            f"Analysing {largest.name} ({largest.columns()['shape']})",
            "Leave it out of the matrices to analyse, or give rg more memory.",
        )


def measure_stored(
    method: Method,
    step: int,
    matrix: Described,
    references: Mapping[str, int | None],
    read: Read,
    has_gradient: bool = False,
) -> list[Sample]:
    """Read what the spectra need, each tensor once, and measure them."""
    loaded = {at: matrix.load(read, at) for at in {step, *references.values()} if at is not None}
    earlier = {label: None if at is None else loaded[at] for label, at in references.items()}
    gradient = read(step, matrix.name + GRADIENT) if has_gradient else None
    samples = method.measure(step, matrix.name, loaded[step], earlier, gradient)
    for sample in samples:
        sample.columns = (
            matrix.columns() | {"step_before": references[sample.spectrum]} | sample.columns
        )
    return samples


@attrs.frozen
class Job:
    entries: int
    work: Callable[[], list[Sample]]


class Results(Protocol):
    def append(self, step: int, results: list[Result]) -> None: ...


class Analyzer:
    def __init__(self, method: Method, results: Results) -> None:
        self._method, self._results = method, results
        self._workers = min(MAX_WORKERS, core_count())
        self._pool = worker_pool(self._workers)
        self._steps: deque[tuple[int, list[Future[list[Result]]]]] = deque()
        self._running: dict[Future[list[Result]], int] = {}
        self._while_busy = contextlib.ExitStack()

    def submit(self, step: int, jobs: Iterable[Job]) -> None:
        """Returns once the last job is under way or next in line."""
        futures: list[Future[list[Result]]] = []
        if not self._steps:
            self._while_busy.close()
            self._while_busy.enter_context(numpy_threads(1))
        for job in jobs:
            if 2 * job.entries > MAX_ENTRIES_AT_ONCE:
                self._make_room(MAX_ENTRIES_AT_ONCE + 1)
                futures.append(Future())
                with torch.no_grad(), numpy_threads(core_count()):
                    futures[-1].set_result(self._run(job))
            else:
                self._make_room(job.entries)
                futures.append(self._pool.submit(self._run, job))
                self._running[futures[-1]] = job.entries
        self._steps.append((step, futures))
        while self._steps and all(future.done() for future in self._steps[0][1]):
            self._store_oldest()

    def drain(self) -> None:
        while self._steps:
            self._store_oldest()
        self._while_busy.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._while_busy.close()

    def _make_room(self, entries: int) -> None:
        while self._running and (
            len(self._running) >= 4 * self._workers
            or sum(self._running.values()) + entries > MAX_ENTRIES_AT_ONCE
        ):
            for future in wait(self._running, return_when=FIRST_COMPLETED).done:
                del self._running[future]

    def _run(self, job: Job) -> list[Result]:
        return [(sample, self._method.fit(sample)) for sample in job.work()]

    def _store_oldest(self) -> None:
        step, futures = self._steps.popleft()
        self._results.append(step, [result for future in futures for result in future.result()])
