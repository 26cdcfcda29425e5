"""The matrices that a spectrum sees, with factorisations that are computed once and shared."""

import functools
import hashlib
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from . import singular
from .products import gram

R = TypeVar("R")
MAX_SIDE = 2**15  # of the shorter side
MAX_ENTRIES = 2**31
_PART_ENTRIES = 2**21  # so that a huge matrix is never all in float64
_CACHED_ENTRIES = 2**17  # few enough to stay in the processor's cache
_MIN_PART_COLUMNS = 1024  # products with fewer run slower
_FLOAT32_EPS = torch.finfo(torch.float32).eps
_ROUNDING_RMS = 0.21  # of a rounding error, in units of eps times the value
# Errors vary in size from row to row, so their spectrum ends beyond the edge of even noise.
_UNEVEN_NOISE = 1.5


def too_large(rows: int, columns: int) -> str | None:
    """Why a matrix of this shape cannot be analysed, or None if it can."""
    if min(rows, columns) <= MAX_SIDE and rows * columns <= MAX_ENTRIES:
        return None
    return f"it is past the limits: a shorter side of {MAX_SIDE:,}, and 2^31 entries"


def seeded_rng(*keys: Any) -> np.random.Generator:
    """A generator that depends on the keys alone."""
    digest = hashlib.sha256(repr(keys).encode()).digest()
    return np.random.default_rng(int.from_bytes(digest))


def narrowest(tensor: Tensor) -> Tensor:
    """In the coarsest type that holds it exactly: weights that were upcast are no finer for it."""
    if tensor.itemsize == 1:
        return tensor
    corner = tensor[(slice(16),) * tensor.ndim]  # quick to try, and it rules out nearly all
    for coarse in (torch.bfloat16, torch.float16, torch.float32):
        if coarse == tensor.dtype:
            break
        if _is_exact_in(coarse, corner) and _is_exact_in(coarse, tensor):
            return tensor.to(coarse)
    return tensor


def _is_exact_in(dtype: torch.dtype, tensor: Tensor) -> bool:
    return torch.equal(tensor.to(dtype).to(tensor.dtype), tensor)


class _Sharing:
    """Keeps results for all the spectra that ask for them."""

    def __init__(self) -> None:
        self._results: dict[Hashable, Any] = {}

    def shared(self, function: Callable[..., R], *arguments: Hashable) -> R:
        """`function(self, *arguments)`, computed once for all who ask. Do not change the result."""
        key = (function, *arguments)
        if key not in self._results:
            self._results[key] = function(self, *arguments)
        result: R = self._results[key]
        return result


def _cached(method: Callable[[Any], R]) -> Any:
    # functools.cached_property takes one lock for all instances before Python 3.12.
    return property(functools.wraps(method)(lambda self: self.shared(method)))


