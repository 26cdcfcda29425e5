"""Whether a spec may continue a stored run. Nothing here imports torch."""

from pathlib import Path
from typing import Any

from ..errors import InputError
from ..folder.run_folder import Manifest, RunFolder
from ..spec.draft import flatten
from ..spec.sections import Spec
from ..spec.structure import unstructure, walk
from ..spec.values import show

# These say where the run stops or on what it runs, not what it computes.
FREE_KEYS = ("train.max_steps", "train.checkpoint_every", "train.device", "train.threads")


def recipe(table: dict[str, Any]) -> dict[str, Any]:
    """A stored spec's dotted keys, without those that a resume may change."""
    flat = flatten({key: value for key, value in table.items() if key != "analysis"})
    order = [item.get("label", item["use"]) for item in table.get("interventions", [])]
    return {k: v for k, v in flat.items() if k not in FREE_KEYS} | {"interventions": order}


def differences(was: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [
        f"  {key}: was {show(was[key]) if key in was else 'unset'}, "
        f"is now {show(now[key]) if key in now else 'unset'}"
        for key in was | now
        if was.get(key) != now.get(key)
    ]


def check_recipe(run: RunFolder, manifest: Manifest, spec: Spec) -> None:
    if manifest["kind"] != "training":
        raise InputError(f"{run.path} was not trained by rg run, so it cannot be resumed.")
    # Data may move: its identity is checked once it is loaded.
    paths = {key for key, value in walk(spec.data, "data") if _holds_paths(value)}
    was, now = (
        {key: value for key, value in recipe(table).items() if key not in paths}
        for table in (manifest["spec"], unstructure(spec))
    )
    if changes := differences(was, now):
        raise InputError(
            f"{run.path} was started with another recipe:\n" + "\n".join(changes) + "\n"
            "A resume may change only train.max_steps, the analysis, the device and the threads."
        )


def _holds_paths(value: object) -> bool:
    return any(isinstance(x, Path) for x in (value if isinstance(value, tuple) else (value,)))


def check_identity(run: RunFolder, manifest: Manifest, part: str, now: dict[str, Any]) -> None:
    was = manifest[part]
    if was["identity"] != now["identity"]:
        changes = differences(flatten(was, part), flatten(now, part))
        raise InputError(
            f"The {part} is not what {run.path} was started with:\n" + "\n".join(changes)
        )


def has_ended(manifest: Manifest, spec: Spec) -> bool:
    """Whether this spec leaves the stored run nothing to train."""
    steps = spec.train.max_steps or manifest["horizon"]
    return manifest["status"] == "diverged" or (manifest["status"], manifest["steps"]) == (
        "complete",
        steps,
    )
