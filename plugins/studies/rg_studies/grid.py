"""Expands the arms and grids of a [sweep] table into points, and names each point."""

import itertools
import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from rgcore import InputError
from rgcore.seams.specs import dotted, show

from .settings import Sweep

MAX_RUNS = 10_000
Changes = dict[str, Any]  # values by dotted key
Axis = list[Changes]  # one list of a grid; each of its values sets one key, or several


@attrs.frozen
class Plan:
    """An arm before it is checked."""

    name: str
    own: Changes  # from its table in [sweep.arms]
    point: Changes  # from the grid

    @property
    def changes(self) -> Changes:
        return self.own | self.point


def expand(settings: Sweep, source: str) -> Iterator[Plan]:
    """Each table of [sweep.arms] at every point of its grid. `source` names the spec's file."""
    run_count = 0
    for family, table in (settings.arms or {"": {}}).items():
        own = dotted({key: value for key, value in table.items() if key != "grid"})
        own_grid = table.get("grid", {})
        if not isinstance(own_grid, dict):
            raise InputError(f"{source}: sweep.arms.{family}.grid must be a table of lists.")

        axes = _axes(dotted(settings.grid) | dotted(own_grid), source)
        varied = [key for axis in axes for key in _keys(axis)]
        _check_keys(family, own, varied, source)

        run_count += math.prod(map(len, axes)) * max(1, len(settings.seeds))
        _check_size(run_count, source)
        yield from _points(family, own, axes, varied)


def _axes(grid: dict[str, Any], source: str) -> list[Axis]:
    """The axes in the order of their keys, so that an arm's name ignores the spec's order."""
    axes = [_axis(key, values, source) for key, values in grid.items()]
    return sorted(axes, key=lambda axis: min(map(_key_order, _keys(axis)), default=()))


def _axis(key: str, values: Any, source: str) -> Axis:
    if not isinstance(values, list) or not values:
        raise InputError(
            f"{source}: the grid's {key} must be a list of values, not {show(values)}."
        )
    _check_size(len(values), source)

    axis = []
    for value in values:
        # A table without `use` sets several keys together, and then `key` is just a name.
        sets_own_keys = isinstance(value, dict) and "use" not in value
        axis.append(dotted(value if sets_own_keys else {key: value}))
    return axis


def _check_size(run_count: int, source: str) -> None:
    if run_count > MAX_RUNS:
        raise InputError(f"{source}: the sweep has over {MAX_RUNS:,} runs. Split it.")


def _check_keys(family: str, own: Changes, varied: Sequence[str], source: str) -> None:
    for key, count in sorted(Counter([*varied, *own]).items()):
        if key.split(".")[0] in ("seed", "sweep"):
            raise InputError(f"{source}: arms cannot set seed or sweep. Use sweep.seeds.")
        if count > 1:
            setter = f'the arm "{family}"' if key in own else "another of its lists"
            raise InputError(f"{source}: the grid varies {key}, and {setter} sets it too.")


def _points(family: str, own: Changes, axes: list[Axis], varied: list[str]) -> Iterator[Plan]:
    labelled_axes = [list(zip(_labels(axis, varied), axis, strict=True)) for axis in axes]
    for choice in itertools.product(*labelled_axes):
        name_parts = [family] if family else []
        point: Changes = {}
        for label, changes in choice:
            name_parts.append(label)
            point |= changes
        yield Plan(",".join(name_parts) or "base", own, point)


def _keys(axis: Axis) -> set[str]:
    return {key for changes in axis for key in changes}


def _key_order(key: str) -> tuple[str, ...]:
    """Alphabetical, with a component before its options."""
    return tuple(key.removesuffix(".use").split("."))


def _labels(axis: Axis, varied: list[str]) -> list[str]:
    """For each value of an axis, as few keys as tell it from the others, such as "lr=0.1"."""

    def preference(key: str) -> tuple[bool, int, tuple[str, ...]]:
        """A choice of component comes first, and then the keys that most values set."""
        values_with_key = sum(key in changes for changes in axis)
        return not key.endswith(".use"), -values_with_key, _key_order(key)

    def count_distinct(keys: list[str]) -> int:
        return len(set(_labels_from(keys, axis, varied)))

    candidates = sorted(_keys(axis), key=preference)
    chosen: list[str] = []
    for key in candidates:
        if count_distinct([*chosen, key]) > count_distinct(chosen):
            chosen.append(key)
    return _labels_from(chosen or candidates[:1], axis, varied)


def _labels_from(keys: list[str], axis: Axis, varied: list[str]) -> list[str]:
    names = {key: _short_name(key, varied) for key in keys}
    labels = []
    for changes in axis:
        parts = [f"{names[key]}={_text(changes[key])}" for key in keys if key in changes]
        labels.append(",".join(parts) or "default")
    return labels


def _short_name(key: str, varied: list[str]) -> str:
    """The key's last part, unless another key of the grid ends in the same."""
    last = _key_order(key)[-1]
    alike = [other for other in varied if _key_order(other)[-1] == last]
    return last if len(alike) == 1 else key


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, sort_keys=True, default=str, ensure_ascii=False)
