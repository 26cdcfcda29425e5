"""A spec before it is checked: read from a file, then changed by overrides."""

import copy
import os
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import attrs

from ..base.errors import InputError
from ..plugin.registry import Registry
from . import keys
from .files import MAX_DEPTH, TOO_DEEP, parse_toml, read_spec_file
from .sections import AnalysisSpec
from .structure import Table, refuse_unimported, structure
from .values import show

T = TypeVar("T")

# Keys that take a component, so that KEY=NAME is short for KEY.use=NAME.
_TOP_COMPONENTS = ("data", "model", "optimizer", "schedule", "capture")
_COMPONENT_KEYS = (*_TOP_COMPONENTS, "fitter", "retraction")


def _plain_table(table: Mapping[str, Any]) -> Table:
    return dict(plain(table))


@attrs.frozen
class Draft:
    """The tables of a spec as plain data, and where they came from."""

    table: Table = attrs.field(converter=_plain_table)
    source: str  # what messages call it
    layers: Mapping[str, int] = attrs.Factory(dict)  # which layer of overrides set each key

    @classmethod
    def read(cls, path: Path) -> "Draft":
        """The draft in a TOML file."""
        table = read_spec_file(path)
        try:
            return cls(table, str(path))
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    def override(self, *layers: Mapping[str, Any]) -> "Draft":
        """Apply layers of dotted keys or nested tables. None removes a key.

        A later layer wins where two set one key. The order of the keys never matters. Naming
        another component drops the options that the draft gave the old one, since one optimizer's
        rate would wreck another, but none that a layer gives.
        """
        values = {}
        layer_of_key = {}
        first_layer = 1 + max(self.layers.values(), default=0)
        for number, layer in enumerate(layers, first_layer):
            for key, value in dotted(layer).items():
                values[key] = value
                layer_of_key[key] = number

        table = copy.deepcopy(self.table)
        layer_of_place = dict(self.layers)
        key_of_place: dict[str, str] = {}
        for key in sorted(values, key=_order_of_assignment):
            place = keys.assign(table, key, copy.deepcopy(values[key]))
            if place in key_of_place:
                raise InputError(f"{key_of_place[place]} and {key} are one key. Give it once.")
            key_of_place[place] = key
            layer_of_place[place] = layer_of_key[key]
        return Draft(table, self.source, layer_of_place)

    def holds(self, key: str) -> bool:
        """Whether it has a value at that dotted key."""
        return keys.holds(self.table, key)

    def check(self, cls: type[T], registry: Registry, *, imports: bool = False) -> T:
        """The draft as an instance of `cls`, or an InputError that lists all its problems.

        With `imports`, the code that it names by path is run. Never allow that for the tables of a
        stored run, which may come from anyone.
        """
        table = self.table
        if isinstance(table.get("capture"), str):
            table = table | {"capture": {"use": table["capture"]}}
        checked = structure(cls, table, registry, self.source, self.layers, imports)
        if cls is AnalysisSpec:  # all of which is about to be built
            refuse_unimported(checked)
        return checked


def _order_of_assignment(key: str) -> tuple[int, bool, str]:
    """Whole tables come before their keys, and a component before its options."""
    return key.count("."), not key.endswith(".use"), key


def plain(value: Any, depth: int = 0) -> Any:
    """What TOML could have said, from Python's paths and mappings and numpy's numbers."""
    if depth > MAX_DEPTH:
        raise InputError(TOO_DEEP)
    if isinstance(value, Mapping):
        return {str(key): plain(item, depth + 1) for key, item in value.items()}
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [plain(item, depth + 1) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value


def dotted(changes: Mapping[str, Any]) -> dict[str, Any]:
    """Overrides with one dotted key for each value, however they were nested."""
    return _merge(_leaves(plain(changes)))


def flatten(table: Any, prefix: str = "") -> dict[str, Any]:
    """A stored spec by dotted key, with the members of a list of components under their names."""
    if _is_list_of_components(table):
        table = {keys.member_name(member): member for member in table}
    if not isinstance(table, dict):
        return {prefix: table}

    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= flatten(value, f"{prefix}.{key}" if prefix else key)
    return flat


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Overrides from KEY=VALUE. The value is TOML, a bare word, a list of them, or nothing."""
    pairs: list[tuple[str, Any]] = []
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not key or not equals:
            raise InputError(
                f'--set takes KEY=VALUE, such as optimizer.lr=0.01, not "{assignment}".'
            )
        value = _parse_value(text) if text else None
        pairs += dotted({key: value}).items()
    return _merge(pairs)


def _parse_value(text: str) -> Any:
    try:
        return parse_toml(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        if text.startswith("[") and text.endswith("]"):  # the shell has eaten the quotes
            return [_parse_value(item.strip()) for item in text[1:-1].split(",")]
        return text


def _merge(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """The pairs as a dict. A key may come twice only with the same value."""
    merged: dict[str, Any] = {}
    for key, value in pairs:
        if key in merged and merged[key] != value:
            raise InputError(f"{key} is set to both {show(merged[key])} and {show(value)}.")
        merged[key] = value
    return merged


def _leaves(changes: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in changes.items():
        key = prefix + name
        if key.count(".") > MAX_DEPTH:
            raise InputError(TOO_DEEP)
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{key}.")
        elif isinstance(value, str) and _takes_component(key):
            yield f"{key}.use", value
        else:
            yield key, value


def _takes_component(key: str) -> bool:
    before, _, last = key.rpartition(".")
    parent = before.rpartition(".")[2]
    # In optimizer.schedule, "schedule" is only an option of somebody's optimizer.
    if parent in _TOP_COMPONENTS and last in _TOP_COMPONENTS:
        return False
    return last in _COMPONENT_KEYS


def _is_list_of_components(value: Any) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(member, dict) and "use" in member for member in value)
