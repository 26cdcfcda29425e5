"""From a pickle's stand-ins to plain dicts, lists, numbers and tensors.

Only what is known is read as a tensor. Data inside anything else is listed with a problem, since
a class may scale, pack or shard what it holds.
"""

import re
from pathlib import Path
from typing import Any, NamedTuple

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
# From the names of storage classes to torch's names of their types, where the two differ.
_STORAGE_TYPES = {
    "byte": "uint8",
    "untyped": "uint8",
    "char": "int8",
    "complexfloat": "cfloat",
    "complexdouble": "cdouble",
}
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")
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


class PlainState(NamedTuple):
    """Nested dicts and lists whose leaves are numbers, text, `StoredTensor`s and `RankPart`s."""

    state: Any
    has_rank_parts: bool


def plain_state(path: Path, root: Any) -> PlainState:
    """Convert what `inert.load` read from the file."""
    converter = _Converter(path)
    state = converter.convert(root)
    return PlainState(state, converter.has_rank_parts)


def _short_name(node: Any) -> str:
    """The name of a stand-in's class or function, without its module."""
    return origin_of(node).rpartition(".")[2]


def dtype_of(node: Any) -> torch.dtype:
    """The type that a pickle names as torch.float32, or as a class such as torch.FloatStorage."""
    name = _short_name(node).removesuffix("Storage").lower()
    dtype = vars(torch).get(_STORAGE_TYPES.get(name, name))
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"it has tensors of an unknown type, {origin_of(node)}")
    return dtype


def shape_of(node: Any) -> tuple[int, ...]:
    """The shape that a pickle holds as a torch.Size or as a sequence."""
    shape = tuple(node.args[0] if origin_of(node) == "torch.Size" else node)
    if not all(isinstance(side, int) and side >= 0 for side in shape):
        raise ValueError("a tensor has an impossible shape")
    return shape


