"""The weights of a module that is being trained."""

from collections.abc import Iterable

import attrs
import torch
from torch import Tensor

from ..plugin.weights import GRADIENT, MatrixRef, Tensors

Snapshot = dict[str, Tensor]  # by the names that captures have


@attrs.frozen
class LiveWeights:
    """Copies matrices out of a module, one at a time, and never changes it."""

    tensors: Tensors
    dtype: torch.dtype | None  # of the copies, if not the weights' own

    def copy(self, matrices: Iterable[MatrixRef]) -> Snapshot:
        copies: Snapshot = {}
        for matrix in matrices:
            if any(name not in copies for name in matrix.captured_as):
                weights = matrix.view.read(self.tensors)
                parts = [weights] if isinstance(weights, Tensor) else weights
                copies |= zip(matrix.captured_as, map(self.copy_tensor, parts), strict=True)
        return copies

    def copy_gradients(self, matrices: Iterable[MatrixRef]) -> Snapshot:
        found = ((matrix, matrix.view.gradient(self.tensors)) for matrix in matrices)
        return {m.published_as(GRADIENT): self.copy_tensor(x) for m, x in found if x is not None}

    def copy_tensor(self, tensor: Tensor) -> Tensor:
        # In two moves: MPS cannot make float64.
        copy = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        return copy.to(self.dtype or tensor.dtype)
