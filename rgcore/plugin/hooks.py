"""How hooks are declared and implemented. rgcore/hookspecs.py has the hooks themselves.

Their arguments, such as a `Run`, come from parts of the host that stand above the registry. So the
registry does not import them: each group of hooks enters itself here as rgcore is imported.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import pluggy

API_VERSION = 1  # rises when a change breaks plugins
API_ADDITIONS = 3  # rises when the API gains something; a plugin may ask for (version, additions)

hookspec = pluggy.HookspecMarker("rgcore")
hookimpl = pluggy.HookimplMarker("rgcore")  # decorates each of a plugin's hooks

T = TypeVar("T")
HOOK_GROUPS: list[type] = []  # classes whose methods are the specifications of hooks


def hook_group(group: type[T]) -> type[T]:
    """Decorates a class of hook specifications, so that plugins may implement them."""
    HOOK_GROUPS.append(group)
    return group


def host_hooks() -> dict[str, Callable[..., Any]]:
    """The specification of each hook, apart from those of the kinds that plugins declare."""
    hooks = {}
    for group in HOOK_GROUPS:
        for name, specification in vars(group).items():
            if name.startswith("rg_"):
                hooks[name] = specification
    return hooks
