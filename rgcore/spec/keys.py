"""Finds and sets a value in a spec's nested tables by its dotted key.

A part of a key may be a table's key, as in optimizer.lr. It may also stand for a member of a list,
by its name or by its index, as in interventions.NAME.every and interventions.0.every.
"""

from typing import Any

import attrs

from ..base.errors import InputError, suggest
from ..plugin.import_paths import anchored, is_path, without_folder
from .sections import Capture


def holds(table: dict[str, Any], key: str) -> bool:
    """Whether there is a value at that dotted key."""
    node: Any = table
    parts = key.split(".")
    while parts:
        name, parts = _split_first_name(node, parts)
        try:
            node = node[_slot(node, name, "")]
        except (InputError, KeyError, TypeError):
            return False
    return True


def assign(table: dict[str, Any], key: str, value: Any) -> str:
    """Set a dotted key, or remove it if the value is None.

    Returns the key with each member of a list by its index, so that two spellings can be compared.
    """
    parts = key.split(".")
    node: Any = table
    slots = []
    remaining = parts
    while True:
        where = ".".join(parts[: len(parts) - len(remaining)])
        name, remaining = _split_first_name(node, remaining)
        slot = _slot(node, name, where)
        slots.append(slot)
        if not remaining:
            break
        node = _open_child(node, slot)
        if not isinstance(node, dict | list):
            raise InputError(f"Cannot set {key}: {name} is a value, not a table.")

    if name == "use" and not same_component(node.get("use", value), value):
        _drop_options(node, where)
    node[slot] = value
    if value is None:
        del node[slot]
    return ".".join(map(str, slots))


def same_component(one: Any, other: Any) -> bool:
    """Whether two values of `use` agree, as name and plugin:name do."""
    short, long = sorted((str(anchored(one)), str(anchored(other))), key=len)
    if is_path(long):
        return short.replace(":", ".") == long.replace(":", ".")
    return short in (long, long.rpartition(":")[2])


def member_name(member: Any) -> Any:
    """What a key calls a member of a list: its label, or else the component that it uses."""
    if isinstance(member, dict):
        member = member.get("label", member.get("use"))
    return without_folder(member) if isinstance(member, str) else member


def _split_first_name(node: Any, parts: list[str]) -> tuple[str, list[str]]:
    """The first name of a key, and the parts after it.

    That is one part, unless the node has a name with dots in it, as a.b.Clip, that the key begins
    with.
    """
    names = []
    if isinstance(node, list):
        names = [member_name(member) for member in node]
    elif isinstance(node, dict):
        names = list(node)

    length = 1
    for name in names:
        name_parts = str(name).split(".")
        if name_parts == parts[: len(name_parts)]:
            length = max(length, len(name_parts))
    return ".".join(parts[:length]), parts[length:]


def _slot(node: Any, name: str, where: str) -> Any:
    """The index that a name stands for in a list. In a table, it is the name itself."""
    if not isinstance(node, list):
        return name

    names = [str(member_name(member)) for member in node]
    if name in names:
        return names.index(name)
    without_plugin = [each.rpartition(":")[2] for each in names]
    if without_plugin.count(name) == 1:
        return without_plugin.index(name)
    if name.isdecimal() and int(name) < len(node):
        return int(name)
    raise InputError(f'{where} has no "{name}". {suggest(name, names)}')


def _open_child(node: Any, slot: Any) -> Any:
    """What is in that slot, made ready for keys: a missing table is added, a bare name expanded."""
    child = node[slot] if isinstance(node, list) else node.get(slot, {})
    if isinstance(child, str):
        child = {"use": child}
    node[slot] = child
    return child


def _drop_options(component: dict[str, Any], where: str) -> None:
    """Forget the options of a component that is being replaced."""
    stale = set(component)
    if where == "capture":  # this table has keys of its own beside the sink's options
        stale -= attrs.fields_dict(Capture).keys()
    for key in stale:
        del component[key]
