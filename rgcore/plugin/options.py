"""How a config class declares its options."""

import operator
from typing import Any

import attrs

REQUIRED: Any = attrs.NOTHING
_BOUNDS = {
    "gt": (operator.gt, "above"),
    "ge": (operator.ge, "at least"),
    "lt": (operator.lt, "below"),
    "le": (operator.le, "at most"),
}


def option(default: Any, doc: str, *, one_of: str | None = None, **bounds: float) -> Any:
    """A documented option. `gt`, `ge`, `lt` and `le` bound a number, or each number of a list.

    Options that share a `one_of` label are ways to say the same thing: a spec gives at most one.
    """
    rules = [(*_BOUNDS[kind], limit) for kind, limit in bounds.items()]

    def check(_: object, __: object, value: object) -> None:
        for number in value if isinstance(value, tuple) else (value,):
            for holds, words, limit in rules:
                if isinstance(number, int | float) and not holds(number, limit):
                    raise ValueError(f"must be {words} {limit:,}, not {number}")

    return attrs.field(default=default, validator=check, metadata={"doc": doc, "one_of": one_of})


def component(kind: str, default: Any, doc: str) -> Any:
    """An option that names another component, or a tuple of them. The default is a name."""
    return attrs.field(default=default, metadata={"doc": doc, "kind": kind})


@attrs.frozen
class Component:
    """A component as a spec chose it: who provides it, and its options."""

    kind: str
    use: str  # as written: "name" or "plugin:name"
    plugin: str
    config: Any
    label: str  # what tables call it
    code: str = ""  # a digest of its plugin's source

    def build(self, *args: Any) -> Any:
        return self.config.build(*args)

    def __str__(self) -> str:
        return f'{self.kind} "{self.label}" of plugin "{self.plugin}"'
