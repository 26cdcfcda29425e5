"""What a run keeps of the weights from before a step, to measure the update and to undo it.

A small model keeps a whole copy. That lets its steps run ahead on the GPU: a divergence may be
noticed many steps late, and the last finite weights are still there. A large model has no room for
a copy. It waits for each gradient instead, and skips the update if the gradient is not finite.

Both measure a step as one vector, so that one transfer from the device reads it:

    [loss, gradient norm, norm of each parameter's update..., norm of each parameter before it...]
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..base.errors import InputError

LARGE_MODEL = 2**24  # parameters
SAMPLE = 2**16  # entries of a large model's parameter that its update's size is estimated from


def is_large(module: nn.Module) -> bool:
    """Whether the module is too large to keep spare copies of."""
    return sum(parameter.numel() for parameter in module.parameters()) > LARGE_MODEL


class FullSnapshot:
    """The last finite weights, kept on the device so that no step waits."""

    def __init__(self, parameters: Sequence[Tensor], buffers: Sequence[Tensor]) -> None:
        self._tensors = [_as_real(tensor) for tensor in (*parameters, *buffers)]
        self._sizes = [tensor.numel() for tensor in self._tensors]
        self._parameter_count = len(parameters)
        self._index_by_id = {id(parameter): index for index, parameter in enumerate(parameters)}
        self._saved = self._flatten()  # [all entries]
        self._all_finite = torch.ones((), dtype=torch.bool, device=self._saved.device)

    def prepare(self, loss: Tensor, grad_norm: Tensor) -> bool:
        """Whether to apply the update. It always can be, since it can be undone."""
        return True

    def previous(self, parameter: Tensor) -> Tensor:
        """A parameter's values before this step."""
        if id(parameter) not in self._index_by_id:  # it is frozen
            return parameter.detach()
        entries = self._saved.split(self._sizes)[self._index_by_id[id(parameter)]]
        if parameter.is_complex():
            entries = torch.complex(entries[0::2], entries[1::2])
        return entries.view_as(parameter)

    def measure(self, loss: Tensor, grad_norm: Tensor) -> Tensor:
        """Measure the finished step, and keep its weights if all steps so far were finite."""
        current = self._flatten()
        update_norms = self._parameter_norms(current - self._saved)
        weight_norms = self._parameter_norms(self._saved)
        measurements = torch.stack([loss, grad_norm, *update_norms, *weight_norms])

        self._all_finite &= measurements.isfinite().all()
        if not current.is_cpu:  # an `if` on the flag would wait for the device
            self._saved = torch.where(self._all_finite, current, self._saved)
        elif self._all_finite:
            self._saved = current
        return measurements

    def rewind(self) -> bool:
        """Put the last finite weights back. Returns whether that worked, which it always does."""
        for tensor, saved in zip(self._tensors, self._saved.split(self._sizes), strict=True):
            tensor.copy_(saved.view_as(tensor))
        return True

    def _flatten(self) -> Tensor:
        return torch.cat([tensor.reshape(-1) for tensor in self._tensors])

    def _parameter_norms(self, flat: Tensor) -> Sequence[Tensor]:
        pieces = flat.split_with_sizes(self._sizes)
        return torch._foreach_norm(pieces[: self._parameter_count])


class SampledSnapshot:
    """A sample of each parameter, and whole copies only of the buffers and of those `tracked`."""

    def __init__(
        self, parameters: Sequence[Tensor], buffers: Sequence[Tensor], tracked: Sequence[Tensor]
    ) -> None:
        self._parameters = parameters
        self._buffers = buffers
        self._tracked = tracked
        self._saved_buffers = [buffer.clone() for buffer in buffers]
        self._copies: dict[int, Tensor] = {}  # by the parameter's id; held only during a step
        self._samples: list[Tensor] = []
        self._was_updated = False

    def prepare(self, loss: Tensor, grad_norm: Tensor) -> bool:
        """Take the snapshot. Returns whether to apply the update, which could not be undone."""
        self._samples = [_sample(parameter) for parameter in self._parameters]
        self._copies = {id(parameter): parameter.detach().clone() for parameter in self._tracked}
        self._was_updated = bool((loss + grad_norm).isfinite())
        return self._was_updated

    def previous(self, parameter: Tensor) -> Tensor:
        """A tracked parameter's values before this step."""
        if id(parameter) not in self._copies:
            raise InputError("It reads the update of a parameter that its needs_updates lacks.")
        return self._copies[id(parameter)]

    def measure(self, loss: Tensor, grad_norm: Tensor) -> Tensor:
        """Measure the finished step. The norms are those of the samples."""
        current = [_sample(parameter) for parameter in self._parameters]
        updates = torch._foreach_sub(current, self._samples)
        norms = torch._foreach_norm([*updates, *self._samples])

        self._copies = {}
        if self._was_updated:
            self._saved_buffers = [buffer.clone() for buffer in self._buffers]

        # A weight outside the samples may have ceased to be finite. It then makes the loss NaN.
        sums = [_as_real(parameter).sum() for parameter in self._parameters]
        zero_or_nan = 0 * torch.stack(sums).sum()
        return torch.stack([loss + zero_or_nan, grad_norm, *norms])

    def rewind(self) -> bool:
        """Put the buffers back. Returns whether the parameters are still the last finite ones."""
        for buffer, saved in zip(self._buffers, self._saved_buffers, strict=True):
            buffer.copy_(saved)
        return not self._was_updated


def _as_real(tensor: Tensor) -> Tensor:
    """The same memory. A complex number is seen as two real ones, which have the same norm."""
    if tensor.is_complex():
        return torch.view_as_real(tensor.detach())
    return tensor.detach()


def _sample(parameter: Tensor) -> Tensor:
    """A copy of evenly spaced entries."""
    stride = max(1, parameter.numel() // SAMPLE)
    # A stride that shares no factor with the shape meets every column.
    while math.gcd(stride, parameter.numel()) != 1:
        stride += 1
    return parameter.detach().flatten()[::stride].clone()
