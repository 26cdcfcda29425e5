"""Turns nested tables into config objects, reporting every problem at once, and back again."""

import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import attrs

from ..base.errors import InputError, suggest
from ..plugin.options import Component
from ..plugin.registry import Registry
from .values import convert, members, show

T = TypeVar("T")
Table = dict[str, Any]
DEFAULT_SINK = "tensorstore"


def structure(
    cls: type[T], table: Table, registry: Registry, source: str, layers: Mapping[str, int]
) -> T:
    """`layers` has the layer of overrides that set each key. Among alternatives the last wins."""
    reader = _Reader(registry, layers)
    result = reader.config(cls, table, "", "a spec")
    reader.finish(source)
    return typing.cast(T, result)


def choose(kind: str, value: str | Table, registry: Registry | None = None) -> Component:
    """One component from its name, or from a table with `use`."""
    reader = _Reader(registry or Registry.discover(), {})
    result = reader.component(kind, value, kind)
    reader.finish("")
    assert result is not None
    return result


def unstructure(value: Any) -> Any:
    """Plain data with every default filled in. Unset options are left out: TOML has no null."""
    if isinstance(value, Component):
        label = {"label": value.label} if value.label != value.use.rpartition(":")[2] else {}
        return {"use": value.use, **label, **unstructure(value.config)}
    if attrs.has(type(value)):
        table: Table = {}
        for field in attrs.fields(type(value)):
            item = getattr(value, field.name)
            if "inline" in field.metadata:
                table |= unstructure(item) if item else {"use": "none"}
            elif item is not None:
                table[field.name] = unstructure(item)
        return table
    if isinstance(value, list | tuple):
        return [unstructure(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def walk(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Every value inside a config object, with its dotted key."""
    yield path, value
    if isinstance(value, Component):
        yield from walk(value.config, path)
    elif attrs.has(type(value)):
        for field in attrs.fields(type(value)):
            yield from walk(getattr(value, field.name), _join(path, field.name))
    elif isinstance(value, tuple) and value and isinstance(value[0], Component):
        for item in value:
            yield from walk(item, _join(path, item.label))


def code_of(*settings: Any) -> dict[str, str]:
    """The digest of each plugin that provides a component in these config objects."""
    found = (value for each in settings for _, value in walk(each))
    return {c.plugin: c.code for c in found if isinstance(c, Component) and c.code}


def _join(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key


class _Reader:
    def __init__(self, registry: Registry, layers: Mapping[str, int]) -> None:
        self.registry, self.layers = registry, layers
        self.problems: list[str] = []

    def finish(self, source: str) -> None:
        if self.problems:
            prefix = f"{source}: " if source else ""
            raise InputError("\n".join(prefix + problem for problem in self.problems))

    def config(
        self, cls: type, table: Any, path: str, owner: str, other_keys: Sequence[str] = ()
    ) -> Any:
        if not isinstance(table, dict):
            self.problems.append(f"{path} must be a table, not {show(table)}.")
            return None
        known = len(self.problems)
        fields = {field.name: field for field in attrs.fields(attrs.resolve_types(cls))}
        given = {key: value for key, value in table.items() if key in fields}
        rest = {key: value for key, value in table.items() if key not in fields}
        values = {}
        for name, field in list(fields.items()):
            if kind := field.metadata.get("inline"):
                del fields[name]
                rest |= {name: given.pop(name)} if name in given else {}
                values[name], rest = self.inline(kind, rest, path, list(fields)), {}
        for key in rest:
            advice = suggest(key, [*fields, *other_keys])
            self.problems.append(f"{_join(path, key)} is not an option of {owner}. {advice}")
        self.settle_alternatives(fields, given, path)
        for name, field in fields.items():
            values |= self.field(field, given, _join(path, name))
        if len(self.problems) > known:
            return None
        try:
            return cls(**values)
        except (ValueError, TypeError, InputError) as error:
            self.problems.append(f"{path}: {error.args[0] if error.args else error!r}")
            return None

    def settle_alternatives(self, fields: dict[str, Any], given: Table, path: str) -> None:
        groups: dict[str, list[str]] = {}
        for key in given:
            if label := fields[key].metadata.get("one_of"):
                groups.setdefault(label, []).append(key)
        for keys in groups.values():
            layer = {key: self.layers.get(_join(path, key), 0) for key in keys}
            *losers, winner = sorted(keys, key=layer.__getitem__)
            if tied := [key for key in losers if layer[key] == layer[winner]]:
                choices = " and ".join(sorted([*tied, winner]))
                self.problems.append(f"{path}: give only one of {choices}.")
            for key in losers:
                del given[key]

    def field(self, field: Any, given: Table, path: str) -> Table:
        """`{name: value}`, or nothing where the class's default applies or the value is wrong."""
        name, kind = field.name, field.metadata.get("kind")
        section = next((k for k in members(field.type) if attrs.has(k)), None)
        required = field.default is attrs.NOTHING
        if section and not kind and (name in given or required):
            return {name: self.config(section, given.get(name, {}), path, f"[{path}]")}
        if name not in given and required:
            choices = f" {suggest('', self.registry.names(kind))}" if kind else ""
            self.problems.append(f"{path} is missing.{choices}")
            return {}
        value = given.get(name, field.default)
        if kind and typing.get_origin(field.type) is tuple:
            return {name: self.components(kind, value, path)}
        if kind and isinstance(value, dict) and isinstance(field.default, str):
            value = {"use": field.default} | value  # options alone are the default component's
        if kind and value is not None:
            return {name: self.component(kind, value, path)}
        if name not in given:
            return {}
        try:
            value = convert(value, field.type or Any)
            if field.validator:
                field.validator(None, field, value)
        except (ValueError, TypeError) as error:
            self.problems.append(f"{path} {str(error.args[0]).removeprefix(f'{name!r} ')}.")
            return {}
        except AttributeError:
            pass  # a validator that reads other fields: it runs when the object is made
        return {name: value}

    def components(self, kind: str, value: Any, path: str) -> tuple[Component, ...]:
        if not isinstance(value, list | tuple):
            self.problems.append(f"{path} must be a list, such as [{show(value)}].")
            return ()
        found = [self.component(kind, item, f"{path}.{i}") for i, item in enumerate(value)]
        labels = [item.label for item in found if item]
        for label in sorted({label for label in labels if labels.count(label) > 1}):
            self.problems.append(f'{path} lists "{label}" twice. Drop one, or give it a `label`.')
        return tuple(item for item in found if item)

    def component(
        self, kind: str, value: Any, path: str, other_keys: Sequence[str] = ()
    ) -> Component | None:
        options = dict(value) if isinstance(value, dict) else {"use": value}
        use, label = options.pop("use", None), options.pop("label", None)
        if not isinstance(use, str) or not isinstance(label, str | None):
            choices = suggest("", self.registry.names(kind))
            self.problems.append(f'{path} needs a name: use = "...". {choices}')
            return None
        try:
            plugin, cls = self.registry.find(kind, use)
        except InputError as error:
            self.problems.append(f"{path}: {error}")
            return None
        config = self.config(cls, options, path, f'"{use}"', other_keys)
        label = label or use.rpartition(":")[2]
        return Component(kind, use, plugin.name, config, label, plugin.code)

    def inline(self, kind: str, table: Table, path: str, siblings: list[str]) -> Component | None:
        """A component whose keys share a table with the host's own."""
        if table.get("use") != "none":
            return self.component(kind, {"use": DEFAULT_SINK} | table, path, siblings)
        for key in table.keys() - {"use"}:
            self.problems.append(f"{path}.{key} is not an option. {suggest(key, siblings)}")
        return None
