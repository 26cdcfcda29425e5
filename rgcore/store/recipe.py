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
    """What tables call a stored component: its label, or else its name without the plugin's."""
    name = component["use"].rpartition(":")[2]
    return str(component.get("label", name))


def recipe(spec: Table) -> dict[str, Any]:
    """The keys of a stored spec that decide its weights.

    It leaves out what a resume may change, and the horizon, which has several spellings.
    """
    tables = {key: value for key, value in spec.items() if key in RECIPE_TABLES}
    left_out = (*FREE_KEYS, "train.steps", "train.epochs")
    keys = {key: value for key, value in flatten(tables).items() if key not in left_out}
    # Dotted keys do not show the order of the interventions, which matters.
    keys["interventions"] = [label_of(each) for each in spec.get("interventions", [])]
    return keys


def deciding(analysis: Table, without: Container[str] = ()) -> Table:
    """The keys of an [analysis] table that decide its numbers."""
    return {key: value for key, value in analysis.items() if key != "device" and key not in without}


def makes_same_spectra(one: Table, other: Table) -> bool:
    """Whether two [analysis] tables differ at most in how the spectra are fitted."""
    return deciding(one, without=FIT_KEYS) == deciding(other, without=FIT_KEYS)


def analysis_behind(spec: Table, spectra: Container[str]) -> dict[str, Any]:
    """The dotted keys of a stored spec that decide the fits of the spectra with these labels."""
    if not spectra:
        return {}
    analysis = spec["analysis"]
    table = {key: analysis.get(key) for key in (*CADENCE_KEYS, "fitter", "max_rounding")}
    table["spectra"] = [each for each in analysis["spectra"] if label_of(each) in spectra]

    keys = {key: value for key, value in flatten(table, "analysis").items() if value is not None}
    keys["capture.dtype"] = captured_dtype(spec["capture"])
    return keys


def captured_dtype(capture: Table) -> str:
    """The type in which the analysis sees the weights, which is that of the captures."""
    return "float32" if capture["use"] == "none" else str(capture["dtype"])


def differences(was: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """One indented line, for a message, about each key that has changed."""
    lines = []
    for key in was | now:
        if was.get(key) != now.get(key):
            lines.append(f"  {key}: was {_shown(was, key)}, is now {_shown(now, key)}")
    return lines


def _shown(keys: dict[str, Any], key: str) -> str:
    return show(keys[key]) if key in keys else "unset"
