"""Power laws p(x) ~ x^-alpha from xmin on: over the reals or the whole numbers, up to any xmax.

Below a finite xmax, every real alpha gives a distribution. With none, alpha must be above 1.
"""

import math

import attrs
import numpy as np

Numbers = np.ndarray | float
_END_TERMS = 12  # summed one by one at each end, where Euler-Maclaurin's series would not converge
_BERNOULLI = (1 / 12, -1 / 720, 1 / 30_240, -1 / 1_209_600)  # B(2j) / (2j)!
_TINY = 1e-100  # stands in for a rate of 0, at which the formulas are 0 / 0

# The search for alpha, on a stretched scale that runs from -_SEARCH_RADIUS to _SEARCH_RADIUS.
_SEARCH_RADIUS = 40.0
_HALVINGS = 42
_NUDGE = 1e-5  # half the distance between the two points that give the likelihood's slope


@attrs.frozen
class Law:
    """A family of power laws. Its methods work on whole arrays of alpha and xmin."""

    discrete: bool = False
    xmax: float = math.inf

    @property
    def is_plain(self) -> bool:
        """Whether it is the continuous, unlimited law, whose alpha has a closed form."""
        return not self.discrete and self.xmax == math.inf

    def log_total(self, alpha: Numbers, xmin: Numbers) -> np.ndarray:
        """The log of the sum of (x / xmin)^-alpha over the tail, or of its integral in x / xmin."""
        if self.discrete:
            alphas, firsts = np.broadcast_arrays(alpha, xmin)
            return _log_zeta(alphas, firsts, np.floor(self.xmax))
        return _log_integral(alpha - 1, np.log(self.xmax) - np.log(xmin))

    def share_below(self, x: np.ndarray, alpha: Numbers, xmin: Numbers) -> np.ndarray:
        """P(X < x)."""
        # A continuous total is an integral in x / xmin, which brings in one more power of it.
        rate = alpha if self.discrete else alpha - 1
        log_ratio = self.log_total(alpha, x) - self.log_total(alpha, xmin)
        log_share_above = log_ratio - rate * (np.log(x) - np.log(xmin))
        return np.asarray(-np.expm1(log_share_above))

    def likeliest_alpha(self, xmin: np.ndarray, mean_log: np.ndarray) -> np.ndarray:
        """The alpha of maximum likelihood for each tail, from its mean of ln(x / xmin).

        The likelihood has one peak, so bisection on the sign of its slope finds it.
        """
        # The search is stretched onto all that alpha - 1 can be: any real, or any positive one.
        stretch = np.exp if self.xmax == math.inf else np.sinh
        nudges = np.array([[-_NUDGE], [_NUDGE]])
        position = np.zeros(len(xmin))
        stride = _SEARCH_RADIUS
        for _ in range(_HALVINGS):
            alphas = 1 + stretch(position + nudges)  # [2, tails]
            log_likelihoods = -alphas * mean_log - self.log_total(alphas, xmin)
            is_rising = log_likelihoods[1] >= log_likelihoods[0]
            stride /= 2
            position += np.where(is_rising, stride, -stride)
        return np.asarray(1 + stretch(position))

    def sample(self, alpha: float, xmin: float, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw `count` independent values from the law with this alpha and xmin."""
        if self.discrete:
            return self._sample_whole(alpha, xmin, count, rng)
        if self.xmax == math.inf:
            with np.errstate(over="ignore"):
                return xmin * (1 + rng.pareto(alpha - 1, count))

        # The log's distance from the denser end is exponential, cut off at the other end.
        rate = max(abs(alpha - 1), _TINY)
        span = math.log(self.xmax) - math.log(xmin)
        distance = -np.log1p(rng.random(count) * math.expm1(-rate * span)) / rate
        values = xmin * np.exp(distance) if alpha > 1 else self.xmax * np.exp(-distance)
        return np.asarray(values.clip(xmin, self.xmax))

    def _sample_whole(
        self, alpha: float, xmin: float, count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Rejection sampling, with continuous draws that are rounded down as the proposals."""

        def log_excess(k: np.ndarray) -> np.ndarray:
            """The log of the continuous law's mass from k to k + 1, over k^-alpha."""
            return np.asarray(np.log(k) + _log_integral(alpha - 1, np.log1p(1 / k)))

        largest = min(float(np.floor(self.xmax)), 1e300)
        continuous = Law(xmax=largest + 1)
        least_excess = log_excess(np.array([xmin, largest])).min()  # it is monotonic in k

        accepted = np.empty(0)
        while len(accepted) < count:
            draws = continuous.sample(alpha, xmin, count, rng)
            proposals = np.minimum(np.floor(draws), largest)
            chances = np.exp(least_excess - log_excess(proposals))
            accepted = np.append(accepted, proposals[rng.random(count) < chances])
        return accepted[:count]


def _log_integral(rate: Numbers, span: Numbers) -> np.ndarray:
    """The log of the integral of exp(-rate t) from 0 to `span`, for a rate of either sign."""
    log_peak = np.maximum(0, -rate * span)  # taken out, so that nothing overflows
    decay = np.maximum(np.abs(rate), _TINY)
    with np.errstate(divide="ignore"):
        return np.asarray(log_peak + np.log(-np.expm1(-decay * span) / decay))


def _log_zeta(alpha: np.ndarray, first: np.ndarray, last: float) -> np.ndarray:
    """The log of the sum of (k / first)^-alpha for k = first ... last.

    With an infinite `last`, this is Hurwitz's zeta function in units of its first term. scipy's has
    no such unit, so it underflows on a steep tail, and it has no value for an alpha below 1.

    The terms near each end are added one by one. The sum of those in the middle is an integral,
    with Euler-Maclaurin's correction at each of its ends.
    """
    peak = np.where(alpha < 0, last, first)  # the k of the largest term, which is the unit here

    def term(k: Numbers) -> np.ndarray:
        return np.asarray(np.exp(-alpha * np.log(k / peak)))

    def correction(k: Numbers, sign: int) -> np.ndarray:
        """Euler-Maclaurin's correction at the integral's lower end (sign 1) or upper end (-1)."""
        series = np.full(alpha.shape, 0.5)
        derivative = alpha / k  # each odd derivative in turn, over the term itself
        for j, coefficient in enumerate(_BERNOULLI):
            series += sign * coefficient * derivative
            derivative = derivative * (alpha + 2 * j + 1) / k * (alpha + 2 * j + 2) / k
        return np.asarray(series * term(k))

    offsets = np.arange(_END_TERMS).reshape(-1, *[1] * alpha.ndim)  # [terms, 1, ...]
    middle_start = first + _END_TERMS
    middle_end = last - _END_TERMS

    # In a short tail some of these terms lie outside it. They may overflow, and are masked.
    with np.errstate(all="ignore"):
        lowest = first + offsets
        total = np.where(lowest <= last, term(lowest), 0).sum(0)

        log_integral = _log_integral(alpha - 1, np.log(middle_end / middle_start))
        log_middle = log_integral - alpha * np.log(middle_start / peak)
        middle = middle_start * np.exp(log_middle) + correction(middle_start, 1)

        if last < math.inf:
            highest = last - offsets
            total += np.where(highest >= middle_start, term(highest), 0).sum(0)
            middle += correction(middle_end, -1)

        total += np.where(middle_start <= middle_end, middle, 0)
        return np.asarray(np.log(total) - alpha * np.log(peak / first))
