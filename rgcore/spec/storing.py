"""Config objects as the plain data that a run folder stores."""

import copy
from pathlib import Path
from typing import Any

import attrs

from ..plugin.options import Component

Table = dict[str, Any]  # plain data, as TOML or JSON gives it


def unstructure(value: Any) -> Any:
    """Plain data with every default filled in. Unset options are left out: TOML has no null."""
    if isinstance(value, Component):
        return _component_table(value)
    if attrs.has(type(value)):
        return _config_table(value)
    if isinstance(value, list | tuple):
        return [unstructure(item) for item in value]
    if isinstance(value, Path):
        return str(value)
    return value


def file_options(config: Any) -> Table:
    """Those of a config's options that hold paths, as they are stored."""
    options = attrs.asdict(config, recurse=False)
    return {key: unstructure(value) for key, value in options.items() if _holds_paths(value)}


def _component_table(chosen: Component) -> Table:
    table = {"use": chosen.use}
    if chosen.label != chosen.use.rpartition(":")[2]:
        table["label"] = chosen.label
    if chosen.origin:  # its defaults are in its source, and may not be plain data
        return table | copy.deepcopy(chosen.origin.options)
    return table | unstructure(chosen.config)


def _config_table(config: Any) -> Table:
    table: Table = {}
    for field in attrs.fields(type(config)):
        value = getattr(config, field.name)
        if "inline" in field.metadata:
            table |= unstructure(value) if value else {"use": "none"}
        elif "tables" in field.metadata:
            table |= {name: unstructure(owned) for name, owned in value.items()}
        elif value is not None:
            table[field.name] = unstructure(value)
    return table


def _holds_paths(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(isinstance(item, Path) for item in value)
    return isinstance(value, Path)
