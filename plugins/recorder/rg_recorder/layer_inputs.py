"""The inputs of linear layers, for a spectrum of activations.

They are taken from the job's own forward pass in a sampled step, so no further pass is run. The
hook is torch's global one, since one on a layer would be copied and pickled with the model.
"""

import re
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from rg_health.passes import is_compiled
from rg_inspect.modules import layers_of
from rgcore import MatrixRef

INPUTS = re.compile(r"inputs\.([0-9]+)")  # the name of so many rows of a layer's inputs


class LayerInputs:
    """Keeps each layer's first inputs of a step, as far as the `published` tensors need them."""

    def __init__(
        self, model: nn.Module, matrices: Iterable[MatrixRef], published: Collection[str]
    ) -> None:
        self._model = model
        counts = [int(found[1]) for found in map(INPUTS.fullmatch, published) if found]
        self._most_rows = max(counts, default=0)
        self._layers: dict[str, nn.Module] = {}  # by matrix
        self._seen: dict[nn.Module, list[Tensor]] = {}  # each [rows, features]
        self._hook: RemovableHandle | None = None

        layers = layers_of(model) if counts else {}
        for matrix in matrices:
            layer = layers.get(matrix.name.rpartition(".")[0])
            if layer is not None and _is_linear(layer):
                self._layers[matrix.name] = layer

    def expect(self, is_sampled: bool) -> None:
        """Forget what has been seen, and look at the next step only if it is to be sampled."""
        self._seen = {}
        if self._hook:
            self._hook.remove()
            self._hook = None
        if is_sampled and self._layers and not is_compiled(self._model):
            self._seen = {layer: [] for layer in self._layers.values()}
            self._hook = register_module_forward_pre_hook(self._keep)

    def of(self, matrix: str, rows: int) -> Tensor | None:
        """The first rows that the matrix's layer has had, if it has run."""
        layer = self._layers.get(matrix)
        parts = self._seen.get(layer) if layer is not None else None
        return torch.cat(parts)[:rows] if parts else None

    def _keep(self, layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling() or layer not in self._seen:
            return
        is_training = layer.training or torch.is_grad_enabled()
        if not (is_training and inputs and type(inputs[0]) is Tensor):
            return
        if _is_recomputing():
            return
        parts = self._seen[layer]
        missing = self._most_rows - sum(len(part) for part in parts)
        if missing > 0:
            rows = inputs[0].detach().reshape(-1, inputs[0].shape[-1])
            parts.append(rows[:missing].clone())


def _is_recomputing() -> bool:
    """Whether activation checkpointing is running a layer again, within the backward pass."""
    return bool(torch._C._current_graph_task_id() != -1)


def _is_linear(layer: nn.Module) -> bool:
    # Conv1D is transformers' name for a linear layer that is stored transposed.
    return hasattr(layer, "in_features") or type(layer).__name__ == "Conv1D"
