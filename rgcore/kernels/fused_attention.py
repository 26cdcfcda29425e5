"""torch's fused attention, with the second derivatives that its kernels lack.

The fused kernel still gives the output and every plain gradient, so training keeps its bits. Only
a backward pass with `create_graph=True` does the attention again, by torch's plain formula.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

_FIRST_ORDER = ContextVar("first order", default=False)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """`scaled_dot_product_attention`, which can be differentiated any number of times.

    A GPU kernel's dropout cannot be drawn again, so there torch refuses a second derivative.
    """

    def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        return scaled_dot_product_attention(
            query, key, value, mask, dropout_p, is_causal, **options
        )

    output = attend(query, key, value, attn_mask)
    if dropout_p or not output.requires_grad or torch.compiler.is_compiling() or _FIRST_ORDER.get():
        return output
    differentiable: Tensor = _Reroute.apply(attend, output, query, key, value, attn_mask)
    return differentiable


def replacing_attention() -> contextlib.AbstractContextManager[Any]:
    """A block in which anybody's call of `scaled_dot_product_attention` goes to `attention`."""
    return contextlib.nullcontext() if _FIRST_ORDER.get() else _Replacement()


@contextlib.contextmanager
def first_order_only() -> Iterator[None]:
    """For the training loop's own passes. Watching every call would cost a small model 5%."""
    token = _FIRST_ORDER.set(True)
    try:
        yield
    finally:
        _FIRST_ORDER.reset(token)


class _Replacement(TorchFunctionMode):
    """Sees every call of torch, and changes only that of attention."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is scaled_dot_product_attention:
            func = attention
        return func(*args, **(kwargs or {}))


class _Reroute(torch.autograd.Function):
    """The identity on attention's output. It decides which way the gradient goes back."""

    @staticmethod
    def forward(
        ctx: Any, attend: Callable[..., Tensor], output: Tensor, *inputs: Tensor | None
    ) -> Tensor:
        ctx.attend = attend
        ctx.save_for_backward(*inputs)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():  # a plain gradient, which the fused kernel makes
            return None, outer, None, None, None, None
        inputs = [_own_copy(tensor) for tensor in ctx.saved_tensors]
        with sdpa_kernel(SDPBackend.MATH), torch.autocast(outer.device.type, enabled=False):
            output = ctx.attend(*inputs)
        is_needed = ctx.needs_input_grad[2:]
        wanted = [tensor for tensor, needed in zip(inputs, is_needed, strict=True) if needed]
        gradients = iter(torch.autograd.grad(output, wanted, outer, create_graph=True))
        return None, None, *(next(gradients) if needed else None for needed in is_needed)


def _own_copy(tensor: Any) -> Any:
    """A node of its own in the graph, since the query, key and value may be one tensor.

    It has at least 32 bits, since under autocast their types may differ.
    """
    if tensor is None or not tensor.is_floating_point():
        return tensor
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
