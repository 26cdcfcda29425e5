"""Each spectrum publishes its tensor at a sampled step, and is then handed it like weights."""

import contextlib
import functools
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from rgcore import Pair, Spectrum, Step, Unavailable, choose

MOMENTUM_KEYS = ("momentum_buffer", "exp_avg", "momentum")


class _Esd(Spectrum):
    """The squared singular values of a published tensor, as weight-esd gives them."""

    def __init__(self, reads: str) -> None:
        self.reads = reads
        self._esd = choose("spectrum", "builtin:weight-esd").build()

    def compute(self, pair: Pair) -> Tensor | Unavailable:
        return self._esd.compute(pair)


class Momentum(_Esd):
    """The optimizer's momentum, for each matrix that has a buffer of its own shape."""

    def __init__(self, key: str | None) -> None:
        super().__init__(f"state.{key}" if key else "momentum")
        self._keys = (key,) if key else MOMENTUM_KEYS

    def publish(self, step: Step) -> None:
        for name in step.wanted(self.reads):
            if step.model.matrices[name].factors:
                continue  # a product of factors has no momentum of its own
            momentum = self._momentum(step, name)
            if momentum is not None:
                step.publish(self.reads, name, momentum)

    def _momentum(self, step: Step, name: str) -> Tensor | None:
        state = step.optimizer_state(name)
        shape = step.parameter(name).shape
        for key in self._keys:
            buffer = state.get(key)
            if isinstance(buffer, Tensor) and buffer.shape == shape:
                return buffer
        return None


class Activations(_Esd):
    """The first inputs that each layer gets from the training probe, as [rows, features].

    The probe is the same at every step and for every seed, so only the model changes the spectrum.
    """

    def __init__(self, rows: int) -> None:
        super().__init__(f"inputs.{rows}")
        self._rows = rows

    def publish(self, step: Step) -> None:
        module = step.model.module
        seen: dict[str, list[Tensor]] = defaultdict(list)  # each matrix's inputs so far

        with contextlib.ExitStack() as undo:
            for layer in module.modules():
                undo.callback(setattr, layer, "training", layer.training)
            module.eval()

            for name in step.wanted(self.reads):
                layer = _layer_of(module, name)
                if _is_linear(layer):
                    hook = functools.partial(self._keep_inputs, seen, name)
                    undo.enter_context(layer.register_forward_pre_hook(hook))

            for batch in step.probe("train"):
                step.model.evaluate([batch])
                if all(self._rows_missing(parts) <= 0 for parts in seen.values()):
                    break

        for name, parts in seen.items():
            step.publish(self.reads, name, torch.cat(parts))

    def _keep_inputs(
        self, seen: dict[str, list[Tensor]], name: str, _layer: nn.Module, inputs: tuple[Any, ...]
    ) -> None:
        """A layer's forward pre-hook. It copies the rows, which the model may change in place."""
        if not inputs:
            return
        missing = self._rows_missing(seen[name])
        if missing > 0:
            rows = inputs[0].reshape(-1, inputs[0].shape[-1])
            seen[name].append(rows[:missing].clone())

    def _rows_missing(self, parts: list[Tensor]) -> int:
        return self._rows - sum(len(part) for part in parts)


def _layer_of(module: nn.Module, matrix: str) -> nn.Module:
    """The layer that holds a matrix. A factored matrix may have its layer's own name."""
    layers = dict(module.named_modules(remove_duplicate=False))
    parent = matrix.rpartition(".")[0]
    return layers.get(matrix) or layers.get(parent, module)


def _is_linear(layer: nn.Module) -> bool:
    # Conv1D is transformers' name for a linear layer that is stored transposed.
    return hasattr(layer, "in_features") or type(layer).__name__ == "Conv1D"
