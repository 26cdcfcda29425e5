"""Measures of tall factors that should have orthonormal columns. Part of the plugin API.

Each takes a stack [count, rows, rank]. Results are float64, on the CPU.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from .errors import RgError
from .training.contracts import Retraction, RetractionError

MAX_SPREAD = 1e5  # past this, float32 cannot tell a factor from one that has lost rank


def in_float64(tensor: Tensor) -> Tensor:
    """MPS has no float64, so from there it goes to the CPU."""
    return (tensor.cpu() if tensor.device.type == "mps" else tensor).detach().double()


def orthogonality_error(factors: Tensor) -> Tensor:
    """||U^T U - I||_F / rank"""
    exact = in_float64(factors)
    deviation = exact.mT @ exact
    deviation.diagonal(dim1=-2, dim2=-1).sub_(1)
    return torch.linalg.matrix_norm(deviation).cpu() / factors.shape[-1]


def spread(factors: Tensor) -> Tensor:
    """The largest singular value over the smallest. NaN for a factor that is not finite."""
    exact = in_float64(factors)
    grams = (exact.mT @ exact).cpu()
    finite = grams.isfinite().flatten(-2).all(-1)
    squares = torch.linalg.eigvalsh(grams.nan_to_num(0, 0, 0))
    ratios = torch.where(squares[..., 0] > 0, squares[..., -1] / squares[..., 0], torch.inf)
    return torch.where(finite, ratios.sqrt(), torch.nan)


def require_full_rank(factors: Tensor) -> None:
    """Raise RetractionError for the first factor that no retraction can repair."""
    for index, ratio in enumerate(spread(factors).tolist()):
        if not ratio <= MAX_SPREAD:
            lost = f"has lost rank: its singular values spread more than {MAX_SPREAD:,.0f} to 1"
            raise RetractionError(index, lost if ratio > MAX_SPREAD else "holds NaN or infinity")


def stacks(factors: Mapping[str, Tensor]) -> Iterator[tuple[list[str], Tensor]]:
    """The factors of each shape, with their names."""
    by_shape = defaultdict(list)
    for name, factor in factors.items():
        by_shape[factor.shape].append(name)
    for names in by_shape.values():
        yield names, torch.stack([factors[name] for name in names])


@torch.no_grad()
def retract_in_place(factors: Mapping[str, Tensor], retraction: Retraction) -> None:
    """One call for each shape. An error names the factor."""
    for names, stack in stacks(factors):
        try:
            retracted = retraction(stack)
        except RetractionError as error:
            raise RgError(f"The factor {names[error.index]} {error.reason}.") from error
        torch._foreach_copy_([factors[name] for name in names], retracted.unbind())
