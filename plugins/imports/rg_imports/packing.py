"""Takes any object apart into tensors and plain values, which load without running code.

Whatever is not a plain value becomes a dict whose `TAG` says what it was. What was one object in
several places is packed once, since a wrapper and its base share their parameter groups. The tags
and their keys are part of the format of checkpoints, so they must never change.
"""

import enum
import functools
import inspect
import io
import random
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

TAG = "rg:is"
_PLAIN = (bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size, type(None))
# Packages that are no part of an optimizer, though it may import them.
_COMMON_PACKAGES = {"torch", "numpy", "rgcore", *sys.stdlib_module_names}


def path_of(code: Any) -> list[str]:
    """The module and the qualified name of a class or function."""
    return [str(getattr(code, "__module__", "")), str(getattr(code, "__qualname__", ""))]


def package_of(module: str) -> str:
    """The top-level package of a module's dotted name."""
    return module.partition(".")[0]


class Packer:
    """Packs values, and notes the modules of the optimizers among them."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self._parameter_names = {id(parameter): name for name, parameter in parameters.items()}
        self._trains_on_cpu = all(parameter.is_cpu for parameter in parameters.values())
        self._optimizer_modules: set[str] = set()

        # These two are by id. All that is in them is kept alive, so that no id is used again.
        self._object_numbers: dict[int, int] = {}
        self._packed_mutables: dict[int, Any] = {}
        self._kept_alive: list[Any] = []

    def packages(self) -> set[str]:
        """The packages of the optimizers packed so far, and those that their modules import."""
        modules = set(self._optimizer_modules)
        for name in self._optimizer_modules & sys.modules.keys():
            for member in vars(sys.modules[name]).values():
                if inspect.ismodule(member):
                    modules.add(member.__name__)
                elif inspect.isclass(member):
                    modules.add(path_of(member)[0])
        return {package_of(name) for name in modules} - _COMMON_PACKAGES

    def pack(self, value: Any) -> Any:
        """The value as a checkpoint can hold it."""
        if id(value) in self._parameter_names:
            return {TAG: "parameter", "name": self._parameter_names[id(value)]}
        if type(value) is int and value in self._parameter_names:  # as in state[id(parameter)]
            return {TAG: "id", "name": self._parameter_names[value]}
        if not isinstance(value, Tensor | Mapping | list | set | deque):
            return self._pack_other(value)

        if id(value) not in self._packed_mutables:
            self._packed_mutables[id(value)] = self._pack_mutable(value)
            self._kept_alive.append(value)
        return self._packed_mutables[id(value)]

    def _pack_mutable(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._pack_tensor(value)
        if isinstance(value, list):
            return [self.pack(item) for item in value]
        if isinstance(value, set):
            return {TAG: "set", "items": self.pack(list(value))}
        if isinstance(value, deque):
            return {TAG: "deque", "items": self.pack(list(value)), "length": value.maxlen}
        return self._pack_mapping(value)

    def _pack_tensor(self, tensor: Tensor) -> Any:
        """Unless a tag says otherwise, a scalar loads on the CPU, and all else on the device."""
        is_scalar = tensor.ndim == 0
        if self._trains_on_cpu or tensor.is_cpu == is_scalar:
            return tensor
        return {TAG: "placed", "values": tensor, "on_cpu": tensor.is_cpu}

    def _pack_mapping(self, mapping: Mapping[Any, Any]) -> dict[Any, Any]:
        _, factory = path_of(getattr(mapping, "default_factory", None))
        if not factory and all(self._is_plain_key(key) for key in mapping):
            return {key: self.pack(item) for key, item in mapping.items()}
        return {TAG: "dict", "items": self.pack(list(mapping.items())), "factory": factory}

    def _is_plain_key(self, key: Any) -> bool:
        return type(key) in _PLAIN and key not in self._parameter_names

    def _pack_other(self, value: Any) -> Any:
        if type(value) in _PLAIN:
            return value
        if type(value) is tuple:
            return tuple(self.pack(item) for item in value)
        if isinstance(value, tuple):  # a named one
            return {TAG: "record", "class": path_of(type(value)), "items": self.pack(list(value))}
        if isinstance(value, np.ndarray | np.generic):
            return {TAG: "array", "values": torch.from_numpy(np.array(value))}
        if isinstance(value, enum.Enum):
            return {TAG: "member", "class": path_of(type(value)), "name": value.name}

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
        if _is_code(value):
            return {TAG: "built", "path": path_of(value)}  # the same spec builds it again
        if _keeps_state_in_attributes(value):
            return self._pack_object(value)
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            return {TAG: "lost", "path": path_of(type(value))}  # it does not tell where it is
        return {TAG: "built", "path": [type(value).__module__, f"{type(value).__name__}()"]}

    def _pack_object(self, value: Any) -> dict[str, Any]:
        """Objects are numbered, so that one which is met again is only referred to."""
        if id(value) in self._object_numbers:
            return {TAG: "again", "number": self._object_numbers[id(value)]}
        number = len(self._object_numbers)
        self._object_numbers[id(value)] = number
        self._kept_alive.append(value)

        if hasattr(value, "param_groups"):
            for cls in type(value).__mro__:
                if package_of(cls.__module__) not in _COMMON_PACKAGES:
                    self._optimizer_modules.add(cls.__module__)

        attributes = getattr(value, "__dict__", {})
        return {
            TAG: "object",
            "number": number,
            "class": path_of(type(value)),
            "attributes": {key: self.pack(item) for key, item in attributes.items()},
            "slots": self.pack(_slots(value)),
        }


def _is_code(value: Any) -> bool:
    if isinstance(value, functools.partial):
        return True
    return inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value)


def _keeps_state_in_attributes(value: Any) -> bool:
    if isinstance(value, SimpleNamespace):
        return True
    # Python's other objects are locks, loggers, paths and the like.
    if package_of(type(value).__module__) in sys.stdlib_module_names:
        return False
    return hasattr(value, "__dict__") or bool(_slots(value))


def _slots(value: Any) -> dict[str, Any]:
    """The values of an object's slots, as far as they are set."""
    classes = type(value).__mro__
    if not any("__slots__" in vars(cls) for cls in classes):
        return {}
    slots = {}
    for cls in classes:
        for member in vars(cls).values():
            if inspect.ismemberdescriptor(member) and hasattr(value, member.__name__):
                slots[member.__name__] = getattr(value, member.__name__)
    return slots
