"""Fixed tables that are known by their numbers, whatever they are called.

Each test is exact, so trained weights never pass one. Neither do the constant, identity and
ternary matrices that layers start from or are quantised to. Each looks at two rows first, which
settles it for nearly every tensor.
"""

import torch
from torch import Tensor

from rgcore import Slice, Tensors, View

from .common import dense

SMALLEST_SIDE = 4  # in a smaller matrix, a pattern may be chance
_BLOCKING = -1e3  # an additive mask hides a position with a number below this


def table_in_a_weight(view: View, tensors: Tensors) -> str | None:
    """Why a layer's `weight` is no linear map, or None if it is one.

    A weight may well be binary, so only a triangular or banded mask counts.
    """
    if not _could_be_a_mask(_first_rows(view, tensors)):
        return None

    matrix = dense(view, tensors).float()
    if _is_a_mask(matrix) and _is_toeplitz(matrix):
        return _reason("a mask")
    return None


def table_in_a_tensor(view: View, tensors: Tensors) -> str | None:
    """Why a tensor whose name says nothing is no linear map, or None if it may be one."""
    start = _first_rows(view, tensors)
    if not (_could_be_a_mask(start) or _is_toeplitz(start) or _is_sinusoidal(start)):
        return None

    matrix = dense(view, tensors).float()
    if _is_a_mask(matrix):
        return _reason("a mask")
    if _is_toeplitz(matrix) and len(matrix.unique()) > 3:
        return _reason("a table of distances between positions")
    if _is_sinusoidal(matrix):
        return _reason("a table of sines and cosines")
    return None


def _reason(what: str) -> str:
    return (
        f"its numbers are those of {what}, not a linear map. If it is a weight, state "
        "--layout GLOB=linear"
    )


def _first_rows(view: View, tensors: Tensors) -> Tensor:
    return Slice(view, (slice(0, 2),)).read(tensors).float()


def _could_be_a_mask(entries: Tensor) -> bool:
    is_mask_value = (entries == 0) | (entries == 1) | (entries < _BLOCKING)
    return bool(is_mask_value.all())


def _is_a_mask(matrix: Tensor) -> bool:
    """Two values that show or hide, in any pattern but an identity's or a permutation's."""
    if not _could_be_a_mask(matrix) or len(matrix.unique()) != 2:
        return False
    if matrix.min() < _BLOCKING:
        return True
    # A permutation has a single 1 in each row and each column.
    return bool(matrix.sum(0).max() > 1 or matrix.sum(1).max() > 1)


def _is_toeplitz(matrix: Tensor) -> bool:
    """Whether each diagonal is constant."""
    return torch.equal(matrix[1:, 1:], matrix[:-1, :-1])


def _is_sinusoidal(matrix: Tensor) -> bool:
    """Position 0 has sines of 0 and cosines of 1, and sin^2 + cos^2 = 1 at every position."""
    pairs = matrix.shape[1] / 2
    zeros = (matrix[0] == 0).sum()
    ones = (matrix[0] == 1).sum()
    if zeros != pairs or ones != pairs or len(matrix.unique()) <= 3:
        return False

    errors = (matrix.square().sum(1) / pairs - 1).abs()  # [positions]
    return bool((errors < 0.01).all())  # loose enough for a table in 16 bits
