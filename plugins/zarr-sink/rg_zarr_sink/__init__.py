"""The default sink: captures as Zarr arrays, which other tools can read too."""

import rgcore

RG_API_VERSION = (1, 3)


@rgcore.hookimpl
def rg_sinks() -> dict[str, str]:
    return {"tensorstore": ".sink:ZarrSink"}


@rgcore.hookimpl
def rg_libraries() -> list[str]:
    return ["tensorstore"]
