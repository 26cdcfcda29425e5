"""WeightWatcher's per-layer metrics, as columns of fits.csv."""

import rgcore

RG_API_VERSION = (1, 3)


@rgcore.hookimpl
def rg_metrics() -> dict[str, str]:
    return {"weightwatcher": ".metrics:WeightWatcher", "traps": ".metrics:Traps"}
