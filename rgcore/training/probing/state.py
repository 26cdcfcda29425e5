"""`capture.state`: the parameters, buffers and optimizer's state of a step, as tensors for a sink.

A sink holds floating-point tensors whose shape is the same at every step. So each tensor is stored
in a floating type that holds it exactly, and its shape is a part of its name. An *index* has the
rest: how the tensors nest, their own types, and all that is no tensor. It is stored as a tensor of
byte values, and reading it runs no code.
"""

import io
import pickle
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...base.errors import DamagedError

INDEX = "state:index:"  # the start of its name
_STORED_AS = "(stored as)"  # the key that marks a tensor's entry in the index
_LENGTH_BYTES = 8
_EXACT_IN_FLOAT32 = (torch.float16, torch.bfloat16, torch.float32, torch.bool, torch.uint8)


def module_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Every parameter and buffer, with those that a state dict leaves out. Each appears once."""
    return dict(module.named_parameters()) | dict(module.named_buffers())


def holds_state(names: Iterable[str]) -> bool:
    """Whether a step's captures, which have these names, include the state."""
    return any(name.startswith(INDEX) for name in names)


def pack(state: Mapping[str, Any], captured: Mapping[int, str]) -> dict[str, Tensor]:
    """Copies for the sink. `captured` names, by id, the tensors that the step stores anyway."""
    tensors: dict[str, Tensor] = {}

    def entry(value: Any, path: str) -> Any:
        if isinstance(value, Tensor) and value.layout == torch.strided:
            name = captured.get(id(value))
            if name is None and value.numel() > 0:
                name = f"{path}:{'x'.join(map(str, value.shape))}"
                tensors[name] = _as_floats(value)
            return {_STORED_AS: name, "shape": tuple(value.shape), "dtype": value.dtype}
        if isinstance(value, Mapping):
            return {str(key): entry(item, f"{path}:{key}") for key, item in value.items()}
        if isinstance(value, list | tuple):
            items = [entry(item, f"{path}:{place}") for place, item in enumerate(value)]
            return items if isinstance(value, list) else tuple(items)
        if isinstance(value, np.generic):
            return value.item()
        return value if type(value) in (bool, int, float, str) else None

    index = _encode(entry(state, "state"))
    tensors[f"{INDEX}{index.numel()}"] = index
    return tensors


def unpack(names: Iterable[str], read: Callable[[str], Tensor]) -> Any:
    """What `pack` was given, with None for any object that was neither a tensor nor plain."""

    def value(entry: Any) -> Any:
        if isinstance(entry, dict) and _STORED_AS in entry:
            return _from_floats(entry, read)
        if isinstance(entry, dict):
            return {key: value(item) for key, item in entry.items()}
        if isinstance(entry, list | tuple):
            return type(entry)(value(item) for item in entry)
        return entry

    index_name = next(name for name in names if name.startswith(INDEX))
    return value(_decode(read(index_name)))


def _as_floats(tensor: Tensor) -> Tensor:
    copy = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    if copy.is_complex():
        copy = torch.view_as_real(copy)
    dtype = torch.float32 if copy.dtype in _EXACT_IN_FLOAT32 else torch.float64
    return torch.atleast_2d(copy.to(dtype))


def _from_floats(entry: Mapping[str, Any], read: Callable[[str], Tensor]) -> Tensor:
    if entry[_STORED_AS] is None:
        return torch.empty(entry["shape"], dtype=entry["dtype"])
    stored = read(entry[_STORED_AS])
    if entry["dtype"].is_complex:
        stored = torch.view_as_complex(stored)
    tensor: Tensor = stored.reshape(entry["shape"]).to(entry["dtype"])
    return tensor


def _encode(index: Any) -> Tensor:
    """It is padded to a power of two, so that it seldom changes its shape from step to step."""
    file = io.BytesIO()
    torch.save(index, file)
    content = file.tell().to_bytes(_LENGTH_BYTES) + file.getvalue()
    padded = content.ljust(2 ** len(content).bit_length(), b"\0")
    return torch.frombuffer(bytearray(padded), dtype=torch.uint8).float()[None]


def _decode(tensor: Tensor) -> Any:
    content = tensor.to(torch.uint8).numpy().tobytes()
    length = int.from_bytes(content[:_LENGTH_BYTES])
    file = io.BytesIO(content[_LENGTH_BYTES : _LENGTH_BYTES + length])
    try:
        return torch.load(file, weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise DamagedError("The index of a captured state is not one that rg wrote.") from error
