"""The ends of a symmetric matrix's spectrum, by Lanczos's method with thick restarts.

Each product adds a vector to an orthonormal basis. The eigenvalues of the matrix's projection on
that basis, its *Ritz values*, approach the true ones from the ends of the spectrum inwards. A true
eigenvalue lies within the *residual* of each, so the search stops when the residuals are small.
When the basis is full, it is cut down to the Ritz vectors near the ends, which bounds the memory.

One starting vector shows a repeated eigenvalue only once. So the vectors that were found are then
*locked*, and a short search at right angles to them looks for a value that has been missed,
unless the first search was long enough for rounding to have shown it.

Every search starts from random numbers, and never from the last step's vectors. Those would save
products, but can hide a value that has overtaken them, and would make a row depend on the others.
"""

import math
from typing import NamedTuple, Protocol

import attrs
import numpy as np
import torch
from torch import Tensor

BASIS_BYTES = 2**31  # unless the number of values that are wanted takes more
SPARE_VECTORS = 5  # the fewest in a basis, beyond one for each value that is wanted
AMPLE_VECTORS = 80  # the most, beyond two for each value
CHUNK = 2**18  # entries that are summed in the vectors' own precision; longer sums would drift
ROUNDINGS = 16  # a product's error, in units of the last place of the largest eigenvalue
LEAST_LOOSER_BY = 10  # the least value lies near to many others, and so converges slowly
# Residuals are held this far under the tolerance, since a value of which the starting vector has
# little can hide beside a close neighbour until the residual is small.
MARGIN = 16
MAX_CHECK = 20  # products in a search for a missed value


class SymmetricMatrix(Protocol):
    """A matrix that is known only by its products."""

    size: int
    dtype: torch.dtype
    device: torch.device

    def multiply(self, vector: Tensor, out: Tensor) -> None:
        """Write the product into `out`."""


class NotFiniteError(ArithmeticError):
    """A product holds NaN or infinity."""


@attrs.frozen
class Ends:
    """What is known of the ends of a spectrum."""

    top: np.ndarray  # descending, as far as they have converged; 0 for any below the resolution
    least: float | None  # None if it has not converged, or was not asked for


class _Ritz(NamedTuple):
    """The eigenpairs of the projection, in descending order."""

    values: np.ndarray
    vectors: np.ndarray  # [basis, values]
    residuals: np.ndarray


