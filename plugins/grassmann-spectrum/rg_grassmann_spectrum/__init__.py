"""Splits a step into a change within a matrix's row space and a turn of that space."""

import attrs

import rgcore

RG_API_VERSION = (1, 1)


@attrs.frozen(kw_only=True)
class CoreFlow(rgcore.Lagged):
    """abs(log sigma^2) of the flow once the row spaces are aligned. log-flow, if square."""

    def build(self) -> rgcore.Spectrum:
        from . import spectra

        return spectra.CoreFlow(self.lag)


@attrs.frozen(kw_only=True)
class GrassmannAngles(rgcore.Lagged):
    """Squared principal angles between the row spaces. A square matrix has none."""

    def build(self) -> rgcore.Spectrum:
        from . import spectra

        return spectra.GrassmannAngles(self.lag)


@rgcore.hookimpl
def rg_spectra() -> dict[str, type]:
    return {"core-flow": CoreFlow, "grassmann-angles": GrassmannAngles}
