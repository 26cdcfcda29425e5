"""What decides a run's numbers, and whether a spec may continue a stored run."""

import math
from pathlib import Path
from typing import Any

import attrs

from ..base.errors import InputError
from ..plugin.training import Dataset
from ..spec.draft import flatten
from ..spec.sections import Spec, Train
from ..spec.structure import code_of, unstructure, walk
from ..spec.values import show
from ..store.folder import Manifest, RunFolder
from ..store.manifest import digest

# These say where the run stops or on what it runs, not what it computes.
FREE_KEYS = ("train.max_steps", "train.checkpoint_every", "train.device", "train.threads")
MAX_RATES_COMPARED = 10_000


def recipe(table: dict[str, Any]) -> dict[str, Any]:
    """A stored spec's dotted keys, without the horizon and those that a resume may change."""
    flat = flatten({key: value for key, value in table.items() if key != "analysis"})
    apart = (*FREE_KEYS, "train.steps", "train.epochs")
    order = [item.get("label", item["use"]) for item in table.get("interventions", [])]
    return {k: v for k, v in flat.items() if k not in apart} | {"interventions": order}


def analysis_behind(table: dict[str, Any], spectra: list[str] | None) -> dict[str, Any]:
    """The keys of a stored spec that decide the fits of those spectra, or of all."""
    analysis, capture = table["analysis"], table["capture"]
    keys = {key: analysis.get(key) for key in ("every", "every_epochs", "fitter", "max_rounding")}
    keys["spectra"] = [
        spectrum
        for spectrum in analysis["spectra"]
        if spectra is None or spectrum.get("label", spectrum["use"].rpartition(":")[2]) in spectra
    ]
    found = {key: value for key, value in flatten(keys, "analysis").items() if value is not None}
    return found | {"capture.dtype": "float32" if capture["use"] == "none" else capture["dtype"]}


def feedback(manifest: Manifest) -> dict[str, Any]:
    """The part of the analysis that training has read, and so is part of the recipe."""
    if "feedback" in manifest:
        return dict(manifest["feedback"])
    # 0.2.0 kept no record of it, so any intervention may have.
    return analysis_behind(manifest["spec"], None) if manifest["spec"]["interventions"] else {}


def training_code(spec: Spec, spectra_read: list[str]) -> dict[str, str]:
    """A digest of each plugin whose code decides the weights."""
    read = [each for each in spec.analysis.spectra if each.label in spectra_read]
    fitter = [spec.analysis.fitter] if read else []
    parts = (spec.data, spec.model, spec.optimizer, spec.schedule, *spec.interventions)
    return code_of(*parts, *read, *fitter)


