"""A live module as a checkpoint, and tensors that are spread over several processes."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from rgcore import Checkpoint, StoredTensor, dtype_name
from rgcore.base.errors import InputError
from rgcore.seams.writer import Index

from .shards import are_spread_alike, is_dtensor
from .slices import refuse_slices
from .state_dicts import is_wrapper, memory_of, why_unreadable

_FLATTENED = "it is a flat shard of a sharded model. Gather the full weights first"


def live_checkpoint(module: nn.Module, gather: bool = True) -> Checkpoint:
    """Its tensors are looked up anew at each read, since a loop may replace its parameters.

    Sharded ones are gathered here and now instead, because every rank must gather them in the
    same order, and reads come from several threads. Without `gather`, they read as noise, which
    is enough for layouts to find the matrices.
    """
    refuse_slices(layers_of(module))
    tensors = {}
    copies: dict[int, Tensor] = {}
    for name, find in tensor_finders(module).items():
        tensor = find()
        if not _is_sharded(tensor):
            tensors[name] = _stored(tensor, find)
        elif gather:
            if id(tensor) not in copies:
                copies[id(tensor)] = _whole(tensor).cpu()
            tensors[name] = _stored(copies[id(tensor)])
        else:
            tensors[name] = _noise_like(tensor)
    return Checkpoint("model", tensors, config=_config(module), module=module)


def tensor_finders(module: nn.Module) -> dict[str, Callable[[], Tensor]]:
    """For each parameter and buffer, a function that gives the one that is now in its place."""
    return {
        f"{prefix}.{leaf}".lstrip("."): _finder(module, path, leaf, tensor)
        for prefix, path, layer in _walk(module)
        for leaf, tensor in _own_tensors(layer)
    }


def saved_tensors(module: nn.Module) -> dict[str, Tensor]:
    """As in a state dict, without the hooks of one, which may call on other ranks."""
    return {
        f"{prefix}.{leaf}".lstrip("."): tensor
        for prefix, _, layer in _walk(module)
        for leaf, tensor in _own_tensors(layer)
        if leaf not in layer._non_persistent_buffers_set and not _problem(tensor)
    }


def layers_of(module: nn.Module) -> dict[str, nn.Module]:
    """Its submodules, under the names that `live_checkpoint` uses. Its own is ""."""
    return {prefix: layer for prefix, _, layer in _walk(module)}


def is_sharded(weights: Any) -> bool:
    """Whether it takes other ranks to read these modules or state dicts."""
    if "torch.distributed.tensor" not in sys.modules:
        return False
    return any(
        any(map(_is_sharded, leaf.parameters() if isinstance(leaf, nn.Module) else [leaf]))
        for leaf in pytree.tree_leaves(weights)
    )


def gathered(weights: Any) -> Any:
    """These state dicts, with a plain copy on the CPU in place of each DTensor."""
    if "torch.distributed.tensor" in sys.modules and pytree.tree_any(is_dtensor, weights):
        return pytree.tree_map(lambda x: _whole(x).cpu() if is_dtensor(x) else x, weights)
    return weights


def _walk(module: nn.Module) -> Iterator[tuple[str, str, nn.Module]]:
    """Each submodule's name without wrappers, its true path, and itself."""
    layers = dict(module.named_modules(remove_duplicate=False))
    child_counts = Counter(path.rpartition(".")[0] for path in layers if path)
    names = {"": ""}
    for path, layer in layers.items():
        if path:
            parent, _, attribute = path.rpartition(".")
            is_wrapped = is_wrapper(attribute, is_outermost=not names[parent])
            is_wrapped |= isinstance(layers[parent], nn.parallel.DistributedDataParallel)
            # Only an only child loses its name, so that no two names can meet.
            if is_wrapped and child_counts[parent] == 1:
                names[path] = names[parent]
            else:
                names[path] = f"{names[parent]}.{attribute}".lstrip(".")
        yield names[path], path, layer


def _own_tensors(layer: nn.Module) -> list[tuple[str, Tensor]]:
    own = (*layer._parameters.items(), *layer._buffers.items())
    return [(leaf, tensor) for leaf, tensor in own if tensor is not None]


def _finder(module: nn.Module, path: str, leaf: str, first: Tensor) -> Callable[[], Tensor]:
    """A function that gives the tensor that is now where `first` was, and has the same form."""
    form = _form(first)
    distributed = first if is_dtensor(first) else None

    def find() -> Tensor:
        nonlocal distributed
        # Not by getattr, which would run a parametrization that was added since.
        tensor = dict(_own_tensors(module.get_submodule(path))).get(leaf)
        if distributed is not None and tensor is not None:
            # After a forward pass alone, FSDP leaves a gathered copy, often of 16 bits, in place.
            if are_spread_alike(tensor, distributed):
                distributed = tensor
            tensor = distributed
        if tensor is None or _form(tensor) != form:
            raise InputError(
                f"{f'{path}.{leaf}'.lstrip('.')} is no longer stored as it was when rg first saw "
                "it. Prune, wrap or resize the model before handing it to rg."
            )
        return tensor

    return find


def _form(tensor: Tensor) -> object:
    has_shape = not nn.parameter.is_lazy(tensor) and not tensor.is_nested
    return (tensor.shape, _is_sharded(tensor)) if has_shape else None


def _noise_like(tensor: Tensor) -> StoredTensor:
    shape = tuple(tensor.shape)
    dtype = tensor.dtype
    device = tensor.device

    def read(index: Index) -> Tensor:
        return torch.randn(shape, generator=torch.Generator()).to(device, dtype)[index]

    return StoredTensor(shape, dtype_name(dtype), read, memory=id(tensor))


def _stored(tensor: Tensor, find: Callable[[], Tensor] | None = None) -> StoredTensor:
    """A tensor that is read through `find`, if that is given, and so follows replacements."""
    current = find or (lambda: tensor)
    dtype = dtype_name(tensor.dtype)
    problem = _problem(tensor)
    if problem:
        return StoredTensor((), dtype, lambda index: current()[index], problem=problem)

    def read(index: Index) -> Tensor:
        return _whole(current())[index]

    def gradient() -> Tensor | None:
        grad = current().grad
        return None if grad is None else _whole(grad)

    memory = memory_of(_whole(tensor))
    return StoredTensor(tuple(tensor.shape), dtype, read, memory, gradient=gradient)


def _problem(tensor: Tensor) -> str:
    if is_dtensor(tensor):
        return _problem(tensor._local_tensor)  # type: ignore[attr-defined]
    problem = why_unreadable(tensor)
    is_flattened = hasattr(tensor, "_fsdp_flattened") or hasattr(tensor, "ds_shape")
    if not problem and is_flattened and tensor.ndim == 1:
        return _FLATTENED
    return problem


def _is_sharded(value: Any) -> bool:
    if not is_dtensor(value) or _problem(value):
        return False
    sizes = zip(value.placements, value.device_mesh.shape, strict=True)
    return any(size > 1 and not placement.is_replicate() for placement, size in sizes)


def _whole(tensor: Any) -> Tensor:
    """For a sharded DTensor, this is a collective."""
    plain: Tensor = tensor.detach()
    if is_dtensor(tensor) and not _problem(tensor):
        plain = tensor.detach().full_tensor() if _is_sharded(tensor) else tensor.detach().to_local()
        plain = plain.wait() if hasattr(plain, "wait") else plain
    return plain


def _config(module: nn.Module) -> dict[str, Any]:
    """What the model would save as config.json."""
    config = getattr(layers_of(module)[""], "config", None)
    return {"config.json": config.to_dict()} if config and hasattr(config, "to_dict") else {}
