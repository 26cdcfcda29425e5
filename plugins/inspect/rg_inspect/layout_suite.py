"""The suite for layouts."""

import re
from collections.abc import Mapping
from typing import Any

import attrs
import torch
from torch import Tensor

from rgcore import Checkpoint, Component, MatrixRef, StoredTensor, Tensors, Whole, dtype_name
from rgcore.base.errors import describe
from rgcore.testing.expect import ContractError, expect, gaussian, same_bits

from .layout import Inventory, Layout, Slice

_PLAIN = {"fc.weight": (6, 8), "fc.bias": (6,), "h.0.dense.weight": (8, 8)}
_AWKWARD = [(), (5,), (1, 5), (0, 4), (2, 0, 3), (2, 3, 4), (2, 3, 4, 5), (2, 1, 2, 1, 2, 3)]


def check_layout(
    chosen: Component,
    tensors: Mapping[str, Tensor] | None = None,
    matrices: Mapping[str, Tensor] | None = None,
    config: Mapping[str, Any] | None = None,
) -> None:
    """`tensors` and `config` are an example of what it reads; `matrices`, what it must give."""
    layout = chosen.build()
    expect(isinstance(layout, Layout), "build() must give a rgcore.Layout.")
    expect(isinstance(layout.order, int), "Its order must be a whole number.")
    are_words = all(re.fullmatch(r"[\w-]+", kind) for kind in layout.kinds)
    expect(isinstance(layout.kinds, tuple) and are_words, "Its kinds must be a tuple of words.")
    plain = {name: gaussian(*shape) for name, shape in _PLAIN.items()}
    found = _matrices(chosen, plain, {})
    expect(same_bits(found, plain), "It did not leave plain linear layers as they are.")
    for shape in _AWKWARD:
        _matrices(
            chosen, dict.fromkeys([*plain, *(tensors or ())], torch.ones(shape)), config or {}
        )
    found = _matrices(chosen, tensors or {}, config or {})
    for name, right in (matrices or {}).items():
        expect(name in found, f"It gave no {name}, but {', '.join(found) or 'nothing'}.")
        expect(found[name].shape == right.shape, f"{name} is {list(found[name].shape)}.")
        error = (found[name].double() - right.double()).norm() / right.double().norm()
        expect(error < 1e-5, f"{name} is not the matrix expected: it is off by {error:.1e}.")


def _matrices(
    chosen: Component, state: Mapping[str, Tensor], config: Mapping[str, Any]
) -> dict[str, Tensor]:
    copies = {name: tensor.clone() for name, tensor in state.items()}
    reads: list[str] = []

    def stored(name: str) -> StoredTensor:
        def read(index: Any) -> Tensor:
            reads.append(name)
            return copies[name][index]

        return attrs.evolve(StoredTensor.of(copies[name]), read=read)

    checkpoint = Checkpoint("example", {name: stored(name) for name in state}, config=config)
    try:
        first = _applied(chosen, checkpoint)
        again = _applied(chosen, checkpoint)
        expect(not reads, "It read weights while listing them; leave that to its views.")
        words = repr(list(first.values()))
        is_stable = words == repr(list(again.values())) and " at 0x" not in words
        expect(is_stable, "The repr of its views must be the same in every process.")
        expect(all(each.reason for each in first.skipped), "It skipped a tensor with no reason.")
        found = {name: _read(entry, checkpoint.tensors) for name, entry in first.items()}
    except ContractError:
        raise
    except Exception as error:
        shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in state.items())
        raise ContractError(f"It raised on {shapes}: {describe(error)}") from error
    expect(same_bits(copies, dict(state)), "A view changed the tensors that it read.")
    return found


def _applied(chosen: Component, checkpoint: Checkpoint) -> Inventory:
    inventory = Inventory(checkpoint, {}, split=True)
    for name, tensor in checkpoint.tensors.items():
        inventory.add(MatrixRef(name, tensor.shape, tensor.dtype, Whole(name)))
    chosen.build().apply(inventory)
    return inventory


def _read(entry: MatrixRef, tensors: Tensors) -> Tensor:
    name = entry.name
    weights = entry.view.read(tensors)
    is_factored = not isinstance(weights, Tensor)
    expect(is_factored == entry.is_factored, f"{name}: only factors have factor_names.")
    if isinstance(weights, Tensor):
        shape = entry.shape
        dtype = weights.dtype
        whole = weights
    else:
        left, scales, right = (factor.double() for factor in weights)
        shape = (entry.shape[0], entry.entries // entry.shape[0])
        dtype = weights[0].dtype
        whole = left * scales @ right.T
    expect(whole.shape == shape, f"{name} is said to be {shape}, and reads as {(*whole.shape,)}.")
    expect(dtype_name(dtype) == entry.dtype, f"{name} is said to be {entry.dtype}, not {dtype}.")
    if hasattr(entry.view, "read_part") and entry.entries:
        part = Slice(entry.view, (len(whole) - 1,)).read(tensors)
        expect(torch.equal(part, whole[-1]), f"read_part of {name} differs from its read.")
    return whole.reshape(entry.shape)
