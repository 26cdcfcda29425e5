"""Shares out the CPU. One task to a core beats sharing every small product among the cores."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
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
def reserved_cores(cores: int) -> Iterator[None]:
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


def worker_pool(workers: int) -> ThreadPoolExecutor:
    """Threads that each keep torch to one core."""
    own_threads = torch.get_num_threads()
    all_started = threading.Barrier(workers)

    def start(_: int) -> None:
        torch.get_num_threads()  # makes torch set this thread up now, not over our choice later
        torch.set_num_threads(1)
        torch.set_grad_enabled(False)
        all_started.wait()

    pool = ThreadPoolExecutor(workers)
    list(pool.map(start, range(workers)))
    torch.set_num_threads(own_threads)  # the workers have changed the default for new threads
    return pool


_shared_pool = functools.cache(worker_pool)


def map_over_cores(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """`function` of each item, one core to an item, without gradients. Do not nest calls."""
    cores, items = core_count(), list(items)
    pool, unfinished = _shared_pool(cores), items.copy()

    def run(item: T) -> R:
        _this_thread.team = pool, lambda: cores - len(unfinished)
        try:
            return function(item)
        finally:
            unfinished.pop()

    return list(pool.map(run, items))


def with_idle_cores(function: Callable[[T], object], items: Sequence[T]) -> None:
    """Call `function` on each item. Under `map_over_cores`, cores with nothing left join in.

    A timing decides which thread does an item, so the result must not depend on that.
    """
    pool, idle = getattr(_this_thread, "team", (None, lambda: 0))
    left, helpers = iter(items), list[Future[list[object]]]()
    for item in left:
        while pool and len(helpers) < min(idle(), len(items) - 1):
            helpers.append(pool.submit(list, map(function, left)))
        function(item)
    for helper in helpers:
        if not helper.cancel():
            helper.result()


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
