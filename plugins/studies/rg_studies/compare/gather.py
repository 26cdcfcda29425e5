"""Finds the runs in some folders, and sorts them into arms and families."""

import functools
import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs

from rgcore.base.console import Row
from rgcore.base.errors import DamagedError, InputError
from rgcore.base.files import user_path
from rgcore.spec.draft import flatten
from rgcore.spec.structure import Table
from rgcore.store.analyses import AnalysisRecord
from rgcore.store.folder import RunFolder
from rgcore.store.manifest import Manifest
from rgcore.store.recipe import captured_dtype, deciding, differences, label_of, recipe

from ..sweep.folder import SweepFolder, chosen_on, named_arm

# What shows that a folder was a run, although its manifest is empty or gone.
_TRACES_OF_A_RUN = ("log/metrics.jsonl", "analysis/1/settings.json")
UNTRAINED = "not trained by rg"
CONTROL = "control"  # the part of a data set's identity that arms may differ in
TEST = "version of the null test"
CODE = "code of "  # before a plugin's name, in the key for its digest


@attrs.define(kw_only=True)
class Member:
    """A run, or the place where one should be."""

    run: RunFolder
    status: str
    note: str = ""  # why it is left out of the figures; if it is complete, of the spectra's
    seed: int | None = None
    arm: str = ""
    sweep: Path | None = None
    family: str = ""  # the arms of one family differ in their settings alone
    chosen_on: frozenset[int] = frozenset()  # the seeds on which a qualification chose its arm
    is_named: bool = False  # by the user, and not found within a folder


@attrs.define(kw_only=True)
class Trained(Member):
    """A member that rg has trained, to any step, and whose files can be read."""

    manifest: Manifest
    metrics: list[Row]

    @property
    def pools_spectra(self) -> bool:
        return self.status == "complete" and not self.note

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
        control = flatten(manifest.data["details"].get(CONTROL, {}), "data")
        return kept | length | control | manifest.feedback

    @property
    def settings(self) -> dict[str, Any]:
        """Its recipe and its analysis, with the values that its spec has.

        The recipe holds only that part of the analysis which an intervention has read, so two
        equal specs would seem to differ there.
        """
        spec = self.manifest.spec
        feedback = self.manifest.feedback
        training = {key: value for key, value in self.recipe.items() if key not in feedback}
        analysis = flatten(deciding(spec["analysis"]), "analysis")
        return analysis | training | {"capture.dtype": captured_dtype(spec["capture"])}

    @property
    def code(self) -> dict[str, str]:
        return {CODE + name: digests for name, digests in self.manifest.code.items()}

    @functools.cached_property
    def analysis(self) -> dict[str, Any]:
        """What decides the figures of its spectra."""
        keys = flatten(deciding(self.record.settings, ("bootstrap", "drop_largest")), "analysis")
        keys["capture.dtype"] = captured_dtype(self.manifest.spec["capture"])
        keys[TEST] = self.record.test
        return keys | {CODE + name: digest for name, digest in self.record.code.items()}


def complete(members: Iterable[Member]) -> list[Trained]:
    return [each for each in members if isinstance(each, Trained) and each.status == "complete"]


def ended(members: Iterable[Member]) -> list[Trained]:
    """Those that are complete, or have diverged."""
    trained = (each for each in members if isinstance(each, Trained))
    return [each for each in trained if each.status in ("complete", "diverged")]


def is_rate(key: str) -> bool:
    """Whether a dotted key is a learning rate, as optimizer.lr and optimizer.min_lr are."""
    return key.startswith("optimizer.") and key.endswith((".lr", "_lr"))


def method_of(spec: Table, name_of: Callable[[Table], str] = label_of) -> str:
    """The optimizer and its interventions, as in "adamw+trace-log"."""
    components = [spec["optimizer"], *spec.get("interventions", [])]
    return "+".join(map(name_of, components))


