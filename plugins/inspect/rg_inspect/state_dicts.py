"""The tensors and the step in a nested state, whichever format it was saved in.

This is the work behind `Checkpoint.of`. Its rules for wrappers' names and for unreadable tensors
hold for live modules too, so that a model gets the same rows in memory as on disk.
"""

import os
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from rgcore import InputError, StoredTensor, dtype_name

MAX_NESTING = 100
MAX_REPEATS = 200_000  # a small state can hold one container in exponentially many places
OPTIMIZER_STATE = "it is optimizer state"

# The attributes under which wrappers hold the module that they wrap.
_WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_OUTERMOST_WRAPPERS = ("module", "_forward_module")  # further in, these are a model's own names

_OPTIMIZER_KEY = re.compile(r"optim|^opts?(_|$)|^exp_avg|^momentum_buffer$", re.I)
_FLAT_OPTIMIZER_NAME = re.compile(r"^optim\w*\.state\.|(^|\.)(exp_avg(_sq)?|momentum_buffer)$")
_STEP_KEYS = ("global_step", "global_steps", "step", "iter_num", "iteration", "iter", "num_updates")
_PROGRESS_KEYS = ("train_state", "trainer_state", "extra_state", "state", "meta", "app")

Keys = tuple[str, ...]  # the way to a tensor through nested dicts and lists


def named_tensors(label: str, state: Any) -> dict[str, StoredTensor]:
    """Every tensor of the state, by a short dotted name.

    Names leave out wrappers, and the keys that all the weights are nested under, such as "model".
    Tensors whose short names would be the same keep their whole paths.
    """
    search = _TensorSearch(label)
    search.visit(state)

    containers = [keys[:-1] for keys, tensor in search.found if _may_be_a_weight(tensor)]
    common_keys = tuple(os.path.commonprefix(containers))  # noqa: RUF071
    short_names = [_short_name(keys, common_keys) for keys, _ in search.found]
    counts = Counter(short_names)

    tensors = {}
    for short_name, (keys, tensor) in zip(short_names, search.found, strict=True):
        name = short_name if counts[short_name] == 1 else "/".join(keys)
        if name in tensors:
            raise InputError(f"{label} has two tensors under one name.")
        tensors[name] = tensor
    return tensors


def stored_step(state: Any) -> int | None:
    """The step that the state was saved at, if it says.

    Tables of settings are not searched, since such a key is a limit or an interval there.
    """
    if not isinstance(state, Mapping):
        return None
    inner_tables = [state[key] for key in _PROGRESS_KEYS if isinstance(state.get(key), Mapping)]
    for table in [state, *inner_tables]:
        for key in _STEP_KEYS:
            step = _as_step(table.get(key))
            if step is not None:
                return step
    return None


def is_wrapper(attribute: str, *, is_outermost: bool) -> bool:
    """Whether this part of a dotted name comes from a wrapper, such as torch.compile or DDP.

    `is_outermost` says that only wrappers come before it.
    """
    return attribute in _WRAPPERS or (is_outermost and attribute in _OUTERMOST_WRAPPERS)


def why_unreadable(tensor: Tensor) -> str:
    """Why the numbers that a tensor stores cannot be taken for its values, or "" if they can."""
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return "it holds no data"
    if tensor.layout != torch.strided or tensor.is_nested:
        return "it is not a dense tensor"
    for subclass in set(type(tensor).__mro__) - set(torch.nn.Parameter.__mro__):
        # A subclass that computes in its own way may hold quantised codes.
        if vars(subclass).keys() & {"__torch_dispatch__", "__torch_function__"}:
            return f"it is a {type(tensor).__name__}, which rg cannot read. Make it a plain tensor"
    return ""


def memory_of(tensor: Tensor) -> Hashable:
    """A key that is equal for tied tensors, even if one is the other's transpose."""
    axes = sorted(zip(tensor.stride(), tensor.shape, strict=True))
    return (tensor.device, tensor.data_ptr(), *axes)


