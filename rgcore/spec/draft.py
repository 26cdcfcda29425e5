"""A spec before it is checked: read from a file, then changed by overrides."""

import copy
import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar

import attrs

from ..base.console import note
from ..base.errors import InputError, suggest
from ..plugin.import_paths import anchored, is_path, without_folder
from ..plugin.registry import Registry
from .sections import AnalysisSpec, Capture
from .structure import Table, refuse_unimported, structure
from .values import show

T = TypeVar("T")
MAX_SPEC_BYTES = 2**20
MAX_DEPTH = 100
_TOO_DEEP = f"A key or a value is nested more than {MAX_DEPTH} deep."
_KEY_PART = r"""[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+'"""
_LONG_KEY = re.compile(rf"(?:\.[ \t]*+(?:{_KEY_PART})[ \t]*+){{{MAX_DEPTH}}}")
_TOP_COMPONENTS = ("data", "model", "optimizer", "schedule", "capture")
_COMPONENT_KEYS = (*_TOP_COMPONENTS, "fitter", "retraction")


def _plain_table(table: Mapping[str, Any]) -> Table:
    return dict(plain(table))


@attrs.frozen
class Draft:
    """The tables of a spec as plain data, and where they came from."""

    table: Table = attrs.field(converter=_plain_table)
    source: str
    layers: Mapping[str, int] = attrs.Factory(dict)  # which layer of overrides set each key

    @classmethod
    def read(cls, path: Path) -> "Draft":
        file = path.expanduser() if path.expanduser().exists() else _shipped(path)
        if file.is_dir():
            raise InputError(f"{path} is a folder; a spec is a TOML file.")
        with file.open("rb") as opened:
            data = opened.read(MAX_SPEC_BYTES + 1)
        if len(data) > MAX_SPEC_BYTES:
            raise InputError(f"{path} is over 1 MiB, which is too large for a spec.")
        try:
            return cls(_loads(data.decode("utf-8-sig")), str(path))
        except UnicodeDecodeError:
            raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"{path} is not valid TOML: {error}") from None
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    def override(self, *layers: Mapping[str, Any]) -> "Draft":
        """Apply layers of dotted keys or nested tables. None removes a key.

        A later layer wins where two set one key. The order of the keys never matters. Naming
        another component drops the options that the draft gave the old one, since Muon's rate
        would wreck AdamW, but none that a layer gives.
        """
        table, origins = copy.deepcopy(self.table), dict(self.layers)
        given: dict[str, tuple[int, Any]] = {}
        for number, layer in enumerate(layers, 1 + max(origins.values(), default=0)):
            given |= {key: (number, value) for key, value in dotted(layer).items()}
        spellings: dict[str, str] = {}
        # Whole tables before their keys, and a component before its options.
        for key in sorted(given, key=lambda key: (key.count("."), not key.endswith(".use"), key)):
            place = _assign(table, key.split("."), copy.deepcopy(given[key][1]))
            if spellings.setdefault(place, key) != key:
                raise InputError(f"{spellings[place]} and {key} are one key. Give it once.")
            origins[place] = given[key][0]
        return Draft(table, self.source, origins)

    def holds(self, key: str) -> bool:
        node: Any = self.table
        parts = key.split(".")
        while parts:
            part, parts = _first_key(node, parts)
            try:
                node = node[_position(node, part, "") if isinstance(node, list) else part]
            except (InputError, KeyError, TypeError):
                return False
        return True

    def check(self, cls: type[T], registry: Registry, *, imports: bool = False) -> T:
        """`imports` runs the code that it names by path: never for a stored run's tables."""
        table = self.table
        if isinstance(table.get("capture"), str):
            table = table | {"capture": {"use": table["capture"]}}
        checked = structure(cls, table, registry, self.source, self.layers, imports)
        if cls is AnalysisSpec:  # all of which is about to be built
            refuse_unimported(checked)
        return checked


