"""Runs the model on a part of the fixed batch, in full precision and twice differentiably."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ...analysis.probed import ProbeError
from ...base.errors import describe, is_out_of_memory
from ...contracts.analysis import Unavailable
from ...contracts.probes import ProbePart
from ...contracts.training import Batch
from ...kernels import head_loss, replacing_attention

# Each of these is convex in its first argument, which is the model's prediction.
_LOSS_FUNCTIONS = (
    functional.cross_entropy,
    functional.nll_loss,
    functional.mse_loss,
    functional.huber_loss,
    functional.smooth_l1_loss,
    functional.binary_cross_entropy,
    functional.binary_cross_entropy_with_logits,
)
# The logits before one of these are the prediction, and the function is a part of the loss.
_LINKS = (
    functional.log_softmax,
    torch.log_softmax,
    Tensor.log_softmax,
    torch.sigmoid,
    Tensor.sigmoid,
)
_TAKE_A_LINK = (functional.nll_loss, functional.binary_cross_entropy)


def probe_error(reason: str) -> ProbeError:
    """The error of a probe that no spectrum can use."""
    return ProbeError(Unavailable("error", reason))


class Part(ProbePart):
    """`compute` gives the mean loss of some examples, which are this `share` of the whole batch."""

    def __init__(
        self, module: nn.Module, compute: Callable[[], Any], share: float, batch: Batch | None
    ) -> None:
        self.batch = batch
        self._module = module
        self._compute = compute
        self._share = share

    def loss(self) -> Tensor:
        try:
            with _WithoutAutocast(), replacing_attention():
                loss = self._compute()
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise probe_error(f"the probe failed: {describe(error)}") from error
        _check_loss(loss)
        share: Tensor = loss.reshape(()) * self._share
        return share

    def loss_and_outputs(self) -> tuple[Tensor, list[Tensor]]:
        returned: list[Tensor] = []

        def keep(module: nn.Module, inputs: Any, output: Any) -> None:
            prediction = _prediction_in(output)
            if prediction is not None:
                returned.append(prediction)

        with self._module.register_forward_hook(keep), _Predictions() as seen:
            loss = self.loss()

        predictions = [_whole_output(each, returned) for each in seen.predictions] or returned
        by_id = {id(each): each for each in predictions if each.requires_grad}
        if not by_id:
            raise probe_error(
                "rg cannot tell the model's predictions from its loss. Compute the loss with one "
                "of torch's loss functions, or from a tensor that the model returns"
            )
        outputs = list(by_id.values())
        _check_independent(outputs)
        return loss, outputs


def edges_behind(tensors: Iterable[Tensor]) -> set[tuple[Any, int]]:
    """All that the tensors were computed from. Each is a graph's node and its output's number."""
    edges = set()
    nodes = [each.grad_fn for each in tensors if each.grad_fn is not None]
    while nodes:
        for edge in nodes.pop().next_functions:
            if edge[0] is not None and edge not in edges:
                edges.add(edge)
                nodes.append(edge[0])
    return edges


def _whole_output(prediction: Tensor, returned: list[Tensor]) -> Tensor:
    """A view of the model's output stands for all of it, since other terms may read it too."""
    base = prediction._base
    if base is not None and any(each is base or each._base is base for each in returned):
        return base
    return prediction


def _check_independent(outputs: list[Tensor]) -> None:
    """The loss's derivative in one output would otherwise count another's terms a second time."""
    if len(outputs) == 1:
        return
    behind = edges_behind(outputs)
    if any((each.grad_fn, each.output_nr) in behind for each in outputs):
        raise probe_error(
            "one of the loss's predictions is computed from another, so rg cannot tell where "
            "the model ends. Give each term of the loss a clone() of its prediction"
        )


def _check_loss(loss: Any) -> None:
    if not isinstance(loss, Tensor):
        raise probe_error(
            f"the probe must return the loss as a tensor, not a {type(loss).__name__}"
        )
    if loss.numel() != 1:
        raise probe_error(f"the probe must return one loss, not {loss.numel():,} numbers")
    if not loss.isfinite():
        raise ProbeError(Unavailable("non-finite", "the loss on the probe is NaN or infinite"))
    if torch.is_grad_enabled() and not loss.requires_grad:
        raise probe_error(
            "the probe's loss has no gradient. Do not detach it, or compute it under no_grad"
        )


def _prediction_in(output: Any) -> Tensor | None:
    """The tensor that a module has returned, or its logits. A lone number is a loss instead."""
    if isinstance(output, Mapping):
        output = output.get("logits")
    elif isinstance(output, tuple | list) and output:
        output = output[0]
    output = getattr(output, "logits", output)
    if isinstance(output, Tensor) and output.ndim > 0:
        return output
    return None


class _WithoutAutocast(TorchFunctionMode):
    """Undoes any autocast block in the probe, whose 16 bits would spoil second derivatives."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for kind in ("cpu", "cuda", "mps"):
            if torch.is_autocast_enabled(kind):
                with torch.autocast(kind, enabled=False):
                    return self.__torch_function__(func, types, args, kwargs)
        return func(*args, **(kwargs or {}))


class _Predictions(TorchFunctionMode):
    """Notes the first argument of each call of a loss function."""

    def __init__(self) -> None:
        super().__init__()
        self.predictions: list[Tensor] = []
        self._linked: dict[Tensor, Tensor] = {}  # the logits, by the result of their link

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is head_loss:  # which would never form the logits
            hidden, weight, targets = args
            func = functional.cross_entropy
            args = (hidden @ weight.T, targets)

        result = func(*args, **(kwargs or {}))
        if args and func in _LINKS:
            self._linked[result] = args[0]
        elif func in _TAKE_A_LINK:
            self.predictions.append(self._linked.get(args[0], args[0]))
        elif func in _LOSS_FUNCTIONS:
            self.predictions.append(args[0])
        return result
