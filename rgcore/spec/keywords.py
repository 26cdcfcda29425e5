"""The keyword arguments of the Python API as a checked [analysis] table."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..plugin.registry import Registry
from .draft import Draft, plain
from .sections import AnalysisSpec

Trackers = str | Mapping[str, Any] | Sequence[str | Mapping[str, Any]]  # names, or tables
_LISTS = ("matrices", "spectra", "nulls", "metrics")


def analysis_spec(
    analysis: Mapping[str, Any],
    seed: int,
    registry: Registry,
    capture: str | Mapping[str, Any] = "none",
    trackers: Trackers = (),
) -> AnalysisSpec:
    """Check the keywords as a spec's would be. Where a spec has a list, one member will do."""
    settings = plain(analysis)
    for key in _LISTS:
        if isinstance(settings.get(key), str | dict):
            settings[key] = [settings[key]]
    if isinstance(trackers, str | Mapping):
        trackers = [trackers]

    table = {"seed": seed, "trackers": trackers or (), "capture": capture, "analysis": settings}
    return Draft(table, "").check(AnalysisSpec, registry)
