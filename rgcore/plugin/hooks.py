"""How hooks are declared and implemented. rgcore/hookspecs.py has the hooks themselves.

Their arguments, such as a `Run`, come from parts of the host that stand above the registry. So the
registry does not import them: each group of hooks enters itself here as rgcore is imported.
"""

from typing import TypeVar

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


def host_hooks() -> set[str]:
    """The names of all hooks, apart from those of the kinds that plugins declare."""
    names: set[str] = set()
    for group in HOOK_GROUPS:
        names.update(name for name in vars(group) if name.startswith("rg_"))
    return names
