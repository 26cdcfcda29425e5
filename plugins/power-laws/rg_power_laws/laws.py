"""Power laws p(x) ~ x^-alpha from xmin on: over the reals or the whole numbers, up to any xmax.

Below a finite xmax, every real alpha gives a distribution. With none, alpha must be above 1.
"""

import math

import attrs
import numpy as np

Numbers = np.ndarray | float
_END_TERMS = 12  # summed one by one at each end, where Euler-Maclaurin's series would not converge
_BERNOULLI = (1 / 12, -1 / 720, 1 / 30_240, -1 / 1_209_600)  # B(2j) / (2j)!
_SEARCH_RADIUS, _HALVINGS, _NUDGE = 40.0, 42, 1e-5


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
        rate = alpha if self.discrete else alpha - 1
        logs = self.log_total(alpha, x) - self.log_total(alpha, xmin)
        return np.asarray(-np.expm1(logs - rate * (np.log(x) - np.log(xmin))))

    def likeliest_alpha(self, xmin: np.ndarray, mean_log: np.ndarray) -> np.ndarray:
        """For tails with that mean ln(x / xmin). The likelihood has one peak, so bisect."""
        stretch = np.exp if self.xmax == math.inf else np.sinh  # onto all that alpha - 1 can be
        place, stride = np.zeros(len(xmin)), _SEARCH_RADIUS
        for _ in range(_HALVINGS):
            alphas = 1 + stretch(place + np.array([[-_NUDGE], [_NUDGE]]))
            before, after = -alphas * mean_log - self.log_total(alphas, xmin)
            stride /= 2
            place += np.where(after >= before, stride, -stride)
        return np.asarray(1 + stretch(place))

    def sample(self, alpha: float, xmin: float, count: int, rng: np.random.Generator) -> np.ndarray:
        if self.discrete:
            return self._sample_whole(alpha, xmin, count, rng)
        if self.xmax == math.inf:
            with np.errstate(over="ignore"):
                return xmin * (1 + rng.pareto(alpha - 1, count))
        # The log's distance from the denser end is exponential, cut off at the other end.
        rate, span = max(abs(alpha - 1), 1e-100), math.log(self.xmax) - math.log(xmin)
        depth = -np.log1p(rng.random(count) * math.expm1(-rate * span)) / rate
        values = xmin * np.exp(depth) if alpha > 1 else self.xmax * np.exp(-depth)
        return np.asarray(values.clip(xmin, self.xmax))

    def _sample_whole(
        self, alpha: float, xmin: float, count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Round continuous draws down, and reject the excess that this gives to each number."""

        def log_excess(k: np.ndarray) -> np.ndarray:
            return np.asarray(np.log(k) + _log_integral(alpha - 1, np.log1p(1 / k)))

        top = min(float(np.floor(self.xmax)), 1e300)
        least, kept = log_excess(np.array([xmin, top])).min(), np.empty(0)
        while len(kept) < count:
            drawn = Law(xmax=top + 1).sample(alpha, xmin, count, rng)
            drawn = np.minimum(np.floor(drawn), top)
            kept = np.append(kept, drawn[rng.random(count) < np.exp(least - log_excess(drawn))])
        return kept[:count]


def _log_integral(rate: Numbers, span: Numbers) -> np.ndarray:
    """The log of the integral of exp(-rate t) from 0 to `span`."""
    size = np.maximum(np.abs(rate), 1e-100)
    with np.errstate(divide="ignore"):
        return np.asarray(np.maximum(0, -rate * span) + np.log(-np.expm1(-size * span) / size))


def _log_zeta(alpha: np.ndarray, first: np.ndarray, last: float) -> np.ndarray:
    """The log of the sum of (k / first)^-alpha for k = first ... last.

    With no last, that is Hurwitz's zeta function in units of its first term. scipy's has no
    such unit, so it underflows on a steep tail, and it has no value for an alpha below 1.
    """
    peak = np.where(alpha < 0, last, first)  # of the largest term, so that none overflows

    def term(k: Numbers) -> np.ndarray:
        return np.asarray(np.exp(-alpha * np.log(k / peak)))

    def series(k: Numbers, sign: int) -> np.ndarray:
        """Euler-Maclaurin's correction to the integral at one end."""
        total, derivative = np.full(alpha.shape, 0.5), alpha / k
        for j, coefficient in enumerate(_BERNOULLI):
            total += sign * coefficient * derivative
            derivative = derivative * (alpha + 2 * j + 1) / k * (alpha + 2 * j + 2) / k
        return np.asarray(total * term(k))

    steps = np.arange(_END_TERMS).reshape(-1, *[1] * alpha.ndim)
    low, high = first + _END_TERMS, last - _END_TERMS  # the middle, which is integrated
    with np.errstate(all="ignore"):  # in terms that lie outside the tail, and are masked
        total = np.where(first + steps <= last, term(first + steps), 0).sum(0)
        log_middle = _log_integral(alpha - 1, np.log(high / low)) - alpha * np.log(low / peak)
        middle = low * np.exp(log_middle) + series(low, 1)
        if last < math.inf:
            total += np.where(last - steps >= low, term(last - steps), 0).sum(0)
            middle += series(high, -1)
        total += np.where(low <= high, middle, 0)
        return np.asarray(np.log(total) - alpha * np.log(peak / first))
