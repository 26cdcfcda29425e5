"""Lets code look at a model in the middle of a run, and then undoes whatever it has changed."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..contracts.training import Model
from .device import rng_state, set_rng_state


@contextlib.contextmanager
def preserved(model: Model, device: torch.device, *, parameters: bool) -> Iterator[None]:
    """Puts back the layers' attributes, modes, hooks and buffers, and the random generators.

    With `parameters`, it also puts back those, their gradients and the `Model`'s own attributes.
    That takes a copy on the CPU. What happens inside another object that a layer holds stays.
    """
    with contextlib.ExitStack() as undo:
        undo.callback(set_rng_state, rng_state(device), device)
        _keep_layers(undo, model.module)
        if parameters:
            _keep_contents(undo, vars(model))
            for parameter in model.module.parameters():
                _keep_parameter(undo, parameter)
        yield


def _keep_layers(undo: contextlib.ExitStack, module: nn.Module) -> None:
    """Have `undo` put back all that the layers hold, apart from their parameters' values."""
    tensors: dict[int, Tensor] = {}  # by id, so that a shared tensor is copied once
    for layer in module.modules():
        _keep_contents(undo, vars(layer))
        # torch keeps a layer's hooks, buffers and parameters in dicts among these.
        for value in (*vars(layer).values(), *layer.buffers(recurse=False)):
            if isinstance(value, dict | list | set):
                _keep_contents(undo, value)
            elif isinstance(value, Tensor) and value.is_leaf:
                tensors[id(value)] = value
            elif isinstance(value, torch.Generator):
                undo.callback(value.set_state, value.get_state())

    for tensor in tensors.values():
        _keep_values(undo, tensor)


def _keep_contents(undo: contextlib.ExitStack, container: Any) -> None:
    """Have `undo` refill a dict, list or set with the members that it has now."""
    if type(container).__module__ not in ("builtins", "collections"):  # it may be immutable
        return
    contents = copy.copy(container) if container else ()  # most are a layer's empty dicts of hooks
    undo.callback(_refill, container, contents)


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    if isinstance(container, list):
        container.extend(contents)
    else:
        container.update(contents)


def _keep_parameter(undo: contextlib.ExitStack, parameter: nn.Parameter) -> None:
    undo.callback(parameter.requires_grad_, parameter.requires_grad)
    undo.callback(setattr, parameter, "grad", parameter.grad)
    if parameter.grad is not None:
        _keep_values(undo, parameter.grad)
    _keep_values(undo, parameter)


def _keep_values(undo: contextlib.ExitStack, tensor: Tensor) -> None:
    if tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor):
        memory = tensor.detach()
        values = memory.to("cpu", copy=True)
        undo.callback(_put_back, tensor, memory, values)


def _put_back(tensor: Tensor, memory: Tensor, values: Tensor) -> None:
    """`memory` is where the tensor was. An assignment to `.data` moves it elsewhere."""
    tensor.data = memory
    values = values.to(memory.device)
    if not memory.equal(values):  # an expanded tensor, such as a mask, cannot be written to
        memory.copy_(values)
