"""Gives a parameter a group of its own, since a torch optimizer has one rate for each group.

Scaling the finished update would not do: in many optimizers the rate also enters the state, as it
does in the schedule-free ones. A group of its own is what a user of torch would write.
"""

import copy
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ..contracts.training import Optimizer

Group = dict[str, Any]
PER_PARAMETER = ("params", "param_names")  # the keys of a group that list its members


def group_of(optimizer: Optimizer, parameter: Tensor) -> Group | None:
    """The group that trains the parameter, if any does."""
    for group in optimizer.param_groups:
        if any(member is parameter for member in group["params"]):
            return group
    return None


def give_own_group(optimizer: Optimizer, parameter: Tensor) -> None:
    """Move the parameter into a copy of its group. Call it before the optimizer's first step."""
    shared = group_of(optimizer, parameter)
    if shared is None or len(shared["params"]) == 1:
        return

    own = {key: _copied(value) for key, value in shared.items()}
    position = [id(member) for member in shared["params"]].index(id(parameter))
    for key in PER_PARAMETER:
        if key in shared:
            members = list(shared[key])
            own[key] = [members.pop(position)]
            shared[key] = members

    # A wrapper and what it wraps may share one list of groups, or each have a list of their own.
    for each in _with_inner(optimizer, set()):
        ids = [id(group) for group in each.param_groups]
        if id(shared) in ids and id(own) not in ids:
            each.param_groups.insert(ids.index(id(shared)) + 1, own)


def _with_inner(optimizer: Any, seen: set[int]) -> Iterator[Any]:
    """The optimizer, and all that it wraps."""
    seen.add(id(optimizer))
    yield optimizer
    for value in getattr(optimizer, "__dict__", {}).values():
        candidates = value if isinstance(value, list | tuple) else [value]
        for candidate in candidates:
            if hasattr(candidate, "param_groups") and id(candidate) not in seen:
                yield from _with_inner(candidate, seen)


def _copied(value: Any) -> Any:
    """Some optimizers keep counters in a group, and update them in place."""
    if isinstance(value, Tensor):
        return value.clone()
    if isinstance(value, list | dict):
        return copy.copy(value)
    return value
