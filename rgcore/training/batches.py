"""Batches as tuples or dicts of tensors: moving, joining and dividing them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..plugin.training import Batch

if TYPE_CHECKING:
    import torch


def _each(function: Callable[..., Any], *batches: Batch) -> Batch:
    """`function` of the batches' members, in the form of a batch."""
    if isinstance(batches[0], Mapping):
        return {key: function(*(batch[key] for batch in batches)) for key in batches[0]}
    return tuple(function(*members) for members in zip(*batches, strict=True))


def _members(batch: Batch) -> list[torch.Tensor]:
    return list(batch.values() if isinstance(batch, Mapping) else batch)


def examples(batch: Batch) -> int:
    return len(_members(batch)[-1])


def move(batch: Batch, device: torch.device) -> Batch:
    def send(tensor: torch.Tensor) -> torch.Tensor:
        if device.type == "cuda":  # from pageable memory, a copy would wait for the GPU
            return tensor.contiguous().pin_memory().to(device, non_blocking=True)
        return tensor.to(device)

    return _each(send, batch)


def part(batches: Sequence[Batch], rank: int, ranks: int) -> list[Batch]:
    """A rank's stretch of the examples, in batches that are whole wherever they can be."""
    total = sum(map(examples, batches))
    start, end, own = total * rank // ranks, total * (rank + 1) // ranks, []
    for batch in batches:
        rows = slice(max(start, 0), max(min(end, examples(batch)), 0))
        if rows.start < rows.stop:
            own.append(_each(lambda tensor, rows=rows: tensor[rows], batch))
        start, end = start - examples(batch), end - examples(batch)
    return own


def joined(batches: Sequence[Batch], size: int) -> Iterator[Batch]:
    """Up to `size` at a time, unless their examples differ in shape."""
    import torch

    for start in range(0, len(batches), size):
        group = batches[start : start + size]
        if len(group) > 1 and len({tuple(x.shape[1:] for x in _members(b)) for b in group}) == 1:
            yield _each(lambda *tensors: torch.cat(tensors), *group)
        else:
            yield from group
