"""The largest logit of each head, taken from the attention that a layer really computes.

By then the layer has applied its own positions, scale and mask, so none of those is rebuilt here.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# How many logits exist at a time.
CPU_BLOCK = 2**20
GPU_BLOCK = 2**26
SOFTMAXES = (functional.softmax, torch.softmax, Tensor.softmax)


class Interceptor(TorchFunctionMode):
    """Looks at the arguments of each call that turns logits into attention."""

    def __init__(self, heads: int) -> None:
        super().__init__()
        self._heads = heads
        self.found: list[Tensor] = []  # each head's largest logit, for each such call

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention:
            query = args[0] if args else kwargs["query"]
            if query.ndim == 4 and query.shape[1] == self._heads:
                self.found.append(largest_logits(*args, **kwargs))
        elif func in SOFTMAXES:
            scores = args[0] if args else kwargs["input"]
            if self._are_logits(scores):
                largest = scores.detach().amax((-2, -1)).view(-1, self._heads)  # [examples, heads]
                self.found.append(largest.amax(0))
        return func(*args, **kwargs)

    def _are_logits(self, scores: Tensor) -> bool:
        """Whether the shape is [examples, heads, time, time] or [examples * heads, time, time]."""
        if scores.ndim not in (3, 4) or scores.shape[-2] != scores.shape[-1]:
            return False
        if scores.ndim == 4:
            return scores.shape[1] == self._heads
        return len(scores) % self._heads == 0


@torch.no_grad()
def largest_logits(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Each head's largest logit, for the arguments of `scaled_dot_product_attention`.

    The logits are made in blocks of a few examples and a few queries, to bound the memory.
    """
    examples, heads, queries, head_size = query.shape
    _, key_heads, keys, _ = key.shape
    budget = CPU_BLOCK if query.is_cpu else GPU_BLOCK
    # Under a causal mask, short blocks leave out nearly half of the products.
    short_block = max(64, queries // 8)
    block_queries = max(1, min(budget // (heads * keys), short_block))
    block_examples = max(1, budget // (heads * keys * block_queries))

    if scale is None:
        scale = head_size**-0.5
    query = query * scale
    key = key.expand(examples, -1, -1, -1)
    if attn_mask is not None:
        attn_mask = attn_mask.expand(examples, heads, queries, keys)
    future = query.new_full((block_queries, block_queries), -math.inf).triu_(1)

    largest = []
    blocks = itertools.product(range(0, examples, block_examples), range(0, queries, block_queries))
    for first_example, start in blocks:
        batch = slice(first_example, first_example + block_examples)
        stop = min(start + block_queries, queries)
        visible = min(stop, keys) if is_causal else keys

        # The heads that share a key head are joined: [examples, key heads, group * queries, size].
        grouped = query[batch, :, start:stop].unflatten(1, (key_heads, -1)).flatten(2, 3)
        logits = grouped @ key[batch, :, :visible].mT
        logits = logits.view(-1, heads, stop - start, visible)

        if is_causal:
            logits[..., start:].add_(future[: stop - start, : max(0, visible - start)])
        if attn_mask is not None:
            _apply_mask(logits, attn_mask[batch, :, start:stop, :visible])
        largest.append(logits.amax((2, 3)))  # [examples, heads]
    return torch.cat(largest).amax(0)


def _apply_mask(logits: Tensor, mask: Tensor) -> None:
    """As in torch, a boolean mask says which logits count, and any other is added to them."""
    if mask.dtype == torch.bool:
        logits.masked_fill_(~mask, -math.inf)
    else:
        logits.add_(mask)