def differences(was: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [
        f"  {key}: was {show(was[key]) if key in was else 'unset'}, "
        f"is now {show(now[key]) if key in now else 'unset'}"
        for key in was | now
        if was.get(key) != now.get(key)
    ]


def continuation(run: RunFolder, manifest: Manifest, spec: Spec, changed_code: bool) -> Spec:
    """The spec to go on with, or a refusal. `changed_code` lets edited plugins pass."""
    if manifest["kind"] != "training":
        raise InputError(f"{run.path} was not trained by rg run, so it cannot be resumed.")
    _check_recipe(run, manifest, spec)
    spec = _with_horizon(run, manifest, spec)
    if not changed_code:
        _check_code(run, manifest, spec)
    steps = _steps(manifest, spec)
    if steps != manifest["steps"] and steps <= manifest["step"]:
        raise InputError(
            f"{run.path} has reached step {manifest['step']}; train.max_steps must be later."
        )
    return spec


def _with_horizon(run: RunFolder, manifest: Manifest, spec: Spec) -> Spec:
    """If the spec gives no horizon, a new `max_steps` must not rewrite the rates already used."""
    train, per_epoch, was = spec.train, manifest["steps_per_epoch"], manifest["horizon"]
    if (now := _horizon(train, per_epoch)) == was:
        return spec
    if train.steps or train.epochs:
        raise InputError(f"{run.path} has a horizon of {was:,} steps, and this spec of {now:,}.")
    if _horizon(one_epoch := attrs.evolve(train, epochs=1.0), per_epoch) == was:
        return attrs.evolve(spec, train=one_epoch)  # it began with that default, and keeps it
    old, new = (spec.schedule.build(steps, per_epoch) for steps in (was, now))
    done = min(manifest["step"], now)
    updates = range(done - 1, -1, -1 - done // MAX_RATES_COMPARED)
    if any(old(update, 1.0, 0.1) != new(update, 1.0, 0.1) for update in updates):
        raise InputError(
            f"{run.path} has a horizon of {was:,} steps, and one of {now:,} would have given other "
            f"rates. Add train.steps = {was} to go on at the last rate."
        )
    return spec


def _horizon(train: Train, steps_per_epoch: float) -> int:
    return train.horizon_steps or math.ceil((train.epochs or 1) * steps_per_epoch - 1e-9)


def _steps(manifest: Manifest, spec: Spec) -> int:
    return spec.train.max_steps or _horizon(spec.train, manifest["steps_per_epoch"])


def _check_recipe(run: RunFolder, manifest: Manifest, spec: Spec) -> None:
    table = unstructure(spec)
    was, now = recipe(manifest["spec"]), recipe(table)
    if read := feedback(manifest):
        was, now = was | read, now | analysis_behind(table, manifest.get("spectra_read"))
    # Data may move: its identity is checked once it is loaded.
    paths = {key for key, value in walk(spec.data, "data") if _holds_paths(value)}
    was, now = ({k: v for k, v in each.items() if k not in paths} for each in (was, now))
    if changes := differences(was, now):
        free = "what of the analysis no intervention reads" if read else "the analysis"
        raise InputError(
            f"{run.path} was started with another recipe:\n" + "\n".join(changes) + "\n"
            f"A resume may change only train.max_steps, the device, the threads and {free}."
        )


def _holds_paths(value: object) -> bool:
    return any(isinstance(x, Path) for x in (value if isinstance(value, tuple) else (value,)))


def _check_code(run: RunFolder, manifest: Manifest, spec: Spec) -> None:
    was, now = manifest.get("code", {}), training_code(spec, manifest.get("spectra_read", []))
    if edited := [name for name in was if now.get(name, was[name]) != was[name]]:
        changes = differences(*({name: each[name] for name in edited} for each in (was, now)))
        raise InputError(
            f"The code of a plugin has changed since {run.path} was trained:\n"
            + "\n".join(changes)
            + "\nTrain afresh; or pass --allow-changed-code if the change leaves the numbers alone."
        )


def data_record(spec: Spec, dataset: Dataset) -> dict[str, Any]:
    """Loads the data set, and says what it is."""
    details = dataset.load()
    return {"use": spec.data.use, "identity": digest(details), "details": details}


def check_identity(run: RunFolder, manifest: Manifest, part: str, now: dict[str, Any]) -> None:
    was = manifest[part]
    if was["identity"] != now["identity"]:
        changes = differences(flatten(was, part), flatten(now, part))
        raise InputError(
            f"The {part} is not what {run.path} was started with:\n" + "\n".join(changes)
        )


def has_ended(manifest: Manifest, spec: Spec) -> bool:
    """Whether this spec leaves the stored run nothing to train."""
    steps = _steps(manifest, spec)
    done = manifest["status"] == "complete" and manifest["steps"] == steps
    return done or manifest["status"] == "diverged"


def wanted_analysis(manifest: Manifest, spec: Spec) -> dict[str, Any]:
    """For an ended run: what `rg analyze` has changed stays, unless the spec has changed it too."""
    current, asked = manifest["spec"]["analysis"], unstructure(spec.analysis)
    before = manifest.get("launch_analysis", current if manifest["analysis"] == 1 else asked)
    changed = {key for key in before | asked if before.get(key) != asked.get(key)}
    cadence = {"every", "every_epochs"}
    changed |= cadence if changed & cadence else set()
    kept = {key: value for key, value in current.items() if key not in changed}
    return kept | {key: value for key, value in asked.items() if key in changed}
