"""The products that go through oneDNN, whichever route this processor would take."""

import pytest
import torch
from support import gaussian

from rgcore import kernels

CLOSE = {"rtol": 1e-4, "atol": 1e-3}


@pytest.fixture(autouse=True)
def _as_with_avx512(monkeypatch):
    monkeypatch.setattr("rgcore.kernels.products._VECTORS", "AVX512")


def test_operands_in_either_order_and_with_gaps():
    a, square = gaussian(200, 150), gaussian(150, 150, seed=1)
    for b in (square, square.T, square[20:120], square.T[20:120], gaussian(150, 300)[:, ::2]):
        torch.testing.assert_close(kernels.times_transpose(a, b), a @ b.T, **CLOSE)


def test_linear_and_its_gradients():
    shapes = (3, 100, 150), (90, 150), (90,)
    inputs = [gaussian(*shape, seed=i).requires_grad_() for i, shape in enumerate(shapes)]
    ours, theirs = kernels.linear(*inputs), torch.nn.functional.linear(*inputs)
    torch.testing.assert_close(ours, theirs, **CLOSE)
    outer = gaussian(*ours.shape, seed=3)
    gradients = [torch.autograd.grad(y, inputs, outer) for y in (ours, theirs)]
    torch.testing.assert_close(*gradients, **CLOSE)
