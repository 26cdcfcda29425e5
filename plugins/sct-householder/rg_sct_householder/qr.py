"""Retractions by QR. Each takes a stack of factors, [count, rows, rank], and returns their Qs."""

import torch
from torch import Tensor

from rgcore import RetractionError
from rgcore.factors import MAX_SPREAD, require_full_rank

# Cholesky QR loses digits with the square of the condition number, so it takes only factors whose
# `_imbalance` is below this.
MAX_IMBALANCE = 1.2


def householder(factors: Tensor) -> Tensor:
    """The Q of each factor. A factor that has lost rank is refused."""
    if factors.device.type == "mps":  # MPS has no QR
        return householder(factors.cpu()).to(factors.device)

    q, r = torch.linalg.qr(factors)
    # The bound is cheap, so the exact check of the rank is seldom needed.
    spread_bound = _imbalance(r, _inverse(r)).max() * r.shape[-1]
    if not spread_bound < MAX_SPREAD:  # "not <" catches NaN
        require_full_rank(factors)

    signs = torch.where(r.diagonal(dim1=-2, dim2=-1) < 0, -1, 1)  # [count, rank]
    return q * signs[:, None]


class Householder:
    """The Q of LAPACK's QR, with signs such that R has a positive diagonal."""

    def __call__(self, factors: Tensor) -> Tensor:
        return householder(factors)


class CholeskyQr:
    """The same Q from the Gram matrix. An ill-conditioned factor goes to Householder."""

    def __call__(self, factors: Tensor) -> Tensor:
        # U^T U = R^T R, so Q = U R^-1.
        inverse, is_accurate = _inverse_cholesky(factors.mT @ factors)
        result = factors @ inverse
        if is_accurate.all():
            return result

        ill_conditioned = (~is_accurate).nonzero()[:, 0]
        try:
            result[ill_conditioned] = householder(factors[ill_conditioned])
        except RetractionError as error:
            index_in_stack = int(ill_conditioned[error.index])
            raise RetractionError(index_in_stack, error.reason) from None
        return result

    def multipliers(self, grams: Tensor) -> Tensor | None:
        """R^-1 for each Gram matrix, or None if any factor is ill-conditioned."""
        inverse, is_accurate = _inverse_cholesky(grams)
        return inverse if is_accurate.all() else None


def _inverse_cholesky(grams: Tensor) -> tuple[Tensor, Tensor]:
    """R^-1 for each R^T R, and whether each is accurate."""
    lower, error_codes = torch.linalg.cholesky_ex(grams)
    inverse = _inverse(lower.mT)
    is_balanced = _imbalance(lower, inverse) < MAX_IMBALANCE
    return inverse, is_balanced & (error_codes == 0)


def _inverse(upper: Tensor) -> Tensor:
    identity = torch.eye(upper.shape[-1], dtype=upper.dtype, device=upper.device)
    return torch.linalg.solve_triangular(upper, identity, upper=True)


def _imbalance(triangle: Tensor, inverse: Tensor) -> Tensor:
    """The condition number in the Frobenius norm, over the rank.

    It is 1 if the singular values are equal. Times the rank, it bounds their spread.
    """
    norm = torch.linalg.vector_norm(triangle, dim=(-2, -1))
    inverse_norm = torch.linalg.vector_norm(inverse, dim=(-2, -1))
    return norm * inverse_norm / triangle.shape[-1]
