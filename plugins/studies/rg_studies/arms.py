"""Turns a spec with a [sweep] table into named arms, each a checked spec."""

import json
from collections import Counter, defaultdict

import attrs

from rgcore import InputError, note, suggest
from rgcore.seams.specs import (
    Draft,
    Registry,
    Spec,
    anchored,
    dotted,
    imported_file_options,
    same_component,
    unstructure,
)

from .grid import Changes, Plan, expand
from .settings import Sweep


@attrs.frozen
class Arm:
    """One recipe of a sweep."""

    name: str
    changes: Changes  # from the base spec
    point: Changes  # those of them that the grid varies
    spec: Spec


@attrs.frozen
class Study:
    """A spec with its [sweep] expanded."""

    base: Draft  # without [sweep]
    settings: Sweep
    arms: list[Arm]

    @property
    def seeds(self) -> tuple[int, ...]:
        return self.settings.seeds or (self.arms[0].spec.seed,)


@attrs.frozen(kw_only=True)
class _SweepOnly:
    """Lets the [sweep] table be checked before the rest."""

    sweep: Sweep


def one_spec(draft: Draft, changes: Changes, arm: str | None, registry: Registry) -> Spec:
    """What `rg run` runs: one arm, or else the spec apart from its sweep."""
    if arm:
        return arms_of(draft, changes, registry, only=arm).arms[0].spec

    spec = draft.override(changes).check(Spec, registry, imports=True)
    tables = dict(spec.tables)
    if tables.pop("sweep", None):
        note("This runs the spec without its [sweep]. Use rg sweep for all of it, or --arm NAME.")
    return attrs.evolve(spec, tables=tables)


def arms_of(draft: Draft, changes: Changes, registry: Registry, only: str | None = None) -> Study:
    """Every arm of a spec, or `only` the one of that name.

    `changes` come from --set on the command line, so they win over the arms' own.
    """
    changes = dotted(changes)
    to_sweep = {key: value for key, value in changes.items() if key.split(".")[0] == "sweep"}
    fixed = {key: value for key, value in changes.items() if key not in to_sweep}

    base = dict(draft.override(to_sweep).table)
    sweep = Draft({"sweep": base.pop("sweep", {})}, draft.source)
    settings = sweep.check(_SweepOnly, registry).sweep
    if settings.seeds and "seed" in fixed and only is None:
        raise InputError("This sweep has its own seeds. Use --set sweep.seeds=[...] instead.")

    plans = list(expand(settings, draft.source))
    _check_names(plans, draft.source)
    if only is not None:
        plans = [_find_plan(plans, only, draft.source)]
    _check_distinct(plans, fixed)

    arms = _make_arms(Draft(base, ""), plans, fixed, registry, draft.source)
    return Study(Draft(anchored(base), draft.source), settings, arms)


def surviving(changes: Changes, spec: Spec) -> Changes:
    """Without the keys that lost to another way of saying the same, as epochs can to steps."""
    result = Draft(unstructure(spec), "")
    return {
        key: value
        for key, value in changes.items()
        if value is None or key.endswith(".label") or result.holds(key)
    }


def _check_names(plans: list[Plan], source: str) -> None:
    """Names become folders, which some file systems tell apart without regard to case."""
    for name, count in Counter(plan.name.casefold() for plan in plans).items():
        if count > 1:
            raise InputError(f'{source}: {count} arms would be named "{name}".')


def _find_plan(plans: list[Plan], name: str, source: str) -> Plan:
    """The arm of this name, whose parts may be given in any order."""
    by_name = {plan.name: plan for plan in plans}
    if name in by_name:
        return by_name[name]
    for plan in plans:
        if sorted(plan.name.split(",")) == sorted(name.split(",")):
            return plan
    raise InputError(f'{source} has no arm "{name}". {suggest(name, list(by_name))}')


def _check_distinct(plans: list[Plan], fixed: Changes) -> None:
    """Refuses a --set that overrides all that tells two arms apart."""
    first_with: dict[str, Plan] = {}
    for plan in plans:
        final_changes = json.dumps(plan.changes | fixed, sort_keys=True, default=str)
        twin = first_with.setdefault(final_changes, plan)
        if twin.changes != plan.changes:
            raise InputError(f"--set would make the arms {twin.name} and {plan.name} the same.")


def _make_arms(
    base: Draft, plans: list[Plan], fixed: Changes, registry: Registry, source: str
) -> list[Arm]:
    """Reports the mistakes of all the arms together, and each mistake once."""
    arms = []
    arms_by_problem = defaultdict(list)
    for plan in plans:
        try:
            arms.append(_make_arm(base, plan, fixed, registry))
        except InputError as error:
            for problem in str(error).splitlines():
                arms_by_problem[problem].append(plan.name)

    lines = []
    for problem, names in arms_by_problem.items():
        where = source if len(names) == len(plans) else f"{source}, arm {names[0]}"
        lines.append(f"{where}: {problem}")
    if lines:
        raise InputError("\n".join(lines))
    return arms


def _make_arm(base: Draft, plan: Plan, fixed: Changes, registry: Registry) -> Arm:
    _check_fixed(plan, fixed)
    spec = base.override(plan.changes, fixed).check(Spec, registry, imports=True)

    changes = surviving(plan.changes | fixed, spec)
    displaced = plan.point.keys() - changes.keys()
    if displaced:
        raise InputError(f"The grid varies {min(displaced)}, and --set would take its place.")

    # rg qualify imports nothing, so it could not tell which options to make absolute.
    stored_changes = anchored(changes) | imported_file_options(spec)
    return Arm(plan.name, stored_changes, plan.point, spec)


def _check_fixed(plan: Plan, fixed: Changes) -> None:
    """Refuses a --set that would make the arm's name untrue."""
    varied = fixed.keys() & plan.point.keys()
    if varied:
        raise InputError(f"The grid varies {min(varied)}, so --set would make its arms the same.")

    for key in sorted(fixed.keys() & plan.own.keys()):
        if key.endswith(".use") and not same_component(fixed[key], plan.own[key]):
            raise InputError(
                f"The arm names its own {key.removesuffix('.use')}, and --set would make it "
                "another than its name says. Edit the arm instead."
            )
