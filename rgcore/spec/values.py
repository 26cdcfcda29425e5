"""Strict conversion of single values. By default cattrs would make 2 of 2.9 and True of "false".

A hook here raises a bare exception for a value of the wrong type. `convert` puts it into words.
"""

import contextlib
import json
import math
import types
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import cattrs
from cattrs.cols import list_structure_factory, mapping_structure_factory

Hook = Callable[[Any, Any], Any]  # cattrs gives it a value and the annotation to convert to
MAX_SHOWN = 200  # characters of a value in a message
_WORDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    Path: "a path",
    dict: "a table",
}


def convert(value: Any, field: Any) -> Any:
    """`value` for an attrs field, or a ValueError whose message can follow the key's name."""
    try:
        value = converter.structure(value, field.type or Any)
    except Exception:
        raise ValueError(f"must be {type_in_words(field.type)}, not {show(value)}") from None

    # attrs would run the validators too, but would stop at the first that fails.
    if field.validator:
        with contextlib.suppress(AttributeError):  # one that reads other fields runs later
            field.validator(None, field, value)
    return value


def show(value: Any) -> str:
    """A value roughly as TOML writes it, and never a screenful."""
    text = json.dumps(value, default=str, ensure_ascii=False)
    if len(text) > MAX_SHOWN:
        return text[:MAX_SHOWN] + "..."
    return text


def type_in_words(annotation: Any) -> str:
    """What an annotation allows, for a user who writes TOML and not Python."""
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin is Literal:
        return " or ".join(map(show, arguments))
    if _is_union(annotation):
        return " or ".join(map(type_in_words, members(annotation)))
    if origin in (tuple, list):
        length = f" of {len(arguments)}" if _has_fixed_length(annotation) else ""
        return f"a list{length} (each {type_in_words(arguments[0])})"
    if origin is dict:
        keys, values = arguments
        if typing.get_origin(values) is dict:
            return "a table of tables"
        if _is_literal(keys):
            return f"a table of {type_in_words(keys)} to {type_in_words(values)}"

    name = getattr(annotation, "__name__", str(annotation))
    return _WORDS.get(origin or annotation, name)


def members(annotation: Any) -> list[Any]:
    """The types that an annotation allows, apart from None, which TOML cannot write."""
    if not _is_union(annotation):
        return [annotation]
    return [member for member in typing.get_args(annotation) if member is not type(None)]


def _is_union(annotation: Any) -> bool:
    return typing.get_origin(annotation) in (typing.Union, types.UnionType)


def _is_literal(annotation: Any) -> bool:
    return typing.get_origin(annotation) is Literal


def _is_container(annotation: Any) -> bool:
    return typing.get_origin(annotation) in (tuple, list, dict)


def _has_fixed_length(annotation: Any) -> bool:
    return typing.get_origin(annotation) is tuple and ... not in typing.get_args(annotation)


def _expect(value: Any, *allowed: type) -> None:
    """The very type must match, since to `isinstance` True is a whole number."""
    if type(value) not in allowed:
        raise TypeError


def _exact_hook(plain_type: type) -> Hook:
    def structure(value: Any, _: Any) -> Any:
        _expect(value, plain_type)
        return value

    return structure


def _structure_float(value: Any, _: Any) -> float:
    _expect(value, int, float)
    if not math.isfinite(value):
        raise ValueError
    return float(value)


def _structure_path(value: Any, _: Any) -> Path:
    """Absolute, so that the stored spec runs from any folder."""
    _expect(value, str)
    return Path(value).expanduser().absolute()


def _structure_literal(value: Any, annotation: Any) -> Any:
    for choice in typing.get_args(annotation):
        if type(value) is type(choice) and value == choice:
            return value
    raise ValueError


def _structure_union(value: Any, annotation: Any) -> Any:
    """As the first member that takes it."""
    for member in members(annotation):
        with contextlib.suppress(Exception):
            return converter.structure(value, member)
    raise ValueError


def _structure_fixed_tuple(value: Any, annotation: Any) -> list[Any]:
    pairs = zip(value, typing.get_args(annotation), strict=True)
    return [converter.structure(item, item_type) for item, item_type in pairs]


def _container_hook(annotation: Any) -> Hook:
    """cattrs' own hook behind a check, since by itself it takes whatever it can iterate over."""
    container = typing.get_origin(annotation)
    structure_items: Hook
    if container is dict:
        structure_items = mapping_structure_factory(annotation, converter)
    elif _has_fixed_length(annotation):
        structure_items = _structure_fixed_tuple
    else:
        structure_items = list_structure_factory(annotation, converter)
    allowed = (dict,) if container is dict else (list, tuple)

    def structure(value: Any, _: Any) -> Any:
        _expect(value, *allowed)
        return container(structure_items(value, annotation))

    return structure


converter = cattrs.Converter(forbid_extra_keys=True)
converter.register_structure_hook(bool, _exact_hook(bool))
converter.register_structure_hook(int, _exact_hook(int))
converter.register_structure_hook(str, _exact_hook(str))
converter.register_structure_hook(float, _structure_float)
converter.register_structure_hook(Path, _structure_path)
converter.register_structure_hook_func(_is_literal, _structure_literal)
converter.register_structure_hook_func(_is_union, _structure_union)
converter.register_structure_hook_factory(_is_container, _container_hook)
