"""Which parameters of a module are matrices, and the role of each."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rgcore import InputError, MatrixInfo, select

_IN_A_BLOCK = re.compile(r"(?:^|\.)([0-9]+)\.(.+)")
_TABLE = re.compile(r"(^|_)(pos|position|positions|positional|emb|embed|embeddings?|tokens?)($|_)")
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_NORMS = (nn.LayerNorm, nn.RMSNorm)


class OrderOfUse(TorchFunctionMode):
    """Notes each parameter that a forward pass computes with."""

    def __init__(self) -> None:
        super().__init__()
        self.used: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor):  # so it has not merely asked for a shape
            given = (*args, *(kwargs or {}).values())
            self.used += [each for each in given if isinstance(each, nn.Parameter)]
        return result


def with_roles(
    module: nn.Module, found: Mapping[str, MatrixInfo], stated: Mapping[Any, Sequence[str]]
) -> dict[str, MatrixInfo]:
    """The matrices that were `found`, with the roles that a spec has `stated` by globs."""
    parameters, matrices = dict(module.named_parameters()), dict(found)
    candidates, roles = [x for x in parameters if parameters[x].ndim > 1], dict[str, Any]()
    for role, globs in stated.items():
        for name in select(candidates, globs, f"model.roles.{role}"):
            if roles.setdefault(name, role) != role:
                raise InputError(f"model.roles: {name} is both {roles[name]} and {role}.")
            if role == "none":
                matrices.pop(name, None)
            else:
                matrices[name] = attrs.evolve(matrices.get(name) or _info(name, role), role=role)
    if not matrices:
        raise InputError(f"model: {type(module).__name__} has no weight matrix to analyse.")
    return matrices


def inferred_matrices(
    module: nn.Module, used: Sequence[Tensor], outputs: int
) -> dict[str, MatrixInfo]:
    """The head is the last matrix to be used, if it has a side as wide as the logits."""
    embeddings = (x for x in module.modules() if isinstance(x, nn.Embedding | nn.EmbeddingBag))
    tables: set[Tensor] = {layer.weight for layer in embeddings}
    names: dict[Tensor, str] = {}
    for name, parameter in module.named_parameters():
        path, _, leaf = name.rpartition(".")
        if _is_matrix(parameter, module.get_submodule(path)):
            names[parameter] = name
            if _TABLE.search(leaf):
                tables.add(parameter)
    order = [parameter for parameter in used if parameter in names] or list(names)
    head = order[-1] if order and outputs in order[-1].shape[:2] else None
    return {
        name: _info(name, "embedding" if p in tables else "head" if p is head else "hidden")
        for p, name in names.items()
    }


def _is_matrix(parameter: Tensor, layer: nn.Module) -> bool:
    """Of more than two axes, only a convolution's are known to flatten to [outputs, inputs]."""
    if nn.parameter.is_lazy(parameter):
        raise InputError(f"model: a {type(layer).__name__} has no size yet. Give it one.")
    has_shape = parameter.ndim == 2 or (parameter.ndim > 2 and isinstance(layer, _CONVOLUTIONS))
    return has_shape and not isinstance(layer, _NORMS) and 1 < len(parameter) < parameter.numel()


def _info(name: str, role: Any) -> MatrixInfo:
    """blocks.3.attn.q.weight is of the type attn.q, in block 3."""
    layer = name.removesuffix(".weight")
    found = _IN_A_BLOCK.search(layer)
    return MatrixInfo(role, found[2], int(found[1])) if found else MatrixInfo(role, layer)
