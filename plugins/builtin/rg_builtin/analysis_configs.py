"""Spectra and nulls."""

import attrs

from rgcore import Metric, Null, Spectrum
from rgcore.plugin.options import Lagged, option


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
class RandomSigns:
    """For weights and updates: each entry keeps its size and place, not its sign."""

    def build(self) -> Null:
        from . import nulls

        return nulls.RandomSigns()


@attrs.frozen(kw_only=True)
class RotatedUpdate:
    """For flows: the update's part along the weights, and the rest with random singular vectors."""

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
    """For update-esd: the update's entries in random order."""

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
class Overlap:
    """For update-esd: the overlap of the top singular vectors, and the update's relative size."""

    k: int = option(8, "How many singular vectors to compare; at most the matrix's rank.", ge=1)

    def build(self) -> Metric:
        from . import overlap

        return overlap.Overlap(self.k)
