"""The Procrustes alignment of two row spaces, in the basis where before = [L 0], after = [M C]."""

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
    """For a wide pair. Call it through `pair.shared`."""
    lower, inside, outside = pair.shared(in_row_basis)
    if outside.shape[1] > len(outside):  # only C C^T matters, so a square factor of it will do
        outside = torch.linalg.qr(outside.T, mode="r").R.T
    return _by_tangents(lower, inside, outside) or _by_bases(lower, inside, outside)


def _by_tangents(lower: Tensor, inside: Tensor, outside: Tensor) -> Alignment | None:
    """T = M^-1 C has the tangents as singular values, and the core is M (I + T T^T)^(1/2)."""
    tangents, singular = torch.linalg.solve_ex(lower + inside, outside)
    product = gram(tangents.T)
    if singular or not product.diagonal().max() < MAX_SQUARED_TANGENT:
        return None
    squares, turn = torch.linalg.eigh(product)
    if squares[-1] >= MAX_SQUARED_TANGENT:
        return None
    root = gram(turn * (1 + (1 + squares).sqrt()).rsqrt())
    change = inside + outside @ root @ tangents.T
    if squares[0] > GRAM_FLOOR * squares[-1]:
        return Alignment(squares.sqrt().atan(), change)
    return Alignment(torch.linalg.svdvals(tangents).flip(0).atan(), change)


def _by_bases(lower: Tensor, inside: Tensor, outside: Tensor) -> Alignment:
    rank, free = outside.shape
    basis, triangle = torch.linalg.qr(torch.cat([lower + inside, outside], dim=1).T)
    left, cosines, right = torch.linalg.svd(basis[:rank].T)
    # Small angles are lost in their cosines, and large ones in their sines.
    angles = torch.atan2(torch.linalg.svdvals(basis[rank:]).flip(0), cosines[rank - free :])
    return Alignment(angles, triangle.T @ left @ right - lower)
