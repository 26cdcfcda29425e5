"""Expands the [sweep] table of a spec into named arms, each a checked spec."""

import itertools
import json
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import attrs

from rgcore.base.console import note
from rgcore.base.errors import InputError, suggest
from rgcore.plugin.import_paths import anchored
from rgcore.plugin.options import Component
from rgcore.plugin.registry import Registry
from rgcore.spec.draft import Draft, dotted, same_component
from rgcore.spec.sections import Spec
from rgcore.spec.structure import file_options, unstructure, walk
from rgcore.spec.values import show

from .settings import Sweep

MAX_RUNS = 10_000
Changes = dict[str, Any]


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
    """`changes` come from the command line, so they win over the arms' own."""
    changes = dotted(changes)
    to_sweep = {key: value for key, value in changes.items() if key.split(".")[0] == "sweep"}
    fixed = {key: value for key, value in changes.items() if key not in to_sweep}
    table = dict(draft.override(to_sweep).table)
    sweep = Draft({"sweep": table.pop("sweep", {})}, draft.source)
    settings = sweep.check(_SweepOnly, registry).sweep
    if settings.seeds and "seed" in fixed and only is None:
        raise InputError("This sweep has its own seeds. Use --set sweep.seeds=[...] instead.")
    plans = _chosen(list(_expand(settings, draft.source)), only, draft.source)
    _check_distinct(plans, fixed)
    arms, problems = [], dict[str, list[str]]()
    for plan in plans:
        try:
            arms.append(_make_arm(Draft(table, ""), plan, fixed, registry))
        except InputError as error:
            for line in str(error).splitlines():
                problems.setdefault(line, []).append(plan.name)
    if problems:
        raise InputError(
            "\n".join(
                f"{draft.source}{'' if len(where) == len(plans) else f', arm {where[0]}'}: {line}"
                for line, where in problems.items()
            )
        )
    return Study(Draft(anchored(table), draft.source), settings, arms)


def surviving(changes: Changes, spec: Spec) -> Changes:
    """Without the keys that lost to another way of saying the same, as epochs can to steps."""
    result = Draft(unstructure(spec), "")
    return {
        key: value
        for key, value in changes.items()
        if value is None or key.endswith(".label") or result.holds(key)
    }


@attrs.frozen
class _Plan:
    """An arm before it is checked."""

    name: str
    own: Changes
    point: Changes


def _make_arm(base: Draft, plan: _Plan, fixed: Changes, registry: Registry) -> Arm:
    for key in sorted(fixed.keys() & plan.point.keys()):
        raise InputError(f"The grid varies {key}, so --set would make its arms the same.")
    for key in sorted(fixed.keys() & plan.own.keys()):
        if key.endswith(".use") and not same_component(fixed[key], plan.own[key]):
            raise InputError(
                f"The arm names its own {key.removesuffix('.use')}, and --set would make it "
                "another than its name says. Edit the arm instead."
            )
    spec = base.override(plan.own | plan.point, fixed).check(Spec, registry, imports=True)
    changes = surviving(plan.own | plan.point | fixed, spec)
    for key in sorted(plan.point.keys() - changes.keys()):
        raise InputError(f"The grid varies {key}, and --set would take its place.")
    return Arm(plan.name, anchored(changes) | _files_of_imported(spec), plan.point, spec)


def _files_of_imported(spec: Spec) -> Changes:
    """rg qualify imports nothing, so it could not tell which options to make absolute."""
    return {
        f"{where}.{key}": value
        for where, chosen in walk(spec)
        if isinstance(chosen, Component) and chosen.origin
        for key, value in file_options(chosen.config).items()
        if key in chosen.origin.options
    }


def _chosen(plans: list[_Plan], only: str | None, source: str) -> list[_Plan]:
    for name, count in Counter(plan.name.casefold() for plan in plans).items():
        if count > 1:
            raise InputError(f'{source}: {count} arms would be named "{name}".')
    if only is None:
        return plans
    found = [plan for plan in plans if sorted(plan.name.split(",")) == sorted(only.split(","))]
    if not found:
        names = [plan.name for plan in plans]
        raise InputError(f'{source} has no arm "{only}". {suggest(only, names)}')
    return [plan for plan in found if plan.name == only] or found[:1]


