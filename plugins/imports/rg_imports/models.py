"""Builds anybody's module as a classifier or a language model."""

import itertools
from collections.abc import Iterable, Mapping
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from rgcore import Batch, DataInfo, InputError, Model

from .calls import Call
from .roles import with_roles

_INPUTS = ("input_size", "input_dim", "in_features", "in_dim", "context", "block_size", "seq_len")
_CLASSES = ("classes", "num_classes", "n_classes", "out_features", "output_size", "vocab_size")
# A constructor that requires one of these gets it from the data set, unless the spec gives it.
DATA_ARGUMENTS = ("data", "input_shape", "in_channels", *_INPUTS, *_CLASSES)


class ImportedModel(Model):
    """A module that gives logits: [examples, classes], or [examples, tokens, classes]."""

    def __init__(self, module: nn.Module, data: DataInfo) -> None:
        super().__init__(module, {})
        self._data = data

    def loss(self, batch: Batch) -> Tensor:
        if isinstance(batch, Mapping):
            return super().loss(batch)
        return cross_entropy(*self._logits_and_targets(batch))

    def evaluate(self, batches: Iterable[Batch]) -> dict[str, float]:
        remaining = iter(batches)
        first = next(remaining)
        batches = itertools.chain([first], remaining)
        if isinstance(first, Mapping):
            return super().evaluate(batches)

        loss = 0.0
        correct = 0.0
        count = 0
        for logits, targets in map(self._logits_and_targets, batches):
            loss += cross_entropy(logits.float(), targets, reduction="sum").item()
            correct += (logits.argmax(1) == targets).sum().item()
            count += len(targets)

        scores = {"loss": loss / count, "accuracy": correct / count}
        if self._data.kind == "tokens":
            # In torch, since math.exp raises where this overflows to infinity.
            scores["perplexity"] = float(torch.tensor(loss / count, dtype=torch.float64).exp())
        return scores

    def _logits_and_targets(self, batch: Batch) -> tuple[Tensor, Tensor]:
        inputs, targets = batch
        logits = self.module_logits(inputs)
        _check_logits(logits, (*targets.shape, self._data.classes))
        return logits.flatten(0, -2), targets.flatten()  # [terms, classes] and [terms]


def build_model(call: Call, own: Mapping[str, Any], data: DataInfo) -> Model:
    """Build the module, and find its matrices. `own` are the options that are rg's."""
    built = call(**_arguments_from_data(call, data))
    if not isinstance(built, nn.Module | Model):
        raise InputError(f"model: {call.name} gives a {type(built).__name__}, not a torch module.")

    model = built if isinstance(built, Model) else ImportedModel(built, data)
    if not model.matrices:
        logits = model.infer_matrices(data)
        if logits is not None and model is not built:
            example = (1, data.input_size) if data.kind == "tokens" else (1,)
            _check_logits(logits, (*example, data.classes))
    model.matrices = with_roles(model.module, model.matrices, own.get("roles", {}))
    return model


def _arguments_from_data(call: Call, data: DataInfo) -> dict[str, Any]:
    """The required arguments that the spec has left out and the data set can give."""
    known: dict[str, Any] = {"data": data, "input_shape": data.input_shape}
    known["in_channels"] = data.input_shape[0]
    known |= dict.fromkeys(_INPUTS, data.input_size)
    known |= dict.fromkeys(_CLASSES, data.classes)
    return {name: value for name, value in known.items() if call.value(name) is Parameter.empty}


def _check_logits(logits: Any, needed: tuple[int, ...]) -> None:
    """There may be more classes than the data has, as in a padded vocabulary."""
    shape = tuple(getattr(logits, "shape", ()))
    if shape[:-1] != needed[:-1] or shape[-1] < needed[-1]:
        raise InputError(
            f"model: it gives {shape or type(logits).__name__}, and the data set needs logits of "
            f"shape {needed}. For another loss, name a function that returns an rgcore.Model."
        )
