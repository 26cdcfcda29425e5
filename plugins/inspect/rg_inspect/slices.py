"""Recognises tensor parallelism that keeps plain slices of a matrix, and not DTensors.

A slice looks like a whole matrix, and has another spectrum. How the slices of a fused weight are
interleaved is up to each model's code, so rg refuses them, as it does their files.
"""

import sys
from collections.abc import Mapping

from torch import distributed, nn

from rgcore.base.errors import InputError

from .shards import is_dtensor

# For the size of a layer's slice, the attributes that may hold its whole size.
_WHOLE_SIZES = {
    "output_size_per_partition": ("output_size", "out_features"),
    "input_size_per_partition": ("input_size", "in_features"),
    "num_embeddings_per_partition": ("num_embeddings",),
    "embedding_dim_per_partition": ("embedding_dim",),
}


def refuse_slices(layers: Mapping[str, nn.Module]) -> None:
    """Raises if any of these layers, which are given by name, holds only part of its weight."""
    if not (distributed.is_available() and distributed.is_initialized()):
        return
    if distributed.get_world_size() == 1:
        return
    for name, layer in layers.items():
        if _is_sliced(layer):
            raise InputError(
                f"{name or 'The model'} holds one rank's slice of a tensor-parallel layer, and a "
                "slice has another spectrum than the whole matrix. Use DTensors for tensor "
                "parallelism, or merge the ranks' checkpoints and inspect the result."
            )


def _is_sliced(layer: nn.Module) -> bool:
    matrices = [each for each in layer.parameters(recurse=False) if _is_matrix(each)]
    if not matrices:
        return False

    # The layers of Megatron and fairscale state both sizes.
    own = vars(layer)
    sizes = [
        (own[part], own[whole])
        for part, wholes in _WHOLE_SIZES.items()
        for whole in wholes
        if part in own and whole in own
    ]
    if sizes:
        return any(part != whole for part, whole in sizes)

    # Others carry a mark, and do so even in a job that is only data-parallel.
    is_marked = any(getattr(each, "tensor_model_parallel", False) for each in matrices)
    plan = own.get("_hf_tp_plan") or ""  # of transformers, in releases that keep plain slices
    if "colwise" in plan or "rowwise" in plan:
        is_marked |= not all(map(is_dtensor, matrices))
    return is_marked and _slice_count(layer) != 1


def _slice_count(layer: nn.Module) -> int | None:
    """The size of the layer's tensor-parallel group, if that can be told."""
    own = vars(layer)
    for name in ("tp_size", "tp_world_size"):  # Transformer Engine's and DeepSpeed's
        if name in own:
            return own[name]
    for name in ("tp_group", "_hf_device_mesh"):
        if own.get(name) is not None:
            return own[name].size()
    megatron = sys.modules.get("megatron.core.parallel_state")
    if megatron and megatron.model_parallel_is_initialized():
        return megatron.get_tensor_model_parallel_world_size()
    return None


def _is_matrix(parameter: nn.Parameter) -> bool:
    return not nn.parameter.is_lazy(parameter) and parameter.ndim > 1
