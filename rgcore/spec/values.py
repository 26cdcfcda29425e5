"""Strict conversion of single values. By default cattrs would make 2 of 2.9 and True of "false"."""

import functools
import json
import math
import types
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import cattrs

_WORDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    Path: "a path",
    dict: "a table",
}


def convert(value: Any, kind: Any) -> Any:
    """`value` as the annotation `kind`, or a ValueError that reads on from the key's name."""
    try:
        return _converter().structure(value, kind)
    except (ValueError, TypeError, OverflowError, cattrs.errors.StructureHandlerNotFoundError):
        raise ValueError(f"must be {type_in_words(kind)}, not {show(value)}") from None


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
    return _WORDS.get(origin or kind, getattr(kind, "__name__", str(kind)))


def members(kind: Any) -> list[Any]:
    """What an annotation allows, apart from None, which TOML cannot write."""
    return [k for k in typing.get_args(kind) if k is not type(None)] if _is_union(kind) else [kind]


def _is_union(kind: Any) -> bool:
    return typing.get_origin(kind) in (typing.Union, types.UnionType)


def _has_fixed_length(kind: Any) -> bool:
    return typing.get_origin(kind) is tuple and ... not in typing.get_args(kind)


def _only(*allowed: type, then: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def hook(value: Any, kind: Any) -> Any:
        if type(value) not in allowed:
            raise TypeError
        return then(value, kind)

    return hook


def _has_origin(*origins: object) -> Callable[[Any], bool]:
    return lambda kind: typing.get_origin(kind) in origins


def _finite(value: float, _: Any) -> float:
    if not math.isfinite(value):
        raise ValueError
    return float(value)


def _literal(value: Any, kind: Any) -> Any:
    if not any(type(value) is type(choice) and value == choice for choice in typing.get_args(kind)):
        raise ValueError
    return value


def _first_member(value: Any, kind: Any) -> Any:
    for member in members(kind):
        try:
            return convert(value, member)
        except ValueError:
            continue
    raise ValueError


def _sequence(value: Any, kind: Any) -> Any:
    arguments = typing.get_args(kind)
    kinds = arguments if _has_fixed_length(kind) else arguments[:1] * len(value)
    return typing.get_origin(kind)(convert(*item) for item in zip(value, kinds, strict=True))


def _table(value: dict[str, Any], kind: Any) -> dict[str, Any]:
    return {key: convert(item, typing.get_args(kind)[1]) for key, item in value.items()}


@functools.cache
def _converter() -> cattrs.Converter:
    converter = cattrs.Converter(detailed_validation=False, forbid_extra_keys=True)
    register, register_if = (
        converter.register_structure_hook,
        converter.register_structure_hook_func,
    )
    for plain in (bool, int, str):
        register(plain, _only(plain, then=lambda value, _: value))
    register(float, _only(int, float, then=_finite))
    # Absolute, so that the stored spec runs from any folder.
    register(Path, _only(str, then=lambda value, _: Path(value).expanduser().absolute()))
    register_if(_has_origin(Literal), _literal)
    register_if(_is_union, _first_member)
    register_if(_has_origin(tuple, list), _only(list, tuple, then=_sequence))
    register_if(_has_origin(dict), _only(dict, then=_table))
    return converter
