"""Measures of tall factors that should have orthonormal columns. Part of the plugin API.

Each takes a stack [count, rows, rank]. Results are float64, on the CPU.
"""

import torch
from torch import Tensor

from ..contracts.training import RetractionError
from .retracting import retract_in_place, stacks

__all__ = [
    "MAX_SPREAD",
    "error_and_spread",
    "in_float64",
    "orthogonality_error",
    "require_full_rank",
    "retract_in_place",
    "spread",
    "stacks",
]
MAX_SPREAD = 1e5  # past this, float32 cannot tell a factor from one that has lost rank


def in_float64(tensor: Tensor) -> Tensor:
    """The tensor in float64. A tensor on MPS moves to the CPU, since MPS has no float64."""
    return (tensor.cpu() if tensor.device.type == "mps" else tensor).detach().double()


def orthogonality_error(factors: Tensor) -> Tensor:
    """||U^T U - I||_F / rank"""
    return _error(_grams(factors))


def spread(factors: Tensor) -> Tensor:
    """The largest singular value over the smallest. NaN for a factor that is not finite."""
    return _spread(_grams(factors))


def error_and_spread(factors: Tensor) -> Tensor:
    """`orthogonality_error` and `spread` as [count, 2], from one Gram matrix for each factor."""
    grams = _grams(factors)
    return torch.stack([_error(grams), _spread(grams)], dim=-1)


def require_full_rank(factors: Tensor) -> None:
    """Raise RetractionError for the first factor that no retraction can repair."""
    for index, ratio in enumerate(spread(factors).tolist()):
        if not ratio <= MAX_SPREAD:
            lost = f"has lost rank: its singular values spread more than {MAX_SPREAD:,.0f} to 1"
            raise RetractionError(index, lost if ratio > MAX_SPREAD else "holds NaN or infinity")


def _grams(factors: Tensor) -> Tensor:
    exact = in_float64(factors)
    return (exact.mT @ exact).cpu()


def _error(grams: Tensor) -> Tensor:
    rank = grams.shape[-1]
    return torch.linalg.matrix_norm(grams - torch.eye(rank, device="cpu")) / rank


def _spread(grams: Tensor) -> Tensor:
    finite = grams.isfinite().flatten(-2).all(-1)
    squares = torch.linalg.eigvalsh(grams.nan_to_num(0, 0, 0))
    ratios = torch.where(squares[..., 0] > 0, squares[..., -1] / squares[..., 0], torch.inf)
    return torch.where(finite, ratios.sqrt(), torch.nan)
