"""Products of the Hessian or the Gauss-Newton matrix with a vector, in bounded memory.

A product is a backward pass through the graph of a first derivative. That graph is the same for
every vector, so it is built once and kept, which saves a forward and a backward pass each time.
A large batch is cut into parts. The graphs of the first parts are kept, up to a limit, and the
others are built again for each product.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from rgcore import Probe, ProbePart

from .gradients import differentiable_gradient

PART_BYTES = 2**29  # of the graph of one part, unless a single example takes more
KEPT_BYTES = 2**30  # of all the graphs that are kept

Pieces = Sequence[Tensor | None]  # a vector, as one tensor for each parameter; None is zeros
Product = Callable[[Pieces], Pieces]
BuildProduct = Callable[[ProbePart, Sequence[Tensor]], Product]


class _Backward:
    """The linear map v -> v^T d(outputs)/d(inputs), on a graph that it keeps alive."""

    def __init__(self, outputs: Pieces, inputs: Sequence[Tensor]) -> None:
        # An edge holds on to the graph, but not to the output's values, which may be large.
        self._edges = {
            index: get_gradient_edge(output)
            for index, output in enumerate(outputs)
            if output is not None and output.requires_grad
        }
        self._inputs = inputs

    def __call__(self, vector: Pieces) -> Pieces:
        present = [index for index in self._edges if vector[index] is not None]
        if not present:
            return [None] * len(self._inputs)
        edges = [self._edges[index] for index in present]
        pieces: list[Any] = [vector[index] for index in present]
        return torch.autograd.grad(
            edges, self._inputs, pieces, retain_graph=True, allow_unused=True
        )


def hessian_product(part: ProbePart, parameters: Sequence[Tensor]) -> Product:
    """v -> H v. The Hessian is the Jacobian of the gradient, and is symmetric."""
    loss = part.loss()
    gradient = differentiable_gradient([loss], parameters, [torch.ones_like(loss)])
    return _Backward(gradient, parameters)


def gauss_newton_product(part: ProbePart, parameters: Sequence[Tensor]) -> Product:
    """v -> J^T L J v. J is the outputs' Jacobian, and L the loss's Hessian in the outputs."""
    loss, outputs = part.loss_and_outputs()
    times_jacobian_transpose = _Backward(outputs, parameters)

    slopes = differentiable_gradient([loss], outputs, [torch.ones_like(loss)])
    times_loss_hessian = _Backward(slopes, outputs)

    # J^T u is linear in u, so a backward pass through it multiplies by J, whatever u is.
    dummies = [torch.ones_like(output, requires_grad=True) for output in outputs]
    pulled_back = differentiable_gradient(outputs, parameters, dummies)
    times_jacobian = _Backward(pulled_back, dummies)

    return lambda vector: times_jacobian_transpose(times_loss_hessian(times_jacobian(vector)))


class CurvatureMatrix:
    """The sum of the parts' matrices, on flat vectors.

    With `scales`, it is S M S for the diagonal matrix S of those, one tensor for each parameter.
    """

    def __init__(
        self,
        probe: Probe,
        parameters: Sequence[Tensor],
        build: BuildProduct,
        examples: int | None,
        scales: Sequence[Tensor] | None = None,
    ) -> None:
        self._parameters = parameters
        self._build = build
        self._sizes = [parameter.numel() for parameter in parameters]
        self._weights = {_address(each) for each in probe.module.parameters()}

        self.size = sum(self._sizes)
        self.device = parameters[0].device
        self.dtype = torch.float32
        if all(parameter.dtype == torch.float64 for parameter in parameters):
            self.dtype = torch.float64
        self._scales = None
        if scales is not None:
            flat = [each.flatten().to(self.device, self.dtype) for each in scales]
            self._scales = torch.cat(flat)

        self._kept: list[Product] = []
        self._not_kept: list[ProbePart] = []
        kept_bytes = 0
        for part in self._parts(probe, examples):
            if kept_bytes > KEPT_BYTES - PART_BYTES:
                self._not_kept.append(part)
                continue
            product, size = self._build_and_weigh(part)
            self._kept.append(product)
            kept_bytes += size

    def multiply(self, vector: Tensor, out: Tensor) -> None:
        """Write the product into `out`."""
        if self._scales is not None:
            vector = vector * self._scales
        pieces = [
            piece.view(parameter.shape).to(parameter)
            for piece, parameter in zip(vector.split(self._sizes), self._parameters, strict=True)
        ]

        out.zero_()
        for product in self._kept:
            self._add(product(pieces), out)
        for part in self._not_kept:
            self._add(self._build(part, self._parameters)(pieces), out)
        if self._scales is not None:
            out *= self._scales

    def _add(self, pieces: Pieces, out: Tensor) -> None:
        for piece, target in zip(pieces, out.split(self._sizes), strict=True):
            if piece is not None:
                target.view(piece.shape).add_(piece.to(out.device))

    def _parts(self, probe: Probe, examples: int | None) -> list[ProbePart]:
        """The batch in parts whose graphs are small enough, judging by that of one example."""
        singles = probe.parts(examples, at_once=1)
        if singles[0].batch is None:  # the user's own parts, which cannot be cut
            return singles
        _, size = self._build_and_weigh(singles[0])
        return probe.parts(examples, at_once=max(1, PART_BYTES // max(size, 1)))

    def _build_and_weigh(self, part: ProbePart) -> tuple[Product, int]:
        """A part's product, and the bytes that its graph holds beside the model's weights."""
        held: dict[int, int] = {}

        def note(tensor: Tensor) -> Tensor:
            if tensor.layout == torch.strided and _address(tensor) not in self._weights:
                held[_address(tensor)] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with saved_tensors_hooks(note, lambda tensor: tensor):
            product = self._build(part, self._parameters)
        return product, sum(held.values())


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
