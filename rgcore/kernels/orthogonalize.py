"""The quintic Newton-Schulz iteration, which brings every singular value near to 1.

A step is X <- PX, with P = a + bG + cG^2 and G = XX^T. The next G is PGP, so a *stretch* of steps
can multiply their P together on the short side, and touch a long X only twice. But each step
within a stretch multiplies G's rounding error by up to a^2, so stretches are short, and after each
G is made afresh from X.
"""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from .symmetric_products import left_product, symmetric_product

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

MATRIX_AXES = (-2, -1)
# The longest stretches that end nearer to the exact result than single steps in bfloat16 do.
STRETCH = {torch.float64: 3, torch.float32: 3, torch.float16: 2, torch.bfloat16: 1}
STEEP = 5  # a first step whose a is above this counts twice
# A smaller or squarer matrix gains too little from stretches.
MIN_STRETCH_ROWS = 256
MIN_STRETCH_ASPECT = 2


def newton_schulz(
    matrix: Tensor,
    iterations: int = 5,
    coefficients: Literal["muon", "polar-express"] = "muon",
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Bring the singular values of a matrix, or of each in a stack, near to 1, as Muon does.

    The singular vectors stay, a zero matrix gives zero, and the input is left alone. The products
    and the result are in `dtype`, by default the matrix's own. It records no gradient.
    """
    if matrix.ndim not in (2, 3) or not matrix.is_floating_point():
        raise ValueError(
            "newton_schulz takes real [rows, columns] or [count, rows, columns], "
            f"not {matrix.dtype} of shape {list(matrix.shape)}."
        )
    steps = _quintics(coefficients, iterations)
    return _orthogonalize(matrix.detach(), steps, dtype or matrix.dtype)


def _quintics(coefficients: str, iterations: int) -> tuple[Quintic, ...]:
    """The coefficients of each step."""
    if iterations < 1:
        raise ValueError(f"iterations must be at least 1, not {iterations}.")
    if coefficients == "muon":
        return (MUON,) * iterations
    if coefficients != "polar-express":
        raise ValueError(f'coefficients must be "muon" or "polar-express", not "{coefficients}".')
    further_steps = max(0, iterations - len(POLAR_EXPRESS))
    return POLAR_EXPRESS[:iterations] + (NEWTON_SCHULZ,) * further_steps


def _orthogonalize(matrix: Tensor, steps: Sequence[Quintic], dtype: torch.dtype) -> Tensor:
    is_tall = matrix.shape[-2] > matrix.shape[-1]
    wide = matrix.mT if is_tall else matrix  # so that G is the smaller of the two Gram matrices
    x = _unit_norm(wide, dtype)
    if dtype != torch.float16:
        x = x.contiguous()

    for stretch in _stretches(steps, x):
        x = _step(x, *stretch[0]) if len(stretch) == 1 else _stretch(x, stretch)
    return x.mT if is_tall else x


def _stretches(steps: Sequence[Quintic], x: Tensor) -> list[Sequence[Quintic]]:
    """Divide the steps into stretches, as long as the shape and the type of `x` allow."""
    rows, columns = x.shape[-2:]
    is_long = rows >= MIN_STRETCH_ROWS and columns >= MIN_STRETCH_ASPECT * rows
    length = STRETCH[x.dtype] if is_long else 1

    first_length = length
    if steps[0][0] > STEEP:
        first_length = max(1, length - 1)
    stretches = [steps[:first_length]]
    for start in range(first_length, len(steps), length):
        stretches.append(steps[start : start + length])
    return stretches


def _step(x: Tensor, a: float, b: float, c: float) -> Tensor:
    """One step: aX + (bG + cG^2) X."""
    g = symmetric_product(x, x)
    polynomial = symmetric_product(g, g, g, alpha=c, beta=b)
    return left_product(polynomial, x, beta=a)


def _stretch(x: Tensor, steps: Sequence[Quintic]) -> Tensor:
    """Several steps, whose multipliers are collected on the short side and applied to X once."""
    g = symmetric_product(x, x)
    p = _multiplier(g, *steps[0])
    total = p
    for quintic in steps[1:]:
        # Rounding leaves P and G not quite symmetric. Taking one for its transpose would make
        # the error ten times larger, so each product is written out as it stands.
        gp = symmetric_product(g, p.mT)
        g = symmetric_product(p, gp.mT)
        p = _multiplier(g, *quintic)
        total = left_product(p, total)  # mirrored, its error would spoil a low-rank X
    return left_product(total, x)


def _multiplier(g: Tensor, a: float, b: float, c: float) -> Tensor:
    """P = a + bG + cG^2."""
    p = symmetric_product(g, g.mT, g, alpha=c, beta=b)
    p.diagonal(0, *MATRIX_AXES).add_(a)
    return p


def _unit_norm(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Divide each matrix by its Frobenius norm, and give it in `dtype`. Zero stays zero."""
    exact_dtype = torch.promote_types(x.dtype, torch.float32)

    # With the largest entry at 1 first, no square that counts can underflow or overflow.
    highest = x.amax(MATRIX_AXES, keepdim=True)
    lowest = x.amin(MATRIX_AXES, keepdim=True)
    peak = torch.maximum(highest, -lowest).to(exact_dtype)
    scaled = torch.empty_like(x, dtype=dtype if dtype == torch.float16 else exact_dtype)
    torch.div(x, peak.clamp(min=torch.finfo(exact_dtype).tiny), out=scaled)

    # Only a zero matrix now has a norm below 1.
    norm = torch.linalg.vector_norm(scaled, dim=MATRIX_AXES, keepdim=True, dtype=exact_dtype)
    return scaled.div_(norm.clamp(min=1)).to(dtype)
