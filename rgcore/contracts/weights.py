"""Stored tensors, and the matrices that are seen through them."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias, Union

import attrs

from ..base.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

# A matrix, or factors (left, scales, right) that stand for left diag(scales) right^T.
Weights: TypeAlias = Union["Tensor", Sequence["Tensor"]]
Index = tuple[int | slice, ...]
GRADIENT = "grad"  # the name that rg itself publishes a matrix's gradient under


def dtype_name(dtype: object) -> str:
    """The name of a torch dtype, such as "bfloat16"."""
    return str(dtype).removeprefix("torch.")


@attrs.frozen
class StoredTensor:
    """A tensor in a file or a module, which has not been read yet."""

    shape: tuple[int, ...]  # as it is stored
    dtype: str  # torch's name for it
    read: Callable[[Index], Tensor]  # that part of it, or with () all; the caller changes nothing
    memory: Hashable = None  # equal for two names of one tensor
    problem: str = ""  # why it is no weight, if its reader can tell
    gradient: Callable[[], Tensor | None] = lambda: None  # of a live parameter
    encoding: str = ""  # how it is stored, such as "Q4_K", if `read` decodes that to `dtype`
    rounding: float = 0.0  # the norm of the encoding's error, as a share of the weights' norm

    @classmethod
    def of(cls, tensor: Tensor) -> StoredTensor:
        """Reads the tensor as it is at that moment."""
        return cls(
            tuple(tensor.shape),
            dtype_name(tensor.dtype),
            lambda index: tensor.detach()[index],
            gradient=lambda: tensor.grad,
        )

    @classmethod
    def unreadable(cls, problem: str, shape: Sequence[int] = (), dtype: str = "") -> StoredTensor:
        """A tensor that is listed only so that it can be skipped by name, for that reason."""

        def refuse(index: Index) -> Tensor:
            raise InputError(f"A tensor cannot be read: {problem}.")

        return cls(tuple(shape), dtype, refuse, problem=problem)


Tensors = Mapping[str, StoredTensor]  # by name


class View(ABC):
    """How a matrix is got from stored tensors."""

    @property
    def factor_names(self) -> tuple[str, ...]:
        """For a view that reads as factors, the three names that they are captured under."""
        return ()

    @abstractmethod
    def read(self, tensors: Tensors) -> Weights:
        """The matrix, or its factors."""

    def gradient(self, tensors: Tensors) -> Tensor | None:
        """The matrix's gradient, if it is live and has one."""
        return None


@attrs.frozen
class Whole(View):
    """A tensor as it is stored."""

    name: str  # of the tensor

    def read(self, tensors: Tensors) -> Tensor:
        """The tensor itself."""
        return tensors[self.name].read(())

    def gradient(self, tensors: Tensors) -> Tensor | None:
        """Its `.grad`."""
        return tensors[self.name].gradient()


@attrs.frozen
class Factors(View):
    """Three tensors that stand for left diag(scales) right^T, which is never multiplied out."""

    left: str  # the name of a tensor [out, rank]
    scales: str  # of one [rank]
    right: str  # of one [in, rank]

    @property
    def factor_names(self) -> tuple[str, ...]:
        """Those three names."""
        return self.left, self.scales, self.right

    def read(self, tensors: Tensors) -> Sequence[Tensor]:
        """The three tensors."""
        return [tensors[name].read(()) for name in self.factor_names]


@attrs.frozen
class MatrixRef:
    """A matrix that a layer applies: what it is called, what it is, and how to read it."""

    name: str  # in tables
    shape: tuple[int, ...]  # [out, ...]; the analysis flattens all but the first axis
    dtype: str  # that its numbers were rounded to
    view: View  # how to read it
    role: str | None = None  # as in `MatrixInfo`, if it is known
    type: str | None = None  # its name within a block, such as "mlp.up_proj"
    block: int | None = None  # its depth
    encoding: str = ""  # how it is stored, if `dtype` does not say
    rounding: float = 0.0  # the norm of the encoding's error, as a share of the weights' norm

    @property
    def quantisation(self) -> float:
        """The relative error of the encoding: `rounding`, or 1 if an encoding leaves that unset."""
        if self.encoding and not self.rounding:
            return 1.0
        return self.rounding

    @property
    def sides(self) -> tuple[int, int]:
        """The shorter and the longer."""
        rows = self.shape[0]
        columns = math.prod(self.shape[1:])
        return min(rows, columns), max(rows, columns)

    @property
    def entries(self) -> int:
        """How many numbers it has as a dense matrix."""
        return math.prod(self.shape)

    @property
    def is_factored(self) -> bool:
        """Whether its view gives factors."""
        return bool(self.view.factor_names)

    @property
    def captured_as(self) -> tuple[str, ...]:
        """The names of its tensors in captures."""
        return self.view.factor_names or (self.name,)

    def published_as(self, tensor: str) -> str:
        """The name in captures of a tensor that belongs to this matrix, such as its momentum."""
        return f"{self.name}:{tensor}"
