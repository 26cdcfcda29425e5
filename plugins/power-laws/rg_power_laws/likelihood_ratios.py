"""A tail's power law against three other distributions, each at its own maximum likelihood.

All work on s = ln(x / xmin) / mean(ln(x / xmin)), in which the best power law has the density
exp(-s) whatever the unit and the exponent. Densities stay logs throughout, so none underflows.
"""

import math

import numpy as np
from scipy import optimize, special

# The log of the least amount that a cutoff may take from the largest value's log density.
_FAINTEST_CUTOFF = -25.0
_FAR = 60.0  # a log-concave density of mean 1 has less than exp(1 - _FAR) beyond this


def likelihood_ratios(tail: np.ndarray, xmin: float) -> dict[str, float]:
    """Log-likelihood ratios and their p-values. A positive one favours the power law."""
    logs = np.log(tail) - np.log(xmin)
    unit = float(logs.mean())
    if logs[0] == logs[-1]:
        return {}
    s = logs / unit
    power_law = -s  # its log density at each value

    # The log-likelihood ratios of each value, against each alternative.
    lognormal = _at_least_the_power_law(power_law - _lognormal(s))
    with_cutoff = _at_least_the_power_law(power_law - _with_cutoff(s, unit))
    exponential = power_law - _exponential(tail, xmin, unit)

    # The power law is nested in the law with a cutoff, so twice this ratio is chi-squared with one
    # degree of freedom. The other two need Vuong's test.
    cutoff = float(with_cutoff.sum())
    return {
        "lr_lognormal": float(lognormal.sum()),
        "lr_lognormal_p": _vuong_p(lognormal),
        "lr_exponential": float(exponential.sum()),
        "lr_exponential_p": _vuong_p(exponential),
        "lr_truncated_power_law": cutoff,
        "lr_truncated_power_law_p": math.erfc(math.sqrt(-cutoff)),
    }


def _at_least_the_power_law(ratios: np.ndarray) -> np.ndarray:
    """A family that has the power law as a limit can never fit worse than the power law does."""
    return ratios if ratios.sum() < 0 else np.zeros_like(ratios)


def _vuong_p(ratios: np.ndarray) -> float:
    """The two-sided p-value of Vuong's test that two laws fit equally well."""
    scatter = math.sqrt(2 * len(ratios) * ratios.var())
    if not scatter:
        return 1.0
    return math.erfc(abs(ratios.sum()) / scatter)


def _exponential(tail: np.ndarray, xmin: float, unit: float) -> np.ndarray:
    """The log density of each s under the likeliest exponential distribution of x - xmin."""
    excess = (tail - xmin) / tail[-1]
    log_jacobian = np.log(tail) - np.log(tail[-1]) + math.log(unit)  # d(excess) / ds
    return np.asarray(log_jacobian - np.log(excess.mean()) - excess / excess.mean())


def _lognormal(s: np.ndarray) -> np.ndarray:
    """The log density of each s under the likeliest lognormal distribution of x.

    In s it is a normal distribution, cut off below s = 0, which lies z standard deviations above
    its centre. The best sigma for each z has a closed form, so only z is searched for.
    """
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
        """The mean negative log-likelihood, at z = sinh(stretched)."""
        z = math.sinh(stretched)
        return precision(z) ** 2 * mean_square / 2 + precision(z) * z - log_density_at_zero(z)

    bounds = (-math.asinh(2 / s.std()), math.asinh(300))
    best = optimize.minimize_scalar(loss, bounds=bounds, options={"xatol": 1e-9})
    z = math.sinh(best.x)
    return np.asarray(log_density_at_zero(z) - precision(z) * s * (precision(z) * s / 2 + z))


def _with_cutoff(s: np.ndarray, unit: float) -> np.ndarray:
    """The log density of each s under the likeliest law x^-a exp(-b x), with b >= 0.

    In s that law is exp(-slope s - strength bend(s)), where the bend is x less its part that is
    linear in s. The likeliest one has the same means of s and of the bend as the data. Each mean
    falls as its parameter rises, so each parameter is a root that can be bracketed. The law's means
    are taken by quadrature.
    """

    def log_bend(points: np.ndarray) -> np.ndarray:
        t = unit * points
        with np.errstate(divide="ignore"):
            return np.asarray(t + np.log(special.gammainc(2, t)))  # ln(e^t - 1 - t)

    # Bends are measured in units of the largest value's bend.
    nodes, log_weights = _quadrature()
    log_largest_bend = log_bend(s[-1:])
    log_bends = log_bend(s) - log_largest_bend
    log_node_bends = log_bend(nodes) - log_largest_bend
    log_mean_bend = special.logsumexp(log_bends) - math.log(len(s))

    def likeliest_slope(log_strength: float) -> tuple[float, np.ndarray]:
        """The slope for this strength, and the log of each node's mass before it is normalised."""
        cutoff = np.exp(np.minimum(log_strength + log_node_bends, 600))  # capped against overflow
        bent = log_weights - cutoff

        def mean_excess(slope: float) -> float:
            """The law's mean of s, less the data's, which is 1."""
            return float(special.softmax(bent - slope * nodes) @ nodes - 1)

        lowest = -1.0
        while mean_excess(lowest) < 0:
            lowest *= 8
        slope = optimize.brentq(mean_excess, lowest, 2)
        return slope, bent - slope * nodes

    def bend_excess(log_strength: float) -> float:
        """The log of the law's mean bend, less that of the data's."""
        _, log_masses = likeliest_slope(log_strength)
        log_shares = special.log_softmax(log_masses)
        return float(special.logsumexp(log_shares + log_node_bends) - log_mean_bend)

    if bend_excess(_FAINTEST_CUTOFF) <= 0:  # no cutoff improves on the power law
        return -s

    # Bracket the strength, and then find it. If there is no bracket, the tail is nearly one value,
    # narrower than the nodes, and the strongest cutoff that was tried stands.
    log_strength = 0.0
    limit = 2 * math.log(len(s)) + 6
    while bend_excess(log_strength) > 0 and log_strength < limit:
        log_strength += 3
    if bend_excess(log_strength) < 0:
        log_strength = optimize.brentq(bend_excess, _FAINTEST_CUTOFF, log_strength, xtol=1e-7)

    slope, log_masses = likeliest_slope(log_strength)
    log_total = special.logsumexp(log_masses)
    return np.asarray(-slope * s - np.exp(log_strength + log_bends) - log_total)


def _quadrature() -> tuple[np.ndarray, np.ndarray]:
    """Gauss-Legendre nodes from 0 to _FAR, closest near 0, and the logs of their weights."""
    unit_nodes, unit_weights = np.polynomial.legendre.leggauss(16)  # from -1 to 1
    edges = _FAR * np.linspace(0, 1, 101)[:, None] ** 2
    half_widths = np.diff(edges, axis=0) / 2
    nodes = edges[:-1] + half_widths * (unit_nodes + 1)  # [panels, 16]
    log_weights = np.log(half_widths * unit_weights)
    return nodes.ravel(), log_weights.ravel()
