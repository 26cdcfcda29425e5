"""Turns nested tables into config objects, reporting every problem at once, and back again.

cattrs generates a hook for each config class, which gathers the errors of its fields. The code
here chooses a component's class by its name, and puts those errors into words.
"""

import copy
import functools
import textwrap
import typing
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import attrs
from cattrs import ClassValidationError, override
from cattrs.gen import make_dict_structure_fn

from ..base.errors import InputError, suggest
from ..plugin.import_paths import Unimported, anchored, digest_on_disk, is_path, without_folder
from ..plugin.options import REQUIRED, Component, InstalledDefault, Origin
from ..plugin.registry import Registry
from .values import convert, converter, members, show

T = TypeVar("T")
Table = dict[str, Any]


def structure(
    cls: type[T],
    table: Table,
    registry: Registry,
    source: str,
    layers: Mapping[str, int],
    imports: bool = False,
) -> T:
    """`layers` has the layer of overrides that set each key. Among alternatives the last wins.

    Unless it `imports`, a path that the registry has not yet imported stays `Unimported`.
    """
    try:
        return _config(cls, _Entry(table, "", registry, layers, imports), "a spec")
    except InputError as error:
        raise InputError(textwrap.indent(str(error), f"{source}: " if source else "")) from None


def choose(kind: str, value: str | Table, registry: Registry | None = None) -> Component:
    """One component from its name, or from a table with `use`."""
    chosen = _component(kind, _Entry(value, kind, registry or Registry.discover(), {}, False))
    refuse_unimported(chosen, kind)
    return chosen


def refuse_unimported(settings: Any, path: str = "") -> None:
    for key, value in walk(settings, path):
        if isinstance(value, Unimported):
            raise InputError(f"{key}: {value.refusal()}")


def unstructure(value: Any) -> Any:
    """Plain data with every default filled in. Unset options are left out: TOML has no null."""
    if isinstance(value, Component):
        label = {"label": value.label} if value.label != value.use.rpartition(":")[2] else {}
        options = copy.deepcopy(value.origin.options) if value.origin else unstructure(value.config)
        return {"use": value.use, **label, **options}
    if attrs.has(type(value)):
        table: Table = {}
        for field in attrs.fields(type(value)):
            item = getattr(value, field.name)
            if "inline" in field.metadata:
                table |= unstructure(item) if item else {"use": "none"}
            elif "tables" in field.metadata:
                table |= {name: unstructure(config) for name, config in item.items()}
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
    """The digest of each plugin or path that provides a component in these config objects."""
    found = [value for each in settings for _, value in walk(each) if isinstance(value, Component)]
    paths = {c.origin.name: c.origin.code for c in found if c.origin and c.origin.code}
    return {c.plugin: c.code for c in found if c.code} | paths


def file_options(config: Any) -> Table:
    """Those of its options that hold paths, as they are stored."""
    options = attrs.asdict(config, recurse=False).items()
    return {
        key: unstructure(value)
        for key, value in options
        if any(isinstance(x, Path) for x in (value if isinstance(value, tuple | list) else [value]))
    }


