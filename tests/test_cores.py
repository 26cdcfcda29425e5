"""The sharing of cores, and the products that use it."""

import threading

import pytest
import torch
from support import gaussian

from rgcore import kernels
from rgcore.kernels import threads as cores


@pytest.mark.parametrize(("threads", "rows"), [(1, 300), (1, 1100), (2, 300), (2, 1100)])
def test_gram_by_blocks(threads, rows, torch_threads):
    torch_threads(threads)
    x = gaussian(70, rows).T
    torch.testing.assert_close(kernels.gram(x), x @ x.T, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("rows", [10, 256, 301, 1601])
def test_helped_products_give_the_same_bits(rows, torch_threads):
    a, b = gaussian(rows, 200), gaussian(90, 200)

    def products(_):
        return torch.cat([kernels.gram(a), kernels.times_transpose_in_parts(a, b)], dim=1)

    torch_threads(1)
    alone = products(None)
    torch.testing.assert_close(alone, a @ torch.cat([a, b]).T, rtol=1e-5, atol=2e-4)
    torch_threads(3)
    for jobs in (1, 2, 5) * 4:
        assert all(map(alone.equal, cores.map_over_cores(products, range(jobs))))


def test_an_idle_core_joins_in_and_its_error_is_raised(torch_threads):
    torch_threads(2)
    both_at_work = threading.Barrier(2, timeout=30)

    def job(_):
        owner = threading.current_thread()

        def part(_):
            both_at_work.wait()
            if threading.current_thread() is not owner:
                raise LookupError

        cores.with_idle_cores(part, range(2))

    with pytest.raises(LookupError):
        cores.map_over_cores(job, [None])


@pytest.mark.parametrize("threads", [1, 2, 4])
def test_each_item_is_done_once(threads, torch_threads):
    torch_threads(threads)

    def job(count):
        done = []
        cores.with_idle_cores(lambda item: done.append(int(torch.tensor(item))), range(count))
        return sorted(done)

    counts = [3000, 0, 1, 40]
    assert cores.map_over_cores(job, counts) == [list(range(count)) for count in counts]
    assert job(5) == list(range(5))
