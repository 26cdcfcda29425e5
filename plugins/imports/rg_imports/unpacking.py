"""Puts together what `packing` has taken apart.

The spec has built the optimizer anew, so most saved values have a live counterpart in the same
place. That one is filled in place, since other objects may refer to it. Nothing is imported, and no
constructor from a checkpoint is called.
"""

import contextlib
import enum
import functools
import random
import sys
from collections import defaultdict, deque
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rgcore import InputError

from .packing import TAG, package_of, path_of

_DEFAULT_FACTORIES = {factory.__name__: factory for factory in (dict, list, set, int, float)}


class Unpacker:
    """Restores packed values. It makes new objects only of the given `packages`.

    `objects` collects the objects that have been restored, by their number.
    """

    def __init__(
        self, parameters: Mapping[str, Tensor], packages: set[str], objects: dict[int, Any]
    ) -> None:
        self._parameters = parameters
        self._packages = packages
        self._objects = objects
        self._device = next(iter(parameters.values())).device
        self._weight_storages = {p.untyped_storage().data_ptr() for p in parameters.values()}

        # By id: what each saved value has become, and the live values that are spoken for.
        self._unpacked: dict[int, Any] = {}
        self._taken: dict[int, Any] = {id(p): p for p in parameters.values()}

    def unpack(self, saved: Any, live: Any = None) -> Any:
        """The value that was saved. It is `live` itself, filled anew, wherever that can be."""
        if type(saved) is tuple:
            return tuple(self._unpack_items(saved, live))
        if not isinstance(saved, Tensor | list | dict):
            return saved

        if id(saved) not in self._unpacked:
            self._unpacked[id(saved)] = self._unpack_mutable(saved, self._take(live))
        return self._unpacked[id(saved)]

    def _take(self, live: Any) -> Any:
        """Claim a live value to be filled. Returns None if another saved value has claimed it.

        Parameter groups start with one default between them, and may have parted since.
        """
        if not isinstance(live, Tensor | list | dict):
            return live
        if id(live) in self._taken:
            return None
        self._taken[id(live)] = live
        return live

    def _unpack_mutable(self, saved: Any, live: Any) -> Any:
        if isinstance(saved, Tensor):
            return self._unpack_tensor(saved, live, on_cpu=saved.ndim == 0)
        if isinstance(saved, list):
            members = live if isinstance(live, list) else []
            members[:] = self._unpack_items(saved, live)
            return members
        if TAG in saved:
            return self._unpack_tagged(saved, live)
        return self._fill_dict(saved, live)

    def _unpack_tensor(self, saved: Tensor, live: Any, on_cpu: bool) -> Tensor:
        if not isinstance(live, Tensor):
            return saved if on_cpu else saved.to(self._device)

        moved = saved.to(live.device)
        if live.shape != saved.shape or live.dtype != saved.dtype or live.is_sparse:
            return moved
        if live.untyped_storage().data_ptr() in self._weight_storages:
            # It is a view of a parameter, as `p.data` is, so a write would change the weights.
            return live if live.equal(moved) else moved
        return live.copy_(moved)

    def _unpack_items(self, saved: Any, live: Any) -> list[Any]:
        live_items = live if isinstance(live, list | tuple) else []
        items = []
        for index, item in enumerate(saved):
            counterpart = live_items[index] if index < len(live_items) else None
            items.append(self.unpack(item, counterpart))
        return items

    def _fill_dict(self, saved: Mapping[Any, Any], live: Any) -> dict[Any, Any]:
        table = live if isinstance(live, dict) else {}
        items = {key: self.unpack(item, table.get(key)) for key, item in saved.items()}
        table.clear()
        for key, item in items.items():  # a Counter's update() would add
            table[key] = item
        return table

    def _unpack_tagged(self, saved: dict[str, Any], live: Any) -> Any:
        match saved[TAG]:
            case "parameter":
                return self._parameters[saved["name"]]
            case "id":
                return id(self._parameters[saved["name"]])
            case "placed":
                return self._unpack_tensor(saved["values"], live, saved["on_cpu"])
            case "array":
                return saved["values"].numpy()[()]  # the index turns no axes into a scalar

            case "generator":
                return torch.Generator(saved["device"]).set_state(saved["state"])
            case "python random":
                generator: Any = live or random.Random()
                generator.setstate(saved["state"])
                return generator
            case "numpy random":
                generator = live or np.random.default_rng()
                generator.bit_generator.state = self.unpack(saved["state"])
                return generator
            case "numpy legacy random":
                generator = live or np.random.RandomState()
                generator.set_state(self.unpack(saved["state"]))
                return generator

            case "dict":
                if live is None and saved["factory"] in _DEFAULT_FACTORIES:
                    live = defaultdict(_DEFAULT_FACTORIES[saved["factory"]])
                by_key = {self.unpack(key): item for key, item in saved["items"]}
                return self._fill_dict(by_key, live)
            case "set":
                return set(self.unpack(saved["items"]))
            case "deque":
                return deque(self.unpack(saved["items"]), saved["length"])
            case "record":
                cls = type(live) if isinstance(live, tuple) else self._find(saved["class"])
                return tuple.__new__(cls, self._unpack_items(saved["items"], live))
            case "member":
                cls = type(live) if isinstance(live, enum.Enum) else self._find(saved["class"])
                return cls.__members__[saved["name"]]

            case "object":
                return self._unpack_object(saved, live)
            case "again":
                return self._objects[saved["number"]]
            case "module" if live is not None:
                self.unpack(saved["tensors"], live.state_dict(keep_vars=True))
                return live
            case "built":
                return self._find(saved["path"]) if live is None else live

        lost = ".".join(saved.get("path", ["a torch module that it made while training"]))
        raise InputError(f"The run cannot be resumed: no checkpoint holds its optimizer's {lost}.")

    def _unpack_object(self, saved: dict[str, Any], live: Any) -> Any:
        if saved["class"] == path_of(type(live)):
            instance = live
        elif saved["class"] == path_of(SimpleNamespace):
            instance = SimpleNamespace()
        else:
            instance = object.__new__(self._find(saved["class"]))
        self._objects[saved["number"]] = instance

        self._fill_dict(saved["attributes"], getattr(instance, "__dict__", None))
        for name, item in saved["slots"].items():
            value = self.unpack(item, getattr(instance, name, None))
            object.__setattr__(instance, name, value)  # which works on a frozen class too
        return instance

    def _find(self, path: list[str]) -> Any:
        """A class or function that is already imported, and is in one of the allowed packages."""
        module, name = path
        with contextlib.suppress(KeyError, AttributeError):
            found = functools.reduce(getattr, name.split("."), sys.modules[module])
            if path_of(found) == path and package_of(module) in self._packages:
                return found
        raise InputError(
            f"The optimizer's saved state needs {module}.{name}, which is no part of its package."
        )
