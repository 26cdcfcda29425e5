"""A tail's power law against three other distributions, each at its own maximum likelihood.

All work on s = ln(x / xmin) / mean(ln(x / xmin)), in which the best power law has the density
exp(-s) whatever the unit and the exponent. Densities stay logs throughout, so none underflows.
"""

import math

import numpy as np
from scipy import optimize, special

_FAINTEST_CUTOFF = -25.0  # the log of what it takes from the log density of the largest value
_FAR = 60.0  # a log-concave density of mean 1 has less than exp(1 - _FAR) beyond this


def likelihood_ratios(tail: np.ndarray, xmin: float) -> dict[str, float]:
    """Log-likelihood ratios; positive favours the power law, if p is small."""
    logs = np.log(tail) - np.log(xmin)
    unit = float(logs.mean())
    if logs[0] == logs[-1]:
        return {}
    s = logs / unit
    # The other two hold the power law as a limit, so they never do worse than it.
    lognormal = _unless_worse(-s - _lognormal(s))
    cutoff = float(_unless_worse(-s - _with_cutoff(s, unit)).sum())
    exponential = -s - _exponential(tail, xmin, unit)
    return {
        "lr_lognormal": float(lognormal.sum()),
        "lr_lognormal_p": _vuong_p(lognormal),
        "lr_exponential": float(exponential.sum()),
        "lr_exponential_p": _vuong_p(exponential),
        "lr_truncated_power_law": cutoff,
        "lr_truncated_power_law_p": math.erfc(math.sqrt(-cutoff)),  # nested: chi-squared, 1 degree
    }


def _unless_worse(ratios: np.ndarray) -> np.ndarray:
    return ratios if ratios.sum() < 0 else np.zeros_like(ratios)


def _vuong_p(ratios: np.ndarray) -> float:
    scatter = math.sqrt(2 * len(ratios) * ratios.var())
    return math.erfc(abs(ratios.sum()) / scatter) if scatter else 1.0


def _exponential(tail: np.ndarray, xmin: float, unit: float) -> np.ndarray:
    excess = (tail - xmin) / tail[-1]
    log_slope = np.log(tail) - np.log(tail[-1]) + math.log(unit)  # of the excess against s
    return np.asarray(log_slope - np.log(excess.mean()) - excess / excess.mean())


def _lognormal(s: np.ndarray) -> np.ndarray:
    """A normal in s, cut off below s = 0, which lies z standard deviations above its centre."""
    if s.std() >= 1:  # the likelihood rises all the way to the power law, at z = infinity
        return -s
    mean_square = float(np.mean(s**2))

    def precision(z: float) -> float:
        """The best 1 / sigma for this z."""
        return 2 / (z + math.sqrt(z * z + 4 * mean_square))

    def log_density_at_zero(z: float) -> float:
        scale = math.log(precision(z) / math.sqrt(2 * math.pi))
        return scale - z * z / 2 - float(special.log_ndtr(-z))

    def loss(stretched: float) -> float:
        z = math.sinh(stretched)
        return precision(z) ** 2 * mean_square / 2 + precision(z) * z - log_density_at_zero(z)

    bounds = (-math.asinh(2 / s.std()), math.asinh(300))
    best = optimize.minimize_scalar(loss, bounds=bounds, options={"xatol": 1e-9})
    z = math.sinh(best.x)
    return np.asarray(log_density_at_zero(z) - precision(z) * s * (precision(z) * s / 2 + z))


def _with_cutoff(s: np.ndarray, unit: float) -> np.ndarray:
    """x^-a exp(-b x) with b >= 0, as exp(-slope s - strength bend(s)).

    The likeliest one has the data's means of s and of the bend, which is x less its part that is
    linear in s. Each mean falls as its parameter rises, so each parameter is a bracketed root.
    """

    def log_bend(points: np.ndarray) -> np.ndarray:
        t = unit * points
        with np.errstate(divide="ignore"):
            return np.asarray(t + np.log(special.gammainc(2, t)))  # ln(e^t - 1 - t)

    nodes, log_weights = _quadrature()
    largest = log_bend(s[-1:])
    bends, node_bends = log_bend(s) - largest, log_bend(nodes) - largest
    log_mean_bend = special.logsumexp(bends) - math.log(len(s))

    def likeliest(log_strength: float) -> tuple[float, np.ndarray]:
        """The slope, and the log of each node's mass before it is normalised."""
        bent = log_weights - np.exp(np.minimum(log_strength + node_bends, 600))

        def mean_excess(slope: float) -> float:
            return float(special.softmax(bent - slope * nodes) @ nodes - 1)

        lowest = -1.0
        while mean_excess(lowest) < 0:
            lowest *= 8
        slope = optimize.brentq(mean_excess, lowest, 2)
        return slope, bent - slope * nodes

    def bend_excess(log_strength: float) -> float:
        masses = special.log_softmax(likeliest(log_strength)[1])
        return float(special.logsumexp(masses + node_bends) - log_mean_bend)

    if bend_excess(_FAINTEST_CUTOFF) <= 0:
        return -s
    strongest = 0.0
    while bend_excess(strongest) > 0 and strongest < 2 * math.log(len(s)) + 6:
        strongest += 3
    if bend_excess(strongest) < 0:  # else the tail is nearly one value, narrower than the nodes
        strongest = optimize.brentq(bend_excess, _FAINTEST_CUTOFF, strongest, xtol=1e-7)
    slope, masses = likeliest(strongest)
    return np.asarray(-slope * s - np.exp(strongest + bends) - special.logsumexp(masses))


def _quadrature() -> tuple[np.ndarray, np.ndarray]:
    """Gauss-Legendre nodes from 0 to _FAR, closest near 0, and the logs of their weights."""
    nodes, weights = np.polynomial.legendre.leggauss(16)
    edges = _FAR * np.linspace(0, 1, 101)[:, None] ** 2
    halves = np.diff(edges, axis=0) / 2
    return (edges[:-1] + halves * (nodes + 1)).ravel(), np.log(halves * weights).ravel()
