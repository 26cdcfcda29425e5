"""Sorts runs into arms, and arms into families.

The runs of an arm differ in their seeds alone, and the arms of a family in their settings alone.
With `allow_changed_code`, runs are pooled although a plugin was edited between them.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from rgcore import InputError
from rgcore.seams.runs import recipes
from rgcore.seams.specs import Table

from ..stats.families import is_rate
from .members import CODE, Member, Trained, complete, ended

Arms = dict[str, list[Member]]  # the runs of each arm, by its name


def group_into_arms(members: Iterable[Member], allow_changed_code: bool = False) -> Arms:
    """Also sets each run's `family`, and marks the runs that are unlike the rest of their arm."""
    groups = defaultdict(list)
    for member in members:
        groups[_arm_key(member, allow_changed_code)].append(member)
    names = distinct_names([_arm_names(runs) for runs in groups.values()])
    arms = dict(zip(names, groups.values(), strict=True))

    for name, runs in arms.items():
        if complete(runs):
            _refuse_twins(complete(runs))
            _mark_outdated(name, complete(runs), allow_changed_code)
            _mark_analysed_unlike(name, complete(runs), allow_changed_code)

    _assign_families(arms, allow_changed_code)
    return arms


def distinct_names(options: Sequence[Sequence[str]]) -> list[str]:
    """Each thing offers names from short to long. Gives the first kind that no two share."""
    for names in zip(*options, strict=True):
        if len(set(names)) == len(names):
            return list(names)
    return []


def method_of(spec: Table, name_of: Callable[[Table], str] = recipes.label_of) -> str:
    """The optimizer and its interventions, as in "adamw+trace-log"."""
    components = [spec["optimizer"], *spec.get("interventions", [])]
    return "+".join(map(name_of, components))


def full_method_of(spec: Table) -> str:
    """The method with whole import paths, since two libraries may each have an AdamW."""
    return method_of(spec, lambda component: str(component["use"]))


def _arm_key(member: Member, allow_changed_code: bool) -> Hashable:
    """A sweep says which runs form an arm. Outside a sweep, their recipe does."""
    if member.sweep:
        return member.sweep, member.arm
    if not isinstance(member, Trained):
        return member.path
    code = {} if allow_changed_code else member.training_code
    return json.dumps(member.recipe | code, sort_keys=True)


def _arm_names(runs: Sequence[Member]) -> list[str]:
    """What an arm could be called, from short to long."""
    first = runs[0]
    if first.sweep:
        return [first.arm, f"{first.sweep.name}/{first.arm}", f"{first.sweep}/{first.arm}"]

    path = first.path.resolve()
    if first.arm:
        return [first.arm, f"{path.parents[1].name}/{first.arm}", str(path)]

    folder_name = path.parent.name if path.name.startswith("seed-") else path.name
    if len(runs) > 1 and isinstance(first, Trained):
        return [recipes.label_of(first.manifest.spec["optimizer"]), folder_name, str(path)]
    return [folder_name, folder_name, str(path)]


def _assign_families(arms: Arms, allow_changed_code: bool) -> None:
    # For each family, one run of each of its arms.
    families: dict[Hashable, dict[str, Trained]] = defaultdict(dict)
    for arm, members in arms.items():
        runs = ended(members)
        if runs:
            families[_family_key(runs[0], allow_changed_code)][arm] = runs[0]

    names = distinct_names([_family_names(family) for family in families.values()])
    for name, family in zip(names, families.values(), strict=True):
        for arm in family:
            for member in arms[arm]:
                member.family = name


def _family_key(run: Trained, allow_changed_code: bool) -> Hashable:
    """A family is a named arm of a sweep, or else an optimizer with its interventions.

    Outside a sweep, only recipes that differ in nothing but their rates are of one family.
    """
    if run.sweep:
        return run.sweep, run.family or full_method_of(run.manifest.spec)
    without_rates = {key: value for key, value in run.recipe.items() if not is_rate(key)}
    code = {} if allow_changed_code else run.training_code
    return json.dumps(without_rates | code, sort_keys=True)


def _family_names(family: dict[str, Trained]) -> list[str]:
    """What a family could be called, from short to long."""
    arm, run = next(iter(family.items()))
    short = run.family or method_of(run.manifest.spec)
    if run.sweep:
        full = run.family or full_method_of(run.manifest.spec)
        return [short, full, f"{run.sweep.name}/{short}", f"{run.sweep}/{full}"]
    return [short if len(family) > 1 else arm, arm, arm, str(run.path)]


def _refuse_twins(runs: Sequence[Trained]) -> None:
    for seed, count in Counter(run.seed for run in runs).items():
        if count > 1:
            twins = " and ".join(str(run.path) for run in runs if run.seed == seed)
            raise InputError(f"{twins} share a recipe and a seed, so they are one run. Drop one.")


def _mark_outdated(arm: str, runs: Sequence[Trained], allow_changed_code: bool) -> None:
    """A run that was trained unlike the arm's newest is left out of every figure."""
    newest = max(runs, key=lambda run: (run.manifest.steps, run.manifest.launch.started))
    wanted = newest.recipe | newest.training_code
    for run in runs:
        changes = _describe_changes(run.recipe | run.training_code, wanted, allow_changed_code)
        if changes:
            run.status = "outdated"
            run.note = f"unlike the rest of {arm}: {changes}"


def _mark_analysed_unlike(arm: str, runs: Sequence[Trained], allow_changed_code: bool) -> None:
    """A run that was analysed unlike most of its arm is left out of the spectra's figures."""
    votes = Counter(json.dumps(run.analysis_recipe, sort_keys=True) for run in runs)
    commonest, _ = votes.most_common(1)[0]
    usual = json.loads(commonest)
    for run in runs:
        changes = _describe_changes(usual, run.analysis_recipe, allow_changed_code)
        if changes:
            run.note = f"analysed unlike the rest of {arm}: {changes}"


def _describe_changes(old: dict[str, Any], new: dict[str, Any], allow_changed_code: bool) -> str:
    """The differences in words. A plugin's code counts only where both have a digest of it."""
    digests = {key for key in old | new if key.startswith(CODE)}
    ignored = digests if allow_changed_code else digests - (old.keys() & new.keys())
    old = {key: value for key, value in old.items() if key not in ignored}
    new = {key: value for key, value in new.items() if key not in ignored}
    return "; ".join(line.strip() for line in recipes.differences(old, new))
