"""Weights that were copied step by step, into memory or into a sink."""

from collections.abc import Callable, Container, Mapping, Sequence

import attrs
from torch import Tensor

from ..contracts.weights import MatrixRef, Weights
from .source import WeightSource


@attrs.frozen
class Captured(WeightSource):
    """Each matrix is there as its view gave it: whole, or as factors."""

    timeline: Sequence[int]
    analysed: Sequence[MatrixRef]
    contents: Mapping[int, Container[str]]  # the names held at each step
    read_tensor: Callable[[int, str], Tensor]

    def steps(self) -> Sequence[int]:
        return self.timeline

    def matrices(self, step: int) -> Sequence[MatrixRef]:
        return self.analysed

    def holds(self, step: int, matrix: MatrixRef) -> bool:
        return all(name in self.contents.get(step, ()) for name in matrix.captured_as)

    def read(self, step: int, matrix: MatrixRef) -> Weights:
        tensors = [self.read_tensor(step, name) for name in matrix.captured_as]
        return tensors if matrix.is_factored else tensors[0]

    def has_published(self, step: int, matrix: MatrixRef, tensor: str) -> bool:
        return matrix.published_as(tensor) in self.contents.get(step, ())

    def published(self, step: int, matrix: MatrixRef, tensor: str) -> Tensor | None:
        if not self.has_published(step, matrix, tensor):
            return None
        return self.read_tensor(step, matrix.published_as(tensor))