def _join(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key


class _Entry(NamedTuple):
    """A value with its place in a spec. Hooks take these, so that one hook serves every spec."""

    value: Any
    path: str
    registry: Registry
    layers: Mapping[str, int]
    imports: bool

    def at(self, key: object, value: Any) -> "_Entry":
        return self._replace(value=value, path=_join(self.path, str(key)))


@functools.cache
def _hook(cls: type) -> Any:
    fields = attrs.fields_dict(cls)
    hooks: Table = {
        name: override(struct_hook=functools.partial(_field, field, fields.keys() - {name}))
        for name, field in fields.items()
    }
    return make_dict_structure_fn(cls, converter, **hooks)


def _config(cls: type, entry: _Entry, owner: str, other_keys: Iterable[str] = ()) -> Any:
    if not isinstance(entry.value, dict):
        raise InputError(f"{entry.path} must be a table, not {show(entry.value)}.")
    fields = attrs.fields_dict(attrs.resolve_types(cls))
    entries, problems = _entries(fields, entry)
    try:
        config = _hook(cls)(entries)
    except ClassValidationError as errors:
        of_fields, of_class = errors.group_exceptions()
        unknown = [
            f"{each.path} is not an option of {owner}. {suggest(key, [*fields, *other_keys])}"
            for key, each in entries.items()
            if key not in fields
        ]
        problems = unknown + problems + [_words(error) for error, _ in of_fields]
        problems = problems or [f"{entry.path}: {_words(of_class[0])}"]
    if problems:
        raise InputError("\n".join(problems))
    return config


def _entries(fields: Table, entry: _Entry) -> tuple[dict[str, _Entry], list[str]]:
    """What a class's hook takes, and the ties among keys that are ways to say one thing."""
    entries = {key: entry.at(key, value) for key, value in entry.value.items()}
    alternatives: dict[str, dict[str, int]] = {}
    ties = []
    host_keys = {name for name, field in fields.items() if "tables" not in field.metadata}
    for name, field in fields.items():
        if "inline" in field.metadata:  # a component whose keys share this table
            keys = [key for key in entries if key == name or key not in fields]
            entries[name] = entry._replace(value={key: entries.pop(key).value for key in keys})
        elif "tables" in field.metadata:
            owned = {key: entries.pop(key).value for key in entry.value if key not in host_keys}
            entries[name] = entry._replace(value=owned)
        elif field.metadata.get("rest"):
            rest = {key: entries.pop(key).value for key in list(entries) if key not in fields}
            own = entry.value.get(name, field.default)
            if own is not REQUIRED and own is not None:
                table = own if isinstance(own, dict) else {"use": own}
                for key in sorted(rest.keys() & table.keys()):
                    ties.append(f"{entry.path}: give only one of {key} and {name}.{key}.")
                own = table | rest
            entries[name] = entry.at(name, own)
        elif name in entries and (label := field.metadata.get("one_of")):
            alternatives.setdefault(label, {})[name] = entry.layers.get(entries[name].path, 0)
        elif field.default is REQUIRED or ("kind" in field.metadata and field.default is not None):
            entries.setdefault(name, entry.at(name, field.default))
    for layer in alternatives.values():
        last = [key for key in entry.value if layer.get(key) == max(layer.values())]
        if len(last) > 1:
            ties.append(f"{entry.path}: give only one of {' and '.join(sorted(last))}.")
        for key in layer.keys() - {last[-1]}:
            del entries[key]
    return entries, ties


def _field(field: Any, siblings: Iterable[str], entry: _Entry, annotation: Any) -> Any:
    value, path, kind = entry.value, entry.path, field.metadata.get("kind")
    if "inline" in field.metadata:
        return _inline(field.metadata["inline"], entry, siblings)
    if "tables" in field.metadata:
        return _plugin_tables(entry, siblings)
    default = field.default
    if isinstance(default, InstalledDefault) and (value is default or isinstance(value, dict)):
        default = entry.registry.default(default.key)
    if isinstance(value, InstalledDefault):
        value = default
        entry = entry._replace(value=value)
    if not kind and (section := next(filter(attrs.has, members(annotation)), None)):
        table = {} if value is REQUIRED else value
        return _config(section, entry._replace(value=table), f"[{path}]")
    if value is REQUIRED:
        choices = f" {suggest('', entry.registry.names(kind))}" if kind else ""
        raise InputError(f"{path} is missing.{choices}")
    if kind and typing.get_origin(annotation) is tuple:
        return _components(kind, entry)
    if kind and isinstance(value, dict) and isinstance(default, str):
        entry = entry._replace(value={"use": default} | value)  # the default's options
    if kind and value is not None:
        return _component(kind, entry, siblings if field.metadata.get("rest") else ())
    try:
        return convert(value, field)
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} {_words(error).removeprefix(f'{field.name!r} ')}.") from None


