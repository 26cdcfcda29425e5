"""From a pickle's stand-ins to plain dicts, lists, numbers and tensors.

Only what is known is read as a tensor. Data inside anything else is listed with a problem, since
a class may scale, pack or shard what it holds.
"""

import re
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import torch

from rgcore import StoredTensor

from .inert import StandIn, attributes, origin_of
from .numpy_files import array_in
from .regions import Region, Stretch

_PLAIN_TENSORS = ("torch.Tensor", "torch.nn.parameter.Parameter", "torch.nn.parameter.Buffer")
_NAMESPACES = ("argparse.Namespace", "types.SimpleNamespace")
_UNREAD_TENSORS = {
    "_rebuild_meta_tensor_no_storage": "it holds no data",
    "_rebuild_sparse_tensor": "it is not a dense tensor",
    "_rebuild_nested_tensor": "it is not a dense tensor",
    "_rebuild_qtensor": "it is one of torch's quantised tensors; save its dequantize()",
}
_ADVICE = "whose code rg does not run; save plain tensors, as from state_dict()"


@attrs.define(eq=False)
class Storage:
    """The bytes that tensors are views of. An old file says where they are after its pickle."""

    dtype: torch.dtype
    stretch: Stretch | None = None
    is_big_endian: bool = False


@attrs.frozen
class RankPart:
    """One rank's block of a DTensor."""

    shape: tuple[int, ...]  # of the whole
    position: tuple[int, ...]  # how many blocks come before it, along each axis
    local: StoredTensor


def plain_state(path: Path, root: Any) -> tuple[Any, bool]:
    """The state, and whether it has any `RankPart`."""
    converter = _Converter(path)
    return converter.convert(root), converter.has_parts


def dtype_of(node: Any) -> torch.dtype:
    """From torch.float32, or from the class of a storage, such as torch.FloatStorage."""
    name = origin_of(node).rpartition(".")[2].removesuffix("Storage").lower()
    aliases = {"byte": "uint8", "untyped": "uint8", "char": "int8"}
    aliases |= {"complexfloat": "cfloat", "complexdouble": "cdouble"}
    if not isinstance(dtype := vars(torch).get(aliases.get(name, name)), torch.dtype):
        raise ValueError(f"it has tensors of an unknown type, {origin_of(node)}")
    return dtype


def shape_of(node: Any) -> tuple[int, ...]:
    shape = tuple(node.args[0] if origin_of(node) == "torch.Size" else node)
    if not all(isinstance(side, int) and side >= 0 for side in shape):
        raise ValueError("a tensor has an impossible shape")
    return shape


