"""What decides a run's numbers, as dotted keys that two runs can be compared by."""

from collections.abc import Container
from typing import Any

from ..spec.draft import flatten
from ..spec.sections import CADENCE_KEYS
from ..spec.structure import Table
from ..spec.values import show

# These say where the run stops or on what it runs, not what it computes.
FREE_KEYS = ("train.max_steps", "train.checkpoint_every", "train.device", "train.threads")
# Not the analysis, the trackers or the tables that plugins own, which only look on.
RECIPE_TABLES = (
    "seed",
    "data",
    "model",
    "optimizer",
    "schedule",
    "interventions",
    "train",
    "capture",
)
FIT_KEYS = ("fitter", "drop_largest", "bootstrap")  # of [analysis]; they need no weights


def label_of(component: Table) -> str:
    return str(component.get("label", component["use"].rpartition(":")[2]))


def recipe(spec: Table) -> dict[str, Any]:
    """Without the horizon, which has several spellings, and what a resume may change."""
    flat = flatten({key: value for key, value in spec.items() if key in RECIPE_TABLES})
    order = [label_of(item) for item in spec.get("interventions", [])]
    apart = (*FREE_KEYS, "train.steps", "train.epochs")
    return {key: value for key, value in flat.items() if key not in apart} | {
        "interventions": order
    }


def deciding(analysis: Table, without: Container[str] = ()) -> Table:
    """The keys of an [analysis] table that decide its numbers."""
    return {key: x for key, x in analysis.items() if key != "device" and key not in without}


def analysis_behind(spec: Table, spectra: Container[str]) -> dict[str, Any]:
    """The keys that decide the fits of those spectra."""
    analysis, capture = spec["analysis"], spec["capture"]
    keys = {key: analysis.get(key) for key in (*CADENCE_KEYS, "fitter", "max_rounding")}
    keys["spectra"] = [each for each in analysis["spectra"] if label_of(each) in spectra]
    found = {key: value for key, value in flatten(keys, "analysis").items() if value is not None}
    return found | {"capture.dtype": captured_dtype(capture)} if spectra else {}


def captured_dtype(capture: Table) -> str:
    """The analysis sees the weights as they are captured."""
    return "float32" if capture["use"] == "none" else str(capture["dtype"])


def differences(was: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [
        f"  {key}: was {show(was[key]) if key in was else 'unset'}, "
        f"is now {show(now[key]) if key in now else 'unset'}"
        for key in was | now
        if was.get(key) != now.get(key)
    ]
