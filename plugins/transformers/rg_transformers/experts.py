"""Gives each expert of a mixture a parameter of its own.

transformers stores a layer's experts as one stack, [experts, out, in]. Here the stack becomes a
submodule of the same name, with a parameter for each expert. Hooks make the stack again wherever
transformers expects it: while the layer runs, and in the state dict.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn


class Experts(nn.ParameterList):
    """The matrices of a stack of experts, each a parameter of shape [out, in]."""

    def __init__(self, stack: Tensor, is_transposed: bool) -> None:
        matrices = stack.detach()
        if is_transposed:
            matrices = matrices.mT
        copies = [matrix.clone(memory_format=torch.contiguous_format) for matrix in matrices]
        super().__init__(copies)
        self.is_transposed = is_transposed

    def stacked(self) -> Tensor:
        """The stack as transformers lays it out. Gradients flow back to the experts."""
        if self.is_transposed:
            return torch.stack([matrix.T for matrix in self])
        return torch.stack(list(self))


def unstack(layer: nn.Module) -> None:
    """Replace each of the layer's own stacks of matrices by `Experts`."""
    if isinstance(layer, nn.Conv1d):  # its kernel has three axes too
        return
    for name, stack in list(layer.named_parameters(recurse=False)):
        if stack.ndim != 3 or min(stack.shape[1:]) <= 1:
            continue
        experts = Experts(stack, _has_inputs_first(layer))
        delattr(layer, name)
        layer.add_module(name, experts)
        layer.register_forward_pre_hook(functools.partial(_show_stack, name))
        layer.register_forward_hook(functools.partial(_hide_stack, name), always_call=True)
        layer.register_state_dict_post_hook(functools.partial(_save_stack, name))
        layer.register_load_state_dict_pre_hook(functools.partial(_load_stack, name))


def _has_inputs_first(layer: nn.Module) -> bool:
    """Whether the layer's stacks are [experts, in, out]. Two families do not say so themselves."""
    is_known_transposed = type(layer).__name__.startswith(("Llama4", "Aria"))
    return getattr(layer, "is_transposed", is_known_transposed)


def _experts(layer: nn.Module, name: str) -> Any:
    """The submodule, even while the stack hides it."""
    return layer._modules[name]


def _show_stack(name: str, layer: nn.Module, *_: object) -> None:
    """While the layer runs, an attribute hides the submodule of the same name."""
    vars(layer)[name] = _experts(layer, name).stacked()


def _hide_stack(name: str, layer: nn.Module, *_: object) -> None:
    vars(layer).pop(name, None)


def _save_stack(name: str, layer: nn.Module, state: Any, prefix: str, *_: object) -> None:
    """In a state dict that is being made, put the stack in place of the experts."""
    experts = _experts(layer, name)
    for index in range(len(experts)):
        del state[f"{prefix}{name}.{index}"]
    state[prefix + name] = experts.stacked().detach()


def _load_stack(name: str, layer: nn.Module, state: Any, prefix: str, *_: object) -> None:
    """In a state dict that is being loaded, put the experts in place of the stack."""
    is_transposed = _experts(layer, name).is_transposed
    stack = state.pop(prefix + name, ())
    for index, matrix in enumerate(stack):
        state[f"{prefix}{name}.{index}"] = matrix.T if is_transposed else matrix
