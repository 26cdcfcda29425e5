"""Matrix products by the fastest route for the hardware and shapes.

On x86, torch's `@` goes to MKL, which leaves an AMD processor's AVX-512 unused and so runs at half
speed; oneDNN does not. The route never depends on a timing, so results repeat.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

GRAM_BLOCK = 128
_MIN_ONEDNN_WORK = 2**21  # multiply-adds; below this, its set-up costs more than it saves
_VECTORS = torch.backends.cpu.get_cpu_capability()
_LONG_SIDE = 2**14  # such as a vocabulary
_HAS_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and _VECTORS in ("AVX2", "AVX512")
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)


def _suits_onednn(a: Tensor, b: Tensor) -> bool:
    return (
        _HAS_ONEDNN
        and a.is_cpu
        and a.dtype == b.dtype == torch.float32
        and b.ndim == 2
        and a.numel() * len(b) >= _MIN_ONEDNN_WORK
        # On one core with AVX2 alone MKL is a seventh faster, unless a side is very long.
        and (
            _VECTORS != "AVX2"
            or torch.get_num_threads() > 1
            or max(*a.shape, *b.shape) >= _LONG_SIDE
        )
    )


def times_transpose(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """a @ b^T + bias, outside autograd."""
    if _suits_onednn(a, b):
        # Gaps in b send oneDNN to its slow reference kernel. A copy in the same order is quick.
        b = b.T.contiguous().T if b.stride(0) == 1 else b.contiguous()
        return torch.ops.mkldnn._linear_pointwise.default(a, b, bias, "none", [], "")
    return a @ b.mT if bias is None else nn.functional.linear(a, b, bias)


def gram(x: Tensor) -> Tensor:
    """x @ x^T. For a large matrix on the CPU, only the lower blocks are computed."""
    if not _suits_panels(x):
        return times_transpose(x, x)
    out = x.new_empty(len(x), len(x))
    for start, stop, panel in _lower_panels(x):
        out[start:, start:stop] = panel
        out[start:stop, stop:] = panel[stop - start :].T
    return out


def add_lower_gram(total: Tensor, x: Tensor) -> Tensor:
    """total += x @ x^T, right only in the lower triangle, which is all that `eigvalsh` reads."""
    if not _suits_panels(x):
        return total.add_(times_transpose(x, x))
    for start, stop, panel in _lower_panels(x):
        total[start:, start:stop].add_(panel)
    return total


def _suits_panels(x: Tensor) -> bool:
    fewest = GRAM_BLOCK * (2 if torch.get_num_threads() == 1 else 8)  # threads need larger calls
    return x.is_cpu and x.ndim == 2 and len(x) >= fewest and x.dtype.itemsize >= 4


def _lower_panels(x: Tensor) -> Iterator[tuple[int, int, Tensor]]:
    """Blocks of columns of x @ x^T, each from the diagonal down."""
    x = x.contiguous() if _suits_onednn(x, x) else x
    block = max(GRAM_BLOCK, len(x) // 8)
    for start in range(0, len(x), block):
        yield start, start + block, times_transpose(x[start:], x[start : start + block])


class _Linear(torch.autograd.Function):
    """A linear layer whose three products all take the faster route."""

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
    """An `nn.Linear` that uses the fastest matrix product for the hardware."""

    def forward(self, input: Tensor) -> Tensor:
        """As in torch."""
        return linear(input, self.weight, self.bias)
