"""Checks that attention needs no scaling of its own.

muP divides the logits by the head size, where these models divide by its square root. The two
differ only by a constant as long as a wider model has more heads of the same size.
"""

import re

from torch import nn

from rgcore import InputError

_ATTENTION = re.compile("attention|attn", re.I)
_HEAD_SIZE = ("qk_head_dim", "head_dim", "head_size", "attention_head_size")  # as libraries call it


def check_head_sizes(module: nn.Module, base: nn.Module) -> None:
    """Refuse a model whose heads are not known to be the size of the base model's."""
    layers = [name for name, layer in module.named_modules() if _is_attention(layer)]
    sizes = {name: _head_size(module.get_submodule(name)) for name in layers}
    if layers and not any(sizes.values()):
        raise InputError(
            f"mup cannot tell the head size of {layers[0]}, on which the scale of its logits "
            "depends. Give that layer a head_dim attribute."
        )

    for name, size in sizes.items():
        base_size = _head_size(base.get_submodule(name))
        if size != base_size:
            raise InputError(
                f"mup: the heads of {name} have size {size}, and {base_size} in the base model. "
                "Keep that size fixed, by growing the number of heads with the width, and give "
                "the base model's number of heads in base."
            )


def _is_attention(layer: nn.Module) -> bool:
    return bool(_ATTENTION.search(type(layer).__name__))


def _head_size(layer: nn.Module) -> int | None:
    for attribute in _HEAD_SIZE:
        size = getattr(layer, attribute, None)
        if isinstance(size, int):
            return size
    return None
