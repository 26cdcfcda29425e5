"""Describes plugins and their options, from the config classes themselves.

The descriptions are plain data: `rg list-plugins --json` prints them as they are.
"""

import inspect
import typing
from typing import Any, TypedDict

import attrs

from ..plugin.no_options import component_doc
from ..plugin.options import InstalledDefault
from ..plugin.plugins import Plugin
from ..plugin.registry import installed_default
from ..spec.storing import unstructure
from ..spec.values import show, type_in_words


class ComponentDescription(TypedDict):
    """One component or command of a plugin."""

    kind: str
    name: str
    doc: str
    options: list[dict[str, str]]  # the rows of a table


class PluginDescription(TypedDict):
    """A plugin with all that it provides."""

    name: str
    provider: str
    version: str
    status: str
    error: str | None  # why it is broken
    components: list[ComponentDescription]
    problems: list[str]  # what is wrong, though it has loaded


def describe_plugin(plugin: Plugin) -> PluginDescription:
    """The plugin as it has loaded. Its `problems` are left for the caller to fill in."""
    components = []
    for kind, offers in plugin.provides.items():
        for name, offer in offers.items():
            components.append(_describe_component(kind, name, offer))
    return PluginDescription(
        name=plugin.name,
        provider=plugin.provider,
        version=plugin.version,
        status=plugin.status,
        error=plugin.error,
        components=components,
        problems=[],
    )


def describe_options(cls: type) -> list[dict[str, str]]:
    """A row for each option of a config class."""
    rows = []
    for field in attrs.fields(cls):
        if _is_option(field):
            rows.append(
                {
                    "option": field.name,
                    "takes": _describe_type(field),
                    "default": _describe_default(field.default),
                    "meaning": field.metadata.get("doc", ""),
                }
            )
    return rows


def _describe_component(kind: str, name: str, offer: Any) -> ComponentDescription:
    if kind == "command":
        doc = inspect.cleandoc(offer.help or "")
        return ComponentDescription(kind=kind, name=name, doc=doc, options=[])
    options = describe_options(offer)
    return ComponentDescription(kind=kind, name=name, doc=component_doc(offer), options=options)


def _is_option(field: Any) -> bool:
    """The other fields hold whole tables, which are described by themselves."""
    if "kind" in field.metadata:
        return True
    if "inline" in field.metadata or "tables" in field.metadata:
        return False
    return not attrs.has(field.type)


def _describe_type(field: Any) -> str:
    kind = field.metadata.get("kind")
    if not kind:
        return type_in_words(field.type) if field.type else "anything"
    article = "an" if kind[0] in "aeiou" else "a"
    if typing.get_origin(field.type) is tuple:
        return f"a list (each {article} {kind})"
    return f"{article} {kind}"


def _describe_default(default: Any) -> str:
    if default is attrs.NOTHING:
        return "required"
    if isinstance(default, InstalledDefault):
        default = installed_default(default.key)
    if isinstance(default, attrs.Factory):  # type: ignore[arg-type]
        default = None if default.takes_self else default.factory()
    return "unset" if default is None else show(unstructure(default))
