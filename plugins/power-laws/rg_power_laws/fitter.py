"""Clauset's method for each of the laws, behind rg's contract for fitters."""

import attrs
import numpy as np

from rgcore import Fit, Fitter, LawFitter

from . import clauset, clauset_laws
from .alpha_range import AlphaRange
from .laws import Law
from .uncertainty import goodness_of_fit, intervals

# Whole numbers pass as continuous if no step of 1 holds more than this share of the fitted tail.
# Such a step moves alpha - 1 by about half that share.
FINE_ENOUGH = 0.005


@attrs.frozen
class ClausetFitter(LawFitter):
    """Fits one law, with alpha held to a range if one is given."""

    allowed: AlphaRange = attrs.Factory(AlphaRange)
    law: Law = attrs.Factory(Law)

    def __call__(self, values: np.ndarray) -> Fit:
        if self.law.is_plain:
            return clauset.fit(values, self.allowed)
        return clauset_laws.fit(values, self.law, self.allowed)

    def for_law(self, discrete: bool, xmax: float) -> LawFitter:
        return attrs.evolve(self, law=Law(discrete, xmax))

    def needs_discrete(self, values: np.ndarray, xmax: float) -> bool:
        """Whether whole numbers are too coarse for the continuous law, judged by a fit of it."""
        law = Law(xmax=xmax)
        rough = ClausetFitter(law=law)(values)
        if rough.alpha is None or rough.xmin is None:
            return False

        # The law's densest step of 1 is its first or, if it rises towards xmax, its last.
        densest = rough.xmin if rough.alpha > 0 else xmax - 1
        step_ends = np.array([0, 1]) + densest
        before_step, after_step = law.share_below(step_ends, rough.alpha, rough.xmin)
        return bool(after_step - before_step > FINE_ENOUGH)

    def uncertainty(
        self, values: np.ndarray, fit: Fit, refit: Fitter, resamples: int, rng: np.random.Generator
    ) -> dict[str, float | str]:
        """The columns of a bootstrap: intervals, goodness of fit, and likelihood ratios."""
        from .likelihood_ratios import likelihood_ratios  # scipy takes longer to load than a fit

        assert fit.xmin and fit.n_tail
        columns = intervals(values, refit, resamples, rng)
        columns |= goodness_of_fit(values, fit, self.law, refit, resamples, rng)
        if not self.law.is_plain:
            refusal = "likelihood ratios need a continuous law with no xmax"
            return {**columns, "lr_refused": refusal}

        tail = values[-fit.n_tail :]
        return {**columns, **likelihood_ratios(tail, fit.xmin)}