class Matrix(_Sharing):
    """A weight tensor as a wide matrix: [out, all other axes], transposed if that is tall."""

    def __init__(self, tensor: Tensor, dtype: torch.dtype | None = None) -> None:
        """`dtype` is the one that the numbers were rounded to, if that is not the tensor's own."""
        super().__init__()
        tensor = tensor.detach()
        if dtype is None:
            tensor = narrowest(tensor)
        flat = tensor.flatten(1)
        self.transposed = flat.shape[0] > flat.shape[1]  # whether the tensor was tall
        self.dtype = dtype or flat.dtype  # that its numbers were rounded to
        if flat.itemsize == 1:  # torch has hardly any arithmetic in 8 bits
            flat = flat.bfloat16()
        self.stored = flat.T if self.transposed else flat  # the wide entries, not widened
        self.rows, self.columns = self.stored.shape  # rows <= columns
        self.is_null_draw = False  # whether a null made it

    @property
    def device(self) -> torch.device:
        """Where its entries are."""
        return self.stored.device

    @property
    def is_coarse(self) -> bool:
        """Whether its numbers were rounded to 16 bits or fewer."""
        return self.dtype.itemsize <= 2

    @_cached
    def values(self) -> Tensor:
        """The entries in float64, [rows, columns] with rows <= columns."""
        return self.stored.double()

    @_cached
    def norm(self) -> float:
        """Frobenius. It is finite only if every entry is."""
        in_memory_order = self.stored.T if self.stored.stride(0) == 1 else self.stored
        parts = in_memory_order.split(max(1, _CACHED_ENTRIES // in_memory_order.shape[1]))
        return float(torch.stack([part.double().norm() for part in parts]).norm())

    @_cached
    def singular_values(self) -> Tensor:
        """Descending, in float64. Those below `resolution` are only known to be below it."""
        return singular.singular_values(self)

    @_cached
    def extremes(self) -> tuple[float, float]:
        """The largest singular value and the smallest, each to seven digits."""
        return singular.extremes(self)

    def parts(self) -> Sequence[Tensor]:
        """The entries as stored, in blocks of columns that are small enough to widen."""
        return self.stored.split(max(_MIN_PART_COLUMNS, _PART_ENTRIES // self.rows), dim=1)

    @_cached
    def resolution(self) -> float:
        """The largest singular value that rounding the entries could give."""
        eps = torch.finfo(self.dtype).eps
        # Half precision is rounded once, on storage; the wider types also in arithmetic.
        entry_error = eps * (0.25 if eps > _FLOAT32_EPS else 2)
        edge = 1 / math.sqrt(self.rows) + 1 / math.sqrt(self.columns)
        return float(max(entry_error, 1e-14) * self.norm * edge)

    @_cached
    def rank(self) -> int:
        """How many singular values exceed `resolution`."""
        return int((self.singular_values > self.resolution).sum())

    def modes_above(self, share: float) -> int:
        """How many singular values exceed both rounding and that share of the largest."""
        sigma = self.singular_values
        return int((sigma > max(self.resolution, share * float(sigma[0]))).sum())

    @_cached
    def condition(self) -> float:
        """The largest singular value over the smallest."""
        # As tensors, so that a singular matrix gives infinity and raises nothing.
        largest, smallest = torch.tensor(self.extremes, dtype=torch.float64)
        return float(largest / smallest)

    @_cached
    def rounding(self) -> float:
        """The expected Frobenius norm of the error that storage has put into the entries."""
        return float(_ROUNDING_RMS * torch.finfo(self.dtype).eps * self.norm)


class Pair(_Sharing):
    """One matrix at a sampled step, and at an earlier one if the spectrum declares a lag."""

    # A matrix that is stored as factors, such as an adapter, comes as a small stand-in. That has
    # the matrix's singular values, but not its entries.
    is_factored = False

    def __init__(
        self,
        after: Matrix,
        before: Matrix | None = None,
        gradient: Matrix | None = None,
        *,
        name: str = "",
        step: int = 0,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.after = after  # the matrix at the sampled step
        self._before = before
        self._gradient = gradient
        self.name = name  # of the matrix
        self.step = step  # at which it was sampled
        self.seed = seed  # of the run
        # The error that quantising both matrices puts into the update, as a share of their norm.
        self.quantisation = 0.0
        # Whether `after` is the stored `before` plus a known change, such as an adapter's. How
        # `before` was rounded then puts no error into the update.
        self.shares_rounding = False
        self._update: Matrix | None = None
        self._rotated_from: Pair | None = None

    @classmethod
    def of(cls, before: Tensor, after: Tensor) -> Self:
        """From two weight tensors."""
        return cls(Matrix(after), Matrix(before))

    @property
    def before(self) -> Matrix:
        """The matrix at the earlier step."""
        if self._before is None:
            raise AttributeError("pair.before needs the spectrum to declare a lag")
        return self._before

    @property
    def gradient(self) -> Matrix:
        """The clipped gradient that produced this step."""
        if self._gradient is None:
            raise AttributeError("pair.gradient needs the spectrum to declare needs_gradient")
        return self._gradient

    @property
    def update(self) -> Matrix:
        """after - before"""
        if self._update is None:
            after = self.after.stored
            before = self.before.stored
            are_16_bit = max(after.itemsize, before.itemsize) <= 2
            dtype = torch.float32 if are_16_bit else torch.float64
            self._update = self._as_update(after.to(dtype) - before.to(dtype))
        return self._update

    @_cached
    def rounding(self) -> float:
        """The expected Frobenius norm of the update's error from storage."""
        if self.shares_rounding:
            return float(self.after.rounding)
        stored = math.hypot(self.before.rounding, self.after.rounding)
        if not self.quantisation:
            return stored
        # The larger, not the sum: codes times a power of two look like a 16-bit type as well.
        return max(stored, self.quantisation * max(self.before.norm, self.after.norm))

    @_cached
    def cosine(self) -> float:
        """The cosine similarity of the two matrices as flat vectors. Neither may be zero."""
        # It is not derived from the three norms, which cancel if one matrix is far the larger.
        parts = zip(self.before.parts(), self.after.parts(), strict=True)
        product = sum(float((old.double() * new.double()).sum()) for old, new in parts)
        return float(product / self.before.norm / self.after.norm)

    def update_rank(self, at_most: int | None = None) -> int:
        """How many of the update's modes stand above rounding noise, up to `at_most`."""
        if self._rotated_from is not None:
            return self._rotated_from.update_rank(at_most)
        return self.shared(_update_rank, min(at_most or self.after.rows, self.after.rows))

    def rng(self, *keys: str | int) -> np.random.Generator:
        """A generator fixed by the seed, the step, the matrix and the keys."""
        return seeded_rng(self.seed, self.step, self.name, *keys)

    def with_weights(self, weights: Tensor) -> "Pair":
        """For a null: these wide weights in place of `after`, and no `before`."""
        drawn = Matrix(weights, self.after.dtype)
        drawn.is_null_draw = True
        return self._like(drawn, None, self._gradient)

    def with_entries(self, change: Callable[[Tensor], Tensor]) -> "Pair":
        """Each of its matrices after one change to their wide entries, such as of their signs."""

        def changed(matrix: Matrix) -> Matrix:
            drawn = Matrix(change(matrix.stored), matrix.dtype)
            drawn.is_null_draw = True
            return drawn

        before = None if self._before is None else changed(self._before)
        gradient = None if self._gradient is None else changed(self._gradient)
        return self._like(changed(self.after), before, gradient)

    def redrawn(self, rng: np.random.Generator) -> "Pair | None":
        """For a null: an adapter whose factors have random directions. None for a dense matrix."""
        return None

    def with_gradient(self, gradient: Tensor) -> "Pair":
        """For a null: the same weights with another wide gradient."""
        return self._like(self.after, self._before, Matrix(gradient, self.gradient.dtype))

    def with_update(self, update: Tensor, *, rotated: bool = False) -> "Pair":
        """The same start with another wide update; `rotated` if it keeps the singular values."""
        after = Matrix(self.before.values + update, self.after.dtype)
        pair = self._like(after, self.before, self._gradient)
        pair._update = self._as_update(update)
        pair._rotated_from = self if rotated else None
        return pair

    def _as_update(self, update: Tensor) -> Matrix:
        """A change of 16-bit weights is known no better than they are."""
        coarse = self.after.is_coarse and self.before.is_coarse
        return Matrix(update, self.after.dtype if coarse else torch.float64)

    def _like(self, after: Matrix, before: Matrix | None, gradient: Matrix | None) -> "Pair":
        pair = Pair(after, before, gradient, name=self.name, step=self.step, seed=self.seed)
        pair.quantisation = self.quantisation
        pair.shares_rounding = self.shares_rounding
        return pair


def _update_rank(pair: Pair, at_most: int) -> int:
    """How many of the update's singular values exceed rounding noise, up to `at_most`."""
    edge = 1 / math.sqrt(pair.after.rows) + 1 / math.sqrt(pair.after.columns)
    largest_error = _UNEVEN_NOISE * pair.rounding * edge  # as a singular value
    noise = max(pair.after.resolution, largest_error)
    if not pair.shares_rounding:
        noise = max(noise, pair.before.resolution)
    if at_most <= 0.6 * pair.update.rows:
        # By interlacing, rows that are independent above the noise prove the rank: no SVD needed.
        update = pair.update.values
        longest_rows = torch.linalg.vector_norm(update, dim=1).topk(at_most).indices
        shifted = gram(update[longest_rows])
        shifted.diagonal().sub_(noise**2)
        if torch.linalg.cholesky_ex(shifted).info == 0:
            return at_most
    return min(at_most, int((pair.update.singular_values > noise).sum()))
