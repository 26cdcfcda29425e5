"""Matrix products by the fastest route for the hardware and shapes. Part of the plugin API.

On x86, torch's `@` goes to MKL, which runs at half speed on AMD processors; oneDNN does not. The
route never depends on a timing, so results repeat.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .cores import core_count, map_over_cores

__all__ = [
    "Linear",
    "core_count",
    "gram",
    "last_product",
    "linear",
    "map_over_cores",
    "symmetric_eigenvalues",
    "times_transpose",
]
GRAM_BLOCK = 128
_MIN_ONEDNN_WORK = 2**21  # multiply-adds; below this, its set-up costs more than it saves
_HAS_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)


def _suits_onednn(a: Tensor, b: Tensor) -> bool:
    return (
        _HAS_ONEDNN
        and a.is_cpu
        and a.dtype == b.dtype == torch.float32
        and b.ndim == 2
        and a.numel() * len(b) >= _MIN_ONEDNN_WORK
    )


def times_transpose(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """a @ b^T + bias, outside autograd."""
    if not _suits_onednn(a, b):
        return a @ b.mT if bias is None else nn.functional.linear(a, b, bias)
    if not (b.is_contiguous() or b.T.is_contiguous()):
        b = b.contiguous()  # other strides send oneDNN to its slow reference kernel
    return torch.ops.mkldnn._linear_pointwise.default(a, b, bias, "none", [], "")


def gram(x: Tensor) -> Tensor:
    """x @ x^T. For a large matrix on the CPU, only the lower blocks are computed."""
    if not x.is_cpu or x.ndim != 2 or len(x) < 2 * GRAM_BLOCK:
        return times_transpose(x, x)
    if x.dtype == torch.float64:
        array = x.numpy()
        return torch.from_numpy(array @ array.T)  # numpy sees the symmetry
    x = x.contiguous()
    out = x.new_empty(len(x), len(x))
    block = max(GRAM_BLOCK, len(x) // 8)
    for start in range(0, len(x), block):
        stop = start + block
        panel = times_transpose(x[start:], x[start:stop])
        out[start:, start:stop] = panel
        out[start:stop, stop:] = panel[block:].T
    return out


def symmetric_eigenvalues(matrix: Tensor) -> Tensor:
    """Ascending, of a finite float64 matrix on the CPU, or of each in a stack."""
    return torch.from_numpy(np.linalg.eigvalsh(matrix.numpy()))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return times_transpose(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        # A second derivative needs products that autograd can follow.
        times = nn.functional.linear if torch.is_grad_enabled() else times_transpose
        return (
            times(grad, weight.T) if ctx.needs_input_grad[0] else None,
            times(grad.flatten(0, -2).T, x.flatten(0, -2).T) if ctx.needs_input_grad[1] else None,
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, with gradients."""
    if x.ndim < 2 or not _suits_onednn(x, weight) or torch.is_autocast_enabled("cpu"):
        return nn.functional.linear(x, weight, bias)
    y: Tensor = _Linear.apply(x, weight)
    return y if bias is None else y + bias


def last_product(layer: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
    """(h, W) with layer(x) = h @ W^T, for a loss that does that product itself. No bias.

    A module that takes an `nn.Linear`'s place offers a `last_product(x)` method.
    """
    own: Any = getattr(layer, "last_product", None)
    return own(x) if own else (x, layer.get_parameter("weight"))


class Linear(nn.Linear):
    """`nn.Linear` on the faster route."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)
