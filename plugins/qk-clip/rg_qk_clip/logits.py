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

CPU_BLOCK, GPU_BLOCK = 2**20, 2**26  # logits that exist at a time
SOFTMAXES = (functional.softmax, torch.softmax, Tensor.softmax)


class Interceptor(TorchFunctionMode):
    """Looks at the arguments of each call that turns logits into attention."""

    def __init__(self, heads: int) -> None:
        super().__init__()
        self._heads = heads
        self.found: list[Tensor] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention:
            query = args[0] if args else kwargs["query"]
            if query.ndim == 4 and query.shape[1] == self._heads:
                self.found.append(largest_logits(*args, **kwargs))
        elif func in SOFTMAXES and self._are_logits(scores := args[0] if args else kwargs["input"]):
            by_head = scores.detach().amax((-2, -1)).view(-1, self._heads)
            self.found.append(by_head.amax(0))
        return func(*args, **kwargs)

    def _are_logits(self, scores: Tensor) -> bool:
        """[examples, heads, time, time], or the same with the first two axes joined."""
        if scores.ndim not in (3, 4) or scores.shape[-2] != scores.shape[-1]:
            return False
        return scores.shape[1] == self._heads if scores.ndim == 4 else not len(scores) % self._heads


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
    """[heads], for the arguments of `scaled_dot_product_attention`, a few queries at a time."""
    (examples, heads, queries, size), (_, key_heads, keys, _) = query.shape, key.shape
    block = CPU_BLOCK if query.is_cpu else GPU_BLOCK
    # Under a causal mask, short blocks leave out nearly half of the products.
    rows = max(1, min(block // (heads * keys), max(64, queries // 8)))
    together = max(1, block // (heads * keys * rows))
    query, key = query * (size**-0.5 if scale is None else scale), key.expand(examples, -1, -1, -1)
    mask = None if attn_mask is None else attn_mask.expand(examples, heads, queries, keys)
    future = query.new_full((rows, rows), -math.inf).triu_(1)
    largest = []
    for first, start in itertools.product(range(0, examples, together), range(0, queries, rows)):
        some, stop = slice(first, first + together), min(start + rows, queries)
        visible = min(stop, keys) if is_causal else keys
        grouped = query[some, :, start:stop].unflatten(1, (key_heads, -1)).flatten(2, 3)
        logits = (grouped @ key[some, :, :visible].mT).view(-1, heads, stop - start, visible)
        if is_causal:
            logits[..., start:].add_(future[: stop - start, : max(0, visible - start)])
        if mask is not None and mask.dtype == torch.bool:
            logits.masked_fill_(~mask[some, :, start:stop, :visible], -math.inf)
        elif mask is not None:
            logits.add_(mask[some, :, start:stop, :visible])
        largest.append(logits.amax((2, 3)))
    return torch.cat(largest).amax(0)
