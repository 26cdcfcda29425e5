"""An optimizer's whole state as tensors and plain values, which load without running code.

`state_dict()` may hold objects, and often leaves things out: counters, or an optimizer inside. So
its attributes are saved too. Anything else than a plain value becomes a dict with a tag.
"""

import contextlib
import enum
import functools
import inspect
import sys
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..base.errors import InputError
from ..optim import RuleOptimizer

TAG = "rg:is"
_PLAIN = (bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size, type(None))


def saved_optimizer(optimizer: Any, parameters: Mapping[str, Tensor]) -> dict[str, Any]:
    packer = _Packer(parameters)
    saved = {"optimizer": packer.pack(optimizer.state_dict())}
    if isinstance(optimizer, torch.optim.Optimizer) and not isinstance(optimizer, RuleOptimizer):
        saved["optimizer_object"] = packer.pack(optimizer)
    return saved


def restore_optimizer(
    optimizer: Any, parameters: Mapping[str, Tensor], saved: Mapping[str, Any]
) -> None:
    (survey := _Packer(parameters)).pack(optimizer)
    unpacker = _Unpacker(parameters, survey.packages)
    with torch.no_grad():
        optimizer.load_state_dict(unpacker.unpack(saved["optimizer"], optimizer.state_dict()))
        if "optimizer_object" in saved:  # which also undoes torch's casts of the state
            unpacker.unpack(saved["optimizer_object"], optimizer)


def _path(code: Any) -> list[str]:
    return [str(getattr(code, key, "")) for key in ("__module__", "__qualname__")]


class _Packer:
    """Takes objects apart. It notes the packages of the optimizers among them."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._objects: dict[int, tuple[int, Any]] = {}  # each is kept, so that its id stays its own
        self.packages: set[str] = set()

    def pack(self, value: Any) -> Any:
        if id(value) in self._names:
            return {TAG: "parameter", "name": self._names[id(value)]}
        if type(value) in _PLAIN or isinstance(value, Tensor):
            return value
        if isinstance(value, np.ndarray | np.generic):
            return {TAG: "array", "values": torch.from_numpy(np.array(value))}
        if isinstance(value, torch.Generator):
            return {TAG: "generator", "state": value.get_state(), "device": value.device}
        if isinstance(value, enum.Enum):
            return {TAG: "member", "class": _path(type(value)), "name": value.name}
        if isinstance(value, Mapping):
            if all(type(key) in _PLAIN for key in value):
                return {key: self.pack(item) for key, item in value.items()}
            return {TAG: "dict", "items": self.pack(list(value.items()))}
        if type(value) in (list, tuple):
            return type(value)(map(self.pack, value))
        if isinstance(value, set):
            return {TAG: "set", "items": self.pack(list(value))}
        if isinstance(value, tuple):
            return {TAG: "record", "class": _path(type(value)), "items": self.pack(list(value))}
        if isinstance(value, deque):
            return {TAG: "deque", "items": self.pack(list(value)), "length": value.maxlen}
        is_code = inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value)
        is_code |= isinstance(value, nn.Module | functools.partial)
        if is_code or not hasattr(value, "__dict__"):
            return {TAG: "built", "path": _path(value)}  # the same spec builds it again
        return self._object(value)

    def _object(self, value: Any) -> dict[str, Any]:
        if id(value) in self._objects:
            return {TAG: "again", "number": self._objects[id(value)][0]}
        number = len(self._objects)
        self._objects[id(value)] = number, value
        if hasattr(value, "param_groups"):
            self.packages |= {cls.__module__.partition(".")[0] for cls in type(value).__mro__}
        about = {"number": number, "class": _path(type(value))}
        return {TAG: "object", **about, "attributes": self.pack(vars(value))}


class _Unpacker:
    """Fills what the spec has built, in place. It makes objects only of the optimizer's packages.

    It imports nothing, and calls no constructor.
    """

    def __init__(self, parameters: Mapping[str, Tensor], packages: set[str]) -> None:
        self._parameters, self._packages = parameters, packages - {"builtins", "torch", "typing"}
        self._device = next(iter(parameters.values())).device
        self._objects: dict[int, Any] = {}

    def unpack(self, saved: Any, live: Any = None) -> Any:
        if isinstance(saved, Tensor):
            if not isinstance(live, Tensor):
                return saved.to(self._device) if saved.ndim else saved
            same = (live.shape, live.dtype) == (saved.shape, saved.dtype)
            return live.copy_(saved) if same else saved.to(live.device)
        if type(saved) in (list, tuple):
            olds = live if isinstance(live, list | tuple) else ()
            items = [
                self.unpack(item, olds[at] if at < len(olds) else None)
                for at, item in enumerate(saved)
            ]
            if type(live) is list is type(saved):
                live[:] = items
                return live
            return type(saved)(items)
        if not isinstance(saved, dict):
            return saved
        return self._tagged(saved, live) if TAG in saved else self._filled(saved, live)

    def _filled(self, saved: Mapping[Any, Any], live: Any) -> dict[Any, Any]:
        table = live if isinstance(live, dict) else {}
        items = {key: self.unpack(item, table.get(key)) for key, item in saved.items()}
        table.clear()
        table.update(items)
        return table

    def _tagged(self, saved: dict[str, Any], live: Any) -> Any:
        match saved[TAG]:
            case "parameter":
                return self._parameters[saved["name"]]
            case "array":
                return saved["values"].numpy()[()]
            case "generator":
                return torch.Generator(saved["device"]).set_state(saved["state"])
            case "member":
                cls = type(live) if isinstance(live, enum.Enum) else self._find(saved["class"])
                return cls.__members__[saved["name"]]
            case "dict":
                return self._filled({self.unpack(key): item for key, item in saved["items"]}, live)
            case "set":
                return set(self.unpack(saved["items"]))
            case "record":
                cls = type(live) if isinstance(live, tuple) else self._find(saved["class"])
                return tuple.__new__(cls, self.unpack(saved["items"], live))
            case "deque":
                return deque(self.unpack(saved["items"]), saved["length"])
            case "again":
                return self._objects[saved["number"]]
            case "built":
                return self._find(saved["path"]) if live is None else live
        if _path(type(live)) != saved["class"]:
            live = object.__new__(self._find(saved["class"]))
        self._objects[saved["number"]] = live
        self._filled(saved["attributes"], vars(live))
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
