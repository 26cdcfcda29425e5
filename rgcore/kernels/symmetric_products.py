"""The matrix products of the Newton-Schulz iteration. Each takes matrices, or stacks of them."""

import torch
from torch import Tensor

from .products import times_transpose

# A symmetric product is computed in panels of at least this many columns.
CPU_PANEL = 128
GPU_PANEL = 256
GPU_PANEL_DEPTH = 2048  # over shorter sums, a GPU would spend more on the copies than it saves


def product(
    a: Tensor,
    b: Tensor,
    plus: Tensor | None = None,
    alpha: float = 1,
    beta: float = 1,
    out: Tensor | None = None,
) -> Tensor:
    """Compute alpha a b^T + beta plus. Without `plus`, compute a b^T."""
    if a.dtype == torch.float32:
        result = times_transpose(a, b)
        if plus is not None:
            if alpha != 1:
                result.mul_(alpha)
            result.add_(plus, alpha=beta)
        if out is None:
            return result
        return out.copy_(result)

    if plus is None:
        multiply = torch.mm if a.ndim == 2 else torch.bmm
        return multiply(a, b.mT, out=out)
    # In 16 bits the sum is part of the product, so that it is rounded once.
    multiply_add = torch.addmm if a.ndim == 2 else torch.baddbmm
    return multiply_add(plus, a, b.mT, alpha=alpha, beta=beta, out=out)


def left_product(p: Tensor, x: Tensor, beta: float = 0) -> Tensor:
    """Compute p x + beta x.

    The result is laid out in memory as x is, so that a tall matrix is never copied transposed.
    """
    is_row_major = x.stride(-1) == 1
    if is_row_major:
        plus = x if beta else None
        return product(p, x.mT, plus, beta=beta)
    plus = x.mT if beta else None
    return product(x.mT, p, plus, beta=beta).mT


def symmetric_product(
    a: Tensor, b: Tensor, plus: Tensor | None = None, alpha: float = 1, beta: float = 1
) -> Tensor:
    """Compute a `product` that is known to be symmetric, with about half of the work.

    Each panel of columns is computed from the diagonal down, and mirrored above the diagonal.
    """
    width = _panel_width(a)
    if width is None:
        return product(a, b, plus, alpha, beta)

    side = a.shape[-2]
    result = a.new_empty(*a.shape[:-1], side)
    for start in range(0, side, width):
        columns = slice(start, start + width)
        added = None if plus is None else plus[..., start:, columns]
        panel = result[..., start:, columns]
        product(a[..., start:, :], b[..., columns, :], added, alpha, beta, out=panel)
        result[..., columns, start + width :] = panel[..., width:, :].mT
    return result


def _panel_width(a: Tensor) -> int | None:
    """How many columns a panel should have, or None if one whole product is faster."""
    side, depth = a.shape[-2:]
    if a.is_cpu:
        min_panels = 2 if torch.get_num_threads() == 1 else 8  # threads need larger calls
        if side < min_panels * CPU_PANEL:
            return None
        return max(CPU_PANEL, side // 8)

    if side < 2 * GPU_PANEL or depth < GPU_PANEL_DEPTH:
        return None
    return GPU_PANEL * max(1, side // (8 * GPU_PANEL))
