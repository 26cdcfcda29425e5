"""Which parameters of a module are matrices, and the role of each, for a model that lists none."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..base.errors import InputError, is_out_of_memory
from .training import DataInfo, MatrixInfo, Model

_TABLE = re.compile(r"(^|_)(pos|position|positions|positional|emb|embed|embeddings?|tokens?)($|_)")
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_NORMS = (nn.LayerNorm, nn.RMSNorm)


class _OrderOfUse(TorchFunctionMode):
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


def trial_pass(model: Model, data: DataInfo) -> tuple[Tensor | None, list[Tensor]]:
    """The logits of one example, and the parameters in order of use. It sizes lazy layers."""
    module = model.module
    dtype = torch.long if data.kind == "tokens" else None
    inputs = torch.zeros(1, *data.batch_shape, dtype=dtype)
    modes = {layer: layer.training for layer in module.modules()}
    is_lazy = any(map(nn.parameter.is_lazy, module.parameters()))  # and so draws its weights now
    module.eval()
    try:
        with (
            torch.no_grad(),
            torch.random.fork_rng([], enabled=not is_lazy),
            _OrderOfUse() as order,
        ):
            logits = model.module_logits(inputs)
    except Exception as error:  # it may take other batches; if not, the first step says so
        if is_out_of_memory(error):
            raise
        return None, []
    finally:
        for layer, mode in modes.items():
            layer.training = mode
    has_logits = isinstance(logits, Tensor) and logits.ndim > 0
    return (logits if has_logits else None), order.used


def inferred_matrices(
    module: nn.Module, used: Sequence[Tensor], outputs: int
) -> dict[str, MatrixInfo]:
    """The head is the last matrix to be used, if it has a side as wide as the logits."""
    tables: set[Tensor] = set()  # of embeddings, by their layer's class or their own name
    for layer in module.modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            tables.add(layer.weight)

    names: dict[Tensor, str] = {}
    for name, parameter in module.named_parameters():
        path, _, leaf = name.rpartition(".")
        if _is_matrix(parameter, module.get_submodule(path)):
            names[parameter] = name
            if _TABLE.search(leaf):
                tables.add(parameter)

    order = [parameter for parameter in used if parameter in names]
    if not order:  # the trial pass has failed, so the order of definition has to do
        order = list(names)
    head = None
    if order and outputs in order[-1].shape[:2]:
        head = order[-1]

    matrices = {}
    for matrix, name in names.items():
        if matrix in tables:
            matrices[name] = MatrixInfo.named(name, "embedding")
        elif matrix is head:
            matrices[name] = MatrixInfo.named(name, "head")
        else:
            matrices[name] = MatrixInfo.named(name, "hidden")
    return matrices


def _is_matrix(parameter: Tensor, layer: nn.Module) -> bool:
    """Of more than two axes, only a convolution's are known to flatten to [outputs, inputs]."""
    if nn.parameter.is_lazy(parameter):
        raise InputError(f"model: a {type(layer).__name__} has no size yet. Give it one.")
    if parameter.ndim < 2 or isinstance(layer, _NORMS):
        return False
    if parameter.ndim > 2 and not isinstance(layer, _CONVOLUTIONS):
        return False
    rows = len(parameter)
    return 1 < rows < parameter.numel()  # a single row or column is a vector