def full_name(component: Table) -> str:
    """With its whole import path, since two libraries may each have an AdamW."""
    return str(component["use"])


def find(folders: Sequence[Path]) -> list[Member]:
    """Every run in these folders, once. Only data is read: nothing that a spec names is loaded."""
    members: dict[Path, Member] = {}
    for folder in map(user_path, folders):
        found = list(_find(folder, visited=set()))
        if not found:
            state = "holds no run or sweep" if folder.exists() else "does not exist"
            raise InputError(f"{folder} {state}.")
        for member in found:
            member.is_named = member.run.path == folder
            members.setdefault(member.run.path, member)
    return list(members.values())


def gather(members: Iterable[Member], changed_code: bool = False) -> dict[str, list[Member]]:
    """The runs by arm. `changed_code` pools runs although a plugin was edited between them."""
    groups = defaultdict(list)
    for member in members:
        groups[_arm_key(member, changed_code)].append(member)
    arms = dict(zip(_names(groups.values()), groups.values(), strict=True))
    for name, runs in arms.items():
        if complete(runs):
            _refuse_twins(complete(runs))
            _mark_outdated(name, complete(runs), changed_code)
            _mark_analysed_unlike(name, complete(runs), changed_code)
    _name_families(arms, changed_code)
    return arms


def _name_families(arms: dict[str, list[Member]], changed_code: bool) -> None:
    """A family is a named arm of a sweep, or else an optimizer with its interventions.

    Outside a sweep, only recipes that differ in nothing but their rates are of one family.
    """
    families: dict[object, dict[str, Trained]] = defaultdict(dict)
    for arm, members in arms.items():
        for run in ended(members)[:1]:
            families[_family_key(run, changed_code)][arm] = run

    def candidates(family: dict[str, Trained]) -> list[str]:
        arm, run = next(iter(family.items()))
        short = run.family or method_of(run.manifest.spec)
        if run.sweep:
            full = run.family or method_of(run.manifest.spec, full_name)
            return [short, full, f"{run.sweep.name}/{short}", f"{run.sweep}/{full}"]
        return [short if len(family) > 1 else arm, arm, arm, str(run.run.path)]

    names = distinct(list(map(candidates, families.values())))
    for name, family in zip(names, families.values(), strict=True):
        for member in (member for arm in family for member in arms[arm]):
            member.family = name


def _family_key(run: Trained, changed_code: bool) -> object:
    if run.sweep:
        return run.sweep, run.family or method_of(run.manifest.spec, full_name)
    alike = {key: value for key, value in run.recipe.items() if not is_rate(key)}
    if not changed_code:
        alike |= run.code
    return json.dumps(alike, sort_keys=True)


def _arm_key(member: Member, changed_code: bool) -> object:
    """A sweep says which runs form an arm. Outside one, their recipe does."""
    if member.sweep:
        return member.sweep, member.arm
    if isinstance(member, Trained):
        return json.dumps(member.recipe | ({} if changed_code else member.code), sort_keys=True)
    return member.run.path


def _find(folder: Path, visited: set[Path]) -> Iterator[Member]:
    """At any depth, but not within a run, which may hold earlier copies that were set aside.

    `visited` keeps a link from leading round in a circle.
    """
    if not folder.is_dir() or folder.resolve() in visited:
        return
    visited.add(folder.resolve())
    sweep = SweepFolder(folder)
    if sweep.exists():
        yield from _members_of(sweep)
        return
    member = _read(RunFolder(folder))
    if member.status != "missing":
        yield member
        return
    for child in sorted(folder.iterdir()):
        yield from _find(child, visited)


def _members_of(sweep: SweepFolder) -> Iterator[Member]:
    settings = sweep.record()["settings"]
    for task in sweep.tasks():
        member = _read(RunFolder(task.folder))
        if member.status != "complete" and task.error_file.exists():
            member.status = "failed"
            member.note = task.state()["error"]
        member.seed = task.seed
        member.arm = task.arm
        member.sweep = sweep.path.resolve()
        member.family = named_arm(settings, task.arm)
        member.chosen_on = chosen_on(settings)
        yield member


