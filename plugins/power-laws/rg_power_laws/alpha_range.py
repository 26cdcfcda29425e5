"""The range of exponents that a user may hold a fit to."""

import attrs
import numpy as np

from rgcore import Fit


@attrs.frozen
class AlphaRange:
    """The exponents from `low` to `high`, inclusive. An end that is None is open."""

    low: float | None = None
    high: float | None = None

    def contains(self, alphas: np.ndarray) -> np.ndarray:
        low = self.low or -np.inf
        high = self.high or np.inf
        return (alphas >= low) & (alphas <= high)

    def excludes(self, fit: Fit) -> bool:
        return not self.contains(np.asarray(fit.alpha))

    def at_bound(self, best: Fit, best_in_range: Fit | None) -> Fit:
        """The result when the range excludes the best fit. Its status says so, and is not "ok"."""
        assert best.alpha is not None
        if self.high is not None and best.alpha > self.high:
            bound = f"above alpha_max = {self.high:g}"
        else:
            bound = f"below alpha_min = {self.low:g}"
        reason = f"the best fit has alpha {best.alpha:.5g}, {bound}"

        if best_in_range is None:
            return Fit("at-bound", best.n_values, reason=f"{reason}, and no tail is in range")
        return attrs.evolve(best_in_range, status="at-bound", reason=reason)
