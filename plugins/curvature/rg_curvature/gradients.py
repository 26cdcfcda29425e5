"""First derivatives that can be differentiated again, or else an error.

The backward pass of a custom `torch.autograd.Function`, such as a fused kernel, may leave no graph.
torch then takes its second derivative to be zero, and says nothing.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

MARKED_ONCE = "torch::autograd::Error"  # the node that `once_differentiable` leaves


def differentiable_gradient(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], seeds: Sequence[Tensor]
) -> Sequence[Tensor | None]:
    """seeds^T d(outputs)/d(inputs), with its graph."""
    with contextlib.ExitStack() as hooks:
        for node in _custom_nodes(outputs):
            hooks.enter_context(node.register_hook(functools.partial(_check, node.name())))
            # A sound backward pass then gives a graph, even if its operation is linear.
            for seed in seeds:
                seed.requires_grad_()
        return torch.autograd.grad(outputs, inputs, seeds, create_graph=True, allow_unused=True)


def _custom_nodes(outputs: Sequence[Tensor]) -> list[Any]:
    seen = set()
    nodes = [output.grad_fn for output in outputs]
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
    return [node for node in seen if isinstance(node, BackwardCFunction)]


def _check(name: str, results: Sequence[Tensor | None], given: Sequence[Tensor | None]) -> None:
    for result in results:
        if result is None:
            continue
        is_marked = result.grad_fn is not None and result.grad_fn.name() == MARKED_ONCE
        if is_marked or (not result.requires_grad and result.any()):
            raise NotImplementedError(f"{name.removesuffix('Backward')} has no second derivative")
