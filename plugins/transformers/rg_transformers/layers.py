"""Makes each of a model's matrices one parameter, [out, in], and says what it is.

Optimizers, interventions and spectra all expect that. The state dict keeps the names and shapes
of transformers, so saved weights load there.
"""

import functools
import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rgcore import MatrixInfo
from rgcore.kernels import linear

_IN_A_BLOCK = re.compile(r"\.([0-9]+)\.(.+)")
_NUMBER = re.compile(r"\.(expert_)?[0-9]+(?=\.|$)")  # of an expert
_GAINS_FROM_ONEDNN = torch.backends.cpu.get_cpu_capability() == "AVX512"  # with AVX2 it loses
_AMONG_EXPERTS = re.compile("expert|moe")


class Linear(nn.Linear):
    """On rg's faster route. Models may change its output in place."""

    def forward(self, input: Tensor) -> Tensor:
        if not (_GAINS_FROM_ONEDNN and input.is_cpu):
            return super().forward(input)
        # Autograd forbids that of a view made inside the kernel, and two axes need none.
        rows = input.reshape(-1, self.in_features)
        return linear(rows, self.weight, self.bias).view(*input.shape[:-1], self.out_features)


class Experts(nn.ParameterList):
    """The matrices of a stack of experts, each a parameter of its own."""

    def __init__(self, stack: Tensor, transposed: bool) -> None:
        members = (stack.mT if transposed else stack).detach()
        super().__init__([x.clone(memory_format=torch.contiguous_format) for x in members])
        self.transposed = transposed

    def stacked(self) -> Tensor:
        return torch.stack([x.T if self.transposed else x for x in self])


def adapt(module: nn.Module) -> None:
    """It computes the same function afterwards."""
    for path, layer in list(module.named_modules()):
        if type(layer) is nn.Linear:
            layer.__class__ = Linear
        elif type(layer) is Conv1D:
            module.set_submodule(path, _as_linear(layer))
        elif _AMONG_EXPERTS.search(f"{path} {type(layer).__name__}".lower()):
            _unstack(layer)


def describe(module: Any) -> dict[str, MatrixInfo]:
    """A tied head is listed once, as the embedding."""
    layers, head = dict(module.named_modules()), module.get_output_embeddings()
    tables = {id(x.weight) for x in layers.values() if isinstance(x, nn.Embedding)}
    matrices = {}
    for name, parameter in module.named_parameters():
        path, _, leaf = name.rpartition(".")
        layer, found = layers[path], _IN_A_BLOCK.search(path)
        is_weight = leaf == "weight" and "norm" not in type(layer).__name__.lower()
        if parameter.ndim != 2 or not (is_weight or isinstance(layer, Experts)):
            continue
        about = (_NUMBER.sub("", found[2]), int(found[1])) if found else (path.split(".")[-1], None)
        if id(parameter) in tables:
            matrices[name] = MatrixInfo("embedding", *about)
        else:
            matrices[name] = MatrixInfo("head" if layer is head else "hidden", *about)
    return matrices


def _as_linear(layer: Any) -> nn.Module:
    """GPT-2's Conv1D is a linear layer that stores its weight as [in, out]."""
    plain = Linear(layer.nx, layer.nf, device="meta")
    plain.weight, plain.bias = nn.Parameter(layer.weight.detach().T.contiguous()), layer.bias
    plain.register_state_dict_post_hook(_transpose)
    plain.register_load_state_dict_pre_hook(_transpose)
    return plain


def _transpose(_layer: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    if (key := f"{prefix}weight") in state:
        state[key] = state[key].T


def _unstack(layer: nn.Module) -> None:
    if isinstance(layer, nn.Conv1d):
        return
    for name, stack in list(layer.named_parameters(recurse=False)):
        if stack.ndim == 3 and min(stack.shape[1:]) > 1:
            transposed = _has_inputs_first(layer)
            delattr(layer, name)
            layer.add_module(name, Experts(stack, transposed))
            layer.register_forward_pre_hook(functools.partial(_show_stack, name))
            layer.register_forward_hook(functools.partial(_hide_stack, name), always_call=True)
            layer.register_state_dict_post_hook(functools.partial(_save_stack, name))
            layer.register_load_state_dict_pre_hook(functools.partial(_load_stack, name))


def _has_inputs_first(layer: nn.Module) -> bool:
    return getattr(layer, "is_transposed", type(layer).__name__.startswith(("Llama4", "Aria")))


def _experts(layer: nn.Module, name: str) -> Any:
    return layer._modules[name]


def _show_stack(name: str, layer: nn.Module, *_: object) -> None:
    """While the layer runs, an attribute hides the submodule of the same name."""
    vars(layer)[name] = _experts(layer, name).stacked()


def _hide_stack(name: str, layer: nn.Module, *_: object) -> None:
    vars(layer).pop(name, None)


def _save_stack(name: str, layer: nn.Module, state: Any, prefix: str, *_: object) -> None:
    for index in range(len(experts := _experts(layer, name))):
        del state[f"{prefix}{name}.{index}"]
    state[prefix + name] = experts.stacked().detach()


def _load_stack(name: str, layer: nn.Module, state: Any, prefix: str, *_: object) -> None:
    transposed = _experts(layer, name).transposed
    for index, matrix in enumerate(state.pop(prefix + name, ())):
        state[f"{prefix}{name}.{index}"] = matrix.T if transposed else matrix
