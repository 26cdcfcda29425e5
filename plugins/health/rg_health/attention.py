"""The largest logit and the entropy of attention, from the call that a layer really makes.

By then the layer has applied its own positions, norms and scale, so none of those is rebuilt here.
Only a sample of the examples and queries is looked at, against all of their keys.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

EXAMPLES = 4
QUERIES = 64  # over all of those examples
_MASKED = -1e4  # older models add this to a logit in place of minus infinity
_SOFTMAXES = (functional.softmax, torch.softmax, Tensor.softmax)
_MULTI_HEAD = inspect.signature(functional.multi_head_attention_forward)

CALLS = frozenset(
    [functional.scaled_dot_product_attention, functional.multi_head_attention_forward, *_SOFTMAXES]
)


def attention_figures(
    function: Callable[..., Any], args: Any, kwargs: Any, is_attention_layer: bool
) -> Tensor | None:
    """For one of the `CALLS`: the largest logit, the entropy, and that of uniform attention.

    None if the call is no attention, as with the softmax of a router.
    """
    if function is functional.scaled_dot_product_attention:
        return _of_fused(*args, **kwargs)
    if function is functional.multi_head_attention_forward:
        return _of_multi_head(_MULTI_HEAD.bind(*args, **kwargs).arguments)

    scores = args[0] if args else kwargs["input"]
    axis = args[1] if len(args) > 1 else kwargs.get("dim")
    if scores.ndim < 3 or axis not in (-1, scores.ndim - 1):
        return None
    is_square = scores.shape[-1] == scores.shape[-2]
    if not (is_attention_layer or (scores.ndim == 4 and is_square)):
        return None
    if scores.ndim == 3:  # the examples and the heads share an axis
        scores = scores[None, : 16 * EXAMPLES]
    logits = scores[:EXAMPLES, ..., _queries(scores), :].float()
    # The mask has been added already, so a very low logit is taken for a hidden one.
    return _figures(logits, is_hidden=logits <= _MASKED / 2)


def _queries(tensor: Tensor) -> slice:
    """Evenly spaced positions of [examples, ..., queries, size], with the last among them."""
    count = QUERIES // min(len(tensor), EXAMPLES)
    length = tensor.shape[-2]
    stride = math.ceil(length / count)
    return slice((length - 1) % stride, None, stride)


def _of_fused(
    query: Tensor,
    key: Tensor,
    value: Tensor | None = None,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """For the arguments of `scaled_dot_product_attention`."""
    full_shape = (*query.shape[:-1], key.shape[-2])
    if attn_mask is not None:
        attn_mask = _with_heads(attn_mask.expand(full_shape))
    query = _with_heads(query)
    key = _with_heads(key)[:EXAMPLES].float()
    chosen = _queries(query)
    positions = torch.arange(query.shape[-2], device=query.device)[chosen]
    if scale is None:
        scale = query.shape[-1] ** -0.5
    query = query[:EXAMPLES, :, chosen].float() * scale

    # The heads that share a key head are joined: [examples, key heads, group * queries, size].
    grouped = query.unflatten(1, (key.shape[1], -1)).flatten(2, 3)
    logits = (grouped @ key.mT).view(*query.shape[:-1], -1)

    is_hidden = logits.new_zeros((), dtype=torch.bool)
    if is_causal:
        is_hidden = torch.arange(key.shape[-2], device=key.device) > positions[:, None]
    if attn_mask is not None:
        mask = attn_mask[:EXAMPLES, :, chosen]
        if mask.dtype == torch.bool:
            is_hidden = is_hidden | ~mask
        else:
            is_hidden = is_hidden | (mask <= _MASKED / 2)
            logits = logits + mask
    return _figures(logits, is_hidden)


def _with_heads(tensor: Tensor) -> Tensor:
    """As [examples, heads, time, size]."""
    if tensor.ndim == 2:
        return tensor[None, None]
    if tensor.ndim == 3:
        return tensor[:, None]
    return tensor.flatten(1, -3)


def _of_multi_head(call: dict[str, Any]) -> Tensor:
    """For the arguments of the function behind nn.MultiheadAttention, which hides its own calls."""
    heads = call["num_heads"]
    if call.get("use_separate_proj_weight"):
        weights = [call["q_proj_weight"], call["k_proj_weight"]]
    else:
        weights = call["in_proj_weight"].chunk(3)[:2]
    biases = [None, None]
    if call["in_proj_bias"] is not None:
        biases = call["in_proj_bias"].chunk(3)[:2]

    projected = []
    for inputs, weight, bias in zip((call["query"], call["key"]), weights, biases, strict=True):
        inputs = inputs.view(len(inputs), -1, inputs.shape[-1])  # [time, examples, size]
        outputs = functional.linear(inputs[:, :EXAMPLES].to(weight.dtype), weight, bias)
        projected.append(outputs.unflatten(2, (heads, -1)).permute(1, 2, 0, 3))
    query, key = projected

    examples = len(query)
    mask = query.new_zeros((), dtype=torch.float32)
    if call.get("attn_mask") is not None:
        given = _additive(call["attn_mask"])
        mask = given if given.ndim == 2 else given.unflatten(0, (-1, heads))[:examples]
    if call.get("key_padding_mask") is not None:
        padding = _additive(call["key_padding_mask"]).view(-1, 1, 1, key.shape[-2])
        mask = mask + padding[:examples]
    return _of_fused(query, key, attn_mask=mask)


def _additive(mask: Tensor) -> Tensor:
    """In nn.MultiheadAttention, a true entry hides its key."""
    return torch.where(mask, -math.inf, 0.0) if mask.dtype == torch.bool else mask.float()


def _figures(logits: Tensor, is_hidden: Tensor) -> Tensor:
    """The three figures of logits [..., keys]. A query that sees no key does not count."""
    is_hidden = is_hidden.expand_as(logits)
    logits = logits.masked_fill(is_hidden, -math.inf)
    visible = logits.shape[-1] - is_hidden.sum(-1)
    counts = visible > 0
    queries = counts.sum()

    entropies = torch.special.entr(logits.softmax(-1)).sum(-1)
    entropy = torch.where(counts, entropies, 0).sum() / queries.clamp_min(1)
    uniform = visible.clamp_min(1).log().sum() / queries.clamp_min(1)
    largest = torch.where(queries > 0, logits.amax(), 0)
    return torch.stack([largest, entropy, uniform.float()])