class _Converter:
    """Converts each object once, however often the pickle refers to it."""

    def __init__(self, path: Path) -> None:
        self._path, self.has_parts = path, False
        self._done: dict[int, tuple[Any, Any]] = {}  # the object is kept, so its id stays its own
        self._data: dict[int, tuple[Any, dict[str, Any]]] = {}

    def convert(self, node: Any) -> Any:
        if isinstance(node, Storage):
            return StoredTensor.unreadable("it is bare storage, with no shape")
        if not isinstance(node, StandIn | dict | list | tuple | set | frozenset):
            return node if isinstance(node, int | float | str) else None
        if id(node) not in self._done:
            self._done[id(node)] = node, None  # what a cycle finds
            self._done[id(node)] = node, self._convert_anew(node)
        return self._done[id(node)][1]

    def _convert_anew(self, node: Any) -> Any:
        if isinstance(node, dict):
            return {_key(key, at): self.convert(x) for at, (key, x) in enumerate(node.items())}
        if not isinstance(node, StandIn):
            members = [self.convert(member) for member in node]
            has_more = any(not isinstance(x, int | float | str | None) for x in members)
            return members if has_more else None  # a history of losses may be very long
        module, _, name = node.origin.rpartition(".")
        if module in ("torch._utils", "torch._tensor") and name.startswith("_rebuild"):
            return self._tensor(name, node.args)
        if module.startswith("numpy.") and (array := self._array(name, node)) is not None:
            return array
        own = attributes(node.state)
        if {"_parameters", "_buffers", "_modules"} <= own.keys():
            return self._module(node.origin, own)
        if node.origin in _NAMESPACES:
            return self.convert(own)
        if node.origin == "collections.OrderedDict" and node.args:  # as Python 2 saved it
            return self.convert(dict(node.args[0]))
        # The attributes of a kind of dict may repeat its entries.
        state = {name: x for name, x in own.items() if name not in node.entries}
        hidden = self._hidden(
            node.origin, [*node.args, *node.members, state if own else node.state]
        )
        return hidden | self.convert(node.entries) or None

    def _tensor(self, how: str, args: Any) -> StoredTensor | RankPart:
        if how in ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"):
            storage, start, shape, strides = args[:4]
            has_dtype = how.endswith("v3")
            dtype = dtype_of(args[6]) if has_dtype else storage.dtype
            if any(args[6 + has_dtype :]):
                return StoredTensor.unreadable("it is a negated or conjugated view; save a clone")
            big_endian = storage.is_big_endian
            return Region(storage.stretch, dtype, shape, strides, start, big_endian).stored()
        if how.startswith(("_rebuild_parameter", "_rebuild_device_tensor", "_rebuild_xla_tensor")):
            found: StoredTensor | RankPart = self.convert(args[0])
            return found
        if how.startswith("_rebuild_from_type"):
            function, kind, inner, state = args
            if origin_of(kind) in _PLAIN_TENSORS:
                return self._tensor(origin_of(function).rpartition(".")[2], inner)
            if re.fullmatch(r"torch\.distributed\..*\.DTensor", origin_of(kind)):
                return self._dtensor(shape_of(inner[2]), attributes(state))
            return StoredTensor.unreadable(f"it is a {origin_of(kind)}, {_ADVICE}")
        return StoredTensor.unreadable(_UNREAD_TENSORS.get(how, f"it needs {how}, {_ADVICE}"))

    def _dtensor(self, shape: tuple[int, ...], own: dict[str, Any]) -> StoredTensor | RankPart:
        local, spec = self.convert(own["_local_tensor"]), attributes(own["_spec"].state)
        if not isinstance(local, StoredTensor):
            return StoredTensor.unreadable(f"it is a DTensor of unknown parts, {_ADVICE}", shape)
        kinds = [origin_of(each).rpartition(".")[2] for each in spec["placements"]]
        if local.problem or (local.shape == shape and not any("Partial" in x for x in kinds)):
            return local
        coordinate = attributes(spec["mesh"].state).get("_coordinate_on_dim")
        along = {
            attributes(each.state)["dim"] % len(shape): at
            for at, each in enumerate(spec["placements"])
            if kinds[at] == "Shard"
        }
        if not coordinate or len(along) + kinds.count("Replicate") < len(kinds):
            problem = f"it is a DTensor placed as {', '.join(kinds)}; save its full_tensor()"
            return StoredTensor.unreadable(problem, shape, local.dtype)
        position = (coordinate[along[axis]] if axis in along else 0 for axis in range(len(shape)))
        self.has_parts = True
        return RankPart(shape, tuple(position), local)

    def _array(self, how: str, node: StandIn) -> Any:
        if how == "scalar":
            (kind, data), shape, by_columns = node.args, (), False
        elif how == "_frombuffer":
            data, kind, shape, order = node.args[:4]
            if order not in ("C", "F"):
                return StoredTensor.unreadable("it is an array with permuted axes; save a copy")
            by_columns = order == "F"
        elif how == "_reconstruct" and origin_of(node.args[0]) == "numpy.ndarray":
            shape, kind, by_columns, data = node.state[-4:]
        elif how in ("_reconstruct", "_mareconstruct"):
            return StoredTensor.unreadable(f"it is a {origin_of(node.args[0])}, {_ADVICE}")
        else:
            return None
        if not (isinstance(code := kind.args[0], str) and re.fullmatch("[fiubc][0-9]+", code)):
            return None
        if origin_of(data) == "_codecs.encode":  # bytes, in protocol 2
            data = data.args[0]
        data = data.encode("latin1") if isinstance(data, str) else data
        data = data if isinstance(data, bytes) else b""
        dtype = np.dtype((">" if kind.state[1] == ">" else "<") + code)
        if how == "scalar":
            return np.frombuffer(data, dtype).item()
        stretch = Stretch(self._path, 0, len(data), data=data)
        return array_in(stretch, dtype, shape_of(shape), bool(by_columns))

    def _module(self, origin: str, own: dict[str, Any]) -> dict[str, Any]:
        """What its state_dict() would hold, by the same names."""
        state: dict[str, Any] = {}
        for part in ("_parameters", "_buffers"):
            state |= self.convert(own[part]) or {}
        if isinstance(unsaved := own.get("_non_persistent_buffers_set"), StandIn):
            unsaved = unsaved.args[0]  # a set, in protocol 2
        for name in unsaved or ():
            state.pop(name, None)
        for name, child in (self.convert(own["_modules"]) or {}).items():
            found = child if isinstance(child, dict) else {}
            state |= {f"{name}.{key}": tensor for key, tensor in found.items()}
            _check_count(state)
        # Weight norm and pruning leave a stale `weight` beside the parts that it is made from.
        others = {
            name: value
            for name, value in own.items()
            if name not in ("_parameters", "_buffers", "_modules", "_flat_weights")
            and not any(f"{name}_{part}" in state for part in ("orig", "v"))
        }
        return self._hidden(origin, [others]) | state

    def _hidden(self, origin: str, parts: list[Any]) -> dict[str, Any]:
        """The tensors in an unknown object's parts, by name, each with its problem."""
        problem = f"it is inside a {origin}, {_ADVICE}"
        found: dict[str, Any] = {}
        for at, part in enumerate(parts):
            inner = self._tensors_in(self.convert(part))
            prefix = "" if isinstance(part, dict) else str(at)
            for name, tensor in inner.items():
                reason = "it is a vector or a scalar" if len(tensor.shape) == 1 else problem
                unread = StoredTensor.unreadable(reason, tensor.shape)
                found[(prefix + name).removeprefix(".")] = unread
        return found

    def _tensors_in(self, node: Any) -> dict[str, Any]:
        if isinstance(node, StoredTensor | RankPart):
            return {"": node}
        if not isinstance(node, dict | list):
            return {}
        if id(node) not in self._data:
            found: dict[str, Any] = {}
            for key, child in node.items() if isinstance(node, dict) else enumerate(node):
                found |= {f".{key}{name}": x for name, x in self._tensors_in(child).items()}
                _check_count(found)
            self._data[id(node)] = node, found
        return self._data[id(node)][1]


def _check_count(tensors: dict[str, Any]) -> None:
    """A small pickle can refer to one tensor in exponentially many ways."""
    if len(tensors) > 200_000:
        raise ValueError("one object in it holds over 200,000 tensors")


def _key(key: Any, position: int) -> Any:
    if isinstance(key, tuple) and all(isinstance(part, int | str) for part in key):
        return ".".join(map(str, key))
    return key if isinstance(key, int | float | str) else f"#{position}"