def plain(value: Any, depth: int = 0) -> Any:
    """What TOML could have said, from Python's paths and mappings and numpy's numbers."""
    if depth > MAX_DEPTH:
        raise InputError(_TOO_DEEP)
    if isinstance(value, Mapping):
        return {str(key): plain(item, depth + 1) for key, item in value.items()}
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [plain(item, depth + 1) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def dotted(changes: Mapping[str, Any]) -> dict[str, Any]:
    """One dotted key for each value."""
    return _once_each(_leaves(plain(changes)))


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """KEY=VALUE, where the value is TOML, a bare word, a list of bare words, or nothing."""
    pairs: list[tuple[str, Any]] = []
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not (key and equals):
            raise InputError(
                f'--set takes KEY=VALUE, such as optimizer.lr=0.01, not "{assignment}".'
            )
        pairs += dotted({key: _parse_value(text) if text else None}).items()
    return _once_each(pairs)


def _once_each(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            raise InputError(f"{key} is set to both {show(found[key])} and {show(value)}.")
        found[key] = value
    return found


def flatten(table: Any, prefix: str = "") -> dict[str, Any]:
    """Dotted keys, with the members of a list of components under their names."""
    if isinstance(table, list) and table and all(isinstance(x, dict) and "use" in x for x in table):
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


def _loads(text: str) -> Table:
    try:
        if _LONG_KEY.search(text):  # tomllib would take time and memory by the square of its length
            raise RecursionError
        return tomllib.loads(text)
    except RecursionError:
        raise InputError(_TOO_DEEP) from None


def _parse_value(text: str) -> Any:
    try:
        return _loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        if text.startswith("[") and text.endswith("]"):  # the shell has eaten the quotes
            return [_parse_value(item.strip()) for item in text[1:-1].split(",")]
        return text


def _leaves(changes: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in changes.items():
        if (key := prefix + name).count(".") > MAX_DEPTH:
            raise InputError(_TOO_DEEP)
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{key}.")
        elif isinstance(value, str) and _names_component(key):
            yield f"{key}.use", value
        else:
            yield key, value


def _names_component(key: str) -> bool:
    """In optimizer.schedule, "schedule" is only an option of somebody's optimizer."""
    *_, parent, last = f".{key}".split(".")
    return last in _COMPONENT_KEYS and not (parent in _TOP_COMPONENTS and last in _TOP_COMPONENTS)


def _name(component: Any) -> Any:
    if isinstance(component, dict):
        component = component.get("label", component.get("use"))
    return without_folder(component) if isinstance(component, str) else component


def _first_key(node: Any, parts: list[str]) -> tuple[str, list[str]]:
    """And the parts after it. A name that is there already may hold dots, as a.b.Clip does."""
    names = map(_name, node) if isinstance(node, list) else node if isinstance(node, dict) else ()
    found = (str(name).split(".") for name in names)
    length = max((len(name) for name in found if name == parts[: len(name)]), default=1)
    return ".".join(parts[:length]), parts[length:]


def _assign(table: Table, keys: list[str], value: Any) -> str:
    """Returns the key with members of lists by their index, which is one spelling for all."""
    node: Any = table
    slots: list[Any] = []
    rest = keys
    while True:
        where = ".".join(keys[: len(keys) - len(rest)])
        key, rest = _first_key(node, rest)
        slot: Any = _position(node, key, where) if isinstance(node, list) else key
        slots.append(slot)
        if not rest:
            break
        child = node[slot] if isinstance(node, list) else node.get(key, {})
        node[slot] = child = {"use": child} if isinstance(child, str) else child
        if not isinstance(child, dict | list):
            raise InputError(f"Cannot set {'.'.join(keys)}: {key} is a value, not a table.")
        node = child
    if key == "use" and not same_component(node.get("use", value), value):
        kept = attrs.fields_dict(Capture) if where == "capture" else ()
        for stale in node.keys() - set(kept):
            del node[stale]
    node[slot] = value
    if value is None:
        del node[slot]
    return ".".join(map(str, slots))


def same_component(one: Any, other: Any) -> bool:
    """Whether two values of `use` agree, as name and plugin:name do."""
    short, long = sorted((str(anchored(one)), str(anchored(other))), key=len)
    if is_path(long):
        return short.replace(":", ".") == long.replace(":", ".")
    return short in (long, long.rpartition(":")[2])


def _position(items: list[Any], key: str, where: str) -> int:
    """A member of a list is known by its name or by its index."""
    names = [str(_name(item)) for item in items]
    if key in names:
        return names.index(key)
    if (labels := [name.rpartition(":")[2] for name in names]).count(key) == 1:
        return labels.index(key)
    if key.isdecimal() and int(key) < len(items):
        return int(key)
    raise InputError(f'{where} has no "{key}". {suggest(key, names)}')
