"""The options of the spectra and metrics that have any. `build` is what imports torch."""

import attrs

from rgcore import Lagged, Metric, Spectrum, option


@attrs.frozen(kw_only=True)
class UpdateEsd(Lagged):
    """Squared singular values of the change in the weights."""

    def build(self) -> Spectrum:
        from . import spectra

        return spectra.UpdateEsd(self.lag)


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
class Overlap:
    """For update-esd: the overlap of the top singular vectors, and the update's relative size."""

    k: int = option(8, "How many singular vectors to compare; at most the matrix's rank.", ge=1)

    def build(self) -> Metric:
        from . import overlap

        return overlap.Overlap(self.k)
