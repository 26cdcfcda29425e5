"""Logits that are not computed until something needs their values.

The model's own forward pass runs, and its head returns one of these. If it reaches the loss having
only been cast, or scaled by a number, the logits are provably `hidden @ weight.T`, and the fast
loss can stand in. Any other operation, such as a soft cap, computes them and goes on as usual.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.utils._pytree import tree_map_only

from rgcore.kernels import last_product

from .layers import Linear

BIAS_COLUMNS = 8  # one is used; the rest keep the width aligned
_SCALINGS = ("mul", "div", "__mul__", "__rmul__", "__truediv__")


class Product(NamedTuple):
    """Logits as `hidden @ weight.T`."""

    hidden: Tensor  # [batch, time, width]
    weight: Tensor  # [vocabulary, width]


class Deferred(Tensor):
    """Stands for a head's output. Its own entries are never read."""

    _product: Product
    _compute: Callable[[], Tensor]
    _logits: Tensor | None

    @classmethod
    def of(cls, product: Product, compute: Callable[[], Tensor]) -> "Deferred":
        """Logits that equal `product`, and whose values `compute` gives if they are needed."""
        logits = torch.empty(0).as_subclass(cls)
        logits._product = product
        logits._compute = compute
        logits._logits = None
        return logits

    def computed(self) -> Tensor:
        """The real logits, which are computed only once."""
        if self._logits is None:
            self._logits = self._compute()
        return self._logits

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def compute() -> Any:
            real_args, real_kwargs = tree_map_only(cls, cls.computed, (args, kwargs or {}))
            return func(*real_args, **real_kwargs)

        if args and not kwargs:
            product = _product_after(func, args[0], args[1:])
            if product is not None:
                return cls.of(product, compute)
        return compute()


def product_of(logits: object) -> Product | None:
    """The product that deferred logits stand for.

    It is None once they have been computed, since they may then have been changed in place.
    """
    if isinstance(logits, Deferred) and logits._logits is None:
        return logits._product
    return None


def _product_after(func: Any, logits: object, operands: tuple[Any, ...]) -> Product | None:
    """The product that `func(logits, *operands)` equals, if it only casts or scales them."""
    product = product_of(logits)
    if product is None:
        return None

    name = getattr(func, "__name__", "")
    if name in ("float", "contiguous") or (name == "to" and operands == (torch.float32,)):
        return product
    if name in _SCALINGS and len(operands) == 1 and isinstance(operands[0], int | float):
        return Product(func(product.hidden, operands[0]), product.weight)
    return None


@contextlib.contextmanager
def deferring(head: nn.Module | None) -> Iterator[None]:
    """Have the head return `Deferred` logits meanwhile.

    Only a plain linear layer is deferred, or one that says what its last product is.
    """
    if head is None or not (type(head) is Linear or hasattr(head, "last_product")):
        yield
        return

    forward = head.forward

    def deferred_forward(x: Tensor) -> Deferred:
        return Deferred.of(_head_product(head, x), functools.partial(forward, x))

    vars(head)["forward"] = deferred_forward
    try:
        yield
    finally:
        del vars(head)["forward"]


def _head_product(head: nn.Module, x: Tensor) -> Product:
    hidden, weight = last_product(head, x)
    bias = getattr(head, "bias", None)
    if bias is None:
        return Product(hidden, weight)

    # A bias is the weight of an input that is always 1.
    bias_columns = pad(bias[:, None], (0, BIAS_COLUMNS - 1))
    hidden = pad(hidden, (0, BIAS_COLUMNS), value=1.0)
    weight = torch.cat([weight, bias_columns], dim=1)
    return Product(hidden, weight)
