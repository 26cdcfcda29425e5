"""The default sink: captures as Zarr arrays, which other tools can read too."""

from pathlib import Path

import attrs

import rgcore

RG_API_VERSION = (1, 1)


@attrs.frozen(kw_only=True)
class Tensorstore:
    """One Zarr v3 array for each matrix, behind an append-only index with checksums."""

    def build(self, folder: Path) -> rgcore.Sink:
        from .sink import ZarrSink

        return ZarrSink(folder)


@rgcore.hookimpl
def rg_sinks() -> dict[str, type]:
    return {"tensorstore": Tensorstore}
