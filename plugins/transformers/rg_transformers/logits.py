"""Logits that are not computed until something needs their values.

The model's own forward pass runs, and its head returns one of these. If it reaches the loss having
only been cast, or scaled by a number, the logits are provably `hidden @ weight.T`, and the fast
loss can stand in. Any other operation, such as a soft cap, computes them and goes on as usual.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.utils._pytree import tree_map_only

from rgcore.kernels import last_product

from .layers import Linear

Product = tuple[Tensor, Tensor]  # hidden [batch, time, width] and weight [vocabulary, width]
BIAS_COLUMNS = 8  # one is used; the rest keep the width aligned
_SCALINGS = ("mul", "div", "__mul__", "__rmul__", "__truediv__")


class Deferred(Tensor):
    """Stands for a head's output. Its own entries are never read."""

    _product: Product
    _compute: Callable[[], Tensor]
    _logits: Tensor | None

    @classmethod
    def of(cls, product: Product, compute: Callable[[], Tensor]) -> "Deferred":
        logits = torch.empty(0).as_subclass(cls)
        logits._product, logits._compute, logits._logits = product, compute, None
        return logits

    def computed(self) -> Tensor:
        if self._logits is None:
            self._logits = self._compute()
        return self._logits

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def plainly() -> Any:
            given, named = tree_map_only(cls, cls.computed, (args, kwargs or {}))
            return func(*given, **named)

        if args and not kwargs and (product := product_of(args[0])):
            name, rest = getattr(func, "__name__", ""), args[1:]
            if name in ("float", "contiguous") or (name == "to" and rest == (torch.float32,)):
                return cls.of(product, plainly)
            if name in _SCALINGS and len(rest) == 1 and isinstance(rest[0], int | float):
                return cls.of((func(product[0], *rest), product[1]), plainly)
        return plainly()


def product_of(logits: object) -> Product | None:
    """None if they have been computed, since they may then have been changed in place."""
    return logits._product if isinstance(logits, Deferred) and logits._logits is None else None


@contextlib.contextmanager
def deferring(head: nn.Module | None) -> Iterator[None]:
    """Only a plain linear layer is deferred, or one that says what its last product is."""
    if head is None or not (type(head) is Linear or hasattr(head, "last_product")):
        yield
        return
    forward = head.forward
    vars(head)["forward"] = lambda x: Deferred.of(_product(head, x), functools.partial(forward, x))
    try:
        yield
    finally:
        del vars(head)["forward"]


def _product(head: nn.Module, x: Tensor) -> Product:
    hidden, weight = last_product(head, x)
    if (bias := getattr(head, "bias", None)) is None:
        return hidden, weight
    # A bias is the weight of an input that is always 1.
    column = pad(bias[:, None], (0, BIAS_COLUMNS - 1))
    return pad(hidden, (0, BIAS_COLUMNS), value=1.0), torch.cat([weight, column], dim=1)
