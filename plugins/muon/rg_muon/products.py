"""The iteration's products, of matrices or of stacks of them."""

import torch
from torch import Tensor

from rgcore.kernels import times_transpose

CPU_PANEL, GPU_PANEL = 128, 256  # the fewest columns
GPU_PANEL_DEPTH = 2048  # over shorter sums, a GPU would spend more on the copies than it saves


def product(
    a: Tensor,
    b: Tensor,
    plus: Tensor | None = None,
    alpha: float = 1,
    beta: float = 1,
    out: Tensor | None = None,
) -> Tensor:
    """alpha a b^T + beta plus; without `plus`, a b^T."""
    if a.dtype == torch.float32:
        result = times_transpose(a, b)
        if plus is not None:
            (result if alpha == 1 else result.mul_(alpha)).add_(plus, alpha=beta)
        return result if out is None else out.copy_(result)
    if plus is None:
        return (torch.mm if a.ndim == 2 else torch.bmm)(a, b.mT, out=out)
    # In 16 bits the sum is part of the product, so that it is rounded once.
    fused = torch.addmm if a.ndim == 2 else torch.baddbmm
    return fused(plus, a, b.mT, alpha=alpha, beta=beta, out=out)


def left_product(p: Tensor, x: Tensor, beta: float = 0) -> Tensor:
    """p x + beta x, laid out as x is, so that a tall matrix need not be copied transposed."""
    if x.stride(-1) == 1:
        return product(p, x.mT, x if beta else None, beta=beta)
    return product(x.mT, p, x.mT if beta else None, beta=beta).mT


def symmetric_product(
    a: Tensor, b: Tensor, plus: Tensor | None = None, alpha: float = 1, beta: float = 1
) -> Tensor:
    """A `product` that is known to be symmetric: panels from the diagonal down, and mirrored."""
    side, width = a.shape[-2], _panel_width(a)
    if width is None:
        return product(a, b, plus, alpha, beta)
    result = a.new_empty(*a.shape[:-1], side)
    for start in range(0, side, width):
        columns = slice(start, start + width)
        added = None if plus is None else plus[..., start:, columns]
        panel = result[..., start:, columns]
        product(a[..., start:, :], b[..., columns, :], added, alpha, beta, out=panel)
        result[..., columns, start + width :] = panel[..., width:, :].mT
    return result


def _panel_width(a: Tensor) -> int | None:
    side, depth = a.shape[-2:]
    if a.is_cpu:
        fewest = CPU_PANEL * (2 if torch.get_num_threads() == 1 else 8)  # threads need larger calls
        return max(CPU_PANEL, side // 8) if side >= fewest else None
    pays = side >= 2 * GPU_PANEL and depth >= GPU_PANEL_DEPTH
    return GPU_PANEL * max(1, side // (8 * GPU_PANEL)) if pays else None