class _TensorSearch:
    """Walks through nested dicts, lists and modules, and collects the tensors in `found`."""

    def __init__(self, label: str) -> None:
        self.found: list[tuple[Keys, StoredTensor]] = []
        self._label = label
        self._seen: dict[int, Any] = {}  # each container is kept, so that its id stays its own
        self._repeats = 0

    def visit(
        self,
        node: Any,
        keys: Keys = (),
        ancestors: tuple[int, ...] = (),
        in_optimizer: bool = False,
    ) -> None:
        """`ancestors` are the ids of the containers around `node`, by which a cycle is seen."""
        if node is None or isinstance(node, str | int | float) or id(node) in ancestors:
            return
        if self._repeats > MAX_REPEATS or len(keys) > MAX_NESTING:
            raise InputError(
                f"{self._label} nests over {MAX_NESTING} deep, "
                f"or repeats over {MAX_REPEATS:,} entries."
            )

        tensor = _as_stored_tensor(node)
        if tensor is not None:
            if in_optimizer or _FLAT_OPTIMIZER_NAME.search(".".join(keys)):
                tensor = attrs.evolve(tensor, problem=OPTIMIZER_STATE)
            self.found.append((keys or ("matrix",), tensor))
        elif isinstance(node, Mapping | list | tuple):
            if id(node) in self._seen:
                self._repeats += len(node)
            self._seen[id(node)] = node
            in_optimizer = in_optimizer or _is_optimizer_state(node, keys)
            for key, child in _children(node):
                self.visit(child, (*keys, str(key)), (*ancestors, id(node)), in_optimizer)
        elif isinstance(node, torch.nn.Module):
            self.visit(node.state_dict(), keys, (*ancestors, id(node)), in_optimizer)


def _children(container: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(container, Mapping):
        return container.items()
    return enumerate(container)


def _is_optimizer_state(container: Any, keys: Keys) -> bool:
    if keys and _OPTIMIZER_KEY.search(keys[-1]):
        return True
    return isinstance(container, Mapping) and "param_groups" in container and "state" in container


def _short_name(keys: Keys, common_keys: Keys) -> str:
    depth = len(common_keys)
    if keys[:-1][:depth] == common_keys:
        keys = keys[depth:]

    *path, leaf = ".".join(keys).split(".")
    kept: list[str] = []
    for attribute in path:
        if not is_wrapper(attribute, is_outermost=not kept):
            kept.append(attribute)
    return ".".join([*kept, leaf])


def _may_be_a_weight(tensor: StoredTensor) -> bool:
    long_axes = [side for side in tensor.shape if side > 1]
    return len(long_axes) > 1 and "float" in tensor.dtype and not tensor.problem


def _as_step(value: Any) -> int | None:
    """A whole number that is not negative, whether stored as an int, a float or a tensor."""
    tensor = _as_stored_tensor(value)
    if tensor is not None and not tensor.problem and tensor.shape in ((), (1,)):
        value = tensor.read(()).item()
    if type(value) in (int, float) and 0 <= value < 2**53 and value == int(value):
        return int(value)
    return None


def _as_stored_tensor(node: Any) -> StoredTensor | None:
    """None for anything but a tensor, a numeric array or a `StoredTensor`."""
    if isinstance(node, StoredTensor):
        return node
    if isinstance(node, np.ndarray | np.generic) and node.dtype.kind in "fiubc":
        native_dtype = node.dtype.newbyteorder("=")  # torch takes no other byte order
        node = torch.from_numpy(np.array(node, dtype=native_dtype, order="C"))
    if not isinstance(node, Tensor):
        return None

    problem = why_unreadable(node)
    if problem:
        return StoredTensor.unreadable(problem, dtype=dtype_name(node.dtype))
    return attrs.evolve(StoredTensor.of(node), memory=memory_of(node))