class _Converter:
    """Converts each object once, however often the pickle refers to it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.has_rank_parts = False
        # Two caches by an object's id. Each keeps the object too, so that its id stays its own.
        self._converted: dict[int, tuple[Any, Any]] = {}
        self._tensors_found: dict[int, tuple[Any, dict[str, Any]]] = {}

    def convert(self, node: Any) -> Any:
        """The plain form of any part of a pickle, or None if it holds nothing of use."""
        if isinstance(node, Storage):
            return StoredTensor.unreadable("it is bare storage, with no shape")
        if not isinstance(node, StandIn | dict | list | tuple | set | frozenset):
            return node if isinstance(node, int | float | str) else None

        if id(node) not in self._converted:
            self._converted[id(node)] = (node, None)  # what a cycle finds
            plain = self._object(node) if isinstance(node, StandIn) else self._container(node)
            self._converted[id(node)] = (node, plain)
        return self._converted[id(node)][1]

    def _container(self, node: Any) -> Any:
        if isinstance(node, dict):
            entries = enumerate(node.items())
            return {_key(key, position): self.convert(value) for position, (key, value) in entries}

        members = [self.convert(member) for member in node]
        if all(isinstance(member, int | float | str | None) for member in members):
            return None  # such as a history of losses, which may be very long
        return members

    def _object(self, node: StandIn) -> Any:
        """Convert a stand-in by the class or function that it stands for."""
        module, _, name = node.origin.rpartition(".")
        if module in ("torch._utils", "torch._tensor") and name.startswith("_rebuild"):
            return self._tensor(name, node.args)
        if module.startswith("numpy."):
            array = self._array(name, node)
            if array is not None:
                return array

        own = attributes(node.state)
        if all(part in own for part in _MODULE_PARTS):
            return self._module(node.origin, own)
        if node.origin in _NAMESPACES:
            return self.convert(own)
        if node.origin == "collections.OrderedDict" and node.args:  # as Python 2 saved it
            return self.convert(dict(node.args[0]))

        # Any other class is unknown. If it is a kind of dict, its entries are read, and its
        # attributes may repeat them. Whatever else it holds is only listed.
        state = node.state
        if own:
            state = {key: value for key, value in own.items() if key not in node.entries}
        hidden = self._hidden(node.origin, [*node.args, *node.members, state])
        return (hidden | self.convert(node.entries)) or None

    def _tensor(self, function: str, args: Any) -> StoredTensor | RankPart:
        """What one of torch's _rebuild functions would make of these arguments."""
        if function in ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"):
            return _strided_tensor(args, has_dtype=function.endswith("v3"))

        wrappers = ("_rebuild_parameter", "_rebuild_device_tensor", "_rebuild_xla_tensor")
        if function.startswith(wrappers):
            wrapped: StoredTensor | RankPart = self.convert(args[0])
            return wrapped

        if function.startswith("_rebuild_from_type"):
            inner_function, subclass, inner_args, state = args
            if origin_of(subclass) in _PLAIN_TENSORS:
                return self._tensor(_short_name(inner_function), inner_args)
            if re.fullmatch(r"torch\.distributed\..*\.DTensor", origin_of(subclass)):
                return self._dtensor(shape_of(inner_args[2]), attributes(state))
            return StoredTensor.unreadable(f"it is a {origin_of(subclass)}, {_ADVICE}")

        problem = _UNREAD_TENSORS.get(function, f"it needs {function}, {_ADVICE}")
        return StoredTensor.unreadable(problem)

    def _dtensor(self, shape: tuple[int, ...], own: dict[str, Any]) -> StoredTensor | RankPart:
        """A DTensor's local tensor: as itself if it is the whole, and otherwise as a `RankPart`."""
        local = self.convert(own["_local_tensor"])
        spec = attributes(own["_spec"].state)
        if not isinstance(local, StoredTensor):
            return StoredTensor.unreadable(f"it is a DTensor of unknown parts, {_ADVICE}", shape)

        placements = spec["placements"]  # one for each axis of the mesh
        kinds = [_short_name(placement) for placement in placements]
        is_whole = local.shape == shape and not any("Partial" in kind for kind in kinds)
        if local.problem or is_whole:
            return local

        # From each sharded axis of the tensor to the axis of the mesh that cuts it.
        mesh_axes = {}
        for mesh_axis, placement in enumerate(placements):
            if kinds[mesh_axis] == "Shard":
                axis = attributes(placement.state)["dim"] % len(shape)
                mesh_axes[axis] = mesh_axis

        coordinate = attributes(spec["mesh"].state).get("_coordinate_on_dim")
        all_are_understood = len(mesh_axes) + kinds.count("Replicate") == len(kinds)
        if not coordinate or not all_are_understood:
            problem = f"it is a DTensor placed as {', '.join(kinds)}; save its full_tensor()"
            return StoredTensor.unreadable(problem, shape, local.dtype)

        position = [0] * len(shape)
        for axis, mesh_axis in mesh_axes.items():
            position[axis] = coordinate[mesh_axis]
        self.has_rank_parts = True
        return RankPart(shape, tuple(position), local)

    def _array(self, function: str, node: StandIn) -> Any:
        """What one of numpy's functions would make, or None if it is no array of numbers."""
        if function == "scalar":
            pickled_dtype, data = node.args
            dtype = _numpy_dtype(pickled_dtype)
            return None if dtype is None else np.frombuffer(_bytes_of(data), dtype).item()

        if function == "_frombuffer":
            data, pickled_dtype, shape, order = node.args[:4]
            if order not in ("C", "F"):
                return StoredTensor.unreadable("it is an array with permuted axes; save a copy")
            by_columns = order == "F"
        elif function == "_reconstruct" and origin_of(node.args[0]) == "numpy.ndarray":
            shape, pickled_dtype, by_columns, data = node.state[-4:]
        elif function in ("_reconstruct", "_mareconstruct"):
            return StoredTensor.unreadable(f"it is a {origin_of(node.args[0])}, {_ADVICE}")
        else:
            return None

        dtype = _numpy_dtype(pickled_dtype)
        if dtype is None:
            return None
        data = _bytes_of(data)
        stretch = Stretch(self._path, 0, len(data), data=data)
        return array_in(stretch, dtype, shape_of(shape), bool(by_columns))

    def _module(self, origin: str, own: dict[str, Any]) -> dict[str, Any]:
        """What a module's state_dict() would hold, by the same names."""
        state: dict[str, Any] = {}
        for part in ("_parameters", "_buffers"):
            state |= self.convert(own[part]) or {}

        unsaved = own.get("_non_persistent_buffers_set")
        if isinstance(unsaved, StandIn):  # a set, in protocol 2
            unsaved = unsaved.args[0]
        for name in unsaved or ():
            state.pop(name, None)

        children = self.convert(own["_modules"]) or {}
        for name, child in children.items():
            if isinstance(child, dict):
                state |= {f"{name}.{key}": tensor for key, tensor in child.items()}
            _check_count(state)

        # Tensors in its other attributes are only listed, apart from those that are mere copies.
        # Weight norm and pruning leave a stale `weight` beside the parts that it is made from.
        others = {}
        for name, value in own.items():
            is_stale = f"{name}_orig" in state or f"{name}_v" in state
            if name not in (*_MODULE_PARTS, "_flat_weights") and not is_stale:
                others[name] = value
        return self._hidden(origin, [others]) | state

    def _hidden(self, origin: str, parts: list[Any]) -> dict[str, Any]:
        """The tensors in an unknown object's parts, by name, each with its problem."""
        problem = f"it is inside a {origin}, {_ADVICE}"
        hidden: dict[str, Any] = {}
        for position, part in enumerate(parts):
            prefix = "" if isinstance(part, dict) else str(position)
            for suffix, tensor in self._tensors_in(self.convert(part)).items():
                name = (prefix + suffix).removeprefix(".")
                reason = "it is a vector or a scalar" if len(tensor.shape) == 1 else problem
                hidden[name] = StoredTensor.unreadable(reason, tensor.shape)
        return hidden

    def _tensors_in(self, node: Any) -> dict[str, Any]:
        """The tensors in a converted node, by their paths from it, such as ".layers.0"."""
        if isinstance(node, StoredTensor | RankPart):
            return {"": node}
        if not isinstance(node, dict | list):
            return {}

        if id(node) not in self._tensors_found:
            tensors: dict[str, Any] = {}
            children = node.items() if isinstance(node, dict) else enumerate(node)
            for key, child in children:
                for path, tensor in self._tensors_in(child).items():
                    tensors[f".{key}{path}"] = tensor
                _check_count(tensors)
            self._tensors_found[id(node)] = (node, tensors)
        return self._tensors_found[id(node)][1]


