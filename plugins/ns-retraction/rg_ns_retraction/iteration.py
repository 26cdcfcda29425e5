"""U <- U (15/8 - 5/4 G + 3/8 G^2) with G = U^T U, carried out on G alone.

With E = G - I the multiplier is I - E/2 + 3/8 E^2, and each step takes E to about 5/8 E^3. The
multipliers are collected in one small matrix, so the tall factor is touched only twice.
"""

import attrs
import torch
from torch import Tensor

from rgcore import RetractionError
from rgcore.factors import in_float64, require_full_rank

NEAR = 0.5  # of ||E||_F; within it, singular values are in 0.7 to 1.23 and float32 is enough
MAX_ITERATIONS = 40  # a spread of 1e5 needs about 25
POWER_STEPS, MARGIN = 5, 1.05
DOUBTFUL = 1e-4  # of the trace; a float32 Gram matrix cannot vouch for an eigenvalue below it


@attrs.frozen
class ToTolerance:
    """The retraction that iterates until its error is below a tolerance."""

    tolerance: float

    def __call__(self, factors: Tensor) -> Tensor:
        if (multipliers := self.multipliers(factors.mT @ factors)) is None:
            factors = _from_afar(factors)
            multipliers = self.multipliers(factors.mT @ factors)
            assert multipliers is not None
        return factors @ multipliers

    def multipliers(self, grams: Tensor) -> Tensor | None:
        identity = torch.eye(grams.shape[-1], dtype=grams.dtype, device=grams.device)
        deviation = grams - identity
        size, iterations = _largest(deviation), 1
        if not size < NEAR:
            return None
        # The count follows from the size, so the device is asked only once.
        while (size := size**3 * (5 / 8 + size / 2)) > self.tolerance * len(identity):
            iterations += 1
        return _multiplier(deviation, identity, iterations)


def fixed_count(factors: Tensor, iterations: int, frobenius: bool) -> Tensor:
    """The published form. It falls short, without an error, once the spread passes about 2."""
    gram = factors.mT @ factors
    identity = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    trace = gram.diagonal(dim1=-2, dim2=-1).sum(-1)[:, None, None]
    if (
        torch.linalg.cholesky_ex(gram / trace - DOUBTFUL * identity).info.any()
        or not trace.isfinite().all()
    ):
        require_full_rank(factors)
        exact = in_float64(factors)
        gram, trace, identity = exact.mT @ exact, in_float64(trace), in_float64(identity)
    square = trace if frobenius else MARGIN**2 * _top_eigenvalue(gram)
    multiplier = _multiplier(gram / square - identity, identity, iterations) * square.rsqrt()
    return factors @ multiplier.to(factors.dtype).to(factors.device)


def _largest(deviation: Tensor) -> float:
    return float(torch.linalg.vector_norm(deviation, dim=(-2, -1)).max())


def _step(deviation: Tensor, identity: Tensor) -> Tensor:
    return torch.baddbmm(deviation, deviation, deviation, beta=-1 / 2, alpha=3 / 8).add_(identity)


def _after(step: Tensor, deviation: Tensor, identity: Tensor) -> Tensor:
    return torch.baddbmm(identity, step @ (deviation + identity), step, beta=-1)


def _multiplier(deviation: Tensor, identity: Tensor, iterations: int) -> Tensor:
    product = step = _step(deviation, identity)
    for _ in range(iterations - 1):
        step = _step(deviation := _after(step, deviation, identity), identity)
        product = product @ step
    return product


def _from_afar(factors: Tensor) -> Tensor:
    """In float64, since the Gram matrix squares the spread. Ends near, for float32 to finish."""
    require_full_rank(factors)
    exact = in_float64(factors)
    gram = exact.mT @ exact
    identity = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    square = torch.linalg.matrix_norm(gram, keepdim=True)  # no eigenvalue is larger
    deviation, product = gram / square - identity, identity * square.rsqrt()
    for _ in range(MAX_ITERATIONS):
        if _largest(deviation) < 1e-3:
            return (exact @ product).to(factors.dtype).to(factors.device)
        step = _step(deviation, identity)
        deviation, product = _after(step, deviation, identity), product @ step
    worst = int(torch.linalg.matrix_norm(deviation).argmax())
    raise RetractionError(worst, f"is not orthonormal after {MAX_ITERATIONS} iterations")


def _top_eigenvalue(gram: Tensor) -> Tensor:
    vector = gram.sum(-1, keepdim=True)
    for _ in range(POWER_STEPS):
        vector = gram @ (vector / torch.linalg.vector_norm(vector, dim=-2, keepdim=True))
    return vector.mT @ gram @ vector / (vector.mT @ vector)
