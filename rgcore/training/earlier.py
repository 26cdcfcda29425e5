"""What a run keeps of the weights before a step: all of a small model, little of a large one."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..base.errors import InputError

LARGE_MODEL = 2**24  # parameters
SAMPLE = 2**16  # entries of a large model's parameter that its update's size is estimated from


def is_large(module: nn.Module) -> bool:
    return sum(parameter.numel() for parameter in module.parameters()) > LARGE_MODEL


class WholeCopy:
    """The last finite weights, kept on the device so that no step waits."""

    def __init__(self, parameters: Sequence[Tensor], buffers: Sequence[Tensor]) -> None:
        self._tensors = [_as_real(tensor) for tensor in (*parameters, *buffers)]
        self._count = len(parameters)
        self._sizes = [tensor.numel() for tensor in self._tensors]
        self._position = {id(parameter): at for at, parameter in enumerate(parameters)}
        self._good = self._flatten()
        self._finite = torch.ones((), dtype=torch.bool, device=self._good.device)

    def admits(self, loss: Tensor, norm: Tensor) -> bool:
        return True

    def previous(self, parameter: Tensor) -> Tensor:
        if id(parameter) not in self._position:  # it is frozen
            return parameter.detach()
        entries = self._good.split(self._sizes)[self._position[id(parameter)]]
        if parameter.is_complex():
            entries = torch.complex(entries[0::2], entries[1::2])
        return entries.view_as(parameter)

    def figures(self, loss: Tensor, norm: Tensor) -> Tensor:
        """Those two, the norm of each parameter's update, and that of each before it."""
        now = self._flatten()
        moved, sizes = (
            torch._foreach_norm(flat.split_with_sizes(self._sizes)[: self._count])
            for flat in (now - self._good, self._good)
        )
        figures = torch.stack([loss, norm, *moved, *sizes])
        self._finite &= figures.isfinite().all()
        if not now.is_cpu:
            self._good = torch.where(self._finite, now, self._good)
        elif self._finite:
            self._good = now
        return figures

    def restore(self) -> bool:
        """Whether the last finite weights are back."""
        for tensor, good in zip(self._tensors, self._good.split(self._sizes), strict=True):
            tensor.copy_(good.view_as(tensor))
        return True

    def _flatten(self) -> Tensor:
        return torch.cat([tensor.reshape(-1) for tensor in self._tensors])


class NoCopy:
    """As `WholeCopy`, but it withholds a step whose gradient is not finite, and undoes none."""

    def __init__(
        self, parameters: Sequence[Tensor], buffers: Sequence[Tensor], copied: Sequence[Tensor]
    ) -> None:
        self._parameters, self._buffers, self._copied = parameters, buffers, copied
        self._good_buffers = [buffer.clone() for buffer in buffers]
        self._copies: dict[int, Tensor] = {}
        self._samples: list[Tensor] = []
        self._is_intact = True

    def admits(self, loss: Tensor, norm: Tensor) -> bool:
        self._samples = list(map(_sample, self._parameters))
        self._copies = {id(parameter): parameter.detach().clone() for parameter in self._copied}
        self._is_intact = not (loss + norm).isfinite()
        return not self._is_intact

    def previous(self, parameter: Tensor) -> Tensor:
        if id(parameter) not in self._copies:
            raise InputError("It reads the update of a parameter that its needs_updates lacks.")
        return self._copies[id(parameter)]

    def figures(self, loss: Tensor, norm: Tensor) -> Tensor:
        moves = torch._foreach_sub(list(map(_sample, self._parameters)), self._samples)
        self._copies = {}
        if not self._is_intact:
            self._good_buffers = [buffer.clone() for buffer in self._buffers]
        # Zero, unless a weight outside the samples is not finite.
        sums = [_as_real(parameter).sum() for parameter in self._parameters]
        poison = 0 * torch.stack(sums).sum()
        norms = torch._foreach_norm([*moves, *self._samples])
        return torch.stack([loss + poison, norm, *norms])

    def restore(self) -> bool:
        for buffer, good in zip(self._buffers, self._good_buffers, strict=True):
            buffer.copy_(good)
        return self._is_intact


def _as_real(tensor: Tensor) -> Tensor:
    """The same memory. A complex number is seen as two real ones, which have the same norm."""
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()


def _sample(parameter: Tensor) -> Tensor:
    """Evenly spaced entries. A stride with no factor of the shape meets every column."""
    strides = itertools.count(max(1, parameter.numel() // SAMPLE))
    stride = next(each for each in strides if math.gcd(each, parameter.numel()) == 1)
    return parameter.detach().flatten()[::stride].clone()