def _strided_tensor(args: Any, has_dtype: bool) -> StoredTensor:
    """The arguments are: storage, offset, shape, strides, requires_grad, hooks, [dtype], flags."""
    storage, start, shape, strides = args[:4]
    if has_dtype:
        dtype = dtype_of(args[6])
        flags = args[7:]
    else:
        dtype = storage.dtype
        flags = args[6:]
    if any(flags):
        return StoredTensor.unreadable("it is a negated or conjugated view; save a clone")
    return Region(storage.stretch, dtype, shape, strides, start, storage.is_big_endian).stored()


def _numpy_dtype(node: StandIn) -> np.dtype[Any] | None:
    """A pickled dtype, if it is one of plain numbers."""
    code = node.args[0]
    if not isinstance(code, str) or not re.fullmatch("[fiubc][0-9]+", code):
        return None
    byte_order = ">" if node.state[1] == ">" else "<"
    return np.dtype(byte_order + code)


def _bytes_of(data: Any) -> bytes:
    """An array's data, in whichever way the pickle's protocol stores bytes."""
    if origin_of(data) == "_codecs.encode":  # in protocol 2
        data = data.args[0]
    if isinstance(data, str):
        return data.encode("latin1")
    return data if isinstance(data, bytes) else b""


def _check_count(tensors: dict[str, Any]) -> None:
    """A small pickle can refer to one tensor in exponentially many ways."""
    if len(tensors) > 200_000:
        raise ValueError("one object in it holds over 200,000 tensors")


def _key(key: Any, position: int) -> Any:
    """A dict's key as a number or text. Flax's tuples of names are joined by dots."""
    if isinstance(key, tuple) and all(isinstance(part, int | str) for part in key):
        return ".".join(map(str, key))
    return key if isinstance(key, int | float | str) else f"#{position}"
