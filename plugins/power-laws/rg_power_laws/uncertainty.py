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
    fits = (fitter(np.sort(rng.choice(values, len(values)))) for _ in range(resamples))
    estimates = np.array([(fit.alpha, fit.xmin) for fit in fits if fit.alpha is not None])
    columns: dict[str, float] = {"bootstrap_fits": len(estimates)}
    if len(estimates) > 1:
        low, high = np.quantile(estimates, [0.025, 0.975], axis=0).tolist()
        columns |= {"alpha_low": low[0], "alpha_high": high[0]}
        columns |= {"xmin_low": low[1], "xmin_high": high[1]}
    return columns


def goodness_of_fit(
    values: np.ndarray, fit: Fit, law: Law, fitter: Fitter, samples: int, rng: np.random.Generator
) -> dict[str, float]:
    """The share of true power laws, over the data's own body, that fit no better than the data."""
    assert fit.alpha is not None and fit.xmin and fit.n_tail and fit.ks is not None
    body, distances = values[: -fit.n_tail], []
    for _ in range(samples):
        in_tail = rng.binomial(len(values), fit.n_tail / len(values))
        tail = law.sample(fit.alpha, fit.xmin, in_tail, rng)
        synthetic = fitter(np.sort(np.concatenate([rng.choice(body, len(values) - in_tail), tail])))
        if synthetic.ks is not None:
            distances.append(synthetic.ks)
    return {"gof_p": float(np.mean(np.array(distances) >= fit.ks))} if distances else {}
