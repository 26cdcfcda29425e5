"""The Newton-Schulz iteration U <- U (15/8 - 5/4 G + 3/8 G^2), with G = U^T U.

It is carried out on G alone. With the *deviation* E = G - I, a step's multiplier is
I - E/2 + 3/8 E^2, and it takes E to about 5/8 E^3. The multipliers are collected in one small
matrix, so the tall factor is touched only twice.

Factors come in stacks, [count, rows, rank], and their Gram matrices as [count, rank, rank].
"""

import attrs
import torch
from torch import Tensor

from rgcore import RetractionError
from rgcore.factors import in_float64, require_full_rank

# While ||E||_F is below this, the singular values are in 0.7 to 1.23, and float32 is enough.
NEAR = 0.5
HANDOVER = 1e-3  # the ||E||_F at which float64 leaves the rest to float32
MAX_ITERATIONS = 40  # a spread of 1e5 needs about 25
POWER_STEPS = 5
MARGIN = 1.05  # the power method underestimates the top singular value
# A float32 Gram matrix cannot vouch for an eigenvalue below this share of its trace.
DOUBTFUL = 1e-4


@attrs.frozen
class ToTolerance:
    """The retraction that iterates until its error is below a tolerance."""

    tolerance: float

    def __call__(self, factors: Tensor) -> Tensor:
        multipliers = self.multipliers(factors.mT @ factors)
        if multipliers is None:
            factors = _bring_near(factors)
            multipliers = self.multipliers(factors.mT @ factors)
            assert multipliers is not None
        return factors @ multipliers

    def multipliers(self, grams: Tensor) -> Tensor | None:
        """The M that makes each U M orthonormal, or None if any U is too far from that."""
        identity = _identity_like(grams)
        deviation = grams - identity
        error = _largest_norm(deviation)
        if not error < NEAR:  # "not <" catches NaN
            return None
        iterations = _iterations_needed(error, self.tolerance * len(identity))
        return _multiplier(deviation, identity, iterations)


def _iterations_needed(error: float, target: float) -> int:
    """How many steps take ||E||_F from `error` to `target`; at least one.

    The count follows from a bound on each step, so the device is asked for the error only once.
    """
    iterations = 0
    while True:
        error = error**3 * (5 / 8 + error / 2)
        iterations += 1
        if error <= target:
            return iterations


def fixed_count(factors: Tensor, iterations: int, frobenius: bool) -> Tensor:
    """The published form: scale the factors down, and take a fixed number of steps.

    It falls short, without an error, once the spread passes about 2.
    """
    gram = factors.mT @ factors
    identity = _identity_like(gram)
    trace = gram.diagonal(dim1=-2, dim2=-1).sum(-1)[:, None, None]

    # The factorisation fails where an eigenvalue is below the doubtful share of the trace.
    is_doubtful = torch.linalg.cholesky_ex(gram / trace - DOUBTFUL * identity).info.any()
    if is_doubtful or not trace.isfinite().all():
        require_full_rank(factors)
        exact = in_float64(factors)
        gram = exact.mT @ exact
        trace = in_float64(trace)
        identity = in_float64(identity)

    squared_scale = trace if frobenius else MARGIN**2 * _top_eigenvalue(gram)
    deviation = gram / squared_scale - identity
    multiplier = _multiplier(deviation, identity, iterations) * squared_scale.rsqrt()
    return factors @ multiplier.to(factors.dtype).to(factors.device)


def _bring_near(factors: Tensor) -> Tensor:
    """Bring factors of any spread near to orthonormal, for float32 to finish.

    It works in float64, since the Gram matrix squares the spread.
    """
    require_full_rank(factors)
    exact = in_float64(factors)
    gram = exact.mT @ exact
    identity = _identity_like(gram)
    squared_scale = torch.linalg.matrix_norm(gram, keepdim=True)  # no eigenvalue is larger
    deviation = gram / squared_scale - identity
    product = identity * squared_scale.rsqrt()

    for _ in range(MAX_ITERATIONS):
        if _largest_norm(deviation) < HANDOVER:
            return (exact @ product).to(factors.dtype).to(factors.device)
        step = _step(deviation, identity)
        deviation = _deviation_after(step, deviation, identity)
        product = product @ step

    worst = int(torch.linalg.matrix_norm(deviation).argmax())
    raise RetractionError(worst, f"is not orthonormal after {MAX_ITERATIONS} iterations")


def _multiplier(deviation: Tensor, identity: Tensor, iterations: int) -> Tensor:
    """The product of the multipliers of so many steps."""
    step = _step(deviation, identity)
    product = step
    for _ in range(iterations - 1):
        deviation = _deviation_after(step, deviation, identity)
        step = _step(deviation, identity)
        product = product @ step
    return product


def _step(deviation: Tensor, identity: Tensor) -> Tensor:
    """One step's multiplier, P = I - E/2 + 3/8 E^2."""
    return torch.baddbmm(deviation, deviation, deviation, beta=-1 / 2, alpha=3 / 8).add_(identity)


def _deviation_after(step: Tensor, deviation: Tensor, identity: Tensor) -> Tensor:
    """The next deviation, P G P - I."""
    gram = deviation + identity
    return torch.baddbmm(identity, step @ gram, step, beta=-1)


def _top_eigenvalue(gram: Tensor) -> Tensor:
    """An estimate by the power method, as [count, 1, 1]."""
    vector = gram.sum(-1, keepdim=True)
    for _ in range(POWER_STEPS):
        unit = vector / torch.linalg.vector_norm(vector, dim=-2, keepdim=True)
        vector = gram @ unit
    return vector.mT @ gram @ vector / (vector.mT @ vector)


def _largest_norm(deviation: Tensor) -> float:
    return float(torch.linalg.vector_norm(deviation, dim=(-2, -1)).max())


def _identity_like(grams: Tensor) -> Tensor:
    return torch.eye(grams.shape[-1], dtype=grams.dtype, device=grams.device)
