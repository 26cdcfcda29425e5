"""Shares out the CPU. One task to a core beats sharing every small product among the cores."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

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
    total = core_count()
    before = getattr(_this_thread, "spared", 0)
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
    return list(_shared_pool(core_count()).map(function, items))
