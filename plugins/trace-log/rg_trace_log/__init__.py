"""The trace-log correction of updates, for rg."""

from typing import Literal

import attrs

import rgcore
from rgcore import option

RG_API_VERSION = (1, 3)


@attrs.frozen(kw_only=True)
class TraceLog:
    """Edits any optimizer's update along the gradient of T, the mean log of the top eigenvalues."""

    mode: Literal["tangent", "one-sided", "tracking"] = option(
        "one-sided", "Keep T as it is, keep it from falling, or pull it towards 0."
    )
    matrices: tuple[str, ...] = option((), "Names or globs; by default the hidden matrices.")
    gain: float = option(0.1, "For tracking: the share of T that a step takes away.", gt=0, le=1)
    cap: float = option(0.25, "The largest correction, as a share of the update's norm.", gt=0)
    every: int = option(1, "Steps between corrections.", ge=1)
    log_every: int = option(10, "Corrections to a row of trace_log.csv.", ge=1)

    def build(self, model: rgcore.Model) -> rgcore.Intervention:
        from .intervention import Corrector  # torch loads here, not at discovery

        return Corrector(self, model)


@rgcore.hookimpl
def rg_interventions() -> dict[str, type]:
    return {"trace-log": TraceLog}
