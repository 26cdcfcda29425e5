"""A live module as a checkpoint, and tensors that are spread over several processes."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ..base.errors import InputError
from ..plugin.weights import Checkpoint, StoredTensor, dtype_name

_WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_FLATTENED = "it is a flat shard of a sharded model. Gather the full weights first"


def live_checkpoint(module: nn.Module) -> Checkpoint:
    """Its tensors are looked up anew at each read, since a loop may replace its parameters.

    Sharded ones are gathered here and now instead, because every rank must gather them in the
    same order, and reads come from several threads.
    """
    tensors, copies = {}, dict[int, Tensor]()
    for prefix, path, layer in _walk(module):
        for leaf, tensor in _own_tensors(layer):
            name = f"{prefix}.{leaf}" if prefix else leaf
            if _is_sharded(tensor):
                if id(tensor) not in copies:
                    copies[id(tensor)] = _whole(tensor).cpu()
                tensors[name] = _stored(copies[id(tensor)])
            else:
                tensors[name] = _stored(tensor, _finder(module, path, leaf, tensor))
    return Checkpoint("model", tensors, config=_config(module), module=module)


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
    if "torch.distributed.tensor" in sys.modules and pytree.tree_any(_is_dtensor, weights):
        return pytree.tree_map(lambda x: _whole(x).cpu() if _is_dtensor(x) else x, weights)
    return weights


def _walk(module: nn.Module) -> Iterator[tuple[str, str, nn.Module]]:
    """Each submodule's name without wrappers, its true path, and itself."""
    layers, names = dict(module.named_modules(remove_duplicate=False)), {"": ""}
    children = Counter(path.rpartition(".")[0] for path in layers if path)
    for path, layer in layers.items():
        if path:
            parent, _, leaf = path.rpartition(".")
            is_wrapped = leaf in _WRAPPED or (leaf == "module" and not names[parent])
            is_wrapped |= isinstance(layers[parent], nn.parallel.DistributedDataParallel)
            is_dropped = is_wrapped and children[parent] == 1  # so no two names can meet
            names[path] = names[parent] if is_dropped else f"{names[parent]}.{leaf}".lstrip(".")
        yield names[path], path, layer


def _own_tensors(layer: nn.Module) -> list[tuple[str, Tensor]]:
    own = (*layer._parameters.items(), *layer._buffers.items())
    return [(leaf, tensor) for leaf, tensor in own if tensor is not None]


def _finder(module: nn.Module, path: str, leaf: str, first: Tensor) -> Callable[[], Tensor]:
    shape = None if nn.parameter.is_lazy(first) else first.shape

    def find() -> Tensor:
        # Not by getattr, which would run a parametrization that was added since.
        tensor = dict(_own_tensors(module.get_submodule(path))).get(leaf)
        if tensor is None or tensor.shape != shape or _is_sharded(tensor):
            raise InputError(
                f"{f'{path}.{leaf}'.lstrip('.')} is no longer stored as it was when rg first saw "
                "it. Prune, wrap or resize the model before handing it to rg."
            )
        return tensor

    return find


def _stored(tensor: Tensor, find: Callable[[], Tensor] | None = None) -> StoredTensor:
    now, dtype = find or (lambda: tensor), dtype_name(tensor.dtype)
    if problem := _problem(tensor):
        return StoredTensor((), dtype, lambda index: now()[index], problem=problem)
    local = _whole(tensor)
    # The same whichever way round two names see it.
    memory = local.device, local.data_ptr(), *sorted(zip(local.stride(), local.shape, strict=True))
    return StoredTensor(
        tuple(tensor.shape),
        dtype,
        lambda index: _whole(now())[index],
        memory,
        gradient=lambda: None if (gradient := now().grad) is None else _whole(gradient),
    )


def _problem(tensor: Tensor) -> str:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return "it holds no data"
    if tensor.layout != torch.strided or tensor.is_nested:
        return "it is not a dense tensor"
    if tensor.ndim == 1 and (hasattr(tensor, "_fsdp_flattened") or hasattr(tensor, "ds_shape")):
        return _FLATTENED
    if _is_dtensor(tensor):
        return _problem(tensor._local_tensor)  # type: ignore[attr-defined]
    for cls in set(type(tensor).__mro__) - set(nn.Parameter.__mro__):
        if vars(cls).keys() & {"__torch_dispatch__", "__torch_function__"}:
            return f"it is a {type(tensor).__name__}, which rg cannot read. Make it a plain tensor"
    return ""


def _is_dtensor(value: Any) -> bool:
    library = sys.modules.get("torch.distributed.tensor")  # slow to import, and else there is none
    return library is not None and isinstance(value, library.DTensor)


def _is_sharded(value: Any) -> bool:
    if not _is_dtensor(value) or _problem(value):
        return False
    sizes = zip(value.placements, value.device_mesh.shape, strict=True)
    return any(size > 1 and not placement.is_replicate() for placement, size in sizes)


def _whole(tensor: Any) -> Tensor:
    """For a sharded DTensor, this is a collective."""
    plain: Tensor = tensor.detach()
    if _is_dtensor(tensor) and not _problem(tensor):
        plain = tensor.detach().full_tensor() if _is_sharded(tensor) else tensor.detach().to_local()
        plain = plain.wait() if hasattr(plain, "wait") else plain
    return plain


def _config(module: nn.Module) -> dict[str, Any]:
    """What the model would save as config.json."""
    config = getattr(layers_of(module)[""], "config", None)
    return {"config.json": config.to_dict()} if config and hasattr(config, "to_dict") else {}
