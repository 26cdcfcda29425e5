"""Sorts the keys of a table among the fields of its config class.

Most keys go to the field of their name. A field's metadata can ask for something else:

- "inline": a component whose options share the table, as the sink's do in [capture];
- "tables": every top-level table that is not the host's, and so must be a plugin's;
- "rest": a component that gets the keys which are no option of the config that holds it;
- "one_of": fields that are ways to say one thing, so that only one of them may be given;
- "part_of": fields that say one thing together, so that an override of any replaces them all.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..plugin.options import REQUIRED
from ..plugin.registry import Registry


class Entry(NamedTuple):
    """A value with its place in a spec, and with what is needed to check it."""

    value: Any
    path: str  # its dotted key
    registry: Registry
    layers: Mapping[str, int]  # which layer of overrides set each key
    imports: bool  # whether code that is named by its path may be run

    def at(self, key: object, value: Any) -> "Entry":
        """The entry of a value inside this one."""
        return self._replace(value=value, path=join_key(self.path, str(key)))

    def with_value(self, value: Any) -> "Entry":
        """The entry of another value at the same place."""
        return self._replace(value=value)


def join_key(path: str, key: str) -> str:
    """The dotted key of something inside `path`, which is empty at the top of a spec."""
    return f"{path}.{key}" if path else key


class FieldEntries:
    """The entry for each field of a class. A key that no field takes keeps an entry of its own."""

    def __init__(self, fields: Mapping[str, Any], table: Entry) -> None:
        self._fields = fields
        self._table = table
        self.entries = {key: table.at(key, value) for key, value in table.value.items()}
        self.conflicts: list[str] = []  # a sentence for each thing that is said twice

        self._drop_overridden_parts()
        alternatives: dict[str, list[str]] = {}
        for name, field in fields.items():
            if "inline" in field.metadata:
                self._gather_inline(name)
            elif "tables" in field.metadata:
                self._gather_plugin_tables(name)
            elif field.metadata.get("rest"):
                self._gather_rest(name)
            elif name in self.entries and field.metadata.get("one_of"):
                alternatives.setdefault(field.metadata["one_of"], []).append(name)
            elif name not in self.entries and _default_needs_checking(field):
                self.entries[name] = table.at(name, field.default)

        for names in alternatives.values():
            self._keep_latest(names)

    def _take(self, keys: list[str]) -> dict[str, Any]:
        """Remove these entries, and return their values."""
        return {key: self.entries.pop(key).value for key in keys}

    def _gather_inline(self, name: str) -> None:
        keys = [key for key in self.entries if key == name or key not in self._fields]
        self.entries[name] = self._table.with_value(self._take(keys))

    def _gather_plugin_tables(self, name: str) -> None:
        host_keys = self._fields.keys() - {name}
        keys = [key for key in self._table.value if key not in host_keys]
        self.entries[name] = self._table.with_value(self._take(keys))

    def _gather_rest(self, name: str) -> None:
        rest = self._take([key for key in self.entries if key not in self._fields])
        chosen = self._table.value.get(name, self._fields[name].default)
        if chosen is not REQUIRED and chosen is not None:
            own = chosen if isinstance(chosen, dict) else {"use": chosen}
            for key in sorted(rest.keys() & own.keys()):
                self._note_conflict([key, f"{name}.{key}"])
            chosen = own | rest
        self.entries[name] = self._table.at(name, chosen)

    def _layer(self, name: str) -> int:
        """Which layer of overrides set an entry. The file is layer 0."""
        return self._table.layers.get(self.entries[name].path, 0)

    def _drop_overridden_parts(self) -> None:
        """Of the parts of one thing, keep those of the latest layer that gives any."""
        wholes: dict[str, list[str]] = {}
        for name, field in self._fields.items():
            if name in self.entries and field.metadata.get("part_of"):
                wholes.setdefault(field.metadata["part_of"], []).append(name)

        for names in wholes.values():
            latest_layer = max(map(self._layer, names))
            self._take([name for name in names if self._layer(name) < latest_layer])

    def _keep_latest(self, names: list[str]) -> None:
        """Of alternatives, an override wins over the file. Two in one layer are a conflict."""
        layers = {name: self._layer(name) for name in names}
        latest_layer = max(layers.values())
        latest = [key for key in self._table.value if layers.get(key) == latest_layer]
        if len(latest) > 1:
            self._note_conflict(sorted(latest))
        self._take([name for name in names if name != latest[-1]])

    def _note_conflict(self, keys: list[str]) -> None:
        self.conflicts.append(f"{self._table.path}: give only one of {' and '.join(keys)}.")


def _default_needs_checking(field: Any) -> bool:
    """A required field has to be reported as missing, and a default component looked up."""
    if field.default is REQUIRED:
        return True
    return "kind" in field.metadata and field.default is not None
