"""Spectra, nulls, fitters and metrics."""

import functools

import attrs

from ..plugin.analysis import Fitter, Null, Spectrum
from ..plugin.options import Lagged, option


@attrs.frozen(kw_only=True)
class WeightEsd:
    """Squared singular values of the weights, with no 1/N."""

    def build(self) -> Spectrum:
        from . import spectra

        return spectra.WeightEsd()


@attrs.frozen(kw_only=True)
class UpdateEsd(Lagged):
    """Squared singular values of the change in the weights."""

    def build(self) -> Spectrum:
        from . import spectra

        return spectra.UpdateEsd(self.lag)


@attrs.frozen(kw_only=True)
class GradientEsd:
    """Squared singular values of the clipped gradient."""

    def build(self) -> Spectrum:
        from . import spectra

        return spectra.GradientEsd()


@attrs.frozen(kw_only=True)
class RelativeFlow(Lagged):
    """Squared singular values of J = W1 pinv(W0). They depend on the choice of basis."""

    def build(self) -> Spectrum:
        from . import spectra

        return spectra.RelativeFlow(self.lag)


@attrs.frozen(kw_only=True)
class LogFlow(Lagged):
    """abs(log) of the relative flow, without the modes that did not move."""

    def build(self) -> Spectrum:
        from . import spectra

        return spectra.LogFlow(self.lag)


@attrs.frozen(kw_only=True)
class RotatedUpdate:
    """For flows: the update's singular values with random singular vectors."""

    def build(self) -> Null:
        from . import nulls

        return nulls.RotatedUpdate()


@attrs.frozen(kw_only=True)
class GaussianUpdate:
    """For flows and update-esd: a Gaussian update of the same norm."""

    def build(self) -> Null:
        from . import nulls

        return nulls.GaussianUpdate()


@attrs.frozen(kw_only=True)
class ShuffledUpdate:
    """For update-esd, which a rotation would not change: the update's entries in random order."""

    def build(self) -> Null:
        from . import nulls

        return nulls.ShuffledUpdate()


@attrs.frozen(kw_only=True)
class ShuffledWeights:
    """For weight spectra: the matrix's entries in random order."""

    def build(self) -> Null:
        from . import nulls

        return nulls.ShuffledWeights()


@attrs.frozen(kw_only=True)
class ShuffledGradient:
    """For gradient spectra: the gradient's entries in random order."""

    def build(self) -> Null:
        from . import nulls

        return nulls.ShuffledGradient()


@attrs.frozen(kw_only=True)
class _AlphaRange:
    """The options of a fitter that can be held to a range of exponents."""

    alpha_min: float | None = option(
        None, "If the best fit's alpha is smaller, keep the best in range, as at-bound.", ge=1
    )
    alpha_max: float | None = option(None, "The same for a larger alpha.", gt=1)

    def __attrs_post_init__(self) -> None:
        if self.alpha_min and self.alpha_max and self.alpha_min >= self.alpha_max:
            raise ValueError(f"alpha_min ({self.alpha_min}) must be below alpha_max.")


@attrs.frozen(kw_only=True)
class Clauset(_AlphaRange):
    """Maximum likelihood, with the xmin of least KS distance (Clauset, Shalizi and Newman)."""

    def build(self) -> Fitter:
        from .clauset import fit

        return functools.partial(fit, alpha_min=self.alpha_min, alpha_max=self.alpha_max)


@attrs.frozen(kw_only=True)
class Powerlaw(_AlphaRange):
    """The same method as the `powerlaw` library implements it. Much slower; for cross-checks."""

    def build(self) -> Fitter:
        from .powerlaw_fitter import fit

        return functools.partial(fit, alpha_min=self.alpha_min, alpha_max=self.alpha_max)
