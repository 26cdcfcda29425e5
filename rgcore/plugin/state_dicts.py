"""The names and the step in a nested state, whichever format it was saved in."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from ..base.errors import InputError
from .weights import StoredTensor, dtype_name

# A small state can hold one container in exponentially many places.
MAX_NESTING, MAX_REPEATS = 100, 200_000
OPTIMIZER_STATE = "it is optimizer state"
_WRAPPERS = re.compile(
    r"^((module|_orig_mod|_forward_module)\.)+"
    r"|(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)
_OPTIMIZER_KEY = re.compile(r"optim|^opts?(_|$)|^exp_avg|^momentum_buffer$", re.I)
_FLAT_OPTIMIZER_NAME = re.compile(r"^optim\w*\.state\.|(^|\.)(exp_avg(_sq)?|momentum_buffer)$")
_STEP_KEYS = ("global_step", "global_steps", "step", "iter_num", "iteration", "iter", "num_updates")
_PROGRESS_KEYS = ("train_state", "trainer_state", "extra_state", "state", "meta", "app")
Keys = tuple[str, ...]  # the way to a tensor through nested dicts and lists


def named_tensors(label: str, state: Any) -> dict[str, StoredTensor]:
    """Without wrappers' prefixes, and without the keys that all the weights are nested under."""
    found = _flatten(label, state)
    places = [keys[:-1] for keys, tensor in found if _may_be_a_weight(tensor)]
    outer = tuple(os.path.commonprefix(places))  # noqa: RUF071
    depth = len(outer)
    inner = [keys[depth:] if keys[:-1][:depth] == outer else keys for keys, _ in found]
    short = [_WRAPPERS.sub("", ".".join(keys)) for keys in inner]
    counts = Counter(short)
    tensors = {
        name if counts[name] == 1 else "/".join(keys): tensor
        for name, (keys, tensor) in zip(short, found, strict=True)
    }
    if len(tensors) < len(found):
        raise InputError(f"{label} has two tensors under one name.")
    return tensors


def stored_step(state: Any) -> int | None:
    """Never from among the settings, where such a key is a limit or an interval."""
    if not isinstance(state, Mapping):
        return None
    inner = (state[key] for key in _PROGRESS_KEYS if isinstance(state.get(key), Mapping))
    for place in (state, *inner):
        for key in _STEP_KEYS:
            value: Any = place.get(key)
            if (tensor := _stored(value)) and not tensor.problem and tensor.shape in ((), (1,)):
                value = tensor.read(()).item()
            if type(value) in (int, float) and 0 <= value < 2**53 and value == int(value):
                return int(value)
    return None


def why_unreadable(tensor: Tensor) -> str:
    """Why the numbers that it stores cannot be taken for its values, or "" if they can."""
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return "it holds no data"
    if tensor.layout != torch.strided or tensor.is_nested:
        return "it is not a dense tensor"
    for cls in set(type(tensor).__mro__) - set(torch.nn.Parameter.__mro__):
        # A subclass that computes in its own way may hold codes.
        if vars(cls).keys() & {"__torch_dispatch__", "__torch_function__"}:
            return f"it is a {type(tensor).__name__}, which rg cannot read. Make it a plain tensor"
    return ""


def _may_be_a_weight(tensor: StoredTensor) -> bool:
    is_matrix = sum(side > 1 for side in tensor.shape) > 1
    return is_matrix and "float" in tensor.dtype and not tensor.problem


def _flatten(label: str, state: Any) -> list[tuple[Keys, StoredTensor]]:
    found: list[tuple[Keys, StoredTensor]] = []
    seen: dict[int, Any] = {}  # each container is kept, so that its id stays its own
    repeats = 0

    def visit(node: Any, keys: Keys, ancestors: tuple[int, ...], in_optimizer: bool) -> None:
        nonlocal repeats
        if node is None or isinstance(node, str | int | float) or id(node) in ancestors:
            return
        if repeats > MAX_REPEATS or len(keys) > MAX_NESTING:
            raise InputError(
                f"{label} nests over {MAX_NESTING} deep, or repeats over {MAX_REPEATS:,} entries."
            )
        if tensor := _stored(node):
            if in_optimizer or _FLAT_OPTIMIZER_NAME.search(".".join(keys)):
                tensor = attrs.evolve(tensor, problem=OPTIMIZER_STATE)
            found.append((keys or ("matrix",), tensor))
        elif isinstance(node, Mapping | list | tuple):
            repeats += len(node) * (id(node) in seen)
            seen[id(node)] = node
            in_optimizer |= bool(keys and _OPTIMIZER_KEY.search(keys[-1]))
            in_optimizer |= isinstance(node, Mapping) and "param_groups" in node and "state" in node
            for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
                visit(child, (*keys, str(key)), (*ancestors, id(node)), in_optimizer)
        elif isinstance(node, torch.nn.Module):
            visit(node.state_dict(), keys, (*ancestors, id(node)), in_optimizer)

    visit(state, (), (), False)
    return found


def _stored(node: Any) -> StoredTensor | None:
    if isinstance(node, np.ndarray | np.generic) and node.dtype.kind in "fiubc":
        node = torch.from_numpy(np.array(node, dtype=node.dtype.newbyteorder("="), order="C"))
    if not isinstance(node, Tensor):
        return node if isinstance(node, StoredTensor) else None
    dtype = dtype_name(node.dtype)
    problem = why_unreadable(node)
    if problem:
        return StoredTensor.unreadable(problem, dtype=dtype)
    # The same whichever way round two names see it.
    memory = (node.device, node.data_ptr(), *sorted(zip(node.stride(), node.shape, strict=True)))
    return attrs.evolve(StoredTensor.of(node), memory=memory)
