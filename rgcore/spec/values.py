"""Strict conversion of single values. By default cattrs would make 2 of 2.9 and True of "false"."""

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

Hook = Callable[[Any, Any], Any]
_WORDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    Path: "a path",
    dict: "a table",
}


def convert(value: Any, field: Any) -> Any:
    """`value` for an attrs field, or a ValueError that reads on from the key's name."""
    try:
        value = converter.structure(value, field.type or Any)
    except Exception:
        raise ValueError(f"must be {type_in_words(field.type)}, not {show(value)}") from None
    if field.validator:  # now, since attrs would stop at the first
        with contextlib.suppress(AttributeError):  # one that reads other fields runs later
            field.validator(None, field, value)
    return value


def show(value: Any) -> str:
    """A value roughly as TOML writes it, and never a screenful."""
    text = json.dumps(value, default=str, ensure_ascii=False)
    return text if len(text) <= 200 else text[:200] + "..."


def type_in_words(kind: Any) -> str:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Literal:
        return " or ".join(map(show, arguments))
    if _is_union(kind):
        return " or ".join(map(type_in_words, members(kind)))
    if origin in (tuple, list):
        length = f" of {len(arguments)}" if _has_fixed_length(kind) else ""
        return f"a list{length} (each {type_in_words(arguments[0])})"
    if origin is dict and typing.get_origin(arguments[1]) is dict:
        return "a table of tables"
    if origin is dict and typing.get_origin(arguments[0]) is Literal:
        return f"a table of {type_in_words(arguments[0])} to {type_in_words(arguments[1])}"
    return _WORDS.get(origin or kind, getattr(kind, "__name__", str(kind)))


def members(kind: Any) -> list[Any]:
    """What an annotation allows, apart from None, which TOML cannot write."""
    return [k for k in typing.get_args(kind) if k is not type(None)] if _is_union(kind) else [kind]


def _is_union(kind: Any) -> bool:
    return typing.get_origin(kind) in (typing.Union, types.UnionType)


def _has_fixed_length(kind: Any) -> bool:
    return typing.get_origin(kind) is tuple and ... not in typing.get_args(kind)


def _has_origin(*origins: object) -> Callable[[Any], bool]:
    return lambda kind: typing.get_origin(kind) in origins


def _only(allowed: tuple[type, ...], hook: Hook = lambda value, _: value) -> Hook:
    def strict(value: Any, kind: Any) -> Any:
        if type(value) not in allowed or (type(value) is float and not math.isfinite(value)):
            raise TypeError
        return hook(value, kind)

    return strict


def _literal(value: Any, kind: Any) -> Any:
    if not any(type(value) is type(choice) and value == choice for choice in typing.get_args(kind)):
        raise ValueError
    return value


def _first_member(value: Any, kind: Any) -> Any:
    for member in members(kind):
        with contextlib.suppress(Exception):
            return converter.structure(value, member)
    raise ValueError


def _fixed_tuple(value: Any, kind: Any) -> Any:
    return (converter.structure(*pair) for pair in zip(value, typing.get_args(kind), strict=True))


def _container(kind: Any) -> Hook:
    """cattrs' own hook, which by itself takes anything that it can iterate over."""
    if (origin := typing.get_origin(kind)) is dict:
        return _only((dict,), mapping_structure_factory(kind, converter))
    hook = _fixed_tuple if _has_fixed_length(kind) else list_structure_factory(kind, converter)
    return _only((list, tuple), lambda value, _: origin(hook(value, kind)))


converter = cattrs.Converter(forbid_extra_keys=True)
for _plain in (bool, int, str):
    converter.register_structure_hook(_plain, _only((_plain,)))
converter.register_structure_hook(float, _only((int, float), lambda value, _: float(value)))
converter.register_structure_hook(  # absolute, so that the stored spec runs from any folder
    Path, _only((str,), lambda value, _: Path(value).expanduser().absolute())
)
converter.register_structure_hook_func(_has_origin(Literal), _literal)
converter.register_structure_hook_func(_is_union, _first_member)
converter.register_structure_hook_factory(_has_origin(tuple, list, dict), _container)