def _plugin_tables(entry: _Entry, host_keys: Iterable[str]) -> Table:
    """The top-level keys that are not the host's. Each must be a table that a plugin owns."""
    registry = entry.registry
    tables = {}
    problems = []
    for name, table in entry.value.items():
        if name not in registry.tables:
            advice = suggest(name, [*host_keys, *registry.tables]) + registry.unavailable()
            problems.append(f"{name} is not an option of a spec. {advice}")
            continue
        try:
            tables[name] = _config(registry.tables[name], entry.at(name, table), f"[{name}]")
        except InputError as error:
            problems.append(str(error))
    if problems:
        raise InputError("\n".join(problems))
    return tables


def _components(kind: str, entry: _Entry) -> tuple[Component, ...]:
    if not isinstance(entry.value, list | tuple):
        raise InputError(f"{entry.path} must be a list, such as [{show(entry.value)}].")
    found, problems = [], []
    for index, item in enumerate(entry.value):
        try:
            found.append(_component(kind, entry.at(index, item)))
        except InputError as error:
            problems.append(str(error))
    tables = [item if isinstance(item, dict) else {"use": item} for item in entry.value]
    labels = Counter(_label(table) for table in tables if isinstance(table.get("use"), str))
    for label in sorted(label for label, count in labels.items() if count > 1):
        problems.append(f'{entry.path} lists "{label}" twice. Drop one, or give it a `label`.')
    if problems:
        raise InputError("\n".join(problems))
    return tuple(found)


def _component(kind: str, entry: _Entry, other_keys: Iterable[str] = ()) -> Component:
    options = dict(entry.value) if isinstance(entry.value, dict) else {"use": entry.value}
    use, label = options.pop("use", None), options.pop("label", None)
    if not isinstance(use, str) or not isinstance(label, str | None):
        choices = suggest("", entry.registry.names(kind))
        raise InputError(f'{entry.path} needs a name: use = "...". {choices}')
    label, entry = _label({"use": use, "label": label}), entry._replace(value=options)
    if is_path(use) and not entry.registry.provides(kind, use):
        return _by_path(kind, anchored(use), label, entry, other_keys)
    try:
        plugin, cls = entry.registry.find(kind, use)
    except InputError as error:
        raise InputError(f"{entry.path}: {error}") from None
    config = _config(cls, entry, f'"{use}"', other_keys)
    return Component(kind, use, plugin.name, config, label, plugin.code)


def _by_path(kind: str, use: str, label: str, entry: _Entry, others: Iterable[str]) -> Component:
    registry, name = entry.registry, without_folder(use)
    options = {key: anchored(value) for key, value in entry.value.items() if value is not None}
    if not (entry.imports or use in registry.imported):
        origin = Origin(name, digest_on_disk(use), options)
        return Component(kind, use, "", Unimported(use), label, origin=origin)
    try:
        plugin, cls = registry.load(kind, use, options.keys())
    except InputError as error:
        raise InputError(f"{entry.path}: {error}") from None
    config = _config(cls, entry._replace(value=options), f'"{name}"', others)
    # Of several ways to say one thing, a stored spec may hold only the one that won.
    fields, files = attrs.fields_dict(cls), file_options(config)
    lost = fields.keys() - _entries(fields, entry)[0].keys()
    stored = {key: files.get(key, value) for key, value in options.items() if key not in lost}
    origin = Origin(name, registry.imported[use][1], stored)
    provider, code = (plugin.name, plugin.code) if plugin else ("", "")
    return Component(kind, use, provider, config, label, code, origin)


def _label(table: Table) -> str:
    return str(table.get("label") or table["use"].rpartition(":")[2])


def _inline(kind: str, entry: _Entry, siblings: Iterable[str]) -> Component | None:
    if entry.value.get("use") != "none":
        table = dict(entry.value)
        if "use" not in table:
            table["use"] = entry.registry.default(f"{entry.path}.use")
        return _component(kind, entry._replace(value=table), siblings)
    if keys := [key for key in entry.value if key != "use"]:
        lines = (f"{entry.path}.{key} is not an option. {suggest(key, siblings)}" for key in keys)
        raise InputError("\n".join(lines))
    return None


def _words(error: Exception) -> str:
    """The message of a refusal. Any other exception is a bug, and goes on."""
    if not isinstance(error, ValueError | TypeError | InputError):
        raise error
    return str(error.args[0]) if error.args else repr(error)
