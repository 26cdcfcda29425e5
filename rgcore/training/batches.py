"""Batches as tuples or dicts of tensors: moving, joining and dividing them."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..contracts.training import Batch


def example_count(batch: Batch) -> int:
    """How many examples a batch holds."""
    return len(_tensors(batch)[-1])


def move(batch: Batch, device: torch.device) -> Batch:
    """The batch on that device."""

    def send(tensor: Tensor) -> Tensor:
        if device.type == "cuda":  # from pageable memory, a copy would wait for the GPU
            return tensor.contiguous().pin_memory().to(device, non_blocking=True)
        return tensor.to(device)

    return _map_tensors(send, batch)


def rows_of(batch: Batch, start: int, stop: int) -> Batch:
    """The examples from `start` up to `stop`."""
    return _map_tensors(operator.itemgetter(slice(start, stop)), batch)


def shard(batches: Sequence[Batch], rank: int, world_size: int) -> list[Batch]:
    """A rank's stretch of the examples, in batches that are whole wherever they can be."""
    total = sum(example_count(batch) for batch in batches)
    start = total * rank // world_size
    stop = total * (rank + 1) // world_size

    own = []
    offset = 0  # of the batch's first example, among all
    for batch in batches:
        count = example_count(batch)
        first_row = max(start - offset, 0)
        end_row = min(stop - offset, count)
        if first_row < end_row:
            own.append(rows_of(batch, first_row, end_row))
        offset += count
    return own


def joined(batches: Sequence[Batch], size: int) -> Iterator[Batch]:
    """The batches concatenated, up to `size` at a time, unless their examples differ in shape."""
    for start in range(0, len(batches), size):
        group = batches[start : start + size]
        if len(group) > 1 and _have_one_example_shape(group):
            yield _map_tensors(lambda *tensors: torch.cat(tensors), *group)
        else:
            yield from group


def _have_one_example_shape(batches: Sequence[Batch]) -> bool:
    shapes = set()
    for batch in batches:
        shapes.add(tuple(tensor.shape[1:] for tensor in _tensors(batch)))
    return len(shapes) == 1


def _tensors(batch: Batch) -> list[Tensor]:
    return list(batch.values() if isinstance(batch, Mapping) else batch)


def _map_tensors(function: Callable[..., Any], *batches: Batch) -> Batch:
    """Apply a function to the batches' corresponding tensors. The results make one batch."""
    if not isinstance(batches[0], Mapping):
        return tuple(function(*tensors) for tensors in zip(*batches, strict=True))
    mapped = {}
    for key in batches[0]:
        tensors = [batch[key] for batch in batches]
        mapped[key] = function(*tensors)
    return mapped
