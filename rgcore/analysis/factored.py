"""Small stand-ins for a matrix stored as left diag(scales) right^T, which is never formed."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..kernels.matrices import Matrix, Pair, narrowest


def _wide_factors(factors: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """(A [m, k], B [k, n]) with m <= n and product W or W^T."""
    left, scales, right = (factor.detach().double() for factor in factors)
    if len(left) > len(right):
        return right, scales[:, None] * left.T
    return left, scales[:, None] * right.T


def _fineness(dtype: torch.dtype) -> float:
    return -torch.finfo(dtype).eps


def _stand_in(entries: Tensor, factors: Sequence[Tensor]) -> Matrix:
    """Rounded and oriented as the factors' product is."""
    left, _, right = factors
    matrix = Matrix(entries, max((narrowest(x).dtype for x in (left, right)), key=_fineness))
    matrix.transposed = len(left) > len(right)
    return matrix


def supported(after: Sequence[Tensor], before: Sequence[Tensor] | None) -> list[Matrix]:
    """Each matrix as [k, n], in a basis of its own column space: `[after]` or `[after, before]`.

    Singular values, row spaces and the non-zero modes of flows are those of the dense matrices.
    The two bases are aligned by Procrustes, so that the difference is a meaningful update.
    """
    left, right = _wide_factors(after)
    basis = torch.linalg.qr(left).Q
    if before is None:
        return [_stand_in(basis.T @ left @ right, after)]
    old_left, old_right = _wide_factors(before)
    old_basis = torch.linalg.qr(old_left).Q
    if not torch.equal(left, old_left):  # an SVD would turn an exact match into a near one
        # Factors that are not finite get their status later, from the matrices' norms.
        p, _, qt = torch.linalg.svd((basis.T @ old_basis).nan_to_num(0, 0, 0))
        basis = basis @ p @ qt
    return [
        _stand_in(basis.T @ left @ right, after),
        _stand_in(old_basis.T @ old_left @ old_right, after),
    ]


def joint(after: Sequence[Tensor], before: Sequence[Tensor]) -> list[Matrix]:
    """Both as [2k, n] in one basis, which keeps the singular values of their difference."""
    products = [_wide_factors(after), _wide_factors(before)]
    basis = torch.linalg.qr(torch.cat([left for left, _ in products], dim=1)).Q
    return [_stand_in(basis.T @ left @ right, after) for left, right in products]


class FactoredPair(Pair):
    """Stand-ins, with the factors that they stand for.

    A stand-in's entries depend on its basis, so a null that randomises them tests nothing about
    the matrix. Only `redrawn`, which randomises the factors, is a null for it.
    """

    is_factored = True

    def __init__(
        self,
        after: Sequence[Tensor],
        before: Sequence[Tensor] | None,
        gradient: Matrix | None,
        *,
        jointly: bool,
        name: str,
        step: int,
        seed: int,
    ) -> None:
        """`jointly` chooses `joint` over `supported`."""
        matrices = joint(after, before) if jointly and before else supported(after, before)
        earlier = matrices[1] if before else None
        super().__init__(matrices[0], earlier, gradient, name=name, step=step, seed=seed)
        self._factors = after
        self._earlier_factors = before

    @property
    def is_adapter(self) -> bool:
        """Whether it is one scale times B A, as in LoRA.

        Otherwise the spectrum is held in the scales, between factors that are kept orthonormal,
        and no random matrix is known that would stand for it before training.
        """
        states = filter(None, (self._factors, self._earlier_factors))
        return all(bool((scales == scales[0]).all()) for _, scales, _ in states)

    def redrawn(self, rng: np.random.Generator) -> Pair:
        """An adapter whose rows point in random directions, or that has moved in such directions.

        A direction is what a sign is to a row of several numbers. The draw has the same norm.
        """
        if self._earlier_factors is None:
            return self._with_random_factors(rng)
        return self._with_random_steps(self._earlier_factors, rng)

    def _with_random_factors(self, rng: np.random.Generator) -> Pair:
        left, right = _scaled_sides(self._factors)
        rank = left.shape[1]
        # These are the lengths of the product's rows and columns. The factors' own would depend
        # on how the product was split, as B Q times Q^-1 A.
        new_left = _random_rows(_product_row_lengths(left, right), rank, rng)
        new_right = _random_rows(_product_row_lengths(right, left), rank, rng)
        (drawn,) = supported([new_left, left.new_ones(rank), new_right], None)
        return self.with_weights(drawn.values * (self.after.norm / drawn.norm))

    def _with_random_steps(self, before: Sequence[Tensor], rng: np.random.Generator) -> Pair:
        old_left, old_right = _scaled_sides(before)
        left, right = _scaled_sides(self._factors)
        rank = left.shape[1]
        new_left = old_left + _random_rows((left - old_left).norm(dim=1), rank, rng)
        new_right = old_right + _random_rows((right - old_right).norm(dim=1), rank, rng)
        ones = left.new_ones(rank)
        now, then = joint([new_left, ones, new_right], [old_left, ones, old_right])
        update = now.values - then.values
        return self.with_update(update * (self.update.norm / update.norm()))


def _scaled_sides(factors: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """(L [m, k], R [n, k]) whose product L R^T is the matrix."""
    left, scales, right = (factor.detach().double() for factor in factors)
    return left * scales, right


def _product_row_lengths(left: Tensor, right: Tensor) -> Tensor:
    """Of the rows of left right^T."""
    return ((left @ (right.T @ right)) * left).sum(1).clamp(min=0).sqrt()


def _random_rows(lengths: Tensor, rank: int, rng: np.random.Generator) -> Tensor:
    """[len(lengths), rank], with rows of those lengths in uniformly random directions."""
    rows = torch.from_numpy(rng.standard_normal((len(lengths), rank))).to(lengths.device)
    return rows * (lengths / rows.norm(dim=1))[:, None]