class Lanczos:
    """Finds the `count` largest eigenvalues, each to within a relative `tolerance`."""

    def __init__(
        self,
        matrix: SymmetricMatrix,
        count: int,
        tolerance: float,
        max_products: int,
        rng: np.random.Generator,
    ) -> None:
        self.count = min(count, matrix.size)
        self.products = 0
        self._matrix = matrix
        self._tolerance = tolerance
        self._max_products = max_products
        self._generator = torch.Generator().manual_seed(int(rng.integers(2**63)))
        self._scale = 0.0  # the largest magnitude of a Ritz value so far

        # The rows are the locked vectors, then the basis, and then the next vector of the basis.
        affordable = BASIS_BYTES // (matrix.size * matrix.dtype.itemsize)
        rows = max(self.count + SPARE_VECTORS, min(affordable, 2 * self.count + AMPLE_VECTORS))
        self._rows = torch.empty(rows, matrix.size, dtype=matrix.dtype, device=matrix.device)
        self._locked = np.empty(0)  # the eigenvalues of the locked vectors
        self._projection = np.empty((0, 0))  # of the matrix on the basis
        self._coupling = np.empty(0)  # of the basis to its next vector

    def ends(self, with_least: bool, is_semidefinite: bool) -> Ends:
        """Search until all values have converged, or the products have run out."""
        self._start_search()
        least = None
        while True:
            ritz = self._extend(keep_least=with_least)
            found = self._count_converged(ritz)
            if with_least:
                least = self._converged_least(ritz, is_semidefinite)
            is_done = found >= self.count and (least is not None or not with_least)
            if is_done or not self._can_extend():
                break

        needs_check = found >= self.count and self._may_hide_a_copy(ritz)
        self._lock(ritz, min(found, self.count))
        if needs_check:
            self._add_missed_values(lowest=ritz.values[-1])
        top = np.sort(self._locked)[::-1]
        return Ends(np.where(abs(top) > self.resolution, top, 0.0), least)

    def trace(self, draws: int) -> tuple[float, float]:
        """The trace and its standard error. Call it after `ends`.

        The values that were found count exactly. The rest is Hutchinson's estimate: the mean of
        z^T A z, over vectors z of random signs from which the locked vectors are taken out.
        """
        locked = len(self._locked)
        vector = self._rows[locked]
        product = self._rows[locked + 1]
        estimates = []
        for _ in range(draws):
            self._fill_randomly(vector)
            vector.sign_()
            _take_out(self._rows[:locked], vector)
            self._matrix.multiply(vector, product)
            self.products += 1
            estimates.append(_dot(vector, product))
        error = np.std(estimates, ddof=1) / math.sqrt(draws) if draws > 1 else math.nan
        return float(self._locked.sum() + np.mean(estimates)), float(error)

    # Convergence.

    @property
    def resolution(self) -> float:
        """Below this, the rounding of the largest value is more than the tolerance allows."""
        return torch.finfo(self._matrix.dtype).eps * self._scale / self._tolerance

    @property
    def _rounding(self) -> float:
        return ROUNDINGS * torch.finfo(self._matrix.dtype).eps * self._scale

    def _count_converged(self, ritz: _Ritz) -> int:
        """How many values have converged, from the top down to the first that has not."""
        has_converged = ritz.residuals <= self._tolerance / MARGIN * abs(ritz.values)
        is_negligible = abs(ritz.values) + ritz.residuals <= self.resolution
        return int(np.cumprod(has_converged | is_negligible).sum())

    def _converged_least(self, ritz: _Ritz, is_semidefinite: bool) -> float | None:
        value = float(ritz.values[-1])
        if is_semidefinite and abs(value) <= self._tolerance * self._scale:
            return 0.0  # the true one lies between 0 and this Ritz value
        allowed = LEAST_LOOSER_BY * self._tolerance * abs(value) + self._rounding
        if ritz.residuals[-1] > allowed:
            return None
        return value if abs(value) > self._rounding else 0.0

    def _can_extend(self) -> bool:
        return self.products < self._max_products and self._used < self._matrix.size

    # Values that were missed.

    def _may_hide_a_copy(self, ritz: _Ritz) -> bool:
        """False if a second copy of the top value would have shown by now, and none has.

        Rounding adds a little of such a copy to each vector, and that part grows as fast as the
        top value's residual falls (Paige's theorem). So a long search needs no check.
        """
        is_unbroken = len(self._projection) == self.products and self._projection.diagonal(1).all()
        has_repeats = self._has_repeats(ritz.values[: self.count])
        seed = torch.finfo(self._matrix.dtype).eps / (100 * math.sqrt(self._matrix.size))
        residual = max(ritz.residuals[0], np.finfo(float).eps * self._scale)
        return bool(has_repeats or not is_unbroken or residual > seed * self._scale)

    def _has_repeats(self, values: np.ndarray) -> bool:
        resolved = np.sort(values[abs(values) > self.resolution])
        return bool((np.diff(resolved) <= self._tolerance * abs(resolved[1:])).any())

    def _add_missed_values(self, lowest: float) -> None:
        """Search at right angles to the locked vectors, until that shows nothing above them."""
        while len(self._locked) < self._matrix.size:
            last = self._locked.min()
            bar = max(last + self._tolerance * abs(last), self.resolution)
            if self._locked.max() <= bar:  # another copy of these would change nothing
                return

            # If one value repeats, so may any, and only a converged search can rule that out.
            is_thorough = self._has_repeats(self._locked)
            ritz = self._search_above(bar, self._products_to_show_a_copy(lowest), is_thorough)
            may_be_missing = is_thorough or ritz.values[0] > bar
            if may_be_missing and self._count_converged(ritz) == 0:
                self._locked = np.array([])  # none is sure of its place
                return
            if ritz.values[0] <= bar:
                return
            self._replace_last_locked(ritz)

    def _products_to_show_a_copy(self, lowest: float) -> int:
        """After so many, a second copy of the top value would have risen above the other values.

        A random vector has 1 / sqrt(size) of it. That grows as a Chebyshev polynomial does.
        """
        last = self._locked.min()
        gap = (self._locked.max() - last) / max(last - lowest, self._rounding)
        growth = math.acosh(1 + 2 * gap)
        needed = math.log(100 * math.sqrt(self._matrix.size)) / growth
        return min(MAX_CHECK, 1 + math.ceil(needed))

    def _search_above(self, bar: float, products: int, is_thorough: bool) -> _Ritz:
        """Take that many products. If thorough, or a value passes the bar, go on to convergence."""
        self._start_search()
        end = self.products + products
        while True:
            ritz = self._extend(keep_least=False)
            if is_thorough or ritz.values[0] > bar:
                is_done = self._count_converged(ritz) > 0 or not self._can_extend()
            else:
                is_done = self.products >= end or self._used == self._matrix.size
            if is_done:
                return ritz

    def _replace_last_locked(self, ritz: _Ritz) -> None:
        place = int(self._locked.argmin())
        self._rotate(ritz.vectors[:, :1])
        self._rows[place] = self._rows[len(self._locked)]
        self._locked[place] = ritz.values[0]

    # The basis.

    @property
    def _used(self) -> int:
        """How many rows are locked or in the basis."""
        return len(self._locked) + len(self._projection)

    def _start_search(self) -> None:
        self._projection = np.empty((0, 0))
        self._coupling = np.empty(0)
        self._draw_next_vector()

    def _draw_next_vector(self) -> None:
        vector = self._rows[self._used]
        self._fill_randomly(vector)
        for _ in range(2):  # one pass leaves too much, if most of the vector is taken out
            _take_out(self._rows[: self._used], vector)
        vector /= math.sqrt(_dot(vector, vector))

    def _fill_randomly(self, vector: Tensor) -> None:
        """Drawn on the CPU, so that every device gets the same numbers."""
        for part in vector.split(CHUNK):
            part.copy_(torch.rand(len(part), generator=self._generator).sub_(0.5))

    def _extend(self, keep_least: bool) -> _Ritz:
        """Take one product, which adds one vector to the basis."""
        if self._used + 2 > len(self._rows):
            self._restart(keep_least)
        first = len(self._locked)
        newest = self._used
        vector = self._rows[newest]
        following = self._rows[newest + 1]
        self._matrix.multiply(vector, following)
        self.products += 1

        diagonal = _dot(vector, following)
        if not math.isfinite(diagonal):
            raise NotFiniteError
        following.sub_(vector, alpha=diagonal)
        for index in self._coupling.nonzero()[0]:
            following.sub_(self._rows[first + index], alpha=self._coupling[index])
        _take_out(self._rows[: newest + 1], following)  # what rounding has left of earlier vectors
        norm = math.sqrt(_dot(following, following))
        if not math.isfinite(norm):
            raise NotFiniteError

        self._projection = np.pad(self._projection, (0, 1))
        self._projection[-1] = np.append(self._coupling, diagonal)
        self._projection[:, -1] = self._projection[-1]
        self._coupling = np.zeros(len(self._projection))
        self._scale = max(self._scale, abs(diagonal), norm)

        if self._used < self._matrix.size:
            if norm > self._rounding / ROUNDINGS:
                self._coupling[-1] = norm
                following /= norm
            else:  # the matrix maps the basis into itself
                self._draw_next_vector()
        return self._ritz()

    def _ritz(self) -> _Ritz:
        values, vectors = np.linalg.eigh(self._projection)
        self._scale = max(self._scale, abs(values).max())
        return _Ritz(values[::-1], vectors[:, ::-1], abs(self._coupling @ vectors)[::-1])

    def _restart(self, keep_least: bool) -> None:
        """Cut the basis down to the Ritz vectors that are wanted, and half of the others."""
        ritz = self._ritz()
        size = len(ritz.values)
        wanted = 1 if len(self._locked) else self.count
        others = (size - wanted) // 2
        from_bottom = math.ceil(others / 2) if keep_least else 0
        from_top = wanted + others - from_bottom
        kept = [*range(from_top), *range(size - from_bottom, size)]

        following = self._rows[self._used]
        self._rotate(ritz.vectors[:, kept])
        self._projection = np.diag(ritz.values[kept])
        self._coupling = self._coupling @ ritz.vectors[:, kept]
        self._rows[self._used] = following

    def _lock(self, ritz: _Ritz, count: int) -> None:
        self._rotate(ritz.vectors[:, :count])
        self._locked = ritz.values[:count].copy()

    def _rotate(self, combinations: np.ndarray) -> None:
        """Replace the first vectors of the basis with these combinations of it, in place."""
        basis = self._rows[len(self._locked) : self._used]
        weights = torch.from_numpy(combinations.T.copy()).to(basis)  # [new, old]
        for part in basis.split(CHUNK, dim=1):
            part[: len(weights)] = weights @ part


def _inner_products(rows: Tensor, vector: Tensor) -> Tensor:
    """rows @ vector, in float64 on the CPU."""
    parts = zip(rows.split(CHUNK, dim=1), vector.split(CHUNK), strict=True)
    sums = torch.stack([block @ piece for block, piece in parts])
    return sums.cpu().double().sum(0)


def _dot(one: Tensor, other: Tensor) -> float:
    parts = zip(one.split(CHUNK), other.split(CHUNK), strict=True)
    sums = torch.stack([torch.dot(left, right) for left, right in parts])
    return sums.cpu().double().sum().item()


def _take_out(rows: Tensor, vector: Tensor) -> None:
    """Make the vector orthogonal to these orthonormal rows, in place."""
    if len(rows):
        vector.addmv_(rows.T, _inner_products(rows, vector).to(vector), alpha=-1)
