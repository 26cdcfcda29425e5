"""Turns nested tables into config objects, and back again.

"Structure" and "unstructure" are cattrs' words for the two directions.
"""

import textwrap
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import attrs

from ..base.errors import InputError
from ..plugin.import_paths import Unimported
from ..plugin.options import Component
from ..plugin.registry import Registry
from .checking import check_component, check_config
from .entries import Entry, join_key
from .storing import Table, file_options, unstructure

__all__ = [
    "Table",
    "choose",
    "code_of",
    "file_options",
    "refuse_unimported",
    "structure",
    "unstructure",
    "walk",
]

T = TypeVar("T")


def structure(
    cls: type[T],
    table: Table,
    registry: Registry,
    source: str,
    layers: Mapping[str, int],
    imports: bool = False,
) -> T:
    """The table as an instance of `cls`. Each line of a refusal begins with `source`.

    `layers` has the layer of overrides that set each key. Among alternatives the last wins.
    Unless it `imports`, a path that the registry has not yet imported stays `Unimported`.
    """
    try:
        return check_config(cls, Entry(table, "", registry, layers, imports), "a spec")
    except InputError as error:
        prefix = f"{source}: " if source else ""
        raise InputError(textwrap.indent(str(error), prefix)) from None


def choose(kind: str, value: str | Table, registry: Registry | None = None) -> Component:
    """One component from its name, or from a table with `use`."""
    entry = Entry(value, kind, registry or Registry.discover(), layers={}, imports=False)
    chosen = check_component(kind, entry)
    refuse_unimported(chosen, kind)
    return chosen


def refuse_unimported(settings: Any, path: str = "") -> None:
    """Raise InputError if these settings hold a component that could not be built."""
    for key, value in walk(settings, path):
        if isinstance(value, Unimported):
            raise InputError(f"{key}: {value.refusal()}")


def walk(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Every value inside a config object, with its dotted key."""
    yield path, value
    if isinstance(value, Component):
        yield from walk(value.config, path)
    elif attrs.has(type(value)):
        for field in attrs.fields(type(value)):
            yield from walk(getattr(value, field.name), join_key(path, field.name))
    elif isinstance(value, tuple) and value and isinstance(value[0], Component):
        for item in value:
            yield from walk(item, join_key(path, item.label))


def code_of(*settings: Any) -> dict[str, str]:
    """The digest of each plugin or path that provides a component in these config objects."""
    of_plugins = {}
    of_paths = {}
    for each in settings:
        for _, value in walk(each):
            if not isinstance(value, Component):
                continue
            if value.code:
                of_plugins[value.plugin] = value.code
            if value.origin and value.origin.code:
                of_paths[value.origin.name] = value.origin.code
    return of_plugins | of_paths
