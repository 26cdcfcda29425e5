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
    """What weight-esd gives, of a published tensor."""

    def __init__(self, reads: str) -> None:
        self.reads, self._esd = reads, choose("spectrum", "builtin:weight-esd").build()

    def compute(self, pair: Pair) -> Tensor | Unavailable:
        return self._esd.compute(pair)


class Momentum(_Esd):
    """The buffer of each matrix that has one of its own shape."""

    def __init__(self, key: str | None) -> None:
        super().__init__(f"state.{key}" if key else "momentum")
        self._keys = (key,) if key else MOMENTUM_KEYS

    def publish(self, step: Step) -> None:
        for name in step.wanted(self.reads):
            if step.model.matrices[name].factors:
                continue
            state, shape = step.optimizer_state(name), step.parameter(name).shape
            buffers = (state.get(key) for key in self._keys)
            found = [x for x in buffers if isinstance(x, Tensor) and x.shape == shape]
            if found:
                step.publish(self.reads, name, found[0])


class Activations(_Esd):
    """The first inputs that each layer gets from the training probe, as [rows, features].

    The probe is the same at every step and for every seed, so only the model changes the spectrum.
    """

    def __init__(self, rows: int) -> None:
        super().__init__(f"inputs.{rows}")
        self._rows = rows

    def publish(self, step: Step) -> None:
        module, seen = step.model.module, defaultdict[str, list[Tensor]](list)
        with contextlib.ExitStack() as undo:
            for layer in module.modules():
                undo.callback(setattr, layer, "training", layer.training)
            for name in step.wanted(self.reads):
                if _is_linear(layer := _layer_of(module, name)):
                    hook = functools.partial(self._take, seen, name)
                    undo.enter_context(layer.register_forward_pre_hook(hook))
            module.eval()
            for batch in step.probe("train"):
                step.model.evaluate([batch])
                if all(sum(map(len, parts)) >= self._rows for parts in seen.values()):
                    break
        for name, parts in seen.items():
            step.publish(self.reads, name, torch.cat(parts))

    def _take(
        self, seen: dict[str, list[Tensor]], name: str, _: nn.Module, inputs: tuple[Any, ...]
    ) -> None:
        if inputs and (missing := self._rows - sum(map(len, seen[name]))) > 0:
            seen[name].append(inputs[0].reshape(-1, inputs[0].shape[-1])[:missing].clone())


def _layer_of(module: nn.Module, matrix: str) -> nn.Module:
    """A factored matrix may have its layer's own name."""
    layers = dict(module.named_modules(remove_duplicate=False))
    return layers.get(matrix) or layers.get(matrix.rpartition(".")[0], module)


def _is_linear(layer: nn.Module) -> bool:
    # The second is transformers' name for a linear layer that is stored transposed.
    return hasattr(layer, "in_features") or type(layer).__name__ == "Conv1D"
