"""The sharing of cores, and the products that depend on their number."""

import threading

import pytest
import torch
from support import gaussian

from rgcore import kernels
from rgcore.kernels.products import add_lower_gram
from rgcore.kernels.threads import reserved_cores


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("threads", "rows"), [(1, 9), (1, 300), (1, 1100), (2, 300), (2, 1100)])
def test_gram_by_blocks(threads, rows, dtype, torch_threads):
    torch_threads(threads)
    x = gaussian(70, rows, dtype=dtype).T
    torch.testing.assert_close(kernels.gram(x), x @ x.T, rtol=1e-5, atol=1e-4)
    total = add_lower_gram(torch.ones(rows, rows, dtype=dtype), x)
    torch.testing.assert_close(total.tril(), (1 + x @ x.T).tril(), rtol=1e-5, atol=1e-4)


def test_each_item_has_one_core_even_when_some_are_reserved(torch_threads):
    torch_threads(2)
    both_at_work = threading.Barrier(2, timeout=30)

    def job(item):
        both_at_work.wait()
        return item, torch.get_num_threads(), torch.is_grad_enabled()

    with reserved_cores(1):
        assert (torch.get_num_threads(), kernels.core_count()) == (1, 2)
        assert kernels.map_over_cores(job, range(4)) == [(item, 1, False) for item in range(4)]
    assert torch.get_num_threads() == 2
