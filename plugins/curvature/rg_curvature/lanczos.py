"""The ends of a symmetric matrix's spectrum, by Lanczos's method with thick restarts.

Each product adds a vector to an orthonormal basis. The eigenvalues of the matrix's projection on
that basis, its *Ritz values*, approach the true ones from the ends of the spectrum inwards. A true
eigenvalue lies within the *residual* of each, so the search stops when the residuals are small.
When the basis is full, it is cut down to the Ritz vectors near the ends, which bounds the memory.

One starting vector shows a repeated eigenvalue only once. So the vectors that were found are then
*locked*, and a second search at right angles to them looks for a copy of any of their values.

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
# little can hide beside a close neighbour until the residual is small. The chance of that is about
# the residual over the distance between the two.
MARGIN = 1000
MISS_CHANCE = 1e-3  # that the second search stops before a copy has shown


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

        self._lock(ritz, min(found, self.count))
        is_sure = found < self.count or self._add_missed_values()
        top = np.sort(self._locked)[::-1]
        if not is_sure:  # a copy could displace any value but the largest
            top = top[:1]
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

    def _add_missed_values(self) -> bool:
        """Lock each value that belongs among the locked ones. False if the products run out."""
        self._max_products += self.products  # the least value may have used up the first allowance
        while len(self._locked) < self._matrix.size:
            last = self._locked.min()
            bar = max(last + self._tolerance * abs(last), self.resolution)
            above = self._locked[self._locked > bar]  # a copy of another would change nothing
            if len(above) == 0:
                break

            ritz = self._search_above(bar, hidden=above.min())
            if ritz is None:
                break
            if ritz.values[0] <= bar or self._count_converged(ritz) == 0:
                return False
            self._replace_last_locked(ritz)
        return True

    def _search_above(self, bar: float, hidden: float) -> _Ritz | None:
        """Search until a value above the bar has converged, or the products have run out.

        None if no value passes the bar, and a value as high as `hidden` would have shown by now.
        Each product multiplies the next vector's share of that value's eigenvector by a factor that
        the Ritz pairs give. The share cannot pass 1, so the factors bound the starting vector's
        share. A random vector has about 1 / sqrt(size), and seldom far less.
        """
        self._start_search()
        largest_share = 1.0
        while True:
            ritz = self._extend(keep_least=False)
            if ritz.values[0] <= bar:
                largest_share *= abs(ritz.vectors[-1]) @ (ritz.residuals / (hidden - ritz.values))
                if largest_share < MISS_CHANCE / math.sqrt(self._matrix.size):
                    return None
            elif self._count_converged(ritz) > 0:
                return ritz
            if not self._can_extend():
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
        # In torch, since numpy's idle threads would spin on the cores that the next product needs.
        pairs = torch.linalg.eigh(torch.from_numpy(self._projection))
        values = pairs.eigenvalues.numpy()
        vectors = pairs.eigenvectors.numpy()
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
