"""A spec before it is checked: read from a file, then changed by overrides."""

import copy
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar

import attrs

from ..console import note
from ..errors import InputError, suggest
from ..registry import Registry
from .sections import Capture
from .structure import Table, structure

T = TypeVar("T")
MAX_SPEC_BYTES = 2**20
_COMPONENT_KEYS = ("data", "model", "optimizer", "schedule", "capture", "fitter", "retraction")


@attrs.frozen
class Draft:
    table: Table
    source: str
    overridden: tuple[str, ...] = ()

    @classmethod
    def read(cls, path: Path) -> "Draft":
        file = path if path.exists() else _shipped(path)
        if file.is_dir():
            raise InputError(f"{path} is a folder; a spec is a TOML file.")
        if file.stat().st_size > MAX_SPEC_BYTES:
            raise InputError(f"{path} is over 1 MiB, which is too large for a spec.")
        try:
            return cls(tomllib.loads(file.read_text(encoding="utf-8-sig")), str(path))
        except UnicodeDecodeError:
            raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise InputError(f"{path} is not valid TOML: {error}") from None

    def override(self, changes: Mapping[str, Any]) -> "Draft":
        """Apply dotted keys or nested tables. None removes a key.

        Naming another component drops the old one's options: Muon's rate would wreck AdamW.
        """
        table = copy.deepcopy(self.table)
        assignments = list(leaves(changes))
        for keys, value in sorted(assignments, key=lambda leaf: leaf[0][-1] != "use"):
            _assign(table, keys, copy.deepcopy(value))
        return Draft(table, self.source, (*self.overridden, *(".".join(k) for k, _ in assignments)))

    def check(self, cls: type[T], registry: Registry) -> T:
        table = self.table
        if isinstance(table.get("capture"), str):
            table = table | {"capture": {"use": table["capture"]}}
        return structure(cls, table, registry, self.source, self.overridden)


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """KEY=VALUE, where the value is TOML, a bare word, a list of bare words, or nothing."""
    changes = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (key and equals):
            raise InputError(
                f'--set takes KEY=VALUE, such as optimizer.lr=0.01, not "{assignment}".'
            )
        changes[key] = _parse_value(text) if text else None
    return changes


def flatten(table: Any, prefix: str = "") -> dict[str, Any]:
    """Dotted keys, with the members of a list of components under their names."""
    if isinstance(table, list) and table and all(isinstance(item, dict) for item in table):
        table = {_name(item): item for item in table}
    if not isinstance(table, dict):
        return {prefix: table}
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= flatten(value, f"{prefix}.{key}" if prefix else key)
    return flat


def shipped_specs() -> dict[str, Path]:
    folder = resources.files("_rg_bundled.specs")
    return {file.name: Path(str(file)) for file in folder.iterdir() if file.name.endswith(".toml")}


def _shipped(path: Path) -> Path:
    specs = shipped_specs()
    if path.parent != Path("specs"):
        hint = f" The shipped one is specs/{path.name}." if path.name in specs else ""
        raise InputError(f"{path} does not exist.{hint}")
    if path.name not in specs:
        raise InputError(f"{path} is neither here nor shipped with rg. {suggest(path.name, specs)}")
    note(f"{path} is not here, so this is the spec of that name that ships with rg.")
    return specs[path.name]


def _parse_value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        if text.startswith("[") and text.endswith("]"):  # the shell has eaten the quotes
            return [_parse_value(item.strip()) for item in text[1:-1].split(",")]
        return text


def leaves(changes: Mapping[str, Any], prefix: tuple[str, ...] = ()) -> Iterator[Any]:
    for key, value in changes.items():
        keys = (*prefix, *key.split("."))
        if isinstance(value, dict) and value:
            yield from leaves(value, keys)
        elif isinstance(value, str) and keys[-1] in _COMPONENT_KEYS:
            yield (*keys, "use"), value
        else:
            yield keys, value


def _name(component: Any) -> Any:
    if isinstance(component, dict):
        return component.get("label", component.get("use"))
    return component


def _assign(table: Table, keys: tuple[str, ...], value: Any) -> None:
    node: Any = table
    for depth, key in enumerate(keys):
        where = ".".join(keys[:depth])
        slot: Any = _position(node, key, where) if isinstance(node, list) else key
        if depth == len(keys) - 1:
            break
        child = node[slot] if isinstance(node, list) else node.get(key, {})
        node[slot] = child = {"use": child} if isinstance(child, str) else child
        if not isinstance(child, dict | list):
            raise InputError(f"Cannot set {'.'.join(keys)}: {key} is a value, not a table.")
        node = child
    if key == "use" and node.get("use", value) != value:
        kept = attrs.fields_dict(Capture) if where == "capture" else ()
        for stale in node.keys() - set(kept):
            del node[stale]
    node[slot] = value
    if value is None:
        del node[slot]


def _position(items: list[Any], key: str, where: str) -> int:
    """A member of a list is known by its name or by its index."""
    names = [str(_name(item)) for item in items]
    if key in names:
        return names.index(key)
    if key.isdecimal() and int(key) < len(items):
        return int(key)
    raise InputError(f'{where} has no "{key}". {suggest(key, names)}')
