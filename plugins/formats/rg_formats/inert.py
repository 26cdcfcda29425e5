"""Reads a pickle without importing or calling anything that it names.

Every class and function becomes a stand-in, which only records what it was given. There is no
list of safe ones to get wrong: even OrderedDict and torch's own functions are stand-ins.
"""

import pickle
from collections.abc import Callable, Iterable
from typing import IO, Any, ClassVar

# Hashing a tuple recurses without a check, and once for each way to a shared member.
MAX_TUPLE_DEPTH = 200
MAX_TUPLE_SIZE = 10**7


class StandIn:
    """An object as a pickle describes it."""

    origin: ClassVar[str] = ""  # the class or function, as "module.name"
    args: tuple[Any, ...]
    state: Any
    entries: dict[Any, Any]  # if it is a kind of dict
    members: list[Any]  # if it is a kind of list or set

    def __new__(cls, *args: Any, **keywords: Any) -> "StandIn":
        self = super().__new__(cls)
        self.args = args
        self.state = None
        self.entries = dict(keywords)
        self.members = []
        return self

    def __call__(self, *args: Any) -> "StandIn":
        """A pickle may call what another call gave, such as a method from getattr."""
        return type(self)(self, *args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def extend(self, members: Iterable[Any]) -> None:
        self.members.extend(members)

    def append(self, member: Any) -> None:
        self.members.append(member)

    add = append


def origin_of(node: Any) -> str:
    """The name of a stand-in, or of the class or function itself. Of anything else, nothing."""
    return getattr(node, "origin", "")


def attributes(state: Any) -> dict[str, Any]:
    """An object's attributes. Its state is a dict, or a pair of dicts if its class has slots."""
    parts = state if isinstance(state, tuple) and len(state) == 2 else [state]
    found: dict[str, Any] = {}
    for part in parts:
        if isinstance(part, dict):
            found |= part
    return found


def load(file: IO[bytes], persistent: Callable[[Any], Any] | None = None) -> Any:
    """Read one pickle. `persistent` gives the objects that it refers to but does not hold."""
    return _Unpickler(file, persistent).load()


def _bounded(build: Callable[[Any], None]) -> Callable[[Any], None]:
    """Wrap an opcode that builds a tuple, so that it refuses one that is too costly to hash."""

    def load_tuple(self: Any) -> None:
        build(self)
        made = self.stack[-1]

        depth = 1
        size = len(made)
        is_nested = False
        for member in made:
            if type(member) is tuple and member:
                inner_depth, inner_size = self.tuples.get(id(member), (0, 0))
                depth = max(depth, 1 + inner_depth)
                size += inner_size
                is_nested = True
        if depth > MAX_TUPLE_DEPTH or (is_nested and size > MAX_TUPLE_SIZE):
            raise pickle.UnpicklingError("its tuples are nested too deeply")
        self.tuples[id(made)] = (depth, size)

    return load_tuple


class _Unpickler(pickle._Unpickler):
    """Builds on the unpickler that is written in Python.

    The one in C fills as much memory as a number in the file asks for.
    """

    dispatch = dict(pickle._Unpickler.dispatch)  # noqa: RUF012
    dispatch[pickle.BYTEARRAY8[0]] = dispatch[pickle.BINBYTES8[0]]  # which allocates nothing ahead
    for _code in b"".join((pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3)):
        dispatch[_code] = _bounded(dispatch[_code])
    for _code in b"".join((pickle.EXT1, pickle.EXT2, pickle.EXT4)):
        del dispatch[_code]  # these take real objects from a cache, past find_class

    def __init__(self, file: IO[bytes], persistent: Callable[[Any], Any] | None) -> None:
        super().__init__(file, encoding="latin1")  # which keeps Python 2's bytes as they were
        self._persistent = persistent
        self._classes: dict[str, type] = {}
        self.tuples: dict[int, tuple[int, int]] = {}  # the depth and size of each, by id

    def find_class(self, module: str, name: str) -> type:
        origin = f"{module}.{name}"
        if origin not in self._classes:
            self._classes[origin] = type("StandIn", (StandIn,), {"origin": origin})
        return self._classes[origin]

    def persistent_load(self, identity: Any) -> Any:
        if self._persistent is None:
            raise pickle.UnpicklingError("it refers to data that it does not hold")
        return self._persistent(identity)
