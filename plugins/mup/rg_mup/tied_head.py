"""The output multiplier of a model whose head is its embedding.

The shared matrix must keep an embedding's scale, so muP divides the logits by the growth in width.
Dividing the last norm's parameters, and their rates, does the same under Adam. It adds nothing to
the model, so the saved weights load into an ordinary one.
"""

import torch
from torch import nn

from rgcore import InputError, Model

TRIAL_TOKENS = [[0, 1]]


def tied_matrix(model: Model) -> str | None:
    """The name of the embedding that a linear layer also uses, if there is one."""
    layers = model.module.modules()
    linear_weights = {id(layer.weight) for layer in layers if isinstance(layer, nn.Linear)}
    for name, parameter in model.module.named_parameters():
        if model.role(name) == "embedding" and id(parameter) in linear_weights:
            return name
    return None


def output_gains(base: Model) -> list[str]:
    """The parameters of the norm just before the head. It is found by trial, in the base model."""
    base.module.eval()
    for path, layer in reversed(list(base.module.named_modules())):
        parameters = dict(layer.named_parameters(path, recurse=False))
        is_norm = "norm" in type(layer).__name__.lower()
        if is_norm and parameters and _scales_logits(base, list(parameters.values())):
            return list(parameters)
    raise InputError(
        "mup cannot scale this model's logits: its head is tied to its embedding, and no norm's "
        "gain multiplies them. Untie the head."
    )


@torch.no_grad()
def _scales_logits(model: Model, parameters: list[nn.Parameter]) -> bool:
    """Whether doubling these doubles the logits. A power of two is undone without rounding."""
    tokens = torch.tensor(TRIAL_TOKENS)
    before = model.module_logits(tokens)
    for parameter in parameters:
        parameter.mul_(2)
    after = model.module_logits(tokens)
    for parameter in parameters:
        parameter.div_(2)
    return torch.allclose(after, 2 * before, rtol=1e-3, atol=1e-6)
