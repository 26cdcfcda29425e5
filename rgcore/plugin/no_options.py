"""Config classes for the components that have no options, so that plugins need not write any.

A hook may offer such a component by its class. It may also name the class, as in
".spectra:Mine", which puts off the import of that module, and of torch, until a run builds it.
"""

import ast
import contextlib
import functools
import importlib
import importlib.util
import inspect
import re
from pathlib import Path
from typing import Any, ClassVar

import attrs

_CLASS_NAME = re.compile(r"\.*\w+(\.\w+)*:\w+")


@attrs.frozen
class NoOptions:
    """The base of the config classes that `config_for` makes."""

    target: ClassVar[Any]  # the component's class, or its name as "module:Class"

    def build(self, *arguments: Any) -> Any:
        """The component. Its constructor takes what `build` takes for its kind."""
        component_class = type(self).target
        if isinstance(component_class, str):
            module, _, name = component_class.partition(":")
            component_class = getattr(importlib.import_module(module), name)
        return component_class(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        # pickle finds a class by its name, and a class that is made at run time has none.
        return _unpickle, (type(self).target,)


def as_config(offer: Any, plugin_module: object) -> Any:
    """A config class for a component that is offered without one. Anything else is left as it is.

    A class with `build`, or with attrs' fields, is meant as a config, even if it is a faulty one.
    """
    if isinstance(offer, str) and _CLASS_NAME.fullmatch(offer):
        module, _, name = offer.partition(":")
        package = getattr(plugin_module, "__package__", None)
        return config_for(f"{importlib.util.resolve_name(module, package)}:{name}")
    if isinstance(offer, type) and not hasattr(offer, "build") and not attrs.has(offer):
        return config_for(offer)
    return offer


@functools.cache
def config_for(target: type | str) -> type:
    """One class for each target, so that the specs of two registries compare equal."""
    return attrs.make_class(
        "NoOptions", [], bases=(NoOptions,), class_body={"target": target}, frozen=True
    )


def component_doc(config: type) -> str:
    """What a component is for: its config's docstring or, if it has no options, its own."""
    described = config.target if issubclass(config, NoOptions) else config
    if isinstance(described, str):
        return _docstring_in_source(described)
    return inspect.cleandoc(described.__doc__ or "")


def _docstring_in_source(target: str) -> str:
    """Read from the file, since a list of plugins should not have to import their libraries."""
    module, _, name = target.partition(":")
    with contextlib.suppress(ImportError, OSError, SyntaxError, ValueError):
        found = importlib.util.find_spec(module)
        if found is None or found.origin is None:
            return ""
        for node in ast.parse(Path(found.origin).read_bytes()).body:
            if isinstance(node, ast.ClassDef) and node.name == name:
                return ast.get_docstring(node) or ""
    return ""


def _unpickle(target: type | str) -> object:
    return config_for(target)()
