"""Keyword arguments as a checked [analysis] table."""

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
    """Where a spec has a list, one member alone will do."""
    table = {
        key: [value] if key in _LISTS and isinstance(value, str | dict) else value
        for key, value in plain(analysis).items()
    }
    listed = [trackers] if isinstance(trackers, str | Mapping) else trackers or ()
    draft = Draft({"seed": seed, "trackers": listed, "capture": capture, "analysis": table}, "")
    return draft.check(AnalysisSpec, registry)
