"""Builds anybody's module as a classifier or a language model."""

import itertools
from collections.abc import Iterable, Mapping
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from rgcore import Batch, DataInfo, InputError, MatrixInfo, Model

from .calls import Call
from .roles import OrderOfUse, describe_matrices

_INPUTS = ("input_size", "input_dim", "in_features", "in_dim", "context", "block_size", "seq_len")
_CLASSES = ("classes", "num_classes", "n_classes", "out_features", "output_size", "vocab_size")
# A constructor that requires one of these gets it from the data set, unless the spec gives it.
DATA_ARGUMENTS = ("data", *_INPUTS, *_CLASSES)


class ImportedModel(Model):
    """A module that gives logits: [examples, classes], or [examples, tokens, classes]."""

    def __init__(self, module: nn.Module, matrices: dict[str, MatrixInfo], data: DataInfo) -> None:
        super().__init__(module, matrices)
        self._data = data

    def loss(self, batch: Batch) -> Tensor:
        if isinstance(batch, Mapping):
            return super().loss(batch)
        return cross_entropy(*self._logits_and_targets(batch))

    def evaluate(self, batches: Iterable[Batch]) -> dict[str, float]:
        first = next(remaining := iter(batches))
        batches = itertools.chain([first], remaining)
        if isinstance(first, Mapping):
            return super().evaluate(batches)
        loss = correct = count = 0.0
        for logits, targets in map(self._logits_and_targets, batches):
            loss += cross_entropy(logits.float(), targets, reduction="sum").item()
            correct += (logits.argmax(1) == targets).sum().item()
            count += len(targets)
        scores = {"loss": loss / count, "accuracy": correct / count}
        if self._data.kind == "tokens":
            scores["perplexity"] = float(torch.tensor(loss / count, dtype=torch.float64).exp())
        return scores

    def _logits_and_targets(self, batch: Batch) -> tuple[Tensor, Tensor]:
        inputs, targets = batch
        logits = _logits(self.module(inputs))
        shape = tuple(getattr(logits, "shape", ()))
        if shape[:-1] != targets.shape or shape[-1] < self._data.classes:
            raise InputError(
                f"model: for inputs of shape {tuple(inputs.shape)}, {type(self.module).__name__} "
                f"gives {shape or type(logits).__name__}, and the data set needs logits of shape "
                f"{(*targets.shape, self._data.classes)}."
            )
        return logits.flatten(0, -2), targets.flatten()


def build_model(call: Call, own: Mapping[str, Any], data: DataInfo) -> Model:
    known: dict[str, Any] = {"data": data} | dict.fromkeys(_INPUTS, data.input_size)
    known |= dict.fromkeys(_CLASSES, data.classes)
    built = call(**{name: x for name, x in known.items() if call.value(name) is Parameter.empty})
    if isinstance(built, Model):  # with its own loss, and perhaps its own roles
        if not built.matrices or "roles" in own:
            built.matrices = _matrices(built.module, data, own, built.matrices)
        return built
    if not isinstance(built, nn.Module):
        raise InputError(f"model: {call.name} gives a {type(built).__name__}, not a torch module.")
    return ImportedModel(built, _matrices(built, data, own, {}), data)


def _logits(output: Any) -> Any:
    if isinstance(output, Mapping):
        return output.get("logits", output)
    return getattr(output, "logits", output[0] if isinstance(output, tuple | list) else output)


def _matrices(
    module: nn.Module, data: DataInfo, own: Mapping[str, Any], declared: dict[str, MatrixInfo]
) -> dict[str, MatrixInfo]:
    """One example goes through it, which shows its last layer and gives lazy layers their size."""
    inputs = torch.zeros(1, data.input_size, dtype=torch.long if data.kind == "tokens" else None)
    modes = {layer: layer.training for layer in module.modules()}
    is_lazy = any(map(nn.parameter.is_lazy, module.parameters()))  # and so draws its weights now
    module.eval()
    with torch.no_grad(), torch.random.fork_rng([], enabled=not is_lazy), OrderOfUse() as order:
        try:
            width = _logits(module(inputs)).shape[-1]
        except Exception:  # it may take other batches; if it is at fault, the first step says so
            width, order.used = data.classes, []
    for layer, mode in modes.items():
        layer.training = mode
    return describe_matrices(module, order.used, width, own.get("roles", {}), declared)
