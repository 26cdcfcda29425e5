"""Matrix products by the fastest route for the hardware and shapes.

On x86, torch's `@` goes to MKL, which runs at half speed on AMD processors; oneDNN does not. The
route never depends on a timing, so results repeat.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .threads import with_idle_cores

GRAM_BLOCK = 128
_PART_ROWS = 512  # each part packs the other operand anew
_MIRROR_TILE = 64  # rows transposed at a time, few enough to stay in the L1 cache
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


def _by_onednn(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(a, b, bias, "none", [], "")


def times_transpose(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """a @ b^T + bias, outside autograd."""
    if _suits_onednn(a, b):
        # Any other strides send oneDNN to its slow reference kernel.
        dense = b.is_contiguous() or b.stride() == (1, b.shape[0])
        return _by_onednn(a, b if dense else b.contiguous(), bias)
    if bias is not None:
        return nn.functional.linear(a, b, bias)
    if a.is_cpu and a.dtype == b.dtype == torch.float64:  # numpy also sees when b is a
        with np.errstate(all="ignore"):  # torch would not warn of NaN either
            return torch.from_numpy(a.numpy(force=True) @ b.mT.numpy(force=True))
    return a @ b.mT


def times_transpose_in_parts(a: Tensor, b: Tensor) -> Tensor:
    """a @ b^T, outside autograd. Under `map_over_cores`, idle cores take parts of the rows."""
    if not a.is_cpu or b.ndim != 2 or len(a) < 2 * GRAM_BLOCK or torch.get_num_threads() > 1:
        return times_transpose(a, b)
    out = a.new_empty(*a.shape[:-1], len(b))
    count = max(2, len(a) // _PART_ROWS)
    parts = list(zip(out.chunk(count), a.chunk(count), strict=True))
    with_idle_cores(lambda part: part[0].copy_(times_transpose(part[1], b)), parts)
    return out


def gram(x: Tensor) -> Tensor:
    """x @ x^T. For a large matrix on the CPU, only the lower blocks are computed."""
    fewest = GRAM_BLOCK * (2 if torch.get_num_threads() == 1 else 8)  # threads need larger calls
    if not x.is_cpu or x.ndim != 2 or len(x) < fewest or x.dtype != torch.float32:
        return times_transpose(x, x)
    # Slices and copies go through numpy, whose calls cost a tenth of torch's.
    rows = x.contiguous().numpy(force=True)
    multiply = _by_onednn if _HAS_ONEDNN else times_transpose
    out, block = np.empty((len(x), len(x)), np.float32), max(GRAM_BLOCK, len(x) // 8)

    def fill(start: int) -> None:
        stop = start + block
        panel = multiply(torch.from_numpy(rows[start:]), torch.from_numpy(rows[start:stop])).numpy()
        out[start:, start:stop] = panel
        for at in range(stop, len(rows), _MIRROR_TILE):
            out[start:stop, at : at + _MIRROR_TILE] = panel[at - start :][:_MIRROR_TILE].T

    with_idle_cores(fill, range(0, len(rows), block))
    return torch.from_numpy(out)


def symmetric_eigenvalues(matrix: Tensor) -> Tensor:
    """Ascending, of a finite float64 matrix on the CPU."""
    return torch.from_numpy(np.linalg.eigvalsh(matrix.numpy()))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return times_transpose(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        # A second derivative needs products that autograd can follow.
        times = nn.functional.linear if torch.is_grad_enabled() else times_transpose
        return (
            times(grad, weight.T) if ctx.needs_input_grad[0] else None,
            times(grad.flatten(0, -2).T, x.flatten(0, -2).T) if ctx.needs_input_grad[1] else None,
            grad.flatten(0, -2).sum(0) if ctx.needs_input_grad[2] else None,
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, with gradients."""
    if x.ndim < 2 or not _suits_onednn(x, weight) or torch.is_autocast_enabled("cpu"):
        return nn.functional.linear(x, weight, bias)
    y: Tensor = _Linear.apply(x, weight, bias)
    return y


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