def _check_distinct(plans: list[_Plan], fixed: Changes) -> None:
    first_with: dict[str, _Plan] = {}
    for plan in plans:
        changes = json.dumps(plan.own | plan.point | fixed, sort_keys=True, default=str)
        twin = first_with.setdefault(changes, plan)
        if twin.own | twin.point != plan.own | plan.point:
            raise InputError(f"--set would make the arms {twin.name} and {plan.name} the same.")


def _expand(settings: Sweep, source: str) -> Iterator[_Plan]:
    runs = 0
    for family, table in (settings.arms or {"": {}}).items():
        own = dotted({key: value for key, value in table.items() if key != "grid"})
        grid = table.get("grid", {})
        if not isinstance(grid, dict):
            raise InputError(f"{source}: sweep.arms.{family}.grid must be a table of lists.")
        axes = [_axis(*item, source) for item in (dotted(settings.grid) | dotted(grid)).items()]
        axes.sort(key=lambda axis: min(map(_key_order, _keys(axis)), default=()))
        varied = [key for axis in axes for key in _keys(axis)]
        for key, count in sorted(Counter([*varied, *own]).items()):
            if key.split(".")[0] in ("seed", "sweep"):
                raise InputError(f"{source}: arms cannot set seed or sweep. Use sweep.seeds.")
            if count > 1:
                setter = f'the arm "{family}"' if key in own else "another of its lists"
                raise InputError(f"{source}: the grid varies {key}, and {setter} sets it too.")
        runs += math.prod(map(len, axes)) * max(1, len(settings.seeds))
        if runs > MAX_RUNS:
            raise InputError(f"{source}: the sweep has over {MAX_RUNS:,} runs. Split it.")
        labelled = [list(zip(_labels(axis, varied), axis, strict=True)) for axis in axes]
        for choice in itertools.product(*labelled):
            name = ",".join(filter(None, [family, *(label for label, _ in choice)])) or "base"
            yield _Plan(name, own, {k: v for _, point in choice for k, v in point.items()})


def _axis(key: str, values: Any, source: str) -> list[Changes]:
    """A table without `use` sets several keys together, and the axis's own name is just a name."""
    if not isinstance(values, list) or not values:
        raise InputError(
            f"{source}: the grid's {key} must be a list of values, not {show(values)}."
        )
    if len(values) > MAX_RUNS:
        raise InputError(f"{source}: the sweep has over {MAX_RUNS:,} runs. Split it.")
    return [dotted(v if isinstance(v, dict) and "use" not in v else {key: v}) for v in values]


def _keys(axis: list[Changes]) -> set[str]:
    return {key for point in axis for key in point}


def _key_order(key: str) -> tuple[str, ...]:
    """Alphabetical, with a component before its options."""
    return tuple(key.removesuffix(".use").split("."))


def _labels(axis: list[Changes], varied: list[str]) -> list[str]:
    """For each point, as few keys as tell it from the others, whatever their order in the spec."""

    def short(key: str) -> str:
        alike = [other for other in varied if _key_order(other)[-1] == _key_order(key)[-1]]
        return _key_order(key)[-1] if len(alike) == 1 else key

    def labels(keys: list[str]) -> list[str]:
        names = {key: short(key) for key in keys}
        return [
            ",".join(f"{names[key]}={_text(point[key])}" for key in keys if key in point)
            or "default"
            for point in axis
        ]

    def preference(key: str) -> tuple[Any, ...]:
        return not key.endswith(".use"), -sum(key in point for point in axis), _key_order(key)

    chosen: list[str] = []
    candidates = sorted(_keys(axis), key=preference)
    for key in candidates:
        if len(set(labels([*chosen, key]))) > len(set(labels(chosen))):
            chosen.append(key)
    return labels(chosen or candidates[:1])


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, sort_keys=True, default=str, ensure_ascii=False)
