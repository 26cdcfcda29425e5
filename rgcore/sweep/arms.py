"""Expands the [sweep] table of a spec into named arms, each a checked spec."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from ..console import note
from ..errors import InputError, suggest
from ..registry import Registry
from ..spec.draft import Draft, leaves
from ..spec.sections import Spec, Sweep
from ..spec.values import show

MAX_RUNS = 10_000
Changes = dict[str, Any]


@attrs.frozen
class Arm:
    name: str
    changes: Changes  # from the base spec
    spec: Spec


@attrs.frozen
class Study:
    base: Draft  # without [sweep]
    settings: Sweep
    arms: list[Arm]

    @property
    def seeds(self) -> tuple[int, ...]:
        return self.settings.seeds or (self.arms[0].spec.seed,)


@attrs.frozen(kw_only=True)
class _SweepOnly:
    sweep: Sweep


def one_spec(draft: Draft, changes: Changes, arm: str | None, registry: Registry) -> Spec:
    """What `rg run` runs: one arm, or else the spec apart from its sweep."""
    if arm:
        return arms_of(draft, changes, registry, only=arm).arms[0].spec
    spec = draft.override(changes).check(Spec, registry)
    if spec.sweep:
        note("This runs the spec without its [sweep]. Use rg sweep for all of it, or --arm NAME.")
    return spec


def arms_of(draft: Draft, changes: Changes, registry: Registry, only: str | None = None) -> Study:
    """`changes` come from the command line, so they win over the arms' own."""
    to_sweep = {key: value for key, value in changes.items() if key.split(".")[0] == "sweep"}
    to_arms = {key: value for key, value in changes.items() if key not in to_sweep}
    draft = draft.override(to_sweep)
    table = dict(draft.table)
    settings = (
        Draft({"sweep": table.pop("sweep", {})}, draft.source).check(_SweepOnly, registry).sweep
    )
    if len(set(settings.seeds)) < len(settings.seeds):
        raise InputError(f"{draft.source}: sweep.seeds lists a seed twice.")
    if settings.seeds and "seed" in to_arms and only is None:
        raise InputError("This sweep has its own seeds. Use --set sweep.seeds=[...] instead.")
    base, expanded = Draft(table, draft.source), list(_expand(settings, to_arms, draft.source))
    names = [name for name, _ in expanded]
    for name, count in Counter(name.casefold() for name in names).items():
        if count > 1:
            raise InputError(f'{draft.source}: {count} arms would be named "{name}".')
    if only is not None and only not in names:
        raise InputError(f'{draft.source} has no arm "{only}". {suggest(only, names)}')
    arms, problems = [], dict[str, list[str]]()
    for name, layers in expanded:
        if only in (None, name):
            try:
                changed = attrs.evolve(base, source="")
                for layer in (*layers, to_arms):
                    changed = changed.override(layer)
                merged = {
                    key: value for layer in (*layers, to_arms) for key, value in layer.items()
                }
                arms.append(Arm(name, merged, changed.check(Spec, registry)))
            except InputError as error:
                for line in str(error).splitlines():
                    problems.setdefault(line, []).append(name)
    if problems:
        raise InputError(
            "\n".join(
                f"{draft.source}{'' if len(where) == len(names) else f', arm {where[0]}'}: {line}"
                for line, where in problems.items()
            )
        )
    return Study(base, settings, arms)


def _expand(settings: Sweep, fixed: Changes, source: str) -> Iterator[tuple[str, list[Changes]]]:
    runs = 0
    for family, table in (settings.arms or {"": {}}).items():
        own = dotted({key: value for key, value in table.items() if key != "grid"})
        grid = table.get("grid", {})
        if not isinstance(grid, dict):
            raise InputError(f"{source}: sweep.arms.{family}.grid must be a table of lists.")
        axes = [_axis(*item, source) for item in (dotted(settings.grid) | dotted(grid)).items()]
        varied = {key for axis in axes for point in axis for key in point}
        if any(key.split(".")[0] in ("seed", "sweep") for key in (*varied, *own)):
            raise InputError(f"{source}: arms cannot set seed or sweep. Use sweep.seeds.")
        for key in varied & dotted(fixed).keys():
            raise InputError(f"The grid varies {key}, so --set would make its arms the same.")
        runs += math.prod(map(len, axes)) * max(1, len(settings.seeds))
        if runs > MAX_RUNS:
            raise InputError(f"{source}: the sweep has over {MAX_RUNS:,} runs. Split it.")
        for points in itertools.product(*axes):
            labels = [_label(point, varied) for point in points]
            name = ",".join(filter(None, [family, *labels])) or "base"
            yield name, [own, *points]


def dotted(table: Mapping[str, Any]) -> Changes:
    return {".".join(keys): value for keys, value in leaves(table)}


def _axis(key: str, values: Any, source: str) -> list[Changes]:
    """A table without `use` sets several keys together, and the axis's own name is just a name."""
    if not isinstance(values, list) or not values:
        raise InputError(
            f"{source}: the grid's {key} must be a list of values, not {show(values)}."
        )
    return [dotted(v if isinstance(v, dict) and "use" not in v else {key: v}) for v in values]


def _label(point: Changes, varied: set[str]) -> str:
    """The first key of the point, as short as it can be and stay distinct."""
    key, value = next(iter(point.items()), ("", "default"))
    short = key.removesuffix(".use").rpartition(".")[2]
    clashes = sum(other.removesuffix(".use").rpartition(".")[2] == short for other in varied) > 1
    return f"{key if clashes else short}={value if isinstance(value, str) else show(value)}"
