"""Shares out the CPU. One task to a core beats sharing every small product among the cores."""

import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import threadpoolctl
import torch

T = TypeVar("T")
R = TypeVar("R")
_this_thread = threading.local()


def core_count() -> int:
    """The cores that this run may use."""
    return torch.get_num_threads() + getattr(_this_thread, "spared", 0)


@contextlib.contextmanager
def sparing(cores: int) -> Iterator[None]:
    """Keep torch's own operations off some of the cores. Pools still get them all."""
    total, before = core_count(), getattr(_this_thread, "spared", 0)
    try:
        _this_thread.spared = min(cores, total - 1)
        if _this_thread.spared != before:
            torch.set_num_threads(total - _this_thread.spared)
        yield
    finally:
        if _this_thread.spared != before:
            torch.set_num_threads(total - before)
        _this_thread.spared = before


def worker_pool(workers: int, cores_each: int = 1) -> ThreadPoolExecutor:
    """Threads that each keep torch to that many cores."""
    own_threads = torch.get_num_threads()
    all_started = threading.Barrier(workers)

    def start(_: int) -> None:
        torch.get_num_threads()  # makes torch set this thread up now, not over our choice later
        torch.set_num_threads(cores_each)
        torch.set_grad_enabled(False)
        all_started.wait()

    pool = ThreadPoolExecutor(workers)
    list(pool.map(start, range(workers)))
    torch.set_num_threads(own_threads)  # the workers have changed the default for new threads
    return pool


_shared_pool = functools.cache(worker_pool)


def map_over_cores(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """`function` of each item, one core to an item, without gradients. Do not nest calls."""
    return list(_shared_pool(core_count()).map(function, items))


def finish_over_cores(jobs: Sequence[Iterator[Any]], costs: Sequence[float], stages: int) -> None:
    """Exhaust iterators of `stages` equal stages each, one core to a job. The dearest comes first.

    The stages that it would have left once the others are done run on all the cores. Which those
    are follows from the costs, never from a timing.
    """
    alone = math.ceil(stages * sum(costs[1:]) / max(1, core_count() - 1) / costs[0])
    if alone >= stages:
        map_over_cores(list, jobs)
        return
    map_over_cores(list, [itertools.islice(jobs[0], alone), *jobs[1:]])
    if torch.get_num_threads() < core_count():  # raising it would empty oneDNN's cache of kernels
        _shared_pool(1, core_count()).submit(list, jobs[0]).result()
    else:
        with torch.no_grad():
            list(jobs[0])


@contextlib.contextmanager
def numpy_threads(threads: int) -> Iterator[None]:
    """Limit numpy's and scipy's BLAS. Never call it from a worker: only one thread is obeyed."""
    before = [(library, library.get_num_threads()) for library in _numpy_libraries()]
    try:
        for library, _ in before:
            library.set_num_threads(threads)
        yield
    finally:
        for library, own in before:
            library.set_num_threads(own)


@functools.cache
def _numpy_libraries() -> list[Any]:
    import scipy.linalg  # noqa: F401  (only loaded libraries are found)

    found = threadpoolctl.ThreadpoolController().select(user_api="blas")
    torchs = Path(torch.__file__).resolve().parent
    return [x for x in found.lib_controllers if not Path(x.filepath).is_relative_to(torchs)]
