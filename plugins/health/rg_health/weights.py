"""Measures the weights, gradients and updates of a model's matrices.

Matrices of one shape are measured together in small stacks, because a GPU spends longer on starting
a kernel than on a small matrix. Between readings, a matrix costs one vector, and for one step a
sample of its entries.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import attrs
import torch
from torch import Tensor

from rgcore.kernels import frobenius_norms, starting_vectors, top_singular

from .matrices import Followed, whole_of

COLD_STEPS = 20  # of Lanczos, from a random vector
WARM_STEPS = 3  # from the vector of the reading before
SAMPLED_ENTRIES = 4096  # of an update, or two for each row if that is more
STACKS = 24  # a stack holds no more than about this share of all entries
LARGEST_CPU_STACK = 2**18  # entries; beyond that, copying costs a CPU more than it saves
LARGEST_FLOAT32_NORM = 1e18  # beyond that, the squares of finite weights may overflow


@attrs.frozen
class WeightFigures:
    """The sizes of one matrix, and of its latest update if that was measured."""

    norm: float
    spectral_norm: float
    update_norm: float | None


@attrs.frozen
class GradientFigures:
    """The norm of one matrix's gradient, and the share of its rows that are all zero."""

    norm: float
    dead_rows: float


class WeightMeter:
    """Call `before_update` and `see_gradients` as a step goes by, and then the two `read` methods.

    Only those two wait for the device.
    """

    def __init__(self) -> None:
        self.vectors: dict[str, Tensor] = {}  # each matrix's top right singular vector
        self._samples: dict[str, Tensor] = {}  # of its entries, before the update
        self._gradients: dict[str, Tensor] = {}  # its norm and its share of dead rows
        self._positions: dict[tuple[torch.Size, torch.device], Tensor] = {}

    def forget_step(self) -> None:
        self._samples = {}
        self._gradients = {}

    def before_update(self, matrices: Sequence[Followed]) -> None:
        """Keep a sample of each matrix's entries."""
        for matrix, weights in _each(matrices, _weights):
            self._samples[matrix.name] = weights.take(self._sampled_positions(weights))

    def see_gradients(self, matrices: Sequence[Followed], scale: Tensor | None = None) -> None:
        """Measure those that have a gradient. `scale` is what a GradScaler has multiplied it by."""
        for names, stack in _stacks(matrices, _gradient):
            rows = _row_norms(stack)  # [count, rows]
            norms = torch.linalg.vector_norm(rows, dim=1, dtype=torch.float64)
            if scale is not None:
                norms = norms / scale.to(norms.device)
            dead_rows = (rows == 0).mean(1, dtype=torch.float64)
            figures = torch.stack([norms, dead_rows], dim=1)
            self._gradients.update(zip(names, figures, strict=True))

    def read_gradients(self) -> dict[str, GradientFigures]:
        rows = to_lists(list(self._gradients.values()))
        return {
            name: GradientFigures(*row) for name, row in zip(self._gradients, rows, strict=True)
        }

    def read_weights(self, matrices: Sequence[Followed]) -> dict[str, WeightFigures]:
        figures = {}
        for names, stack in _stacks(matrices, _weights):
            norms = frobenius_norms(stack).tolist()
            if any(norm > LARGEST_FLOAT32_NORM for norm in norms):
                stack = stack.double()
                norms = frobenius_norms(stack).tolist()
            spectral_norms = self._spectral_norms(names, stack)
            update_norms = self._update_norms(names, stack)
            for at, name in enumerate(names):
                figures[name] = WeightFigures(norms[at], spectral_norms[at], update_norms[at])
        return figures

    def _spectral_norms(self, names: list[str], stack: Tensor) -> list[float]:
        if all(name in self.vectors for name in names):
            start = torch.stack([self.vectors[name].to(stack) for name in names])
            values, vectors = top_singular(stack, start, WARM_STEPS)
        else:
            values, vectors = top_singular(stack, starting_vectors(stack), COLD_STEPS)
        self.vectors.update(zip(names, vectors, strict=True))
        return list(values.tolist())

    def _update_norms(self, names: list[str], stack: Tensor) -> Sequence[float | None]:
        if not all(name in self._samples for name in names):
            return [None] * len(names)
        positions = self._sampled_positions(stack[0])
        before = torch.stack([self._samples[name].to(stack.device) for name in names])
        after = torch.stack([matrix.take(positions) for matrix in stack])
        norms = torch.linalg.vector_norm(after - before, dim=1, dtype=torch.float64)
        scale = math.sqrt(stack[0].numel() / len(positions))
        return [norm * scale for norm in norms.tolist()]

    def _sampled_positions(self, matrix: Tensor) -> Tensor:
        """Evenly spaced entries. Their stride is prime to both sides, so they favour no column."""
        key = (matrix.shape, matrix.device)
        if key not in self._positions:
            rows, columns = matrix.shape
            stride = max(1, rows * columns // max(SAMPLED_ENTRIES, 2 * rows))
            while math.gcd(stride, rows * columns) > 1:
                stride -= 1
            self._positions[key] = torch.arange(0, rows * columns, stride, device=matrix.device)
        return self._positions[key]


def to_lists(tensors: Sequence[Tensor]) -> list[list[float]]:
    """Tensors of one shape as lists, with one wait for each device."""
    lists = []
    for _, together in itertools.groupby(tensors, key=lambda tensor: tensor.device):
        lists += torch.stack(list(together)).tolist()
    return lists


def _weights(parameter: Tensor) -> Tensor | None:
    return parameter


def _gradient(parameter: Tensor) -> Tensor | None:
    return parameter.grad


def _row_norms(stack: Tensor) -> Tensor:
    if stack.stride(-1) == 1 or not stack.is_cpu:
        return torch.linalg.vector_norm(stack, dim=-1)
    return stack.square().sum(-1).sqrt()  # across memory, the CPU's norm is many times slower


def _each(
    matrices: Sequence[Followed], pick: Callable[[Tensor], Tensor | None]
) -> Iterator[tuple[Followed, Tensor]]:
    """Each matrix with its part of what `pick` gives. A stack of experts is gathered only once."""
    for _, group in itertools.groupby(matrices, key=lambda matrix: matrix.source):
        parts = list(group)
        tensor = pick(parts[0].parameter())
        if tensor is not None:
            whole = whole_of(tensor)
            for matrix in parts:
                yield matrix, matrix.part_of(whole)


def _stacks(
    matrices: Sequence[Followed], pick: Callable[[Tensor], Tensor | None]
) -> Iterator[tuple[list[str], Tensor]]:
    """Names, and their matrices as [count, rows, columns] of at least 32 bits."""
    sizes = {matrix.source: matrix.entries for matrix in matrices}
    share = sum(sizes.values()) // STACKS

    waiting: dict[object, dict[str, Tensor]] = {}  # by form, and then by name
    for matrix, values in _each(matrices, pick):
        form = (values.shape, values.dtype, values.device)
        group = waiting.setdefault(form, {})
        group[matrix.name] = values
        limit = LARGEST_CPU_STACK if values.is_cpu else share
        if (len(group) + 1) * values.numel() > limit:
            yield _stacked(waiting.pop(form))
    for group in waiting.values():
        yield _stacked(group)


def _stacked(group: dict[str, Tensor]) -> tuple[list[str], Tensor]:
    tensors = list(group.values())
    stack = tensors[0][None] if len(tensors) == 1 else torch.stack(tensors)
    return list(group), stack if stack.dtype == torch.float64 else stack.float()
