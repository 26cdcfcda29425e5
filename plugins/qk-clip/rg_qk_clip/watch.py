"""Watches the attention layers as they run."""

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
        self.layer, self._forward = layer, layer.module.forward
        self.is_on_trial = self.has_passed_trial = False
        # On the layer, so that it is undone with the rest after a spectrum's own forward pass.
        module: Any = layer.module
        module.largest_logits = None
        self._module = module
        layer.module.forward = torch.compiler.disable(self._watched)

    def take(self) -> Tensor:
        """[heads], since the last call; -inf if the layer has not run."""
        largest: Tensor | None = self._module.largest_logits
        self._module.largest_logits = None
        if largest is None:
            device = next(self.layer.module.parameters()).device
            return torch.full((self.layer.heads,), -math.inf, device=device)
        return largest

    def _watched(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_on_trial:
            return self._try(args, kwargs)
        if not (self.layer.module.training and torch.is_grad_enabled()):
            return self._forward(*args, **kwargs)
        output, largest = self._run(args, kwargs)
        earlier = self._module.largest_logits
        self._module.largest_logits = largest if earlier is None else earlier.maximum(largest)
        return output

    def _run(self, args: Any, kwargs: Any) -> tuple[Any, Tensor]:
        """The layer's output, and each head's largest logit."""
        with Interceptor(self.layer.heads) as interceptor:
            output = self._forward(*args, **kwargs)
        if not interceptor.found:
            raise self.layer.refusal(
                "its logits cannot be seen, since it calls neither scaled_dot_product_attention "
                f"nor softmax on those of {self.layer.heads} heads"
            )
        return output, functools.reduce(torch.maximum, interceptor.found).float()

    def _try(self, args: Any, kwargs: Any) -> Any:
        """Run again with the rows scaled, by powers of 2 so that undoing it restores every bit."""
        same_arguments = copy.deepcopy((args, kwargs))  # a layer adds to the cache that it is given
        output, usual = self._run(args, kwargs)
        factors = usual.new_tensor([4 ** (1 + head % 3) for head in range(self.layer.heads)])
        self.layer.scale_logits(factors)
        try:
            _, scaled = self._run(*same_arguments)
        finally:
            self.layer.scale_logits(1 / factors)
        if not (usual.any() and torch.allclose(scaled, usual * factors, rtol=1e-3, atol=0)):
            raise self.layer.refusal("scaling its query and key rows does not scale its logits")
        self.has_passed_trial = True
        return output


def try_scaling(model: Model, watches: Sequence[Watch], batch: Batch) -> None:
    """Try the clip on a batch's first example, since names do not prove what a layer's rows do."""
    example = (
        {key: value[:1] for key, value in batch.items()}
        if isinstance(batch, Mapping)
        else tuple(value[:1] for value in batch)
    )
    modes = {module: module.training for module in model.module.modules()}
    model.module.eval()  # no dropout is drawn, and no running mean moves
    for watch in watches:
        watch.is_on_trial = True
    try:
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            model.loss(example)
    finally:
        for watch in watches:
            watch.is_on_trial = False
        for module, was_training in modes.items():
            module.training = was_training
    for watch in watches:
        if not watch.has_passed_trial:
            raise watch.layer.refusal("the model's loss does not call it")
