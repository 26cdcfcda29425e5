"""Retractions by QR."""

import torch
from torch import Tensor

from rgcore import RetractionError
from rgcore.factors import MAX_SPREAD, require_full_rank

# Of `_imbalance`. Cholesky QR loses digits with the square of the condition number.
MAX_IMBALANCE = 1.2


def householder(factors: Tensor) -> Tensor:
    if factors.device.type == "mps":  # which has no QR
        return householder(factors.cpu()).to(factors.device)
    q, r = torch.linalg.qr(factors)
    if not _imbalance(r, _inverse(r)).max() * r.shape[-1] < MAX_SPREAD:
        require_full_rank(factors)
    return q * torch.where(r.diagonal(dim1=-2, dim2=-1) < 0, -1, 1)[:, None]


class ByCholesky:
    """QR from the Cholesky factor of the Gram matrix."""

    def __call__(self, factors: Tensor) -> Tensor:
        inverse, sound = _inverse_cholesky(factors.mT @ factors)
        result = factors @ inverse
        if not sound.all():
            others = (~sound).nonzero()[:, 0]
            try:
                result[others] = householder(factors[others])
            except RetractionError as error:
                raise RetractionError(int(others[error.index]), error.reason) from None
        return result

    def multipliers(self, grams: Tensor) -> Tensor | None:
        inverse, sound = _inverse_cholesky(grams)
        return inverse if sound.all() else None


def _inverse_cholesky(grams: Tensor) -> tuple[Tensor, Tensor]:
    """R^-1 for each R^T R, and whether it is accurate."""
    lower, failed = torch.linalg.cholesky_ex(grams)
    inverse = _inverse(lower.mT)
    return inverse, (_imbalance(lower, inverse) < MAX_IMBALANCE) & (failed == 0)


def _inverse(upper: Tensor) -> Tensor:
    identity = torch.eye(upper.shape[-1], dtype=upper.dtype, device=upper.device)
    return torch.linalg.solve_triangular(upper, identity, upper=True)


def _imbalance(triangle: Tensor, inverse: Tensor) -> Tensor:
    """1 if the singular values are equal. Times the rank, it bounds their spread."""
    norms = (torch.linalg.vector_norm(each, dim=(-2, -1)) for each in (triangle, inverse))
    return torch.mul(*norms) / triangle.shape[-1]
