"""Checks a table against its config class, and reports every problem at once.

cattrs generates a hook for each config class, which gathers the errors of its fields. The code here
chooses a component's class by its name, and puts those errors into words. The functions call each
other in a circle, since a config holds components, and each component has a config.
"""

import functools
import typing
from collections import Counter
from collections.abc import Iterable
from typing import Any

import attrs
from cattrs import ClassValidationError, override
from cattrs.gen import make_dict_structure_fn

from ..base.errors import InputError, suggest
from ..plugin.import_paths import Unimported, anchored, digest_on_disk, is_path, without_folder
from ..plugin.options import REQUIRED, Component, InstalledDefault, Origin
from .entries import Entry, FieldEntries
from .storing import Table, file_options
from .values import convert, converter, members, show


def check_config(cls: type, entry: Entry, owner: str, other_keys: Iterable[str] = ()) -> Any:
    """An instance of the config class, from a table.

    Messages call the class `owner`. For a misspelt key they may also suggest one of `other_keys`,
    which belong to another class that shares the table.
    """
    if not isinstance(entry.value, dict):
        raise InputError(f"{entry.path} must be a table, not {show(entry.value)}.")
    fields = attrs.fields_dict(attrs.resolve_types(cls))
    given = FieldEntries(fields, entry)

    try:
        config = _structure_hook(cls)(given.entries)
    except ClassValidationError as errors:
        of_fields, of_class = errors.group_exceptions()
        problems = []
        for key, each in given.entries.items():
            if key not in fields:
                advice = suggest(key, [*fields, *other_keys])
                problems.append(f"{each.path} is not an option of {owner}. {advice}")
        problems += given.conflicts
        problems += [_message(error) for error, _ in of_fields]
        if not problems:  # each option is sound, and the class has refused them together
            problems.append(f"{entry.path}: {_message(of_class[0])}")
        raise InputError("\n".join(problems)) from None

    _refuse(given.conflicts)
    return config


def check_component(kind: str, entry: Entry, other_keys: Iterable[str] = ()) -> Component:
    """A component from its name, or from a table with `use` and its options."""
    options = _as_table(entry.value)
    use = options.pop("use", None)
    label = options.pop("label", None)
    if not isinstance(use, str) or not isinstance(label, str | None):
        choices = suggest("", entry.registry.names(kind))
        raise InputError(f'{entry.path} needs a name: use = "...". {choices}')
    label = _label(use, label)
    entry = entry.with_value(options)

    if is_path(use) and not entry.registry.provides(kind, use):
        return _check_by_path(kind, anchored(use), label, entry, other_keys)
    try:
        plugin, cls = entry.registry.find(kind, use)
    except InputError as error:
        raise InputError(f"{entry.path}: {error}") from None
    config = check_config(cls, entry, f'"{use}"', other_keys)
    return Component(kind, use, plugin.name, config, label, plugin.code)


@functools.cache
def _structure_hook(cls: type) -> Any:
    """cattrs' hook for the class. Its input is a dict of `Entry`s, so it serves every spec."""
    fields = attrs.fields_dict(cls)
    overrides: Table = {}
    for name, field in fields.items():
        siblings = fields.keys() - {name}
        overrides[name] = override(struct_hook=functools.partial(_check_field, field, siblings))
    return make_dict_structure_fn(cls, converter, **overrides)


def _check_field(field: Any, siblings: Iterable[str], entry: Entry, annotation: Any) -> Any:
    """The value of one field of a config. `siblings` are the names of its other fields."""
    if "inline" in field.metadata:
        return _check_inline(field.metadata["inline"], entry, siblings)
    if "tables" in field.metadata:
        return _check_plugin_tables(entry, siblings)
    if field.metadata.get("kind"):
        return _check_component_field(field, siblings, entry, annotation)

    for allowed in members(annotation):
        if attrs.has(allowed):  # a section, such as [train]; if it is absent, its defaults hold
            table = {} if entry.value is REQUIRED else entry.value
            return check_config(allowed, entry.with_value(table), f"[{entry.path}]")
    if entry.value is REQUIRED:
        raise InputError(f"{entry.path} is missing.")
    return _check_value(field, entry)


def _check_value(field: Any, entry: Entry) -> Any:
    try:
        return convert(entry.value, field)
    except (ValueError, TypeError) as error:
        # attrs' own validators begin with the field's name, and the path says that already.
        problem = _message(error).removeprefix(f"{field.name!r} ")
        raise InputError(f"{entry.path} {problem}.") from None


