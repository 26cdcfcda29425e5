"""The part of a tensor that one rank holds, and the whole from such parts. No rank is called."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor


@attrs.frozen
class Piece:
    """Some entries of a tensor, and where they belong in it."""

    values: Tensor
    index: tuple[slice | Tensor, ...] = ()  # empty if they are all of it
    is_flat: bool = False  # whether the index is into the flattened tensor

    def to_send(self) -> "Piece":
        """A copy, since a view would be pickled with all the memory that it is part of."""
        return attrs.evolve(self, values=self.values.to("cpu", copy=True))


def is_dtensor(value: Any) -> bool:
    library = sys.modules.get("torch.distributed.tensor")  # slow to import, and else there is none
    return library is not None and isinstance(value, library.DTensor)


def are_spread_alike(one: Any, other: Any) -> bool:
    """Whether each rank holds the same entries of both."""
    if not (is_dtensor(one) and is_dtensor(other)):
        return not is_dtensor(one) and not is_dtensor(other)
    return bool(one.device_mesh == other.device_mesh and one.placements == other.placements)


def local_values(tensor: Any) -> Tensor:
    """The entries that this rank holds."""
    values: Tensor = (tensor._local_tensor if is_dtensor(tensor) else tensor).detach()
    return values


def holders(tensor: Any) -> list[int]:
    """The ranks that a DTensor is spread over."""
    return list(tensor.device_mesh.mesh.flatten().tolist())


def piece_of(tensor: Any, values: Tensor | None = None) -> Piece | None:
    """This rank's part, or `values` in its place.

    None where another rank has the same part, and for a sum that is not yet reduced.
    """
    if values is None:
        values = local_values(tensor)
    if not is_dtensor(tensor):
        return Piece(values)

    # How the tensor is placed along each axis of the mesh that has several ranks, and where
    # this rank stands on that axis.
    mesh = tensor.device_mesh
    axes = zip(tensor.placements, mesh.shape, mesh.get_coordinate(), strict=True)
    divisions = [(placement, coordinate) for placement, size, coordinate in axes if size > 1]
    if all(placement.is_replicate() for placement, _ in divisions):
        return Piece(values)
    for placement, coordinate in divisions:
        is_later_replica = placement.is_replicate() and coordinate > 0
        if is_later_replica or placement.is_partial():
            return None

    positions = [_positions(tensor, axis) for axis in range(tensor.ndim)]
    if values.numel() == 0:
        return None
    # A block of neighbouring entries is indexed by slices, which is far quicker.
    ranges = [slice(int(along.min()), int(along.max()) + 1) for along in positions]
    for along, span in zip(positions, ranges, strict=True):
        if not along.flatten().equal(torch.arange(span.start, span.stop)):
            return Piece(values, tuple(positions))
    return Piece(values, tuple(ranges))


def _positions(tensor: Any, axis: int) -> Tensor:
    """Along that axis, of this rank's entries. torch shards the positions as it did the tensor."""
    from torch.distributed.tensor import Replicate, distribute_tensor

    shape = [side if at == axis else 1 for at, side in enumerate(tensor.shape)]
    along = [
        each if hasattr(each, "dim") and each.dim % tensor.ndim == axis else Replicate()
        for each in tensor.placements
    ]
    every = torch.arange(shape[axis]).view(shape)
    return distribute_tensor(every, tensor.device_mesh, along, src_data_rank=None).to_local().cpu()


def assemble(shape: Sequence[int], pieces: Iterable[Piece | None]) -> Tensor | None:
    """The whole tensor, or None unless the pieces cover all of it."""
    found = [piece for piece in pieces if piece is not None]
    for piece in found:
        if not piece.index:
            return piece.values
    if not found:
        return None
    whole = torch.empty(shape, dtype=found[0].values.dtype)
    is_covered = torch.zeros(shape, dtype=torch.bool)
    for piece in found:
        indexed_shape = [-1] if piece.is_flat else list(shape)
        whole.view(indexed_shape)[piece.index] = piece.values.cpu()
        is_covered.view(indexed_shape)[piece.index] = True
    return whole if is_covered.all() else None
