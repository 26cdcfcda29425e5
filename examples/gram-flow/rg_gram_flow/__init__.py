"""A spectrum that does not depend on the choice of basis."""

import attrs

import rgcore

RG_API_VERSION = 1


@attrs.frozen(kw_only=True)
class GramFlow(rgcore.Lagged):
    """abs(log) of the generalised eigenvalues of (W1 W1^T, W0 W0^T)."""

    def build(self) -> rgcore.Spectrum:
        from .spectrum import GramFlowSpectrum  # torch loads here, not at discovery

        return GramFlowSpectrum(self.lag)


@rgcore.hookimpl
def rg_spectra() -> dict[str, type]:
    return {"gram-flow": GramFlow}
