"""Finds the runs in some folders, and sorts them into arms."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs

from ..errors import DamagedError, InputError
from ..folder.run_folder import Manifest, RunFolder
from ..sweep.folder import SweepFolder
from ..training.resume import differences, recipe

MAX_DEPTH = 3
Row = dict[str, Any]


@attrs.define
class Member:
    """A run, or the place where one should be."""

    run: RunFolder
    seed: int | None
    status: str
    arm: str = ""
    sweep: Path | None = None
    manifest: Manifest = attrs.Factory(dict)
    metrics: list[Row] = attrs.Factory(list)
    note: str = ""

    @property
    def recipe(self) -> dict[str, Any]:
        """What makes two runs the same experiment, apart from their seeds."""
        keys = recipe(self.manifest["spec"]) | {"steps": self.manifest["steps"]}
        return {k: v for k, v in keys.items() if not k.startswith(("seed", "capture.", "data."))}


def gather(folders: Sequence[Path]) -> dict[str, list[Member]]:
    members: dict[Path, Member] = {}
    for folder in folders:
        if not (found := list(_find(folder, MAX_DEPTH))):
            state = "holds no run or sweep" if folder.exists() else "does not exist"
            raise InputError(f"{folder} {state}.")
        members |= {m.run.path.resolve(): m for m in found if m.run.path.resolve() not in members}
    groups = defaultdict(list)
    for member in members.values():
        experiment = json.dumps(member.recipe, sort_keys=True) if member.manifest else ""
        key = (member.sweep, member.arm) if member.sweep else experiment or member.run.path
        groups[key].append(member)
    arms = dict(zip(_names(list(groups.values())), groups.values(), strict=True))
    for name, runs in arms.items():
        _check_replicates(name, runs)
    return arms


def _find(folder: Path, depth: int) -> Iterator[Member]:
    if (sweep := SweepFolder(folder)).exists():
        for task in sweep.tasks():
            member = _read(RunFolder(task.folder))
            if member.status != "complete" and task.error_file.exists():
                member.status, member.note = "failed", task.state()["error"]
            yield attrs.evolve(member, seed=task.seed, arm=task.arm, sweep=folder.resolve())
    elif (run := RunFolder(folder)).exists():
        member = _read(run)
        if member.status != "not trained by rg" or depth == MAX_DEPTH:
            yield member
    elif depth and folder.is_dir():
        for child in sorted(folder.iterdir()):
            yield from _find(child, depth - 1)


def _read(run: RunFolder) -> Member:
    if not run.exists():
        return Member(run, None, "missing")
    try:
        manifest, metrics = run.manifest(), list(run.table("metrics"))
    except DamagedError as error:
        return Member(run, None, "damaged", note=str(error))
    if manifest["kind"] != "training":
        return Member(run, None, "not trained by rg")
    member = Member(
        run, manifest["spec"]["seed"], run.status(manifest), "", None, manifest, metrics
    )
    if member.status != "complete":
        member.note = manifest.get("error") or f"at step {manifest['step']:,}"
    elif not metrics or metrics[-1]["step"] != manifest["steps"]:
        member.status, member.note = "damaged", "its metrics stop short of its last step"
    return member


def _names(groups: list[list[Member]]) -> list[str]:
    """The shortest kind of name that tells all the arms apart."""

    def candidates(runs: list[Member]) -> list[str]:
        first, path = runs[0], runs[0].run.path.resolve()
        if first.sweep:
            return [first.arm, f"{first.sweep.name}/{first.arm}", f"{first.sweep}/{first.arm}"]
        own = path.parent.name if path.name.startswith("seed-") else path.name
        optimizer = first.manifest["spec"]["optimizer"]["use"] if runs[1:] else own
        return [optimizer, own, str(path)]

    options = list(map(candidates, groups))
    return next(
        list(names) for names in zip(*options, strict=True) if len(set(names)) == len(names)
    )


def _check_replicates(arm: str, runs: list[Member]) -> None:
    complete = [member for member in runs if member.status == "complete"]
    for seed, count in Counter(member.seed for member in complete).items():
        if count > 1:
            twins = " and ".join(str(member.run.path) for member in complete if member.seed == seed)
            raise InputError(f"{twins} share a recipe and a seed, so they are one run. Drop one.")
    newest = max(complete, key=lambda member: member.manifest["steps"], default=None)
    for member in complete:
        if newest and (changed := differences(member.recipe, newest.recipe)):
            member.status = "outdated"
            member.note = f"unlike the rest of {arm}: {'; '.join(map(str.strip, changed))}"
