"""Spectra and nulls."""

import attrs

from ..plugin.analysis import Null, Spectrum
from ..plugin.options import Lagged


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
