"""Muon's quintic iteration, which brings every singular value near to 1.

A step is X <- PX, with P = a + bG + cG^2 and G = XX^T. The next G is PGP, so a *stretch* of steps
can multiply their P together on the short side, and touch a long X only twice. But each step
within a stretch multiplies G's rounding error by up to a^2, so stretches are short, and after each
G is made afresh from X.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from rgcore.kernels import cpu_has_bfloat16

from .products import left_product, symmetric_product

Quintic = tuple[float, float, float]  # a, b, c
MUON = (3.4445, -4.7750, 2.0315)
POLAR_EXPRESS = (
    (8.2051, -22.9019, 16.4607),
    (4.0664, -2.8612, 0.5184),
    (3.9096, -2.8234, 0.5250),
    (3.2856, -2.4153, 0.4853),
    (2.2779, -1.6198, 0.3985),
)
NEWTON_SCHULZ = (15 / 8, -5 / 4, 3 / 8)  # which Polar Express tends to, and which converges
MATRIX = (-2, -1)  # its axes in a stack
# The longest stretches that end nearer to the exact result than single steps in bfloat16 do.
STRETCH = {torch.float32: 3, torch.float16: 2, torch.bfloat16: 1}
STEEP = 5  # a first step whose a is above this counts twice
MIN_STRETCH_ROWS, MIN_STRETCH_ASPECT = 256, 2  # a smaller or squarer matrix gains too little
CPU_HAS_BFLOAT16 = cpu_has_bfloat16()


def quintics(coefficients: str, iterations: int) -> tuple[Quintic, ...]:
    if coefficients == "muon":
        return (MUON,) * iterations
    return (*POLAR_EXPRESS, *[NEWTON_SCHULZ] * iterations)[:iterations]


def product_dtype(precision: torch.dtype, device: torch.device) -> torch.dtype:
    """The fastest that the device has, of those with at least the digits of `precision`."""
    if precision == torch.float32:
        return precision
    if device.type != "cpu":
        return torch.float16  # as fast as bfloat16, and its three further bits allow stretches
    return torch.bfloat16 if CPU_HAS_BFLOAT16 else torch.float32


def orthogonalize(matrix: Tensor, steps: Sequence[Quintic], dtype: torch.dtype) -> Tensor:
    """One matrix or a stack of them, with products in `dtype`, which the result has too."""
    tall = matrix.shape[-2] > matrix.shape[-1]
    x = _unit_norm(matrix.mT if tall else matrix, dtype)
    x = x if dtype == torch.float16 else x.contiguous()
    for stretch in _stretches(steps, x):
        x = _step(x, *stretch[0]) if len(stretch) == 1 else _stretch(x, stretch)
    return x.mT if tall else x


def _stretches(steps: Sequence[Quintic], x: Tensor) -> list[Sequence[Quintic]]:
    rows, columns = x.shape[-2:]
    is_long = rows >= MIN_STRETCH_ROWS and columns >= MIN_STRETCH_ASPECT * rows
    length = STRETCH[x.dtype] if is_long else 1
    first = max(1, length - 1) if steps[0][0] > STEEP else length
    return [steps[:first], *(steps[at : at + length] for at in range(first, len(steps), length))]


def _step(x: Tensor, a: float, b: float, c: float) -> Tensor:
    g = symmetric_product(x, x)
    return left_product(symmetric_product(g, g, g, alpha=c, beta=b), x, beta=a)


def _stretch(x: Tensor, steps: Sequence[Quintic]) -> Tensor:
    # Rounding leaves these factors not quite symmetric. Taking one for its transpose would make
    # the error ten times larger, so each product is written out as it stands.
    g = symmetric_product(x, x)
    total = p = _multiplier(g, *steps[0])
    for quintic in steps[1:]:
        g = symmetric_product(p, symmetric_product(g, p.mT).mT)
        p = _multiplier(g, *quintic)
        total = left_product(p, total)  # mirrored, its error would spoil a low-rank X
    return left_product(total, x)


def _multiplier(g: Tensor, a: float, b: float, c: float) -> Tensor:
    p = symmetric_product(g, g.mT, g, alpha=c, beta=b)
    p.diagonal(0, *MATRIX).add_(a)
    return p


def _unit_norm(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Each matrix over its Frobenius norm, in `dtype`. Zero stays zero."""
    exact = torch.promote_types(x.dtype, torch.float32)
    # With the largest entry at 1 first, no square that counts can underflow or overflow.
    peak = torch.maximum(x.amax(MATRIX, keepdim=True), -x.amin(MATRIX, keepdim=True)).to(exact)
    scaled = torch.empty_like(x, dtype=dtype if dtype == torch.float16 else exact)
    torch.div(x, peak.clamp(min=torch.finfo(exact).tiny), out=scaled)
    norm = torch.linalg.vector_norm(scaled, dim=MATRIX, keepdim=True, dtype=exact)
    return scaled.div_(norm.clamp(min=1)).to(dtype)
