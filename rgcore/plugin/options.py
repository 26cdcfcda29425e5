"""How a config class declares its options."""

import operator
import re
from collections.abc import Callable
from typing import Any

import attrs

from ..base.errors import PluginError, describe, is_out_of_memory

REQUIRED: Any = attrs.NOTHING  # the default of an option that a spec must give
_BOUNDS = {
    "gt": (operator.gt, "above"),
    "ge": (operator.ge, "at least"),
    "lt": (operator.lt, "below"),
    "le": (operator.le, "at most"),
}


def option(
    default: Any,
    doc: str,
    *,
    one_of: str | None = None,
    part_of: str | None = None,
    **bounds: float,
) -> Any:
    """A documented option. `gt`, `ge`, `lt` and `le` bound a number, or each number of a list.

    Options that share a `one_of` label are ways to say the same thing: a spec gives at most one.
    Options that share a `part_of` label say one thing together: an override of any replaces all.
    """
    rules = [(*_BOUNDS[kind], limit) for kind, limit in bounds.items()]

    def check(_: object, __: object, value: object) -> None:
        numbers = value if isinstance(value, tuple) else (value,)
        for number in numbers:
            for holds, words, limit in rules:
                if isinstance(number, int | float) and not holds(number, limit):
                    raise ValueError(f"must be {words} {limit:,}, not {number}")

    metadata = {"doc": doc, "one_of": one_of, "part_of": part_of}
    return attrs.field(default=default, validator=check, metadata=metadata)


def component(kind: str, default: Any, doc: str, *, takes_rest: bool = False) -> Any:
    """An option that names another component, or a tuple of them. The default is a name.

    With `takes_rest`, the keys that are no option of this config are options of that component.
    """
    return attrs.field(default=default, metadata={"doc": doc, "kind": kind, "rest": takes_rest})


@attrs.frozen
class InstalledDefault:
    """In place of a default that names a component. The hook `rg_defaults` gives the name."""

    key: str


@attrs.frozen
class Origin:
    """What is recorded of a component that a spec names by its import path or file."""

    name: str  # without a file's folder
    code: str  # a digest of its source, if that is known
    options: dict[str, Any] = attrs.field(hash=False)  # as given: the defaults are in the source


@attrs.frozen
class Component:
    """A component as a spec chose it: who provides it, and its options."""

    kind: str  # such as "optimizer"
    use: str  # "name", "plugin:name", an import path, or an absolute FILE.py:NAME
    plugin: str  # empty for a path that no plugin has adapted
    config: Any  # its options, as an instance of its config class
    label: str  # what tables call it
    code: str = ""  # a digest of its plugin's source
    origin: Origin | None = None  # set if the spec gave an import path or a file

    def build(self, *args: Any) -> Any:
        """The working object. Its kind decides the arguments."""
        return self.config.build(*args)

    def __str__(self) -> str:
        if self.origin:
            return f'{self.kind} "{self.origin.name}"'
        return f'{self.kind} "{self.label}" of plugin "{self.plugin}"'

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call some of its code. If that raises, the error names the component."""
        try:
            return function(*arguments)
        except Exception as error:
            if isinstance(error, PluginError) or is_out_of_memory(error):
                raise
            raise PluginError(f"{self} failed: {describe(error)}") from error


def chosen_step(lag: object) -> int | None:
    """The step that a lag such as "from:100" names, or None for any other lag."""
    match = re.fullmatch(r"from:(\d{1,18})", str(lag))
    return int(match[1]) if match else None


def _check_lag(_: object, __: object, lag: int | str) -> None:
    if isinstance(lag, int):
        if lag < 1:
            raise ValueError(f"must be at least 1, not {lag}")
    elif lag != "start" and chosen_step(lag) is None:
        raise ValueError(f'must be a whole number, "start" or such as "from:100", not "{lag}"')


@attrs.frozen(kw_only=True)
class Lagged:
    """A base for the config of a spectrum that compares two steps."""

    lag: int | str = attrs.field(
        default=1,
        validator=_check_lag,
        metadata={
            "doc": 'Compare step t with step t - lag. "start" compares it with step 0, and '
            '"from:100" with step 100.'
        },
    )  # pass it on to the spectrum


def check_floor(config: object, prefix: str = "") -> None:
    """Refuse a config whose `min_lr` is above its `lr`. Call it in `__attrs_post_init__`."""
    peak = getattr(config, f"{prefix}lr")
    floor = getattr(config, f"{prefix}min_lr")
    if floor > peak:
        raise ValueError(f"{prefix}min_lr ({floor}) is above {prefix}lr ({peak}). Lower it.")
