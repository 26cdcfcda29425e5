"""The job's optimizers, which may come as a list and inside wrappers."""

from collections.abc import Mapping
from typing import Any

from rgcore.base.errors import InputError

# The attributes in which wrappers keep what they wrap.
_INNER = ("optimizer", "_optimizer", "optim", "base_optimizer", "optimizers", "chained_optimizers")
_GROUPS = ("param_groups", "param_groups_master")  # the second is apex's


def with_wrapped(given: Any) -> list[Any]:
    """The given optimizer or optimizers, each followed by those that it wraps."""
    found: dict[int, Any] = {}  # by id

    def visit(value: Any) -> None:
        if isinstance(value, list | tuple):
            for member in value:
                visit(member)
        elif _is_optimizer(value):
            if id(value) not in found:
                found[id(value)] = value
                visit([vars(value).get(name) for name in _INNER])
        elif not found:
            raise InputError(
                f"optimizer must be an optimizer or a list of them, not a {type(value).__name__}."
            )

    visit(given)
    return list(found.values())


def param_groups(optimizer: Any) -> list[Mapping[str, Any]]:
    groups: list[Mapping[str, Any]] = []
    for name in _GROUPS:
        groups += getattr(optimizer, name, None) or []
    return groups


def _is_optimizer(value: Any) -> bool:
    """Many wrappers do not derive from torch's class, so anything with a `step` method counts."""
    return callable(getattr(value, "step", None)) and not isinstance(value, type)
