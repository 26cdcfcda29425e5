"""An optimizer's whole state as tensors and plain values, which load without running code.

`state_dict()` may hold objects, and often leaves things out: counters, or an optimizer inside. So
its attributes are saved too. Anything else than a plain value becomes a dict with a tag. What was
one object in several places is so again, since a wrapper and its base share their groups.
"""

import contextlib
import enum
import functools
import inspect
import io
import random
import sys
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..base.errors import InputError
from ..optim import RuleOptimizer

TAG = "rg:is"
_PLAIN = (bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size, type(None))
_FACTORIES = {factory.__name__: factory for factory in (dict, list, set, int, float)}
_FOREIGN = {"torch", "numpy", "rgcore", *sys.stdlib_module_names}  # no part of an optimizer


def saved_optimizer(optimizer: Any, parameters: Mapping[str, Tensor]) -> dict[str, Any]:
    packer = Packer(parameters)
    saved = {"optimizer": packer.pack(optimizer.state_dict())}
    if not isinstance(optimizer, RuleOptimizer):
        saved["optimizer_object"] = packer.pack(optimizer)
    return saved


def restore_optimizer(
    optimizer: Any, parameters: Mapping[str, Tensor], saved: Mapping[str, Any]
) -> None:
    (survey := Packer(parameters)).pack(optimizer)
    objects: dict[int, Any] = {}
    with torch.no_grad():
        first, second = (Unpacker(parameters, survey.packages(), objects) for _ in range(2))
        optimizer.load_state_dict(first.unpack(saved["optimizer"], optimizer.state_dict()))
        if "optimizer_object" in saved:  # which also undoes torch's casts of the state
            second.unpack(saved["optimizer_object"], optimizer)


def _path(code: Any) -> list[str]:
    return [str(getattr(code, key, "")) for key in ("__module__", "__qualname__")]


def _slots(value: Any) -> dict[str, Any]:
    members = (each for cls in type(value).__mro__ for each in vars(cls).values())
    is_declared = any("__slots__" in vars(cls) for cls in type(value).__mro__)
    found = [x.__name__ for x in members if is_declared and inspect.ismemberdescriptor(x)]
    return {name: getattr(value, name) for name in found if hasattr(value, name)}