def _check_component_field(
    field: Any, siblings: Iterable[str], entry: Entry, annotation: Any
) -> Any:
    """The value of a field that holds a component, or a tuple of them."""
    kind = field.metadata["kind"]
    if entry.value is REQUIRED:
        raise InputError(f"{entry.path} is missing. {suggest('', entry.registry.names(kind))}")

    # The default is looked up only if it is needed, since no plugin may give one.
    default = field.default
    if isinstance(entry.value, InstalledDefault):
        entry = entry.with_value(entry.registry.default(entry.value.key))
    if isinstance(entry.value, dict) and isinstance(default, InstalledDefault):
        default = entry.registry.default(default.key)

    if typing.get_origin(annotation) is tuple:
        return _check_components(kind, entry)
    if entry.value is None:
        return _check_value(field, entry)
    if isinstance(entry.value, dict) and isinstance(default, str):
        entry = entry.with_value({"use": default} | entry.value)  # options for the default
    other_keys = siblings if field.metadata.get("rest") else ()
    return check_component(kind, entry, other_keys)


def _check_components(kind: str, entry: Entry) -> tuple[Component, ...]:
    if not isinstance(entry.value, list | tuple):
        raise InputError(f"{entry.path} must be a list, such as [{show(entry.value)}].")

    components = []
    problems = []
    labels: Counter[str] = Counter()
    for index, member in enumerate(entry.value):
        try:
            components.append(check_component(kind, entry.at(index, member)))
        except InputError as error:
            problems.append(str(error))
        table = _as_table(member)
        if isinstance(table.get("use"), str):
            labels[_label(table["use"], table.get("label"))] += 1

    for label in sorted(labels):
        if labels[label] > 1:
            problems.append(f'{entry.path} lists "{label}" twice. Drop one, or give it a `label`.')
    _refuse(problems)
    return tuple(components)


def _check_by_path(
    kind: str, use: str, label: str, entry: Entry, other_keys: Iterable[str]
) -> Component:
    """A component that the spec names by its import path or its file."""
    registry = entry.registry
    name = without_folder(use)
    options = {key: anchored(value) for key, value in entry.value.items() if value is not None}
    if not entry.imports and use not in registry.imported:
        origin = Origin(name, digest_on_disk(use), options)
        return Component(kind, use, "", Unimported(use), label, origin=origin)

    try:
        adapter, cls = registry.load(kind, use, options.keys())
    except InputError as error:
        raise InputError(f"{entry.path}: {error}") from None
    config = check_config(cls, entry.with_value(options), f'"{name}"', other_keys)

    # Of several ways to say one thing, a stored spec may hold only the one that won.
    fields = attrs.fields_dict(cls)
    overruled = fields.keys() - FieldEntries(fields, entry).entries.keys()
    files = file_options(config)
    stored = {key: files.get(key, value) for key, value in options.items() if key not in overruled}

    origin = Origin(name, registry.imported[use].digest, stored)
    if adapter is None:
        return Component(kind, use, "", config, label, origin=origin)
    return Component(kind, use, adapter.name, config, label, adapter.code, origin)


def _check_inline(kind: str, entry: Entry, siblings: Iterable[str]) -> Component | None:
    """A component whose options share a table with `siblings`. With use = "none" there is none."""
    table = dict(entry.value)
    if "use" not in table:
        table["use"] = entry.registry.default(f"{entry.path}.use")
    if entry.value.get("use") != "none":
        return check_component(kind, entry.with_value(table), siblings)

    del table["use"]
    _refuse([f"{entry.path}.{key} is not an option. {suggest(key, siblings)}" for key in table])
    return None


def _check_plugin_tables(entry: Entry, host_keys: Iterable[str]) -> Table:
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
            tables[name] = check_config(registry.tables[name], entry.at(name, table), f"[{name}]")
        except InputError as error:
            problems.append(str(error))
    _refuse(problems)
    return tables


def _as_table(value: Any) -> Table:
    """A new table for a component, which a spec may give by its name alone."""
    return dict(value) if isinstance(value, dict) else {"use": value}


def _label(use: str, label: Any) -> str:
    """What tables call a component: its label, or else its name without the plugin's."""
    return str(label or use.rpartition(":")[2])


def _refuse(problems: list[str]) -> None:
    if problems:
        raise InputError("\n".join(problems))


def _message(error: Exception) -> str:
    """The message of a refusal. Any other exception is a bug, and is raised again."""
    if not isinstance(error, ValueError | TypeError | InputError):
        raise error
    return str(error.args[0]) if error.args else repr(error)
