"""The spectrum of the neural tangent kernel."""

import rgcore

RG_API_VERSION = (1, 3)


@rgcore.hookimpl
def rg_spectra() -> dict[str, str]:
    return {"tangent-kernel": ".spectrum:TangentKernel"}