def _read(run: RunFolder) -> Member:
    if not run.exists():
        if any((run.path / name).is_file() for name in _TRACES_OF_A_RUN):
            return Member(run=run, status="damaged", note="its manifest.json is empty or gone")
        return Member(run=run, status="missing")
    try:
        manifest, metrics = run.manifest(), list(run.read_table("metrics"))
    except DamagedError as error:
        return Member(run=run, status="damaged", note=str(error))
    if manifest.kind != "training":
        return Member(run=run, status=UNTRAINED)
    seed = manifest.spec["seed"]
    status = run.status(manifest)
    member = Trained(run=run, status=status, seed=seed, manifest=manifest, metrics=metrics)
    unsound = [row["step"] for row in metrics if not has_finite_loss(row)]
    if member.status != "complete":
        member.note = manifest.error or f"at step {manifest.step:,}"
    elif not metrics or metrics[-1]["step"] != manifest.steps:
        member.status = "damaged"
        member.note = "its metrics stop short of its last step"
    elif unsound:
        member.status = "diverged"
        member.note = f"its validation loss is not finite at step {unsound[0]:,}"
    return member


def has_finite_loss(row: Row) -> bool:
    """Of a row of metrics. Earlier releases stored NaN as a blank."""
    return row["val_loss"] is not None and math.isfinite(row["val_loss"])


def _names(groups: Iterable[list[Member]]) -> list[str]:
    """The shortest kind of name that tells all the arms apart."""

    def candidates(runs: list[Member]) -> list[str]:
        first, path = runs[0], runs[0].run.path.resolve()
        if first.sweep:
            return [first.arm, f"{first.sweep.name}/{first.arm}", f"{first.sweep}/{first.arm}"]
        own = path.parent.name if path.name.startswith("seed-") else path.name
        if len(runs) > 1 and isinstance(first, Trained):
            return [label_of(first.manifest.spec["optimizer"]), own, str(path)]
        return [own, own, str(path)]

    return distinct(list(map(candidates, groups)))


def distinct(options: Sequence[Sequence[str]]) -> list[str]:
    """From each thing's names, short to long: the first kind of name that no two of them share."""
    kinds = (list(names) for names in zip(*options, strict=True))
    return next((names for names in kinds if len(set(names)) == len(names)), [])


def _refuse_twins(runs: list[Trained]) -> None:
    for seed, count in Counter(member.seed for member in runs).items():
        if count > 1:
            twins = " and ".join(str(member.run.path) for member in runs if member.seed == seed)
            raise InputError(f"{twins} share a recipe and a seed, so they are one run. Drop one.")


def _mark_outdated(arm: str, runs: list[Trained], changed_code: bool) -> None:
    newest = max(runs, key=lambda run: (run.manifest.steps, run.manifest.launch.started))
    for run in runs:
        if changed := _unlike(run.recipe | run.code, newest.recipe | newest.code, changed_code):
            run.status, run.note = "outdated", f"unlike the rest of {arm}: {changed}"


def _mark_analysed_unlike(arm: str, runs: list[Trained], changed_code: bool) -> None:
    votes = Counter(json.dumps(run.analysis, sort_keys=True) for run in runs)
    usual = json.loads(votes.most_common(1)[0][0])
    for run in runs:
        if changed := _unlike(usual, run.analysis, changed_code):
            run.note = f"analysed unlike the rest of {arm}: {changed}"


def _unlike(one: dict[str, Any], other: dict[str, Any], changed_code: bool) -> str:
    """The differences in words. Code counts only where both have a digest of it."""
    known = set() if changed_code else one.keys() & other.keys()
    one, other = (
        {k: v for k, v in each.items() if k in known or not k.startswith(CODE)}
        for each in (one, other)
    )
    return "; ".join(map(str.strip, differences(one, other)))
