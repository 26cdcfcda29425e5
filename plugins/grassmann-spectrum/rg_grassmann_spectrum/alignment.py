"""The Procrustes alignment of a matrix's row spaces before and after a step.

All of it works in the basis where before = [L 0] and the update is [A C], so that after = [M C]
with M = L + A. In the code, L is `lower`, A is `inside` and C is `outside`. There are two routes
to one result: a fast one by the angles' tangents, and an exact one by orthonormal bases.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rgcore import Pair
from rgcore.flows import GRAM_FLOOR, in_row_basis
from rgcore.kernels import gram

MAX_SQUARED_TANGENT = 1e3  # beyond this M is nearly singular, and the exact route takes over


class Alignment(NamedTuple):
    """How one row space turns into the other, and what changes within it."""

    angles: Tensor  # ascending, without those that dimension forces to zero
    core_change: Tensor  # the aligned core, less L


def align(pair: Pair) -> Alignment:
    """Align the row spaces of a wide pair. Call it through `pair.shared`."""
    lower, inside, outside = pair.shared(in_row_basis)
    rank, free = outside.shape
    if free > rank:
        # Only C C^T matters, so a square factor of it will do.
        outside = torch.linalg.qr(outside.T, mode="r").R.T

    alignment = _by_tangents(lower, inside, outside)
    if alignment is None:
        alignment = _by_bases(lower, inside, outside)
    return alignment


def _by_tangents(lower: Tensor, inside: Tensor, outside: Tensor) -> Alignment | None:
    """The fast route. It gives None if an angle is too near to a right angle.

    The singular values of T = M^-1 C are the tangents, and the core is M (I + T T^T)^(1/2).
    """
    tangents, is_singular = torch.linalg.solve_ex(lower + inside, outside)
    product = gram(tangents.T)
    if is_singular or not product.diagonal().max() < MAX_SQUARED_TANGENT:  # "not <" catches NaN
        return None
    squares, eigenvectors = torch.linalg.eigh(product)
    if squares[-1] >= MAX_SQUARED_TANGENT:
        return None

    # (I + T T^T)^(1/2) = I + T K T^T with K = (I + (I + T^T T)^(1/2))^-1, and M T = C. So the
    # core less L is A + C K T^T, in which no nearly equal numbers are subtracted.
    secants = (1 + squares).sqrt()
    kernel = gram(eigenvectors * (1 + secants).rsqrt())
    core_change = inside + outside @ kernel @ tangents.T

    if squares[0] > GRAM_FLOOR * squares[-1]:
        angles = squares.sqrt().atan()
    else:  # the Gram matrix has lost the smallest tangents
        angles = torch.linalg.svdvals(tangents).flip(0).atan()
    return Alignment(angles, core_change)


def _by_bases(lower: Tensor, inside: Tensor, outside: Tensor) -> Alignment:
    """The exact route, from an orthonormal basis of the new row space."""
    rank, free = outside.shape
    after = torch.cat([lower + inside, outside], dim=1)
    basis, triangle = torch.linalg.qr(after.T)
    left, cosines, right = torch.linalg.svd(basis[:rank].T)
    sines = torch.linalg.svdvals(basis[rank:]).flip(0)

    # Small angles are lost in their cosines, and large ones in their sines, so both are used.
    angles = torch.atan2(sines, cosines[rank - free :])
    core = triangle.T @ left @ right
    return Alignment(angles, core - lower)
