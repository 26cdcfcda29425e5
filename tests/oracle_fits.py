"""A power-law fit and its uncertainty, straight from Clauset, Shalizi and Newman (2009)."""

import math

import numpy as np
from scipy import integrate, optimize, stats


def fit(values, alpha_max=math.inf):
    """Of ascending values."""
    blank = dict.fromkeys(("alpha", "xmin", "ks", "n_tail", "tail_fraction", "reason"))
    blank["n_values"] = len(values)
    if len(values) < 5:
        return blank | {"status": "few-values", "reason": bool}
    candidates = []
    for xmin in np.unique(values)[:-2]:
        tail = values[values >= xmin] / xmin
        alpha = 1 + len(tail) / np.log(tail).sum()
        ks = np.abs(1 - tail ** (1 - alpha) - np.arange(len(tail)) / len(tail)).max()
        candidates.append((ks, xmin, alpha, len(tail)))
    row, free = blank | {"status": "ok"}, min(candidates)[2]
    if free > alpha_max:
        row |= {"status": "at-bound", "reason": lambda cell: f"alpha {free:.5g}," in cell}
    if inside := [candidate for candidate in candidates if candidate[2] <= alpha_max]:
        row |= dict(zip(("ks", "xmin", "alpha", "n_tail"), min(inside), strict=True))
        row["tail_fraction"] = row["n_tail"] / len(values)
    return row


def tail_length(n_tail, decades):
    return None if n_tail is None else "long" if n_tail >= 50 and decades >= 1 else "short"


def beside_alpha(values, found):
    """The columns that say how far to trust a fit."""
    row, top = dict.fromkeys(("alpha_hill", "decades")), len(values) // 4
    if found["status"] != "few-values":
        row["alpha_hill"] = 1 + top / sum(math.log(x / values[-top - 1]) for x in values[-top:])
    if found["alpha"]:
        row["decades"] = math.log10(max(values) / found["xmin"])
    return row | {"tail": tail_length(found["n_tail"], row["decades"])}


def outliers(values, alpha_max=math.inf):
    """How many values drop_largest = "auto" drops."""
    whole = fit(values, alpha_max)["alpha"]
    alphas = {count: fit(values[:-count], alpha_max)["alpha"] for count in range(2, 10)}
    ends = [
        k for k, alpha in alphas.items() if whole and alpha and (alpha < whole - 1 or alpha <= 2)
    ]
    return ends[0] if ends and alphas[ends[0]] < whole - 1 else 0


def uncertainty(values, found, count, rng):
    """`rng` is in the state that rg's own starts in, so these are the very same resamples."""
    refits = [fit(np.sort(rng.choice(values, len(values)))) for _ in range(count)]
    row = {"bootstrap_fits": count}
    for key in ("alpha", "xmin"):
        ends = np.percentile([refit[key] for refit in refits], [2.5, 97.5])
        row[f"{key}_low"], row[f"{key}_high"] = ends
    body, tail = values[values < found["xmin"]], values[values >= found["xmin"]]
    distances = []
    for _ in range(count):
        size = rng.binomial(len(values), len(tail) / len(values))
        drawn = found["xmin"] * np.exp(rng.exponential(1 / (found["alpha"] - 1), size))
        distances.append(fit(np.sort([*rng.choice(body, len(values) - size), *drawn]))["ks"])
    row["gof_p"] = np.mean(np.array(distances) >= found["ks"])
    return row | _likelihood_ratios(tail / found["xmin"], found["alpha"])


def _likelihood_ratios(x, alpha):
    """Of a tail in units of xmin."""

    def lognormal(mu, log_sigma):
        sigma = math.exp(log_sigma)
        normal = -(((np.log(x) - mu) / sigma) ** 2) / 2 - np.log(x * sigma * math.sqrt(2 * math.pi))
        return normal - stats.norm.logcdf(mu / sigma)

    def with_cutoff(exponent, log_rate):
        def log_density(point):
            return -exponent * np.log(point) - math.exp(log_rate) * (point - 1)

        total = integrate.quad(lambda point: np.exp(log_density(point)), 1, np.inf)[0]
        return log_density(x) - np.log(total)

    def likeliest(log_densities, start):
        options = {"xatol": 1e-7, "fatol": 1e-10}
        best = optimize.minimize(
            lambda p: -log_densities(*p).sum(), start, method="Nelder-Mead", options=options
        )
        return log_densities(*best.x)

    power_law = stats.pareto.logpdf(x, alpha - 1)
    others = {
        "exponential": stats.expon.logpdf(x, 1, x.mean() - 1),
        "lognormal": likeliest(lognormal, [np.log(x).mean(), np.log(np.log(x).std())]),
        "truncated_power_law": likeliest(with_cutoff, [0.1, -np.log(x.mean() - 1)]),
    }
    row = {}
    for name, other in others.items():
        ratios = power_law - other
        p = 2 * stats.norm.sf(abs(ratios.sum()) / (ratios.std() * math.sqrt(len(x))))  # Vuong
        if name == "truncated_power_law":  # nested
            p = stats.chi2.sf(-2 * ratios.sum(), 1)
        row |= {f"lr_{name}": ratios.sum(), f"lr_{name}_p": p}
        if name != "exponential" and ratios.sum() > -1e-7:  # at its limit, it is the power law
            row |= {f"lr_{name}": 0, f"lr_{name}_p": 1}
    return row
