"""Describes plugins and their options, from the config classes themselves."""

import inspect
import typing
from typing import Any

import attrs

from ..plugin.no_options import component_doc
from ..plugin.options import InstalledDefault
from ..plugin.plugins import Plugin
from ..plugin.registry import installed_default
from ..spec.structure import unstructure
from ..spec.values import show, type_in_words


def describe_plugin(plugin: Plugin) -> dict[str, Any]:
    about = {
        key: getattr(plugin, key) for key in ("name", "provider", "version", "status", "error")
    }
    components = [
        {"kind": kind, "name": name}
        | (
            {"doc": inspect.cleandoc(offer.help or ""), "options": []}
            if kind == "command"
            else {"doc": component_doc(offer), "options": describe_options(offer)}
        )
        for kind, offers in plugin.provides.items()
        for name, offer in offers.items()
    ]
    return about | {"components": components}


def describe_options(cls: type) -> list[dict[str, str]]:
    return [
        {
            "option": field.name,
            "takes": _takes(field),
            "default": _default(field.default),
            "meaning": field.metadata.get("doc", ""),
        }
        for field in attrs.fields(cls)
        if (not field.metadata.keys() & {"inline", "tables"} and not attrs.has(field.type))
        or "kind" in field.metadata
    ]


def _takes(field: Any) -> str:
    if kind := field.metadata.get("kind"):
        return f"a list (each a {kind})" if typing.get_origin(field.type) is tuple else f"a {kind}"
    return type_in_words(field.type) if field.type else "anything"


def _default(default: Any) -> str:
    if default is attrs.NOTHING:
        return "required"
    if isinstance(default, InstalledDefault):
        default = installed_default(default.key)
    if isinstance(default, attrs.Factory):  # type: ignore[arg-type]
        default = None if default.takes_self else default.factory()
    return "unset" if default is None else show(unstructure(default))
