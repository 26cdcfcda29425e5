"""Makes each of a model's matrices one parameter, [out, in], and says what it is.

Optimizers, interventions and spectra all expect this. The state dict keeps the names and shapes
of transformers, so saved weights load there.
"""

import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rgcore import MatrixInfo
from rgcore.kernels import linear

from .experts import Experts, unstack

# As in "model.layers.3.mlp.up_proj".
_IN_A_BLOCK = re.compile(r"\.(?P<block>[0-9]+)\.(?P<rest>.+)")
_EXPERT_NUMBER = re.compile(r"\.(expert_)?[0-9]+(?=\.|$)")
_AMONG_EXPERTS = re.compile("expert|moe")
_GAINS_FROM_ONEDNN = torch.backends.cpu.get_cpu_capability() == "AVX512"  # with AVX2 it loses


class Linear(nn.Linear):
    """A linear layer that takes rg's faster route, on CPUs where that route is faster."""

    def forward(self, input: Tensor) -> Tensor:
        if not (_GAINS_FROM_ONEDNN and input.is_cpu):
            return super().forward(input)
        # Models may change the output in place, which autograd forbids for a view that was made
        # inside the kernel. Given two axes, the kernel makes none.
        rows = input.reshape(-1, self.in_features)
        output = linear(rows, self.weight, self.bias)
        return output.view(*input.shape[:-1], self.out_features)


def adapt(module: nn.Module) -> None:
    """Change the model's layers in place. It computes the same function afterwards."""
    for path, layer in list(module.named_modules()):
        if type(layer) is nn.Linear:
            layer.__class__ = Linear
        elif type(layer) is Conv1D:
            module.set_submodule(path, _as_linear(layer))
        elif _AMONG_EXPERTS.search(f"{path} {type(layer).__name__}".lower()):
            unstack(layer)


def describe(module: Any) -> dict[str, MatrixInfo]:
    """The role, type and block of each matrix. A tied head is listed once, as the embedding."""
    layers = dict(module.named_modules())
    head = module.get_output_embeddings()
    embeddings = {id(layer.weight) for layer in layers.values() if isinstance(layer, nn.Embedding)}

    matrices = {}
    for name, parameter in module.named_parameters():
        path, _, leaf = name.rpartition(".")
        layer = layers[path]
        if parameter.ndim != 2 or not _holds_matrix(layer, leaf):
            continue
        kind, block = _type_and_block(path)
        if id(parameter) in embeddings:
            matrices[name] = MatrixInfo("embedding", kind, block)
        elif layer is head:
            matrices[name] = MatrixInfo("head", kind, block)
        else:
            matrices[name] = MatrixInfo("hidden", kind, block)
    return matrices


def _holds_matrix(layer: nn.Module, leaf: str) -> bool:
    """Whether the layer's parameter `leaf` is a weight. Some norms have gains with two axes."""
    if isinstance(layer, Experts):
        return True
    return leaf == "weight" and "norm" not in type(layer).__name__.lower()


def _type_and_block(path: str) -> tuple[str, int | None]:
    """For "model.layers.3.mlp.up_proj", ("mlp.up_proj", 3). A layer's experts share a type."""
    match = _IN_A_BLOCK.search(path)
    if match is None:
        return path.split(".")[-1], None
    return _EXPERT_NUMBER.sub("", match["rest"]), int(match["block"])


def _as_linear(layer: Any) -> nn.Module:
    """GPT-2's Conv1D is a linear layer that stores its weight as [in, out]."""
    plain = Linear(layer.nx, layer.nf, device="meta")
    plain.weight = nn.Parameter(layer.weight.detach().T.contiguous())
    plain.bias = layer.bias
    plain.register_state_dict_post_hook(_transpose_weight)
    plain.register_load_state_dict_pre_hook(_transpose_weight)
    return plain


def _transpose_weight(_layer: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    key = f"{prefix}weight"
    if key in state:
        state[key] = state[key].T