class Packer:
    """Takes objects apart. It notes the modules of the optimizers among them."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._trains_on_cpu = all(parameter.is_cpu for parameter in parameters.values())
        # By id. Each is kept, so that its id stays its own.
        self._objects: dict[int, tuple[int, Any]] = {}
        self._packed: dict[int, tuple[Any, Any]] = {}
        self._modules: set[str] = set()

    def packages(self) -> set[str]:
        """Those of the optimizers, and those that their modules import."""
        loaded = [sys.modules[name] for name in self._modules if name in sys.modules]
        used = [x for module in loaded for x in vars(module).values()]
        names = self._modules | {x.__name__ for x in used if inspect.ismodule(x)}
        names |= {_path(x)[0] for x in used if inspect.isclass(x)}
        return {name.partition(".")[0] for name in names} - _FOREIGN

    def pack(self, value: Any) -> Any:
        if id(value) in self._names:
            return {TAG: "parameter", "name": self._names[id(value)]}
        if type(value) is int and value in self._names:
            return {TAG: "id", "name": self._names[value]}
        if not isinstance(value, Tensor | Mapping | list | set | deque):
            return self._other(value)
        if id(value) not in self._packed:
            self._packed[id(value)] = self._mutable(value), value
        return self._packed[id(value)][0]

    def _mutable(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if self._trains_on_cpu or value.is_cpu == (value.ndim == 0):
                return value
            return {TAG: "placed", "values": value, "on_cpu": value.is_cpu}
        if isinstance(value, list):
            return list(map(self.pack, value))
        if isinstance(value, set):
            return {TAG: "set", "items": self.pack(list(value))}
        if isinstance(value, deque):
            return {TAG: "deque", "items": self.pack(list(value)), "length": value.maxlen}
        factory = _path(getattr(value, "default_factory", None))[1]
        if not factory and all(type(key) in _PLAIN and key not in self._names for key in value):
            return {key: self.pack(item) for key, item in value.items()}
        return {TAG: "dict", "items": self.pack(list(value.items())), "factory": factory}

    def _other(self, value: Any) -> Any:
        if type(value) in _PLAIN:
            return value
        if type(value) is tuple:
            return tuple(map(self.pack, value))
        if isinstance(value, tuple):
            return {TAG: "record", "class": _path(type(value)), "items": self.pack(list(value))}
        if isinstance(value, np.ndarray | np.generic):
            return {TAG: "array", "values": torch.from_numpy(np.array(value))}
        if isinstance(value, enum.Enum):
            return {TAG: "member", "class": _path(type(value)), "name": value.name}
        if isinstance(value, torch.Generator):
            return {TAG: "generator", "state": value.get_state(), "device": value.device}
        if type(value) is random.Random:
            return {TAG: "python random", "state": value.getstate()}
        if isinstance(value, np.random.Generator):
            return {TAG: "numpy random", "state": self.pack(value.bit_generator.state)}
        if isinstance(value, np.random.RandomState):
            return {TAG: "numpy legacy random", "state": self.pack(value.get_state())}
        if isinstance(value, nn.Module):
            return {TAG: "module", "tensors": self.pack(value.state_dict(keep_vars=True))}
        is_code = inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value)
        if is_code or isinstance(value, functools.partial):
            return {TAG: "built", "path": _path(value)}  # the same spec builds it again
        # Python's own objects are locks, loggers, paths and the like.
        is_pythons = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
        has_attributes = hasattr(value, "__dict__") or _slots(value)
        if isinstance(value, SimpleNamespace) or (has_attributes and not is_pythons):
            return self._object(value)
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            return {TAG: "lost", "path": _path(type(value))}
        return {TAG: "built", "path": [type(value).__module__, f"{type(value).__name__}()"]}

    def _object(self, value: Any) -> dict[str, Any]:
        if id(value) in self._objects:
            return {TAG: "again", "number": self._objects[id(value)][0]}
        number = len(self._objects)
        self._objects[id(value)] = number, value
        if hasattr(value, "param_groups"):
            own = {cls.__module__ for cls in type(value).__mro__}
            self._modules |= {name for name in own if name.partition(".")[0] not in _FOREIGN}
        about = {TAG: "object", "number": number, "class": _path(type(value))}
        attributes = {key: self.pack(x) for key, x in getattr(value, "__dict__", {}).items()}
        return about | {"attributes": attributes, "slots": self.pack(_slots(value))}


class Unpacker:
    """Fills what the spec has built, in place. It makes objects only of the optimizer's packages.

    It imports nothing, and calls no constructor of theirs.
    """

    def __init__(
        self, parameters: Mapping[str, Tensor], packages: set[str], objects: dict[int, Any]
    ) -> None:
        self._parameters, self._packages, self._objects = parameters, packages, objects
        self._device = next(iter(parameters.values())).device
        self._weights = {p.untyped_storage().data_ptr() for p in parameters.values()}
        # By id: what each saved thing has become, and the live things that have been filled.
        self._unpacked: dict[int, Any] = {}
        self._taken: dict[int, Any] = {id(p): p for p in parameters.values()}

    def unpack(self, saved: Any, live: Any = None) -> Any:
        if type(saved) is tuple:
            return tuple(self._items(saved, live))
        if not isinstance(saved, Tensor | list | dict):
            return saved
        if id(saved) not in self._unpacked:
            if isinstance(live, Tensor | list | dict):
                # Groups start with one default between them, and may have parted since.
                live = None if id(live) in self._taken else self._taken.setdefault(id(live), live)
            self._unpacked[id(saved)] = self._mutable(saved, live)
        return self._unpacked[id(saved)]

    def _mutable(self, saved: Any, live: Any) -> Any:
        if isinstance(saved, Tensor):
            return self._tensor(saved, live, on_cpu=saved.ndim == 0)
        if isinstance(saved, list):
            members = live if isinstance(live, list) else []
            members[:] = self._items(saved, live)
            return members
        return self._tagged(saved, live) if TAG in saved else self._filled(saved, live)

    def _tensor(self, saved: Tensor, live: Any, on_cpu: bool) -> Tensor:
        if not isinstance(live, Tensor):
            return saved if on_cpu else saved.to(self._device)
        moved = saved.to(live.device)
        if (live.shape, live.dtype) != (saved.shape, saved.dtype) or live.is_sparse:
            return moved
        if live.untyped_storage().data_ptr() in self._weights:  # as p.data is
            return live if live.equal(moved) else moved
        return live.copy_(moved)

    def _items(self, saved: Any, live: Any) -> list[Any]:
        olds = live if isinstance(live, list | tuple) else ()
        return [self.unpack(x, olds[at] if at < len(olds) else None) for at, x in enumerate(saved)]

    def _filled(self, saved: Mapping[Any, Any], live: Any) -> dict[Any, Any]:
        table = live if isinstance(live, dict) else {}
        items = {key: self.unpack(item, table.get(key)) for key, item in saved.items()}
        table.clear()
        for key, item in items.items():  # a Counter's update() would add
            table[key] = item
        return table

    def _tagged(self, saved: dict[str, Any], live: Any) -> Any:
        match saved[TAG]:
            case "parameter":
                return self._parameters[saved["name"]]
            case "id":
                return id(self._parameters[saved["name"]])
            case "placed":
                return self._tensor(saved["values"], live, saved["on_cpu"])
            case "array":
                return saved["values"].numpy()[()]
            case "generator":
                return torch.Generator(saved["device"]).set_state(saved["state"])
            case "python random":
                (python := live or random.Random()).setstate(saved["state"])
                return python
            case "numpy random":
                numpy = live or np.random.default_rng()
                numpy.bit_generator.state = self.unpack(saved["state"])
                return numpy
            case "numpy legacy random":
                (legacy := live or np.random.RandomState()).set_state(self.unpack(saved["state"]))
                return legacy
            case "member":
                cls = type(live) if isinstance(live, enum.Enum) else self._find(saved["class"])
                return cls.__members__[saved["name"]]
            case "dict":
                if live is None and (factory := _FACTORIES.get(saved["factory"])):
                    live = defaultdict(factory)
                return self._filled({self.unpack(key): item for key, item in saved["items"]}, live)
            case "set":
                return set(self.unpack(saved["items"]))
            case "record":
                cls = type(live) if isinstance(live, tuple) else self._find(saved["class"])
                return tuple.__new__(cls, self._items(saved["items"], live))
            case "deque":
                return deque(self.unpack(saved["items"]), saved["length"])
            case "again":
                return self._objects[saved["number"]]
            case "module" if live is not None:
                self.unpack(saved["tensors"], live.state_dict(keep_vars=True))
                return live
            case "built":
                return self._find(saved["path"]) if live is None else live
            case "object":
                return self._object(saved, live)
        lost = ".".join(saved.get("path", ["a torch module that it made while training"]))
        raise InputError(f"The run cannot be resumed: no checkpoint holds its optimizer's {lost}.")

    def _object(self, saved: dict[str, Any], live: Any) -> Any:
        if _path(type(live)) != saved["class"]:
            is_namespace = saved["class"] == _path(SimpleNamespace)
            live = SimpleNamespace() if is_namespace else object.__new__(self._find(saved["class"]))
        self._objects[saved["number"]] = live
        self._filled(saved["attributes"], getattr(live, "__dict__", None))
        for name, item in saved["slots"].items():
            object.__setattr__(live, name, self.unpack(item, getattr(live, name, None)))
        return live

    def _find(self, path: list[str]) -> Any:
        module, name = path
        with contextlib.suppress(KeyError, AttributeError):
            found = functools.reduce(getattr, name.split("."), sys.modules[module])
            if _path(found) == path and module.partition(".")[0] in self._packages:
                return found
        raise InputError(
            f"The optimizer's saved state needs {module}.{name}, which is no part of its package."
        )
