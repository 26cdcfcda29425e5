"""Finds the runs in some folders, and sorts them into arms."""

import functools
import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs

from ...base.console import Row
from ...base.errors import DamagedError, InputError
from ...base.files import user_path
from ...spec.draft import flatten
from ...store.analyses import AnalysisRecord
from ...store.folder import RunFolder
from ...store.manifest import Manifest
from ...store.recipe import captured_dtype, deciding, differences, recipe
from ..sweep.folder import SweepFolder

MAX_DEPTH = 3
CODE = "code of "  # before a plugin's name, in the key for its digest


@attrs.define
class Member:
    """A run, or the place where one should be."""

    run: RunFolder
    seed: int | None
    status: str
    arm: str = ""
    sweep: Path | None = None
    stored: Manifest | None = None
    metrics: list[Row] = attrs.Factory(list)
    note: str = ""
    pools_spectra: bool = True

    @property
    def manifest(self) -> Manifest:
        assert self.stored
        return self.stored

    @functools.cached_property
    def record(self) -> AnalysisRecord:
        return self.run.analysis(self.manifest.analysis).record

    @functools.cached_property
    def recipe(self) -> dict[str, Any]:
        """What makes two runs the same experiment, apart from their seeds, data and code."""
        manifest = self.manifest
        keys, apart = recipe(manifest.spec), ("seed", "capture.", "data.")
        length = {key: getattr(manifest, key) for key in ("steps", "horizon", "steps_per_epoch")}
        kept = {key: value for key, value in keys.items() if not key.startswith(apart)}
        return kept | length | manifest.feedback

    @property
    def code(self) -> dict[str, str]:
        return {CODE + name: digests for name, digests in self.manifest.code.items()}

    @functools.cached_property
    def analysis(self) -> dict[str, Any]:
        """What decides the figures of its spectra."""
        keys = flatten(deciding(self.record.settings, ("bootstrap", "drop_largest")), "analysis")
        keys["capture.dtype"] = captured_dtype(self.manifest.spec["capture"])
        return keys | {CODE + name: digest for name, digest in self.record.code.items()}


def gather(folders: Sequence[Path], changed_code: bool = False) -> dict[str, list[Member]]:
    """`changed_code` pools runs although a plugin was edited between them."""
    members: dict[Path, Member] = {}
    for folder in map(user_path, folders):
        if not (found := list(_find(folder, MAX_DEPTH))):
            state = "holds no run or sweep" if folder.exists() else "does not exist"
            raise InputError(f"{folder} {state}.")
        members |= {member.run.path: member for member in found if member.run.path not in members}
    groups = defaultdict(list)
    for member in members.values():
        key: Any = (member.sweep, member.arm) if member.sweep else member.run.path
        if member.stored and not member.sweep:
            key = json.dumps(member.recipe | ({} if changed_code else member.code), sort_keys=True)
        groups[key].append(member)
    arms = dict(zip(_names(list(groups.values())), groups.values(), strict=True))
    for name, runs in arms.items():
        _check_replicates(name, runs, changed_code)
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
        manifest, metrics = run.manifest(), list(run.read_table("metrics"))
    except DamagedError as error:
        return Member(run, None, "damaged", note=str(error))
    if manifest.kind != "training":
        return Member(run, None, "not trained by rg")
    member = Member(run, manifest.spec["seed"], run.status(manifest), "", None, manifest, metrics)
    if member.status != "complete":
        member.note = manifest.error or f"at step {manifest.step:,}"
    elif not metrics or metrics[-1]["step"] != manifest.steps:
        member.status, member.note = "damaged", "its metrics stop short of its last step"
    return member


def _names(groups: list[list[Member]]) -> list[str]:
    """The shortest kind of name that tells all the arms apart."""

    def candidates(runs: list[Member]) -> list[str]:
        first, path = runs[0], runs[0].run.path.resolve()
        if first.sweep:
            return [first.arm, f"{first.sweep.name}/{first.arm}", f"{first.sweep}/{first.arm}"]
        own = path.parent.name if path.name.startswith("seed-") else path.name
        optimizer = first.manifest.spec["optimizer"]["use"] if len(runs) > 1 else own
        return [optimizer, own, str(path)]

    options = list(map(candidates, groups))
    return next(
        list(names) for names in zip(*options, strict=True) if len(set(names)) == len(names)
    )


def _check_replicates(arm: str, runs: list[Member], changed_code: bool) -> None:
    """Set apart the runs that are unlike the rest of their arm, in training or in analysis."""
    complete = [member for member in runs if member.status == "complete"]
    for seed, count in Counter(member.seed for member in complete).items():
        if count > 1:
            twins = " and ".join(str(member.run.path) for member in complete if member.seed == seed)
            raise InputError(f"{twins} share a recipe and a seed, so they are one run. Drop one.")
    if not complete:
        return
    newest = max(complete, key=lambda run: (run.manifest.steps, run.manifest.launch.started))
    for member in complete:
        was, now = (each.recipe | each.code for each in (member, newest))
        if changed := _unlike(was, now, changed_code):
            member.status, member.note = "outdated", f"unlike the rest of {arm}: {changed}"
    analyses = [(member, member.analysis) for member in complete if member.status == "complete"]
    votes = Counter(json.dumps(analysis, sort_keys=True) for _, analysis in analyses)
    usual = json.loads(votes.most_common(1)[0][0])
    for member, analysis in analyses:
        if changed := _unlike(usual, analysis, changed_code):
            member.pools_spectra = False
            member.note = f"analysed unlike the rest of {arm}: {changed}"


def _unlike(one: dict[str, Any], other: dict[str, Any], changed_code: bool) -> str:
    """The differences in words. Code counts only where both have a digest of it."""
    known = set() if changed_code else one.keys() & other.keys()
    one, other = (
        {k: v for k, v in each.items() if k in known or not k.startswith(CODE)}
        for each in (one, other)
    )
    return "; ".join(map(str.strip, differences(one, other)))
