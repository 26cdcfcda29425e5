"""How far to trust one fit, after Clauset, Shalizi and Newman (2009), sections 3.5 and 4.1.

Both treat the values as independent. Eigenvalues repel each other, so on a spectrum the
intervals are too wide and the goodness-of-fit p too kind; the nulls make no such assumption.
"""

import numpy as np

from rgcore import Fit, Fitter

from .laws import Law


def intervals(
    values: np.ndarray, fitter: Fitter, resamples: int, rng: np.random.Generator
) -> dict[str, float]:
    """95% percentile intervals, with xmin chosen anew in every resample."""
    alphas = []
    xmins = []
    for _ in range(resamples):
        resample = np.sort(rng.choice(values, len(values)))
        fit = fitter(resample)
        if fit.alpha is not None:
            alphas.append(fit.alpha)
            xmins.append(fit.xmin)

    columns: dict[str, float] = {"bootstrap_fits": len(alphas)}
    if len(alphas) > 1:
        for name, estimates in (("alpha", alphas), ("xmin", xmins)):
            low, high = np.quantile(np.array(estimates), [0.025, 0.975]).tolist()
            columns[f"{name}_low"] = low
            columns[f"{name}_high"] = high
    return columns


def goodness_of_fit(
    values: np.ndarray, fit: Fit, law: Law, fitter: Fitter, samples: int, rng: np.random.Generator
) -> dict[str, float]:
    """The share of synthetic samples that fit no better than the data do.

    A synthetic sample has a true power law for its tail, and the data's own values below xmin.
    """
    assert fit.alpha is not None and fit.xmin and fit.n_tail and fit.ks is not None
    below_xmin = values[: -fit.n_tail]

    distances = []
    for _ in range(samples):
        tail_size = rng.binomial(len(values), fit.n_tail / len(values))
        tail = law.sample(fit.alpha, fit.xmin, tail_size, rng)
        body = rng.choice(below_xmin, len(values) - tail_size)
        synthetic = fitter(np.sort(np.concatenate([body, tail])))
        if synthetic.ks is not None:
            distances.append(synthetic.ks)

    if not distances:
        return {}
    return {"gof_p": float(np.mean(np.array(distances) >= fit.ks))}
