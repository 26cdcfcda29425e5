"""The trained matrices of a live model, and how to read their weights and gradients.

They are the run's own matrices, wherever one is a part or a rearrangement of a single parameter.
Any other matrix, such as the product of a LoRA adapter, is followed as the parameters that make it,
since those are what the optimizer moves.
"""

import re
from collections.abc import Callable, Iterable

import attrs
import torch
from torch import Tensor, nn

from rg_inspect.modules import layers_of, tensor_finders
from rg_inspect.shards import is_dtensor
from rgcore import MatrixRef, StoredTensor, View, Whole

_IN_A_BLOCK = re.compile(r"(?:^|\.)([0-9]+)\.(.+?)(?:\.weight)?$")
_NAME_OF_A_HEAD = re.compile(r"(^|[._])(head|classifier)\.weight$")


@attrs.frozen(eq=False)
class Followed:
    """One matrix whose health is followed."""

    name: str
    type: str | None
    block: int | None
    role: str | None
    source: str  # the name of its parameter
    parameter: Callable[[], Tensor]  # looks that up anew, since a job may replace it
    entries: int  # of the parameter
    view: View

    def part_of(self, whole: Tensor) -> Tensor:
        """This matrix [out, in], from all of its parameter's weights or gradient."""
        if not isinstance(self.view, Whole):
            part = self.view.read({self.source: StoredTensor.of(whole)})
            assert isinstance(part, Tensor)
            whole = part
        return whole.flatten(1)


def followed_matrices(model: nn.Module, matrices: Iterable[MatrixRef]) -> list[Followed]:
    """All that could be trained, in the order of the model's parameters."""
    by_source: dict[str | None, list[MatrixRef]] = {}
    for matrix in matrices:
        by_source.setdefault(_source_of(matrix.view), []).append(matrix)

    layers = layers_of(model)
    finders = tensor_finders(model)
    seen = {id(finders[name]()) for name in by_source if name in finders}
    followed = []
    for name, find in finders.items():
        parameter = find()
        if not _can_be_trained(parameter):
            continue
        parts = by_source.get(name, [])
        if not parts and id(parameter) not in seen and _is_plain_matrix(name, parameter):
            parts = [_whole_matrix(name, parameter)]
        seen.add(id(parameter))  # a tied parameter is followed once

        layer = layers[name.rpartition(".")[0]]
        for part in parts:
            entry = Followed(
                name=part.name,
                type=part.type,
                block=part.block,
                role=_role(part, layer),
                source=name,
                parameter=find,
                entries=parameter.numel(),
                view=part.view,
            )
            followed.append(entry)
    return followed


def place_of(name: str) -> tuple[str | None, int | None]:
    """The type and the block that a name gives, such as ("mlp.up", 3) for layers.3.mlp.up."""
    found = _IN_A_BLOCK.search(name)
    if found is None or found[2] == "weight":
        return None, None
    return found[2], int(found[1])


def whole_of(tensor: Tensor) -> Tensor:
    """All of a parameter or gradient. If it is sharded, every rank must ask at the same time."""
    tensor = tensor.detach()
    if is_dtensor(tensor):
        tensor = tensor.full_tensor()  # type: ignore[attr-defined]
    return tensor.to_dense() if tensor.is_sparse else tensor


def _source_of(view: View) -> str | None:
    """The one tensor that a view slices or rearranges, if that is all it does."""
    while hasattr(view, "source"):
        view = view.source
    return view.name if isinstance(view, Whole) else None


def _can_be_trained(tensor: Tensor) -> bool:
    if not isinstance(tensor, nn.Parameter) or nn.parameter.is_lazy(tensor):
        return False
    return tensor.is_floating_point() and not tensor.is_meta and tensor.layout == torch.strided


def _is_plain_matrix(name: str, parameter: Tensor) -> bool:
    if parameter.ndim < 2 or parameter.numel() == 0:
        return False
    if "lora_" in name:  # even one of rank 1, or of a convolution
        return True
    return parameter.ndim == 2 and min(parameter.shape) > 1


def _whole_matrix(name: str, parameter: Tensor) -> MatrixRef:
    layer_type, block = place_of(name)
    return MatrixRef(name, tuple(parameter.shape), "", Whole(name), type=layer_type, block=block)


def _role(matrix: MatrixRef, layer: nn.Module) -> str | None:
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag) or matrix.role == "embedding":
        return "embedding"
    if "lora_" in matrix.name:
        return "adapter"
    if "expert" in matrix.name:
        return "expert"
    if matrix.role == "head" or _NAME_OF_A_HEAD.search(matrix.name):
        return "head"
    return None
