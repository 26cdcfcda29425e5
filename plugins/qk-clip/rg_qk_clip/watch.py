"""Watches the attention layers as they run.

A watched layer runs in one of three ways. In a training pass, its largest logits are kept for the
clip. In any other pass it runs as it always did. And once, after the first step, it is *on trial*:
it runs twice, to show that scaling its rows really scales its logits.
"""

import copy
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rgcore import Batch, Model

from .layers import Layer
from .logits import Interceptor


class Watch:
    """Takes over a layer's `forward`, and keeps the largest logits of its training passes."""

    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        self.is_on_trial = False
        self.has_passed_trial = False

        # The logits are kept on the module, so that rg undoes them with the rest of the model's
        # state after a spectrum's own forward pass.
        module: Any = layer.module
        module.largest_logits = None
        self._module = module
        self._forward = module.forward
        module.forward = torch.compiler.disable(self._watched_forward)

    def take(self) -> Tensor:
        """Each head's largest logit since the last call, or -inf if the layer has not run."""
        largest: Tensor | None = self._module.largest_logits
        self._module.largest_logits = None
        if largest is None:
            device = next(self._module.parameters()).device
            return torch.full((self.layer.heads,), -math.inf, device=device)
        return largest

    def _watched_forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_on_trial:
            return self._trial(args, kwargs)
        is_training = self._module.training and torch.is_grad_enabled()
        if not is_training:
            return self._forward(*args, **kwargs)

        output, largest = self._run(args, kwargs)
        earlier = self._module.largest_logits
        if earlier is not None:
            largest = earlier.maximum(largest)
        self._module.largest_logits = largest
        return output

    def _run(self, args: Any, kwargs: Any) -> tuple[Any, Tensor]:
        """Run the layer, and return its output and each head's largest logit."""
        with Interceptor(self.layer.heads) as interceptor:
            output = self._forward(*args, **kwargs)
        if not interceptor.found:
            raise self.layer.refusal(
                "its logits cannot be seen, since it calls neither scaled_dot_product_attention "
                f"nor softmax on those of {self.layer.heads} heads"
            )
        largest = functools.reduce(torch.maximum, interceptor.found)
        return output, largest.float()

    def _trial(self, args: Any, kwargs: Any) -> Any:
        """Run the layer as it is and with its rows scaled, and compare the logits."""
        # A layer adds to the cache that it is given, so the second run needs its own.
        copied_args, copied_kwargs = copy.deepcopy((args, kwargs))
        output, usual = self._run(args, kwargs)

        # The factors and their roots are powers of 2, so undoing them restores every bit.
        # Neighbouring heads get different ones, which shows rows that belong to another head.
        factors = usual.new_tensor([4 ** (1 + head % 3) for head in range(self.layer.heads)])
        self.layer.scale_logits(factors)
        try:
            _, scaled = self._run(copied_args, copied_kwargs)
        finally:
            self.layer.scale_logits(1 / factors)

        has_scaled = torch.allclose(scaled, usual * factors, rtol=1e-3, atol=0)
        if not usual.any() or not has_scaled:  # logits of zero would prove nothing
            raise self.layer.refusal("scaling its query and key rows does not scale its logits")
        self.has_passed_trial = True
        return output


def try_scaling(model: Model, watches: Sequence[Watch], batch: Batch) -> None:
    """Try the clip on a batch's first example, since names do not prove what a layer's rows do."""
    modes = {module: module.training for module in model.module.modules()}
    model.module.eval()  # no dropout is drawn, and no running mean moves
    for watch in watches:
        watch.is_on_trial = True
    try:
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            model.loss(_first_example(batch))
    finally:
        for watch in watches:
            watch.is_on_trial = False
        for module, was_training in modes.items():
            module.training = was_training

    for watch in watches:
        if not watch.has_passed_trial:
            raise watch.layer.refusal("the model's loss does not call it")


def _first_example(batch: Batch) -> Batch:
    if isinstance(batch, Mapping):
        return {key: value[:1] for key, value in batch.items()}
    return tuple(value[:1] for value in batch)
