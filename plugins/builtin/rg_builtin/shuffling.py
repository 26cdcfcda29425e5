"""A matrix's entries in random order.

A full random permutation misses the cache at every entry, and would cost more than the spectrum. So
a large matrix is mixed within blocks that fit the cache, dealt out at random in short runs, and
mixed within blocks again.
"""

import functools

import numpy as np
import torch
from torch import Tensor

from rgcore import Matrix
from rgcore.kernels import seeded_rng

BLOCK = 2**16  # entries that are mixed among themselves
RUN = 16  # neighbouring entries that are dealt out together


def permutation(rng: np.random.Generator, count: int, device: torch.device) -> Tensor:
    """Drawn by numpy, so that it is the same on every device."""
    return torch.from_numpy(rng.permutation(count)).to(device)


def shuffle(matrix: Matrix, rng: np.random.Generator) -> Tensor:
    """The matrix's wide entries, in random order."""
    shape = matrix.stored.shape
    size = matrix.stored.numel()
    if size < 2 * BLOCK:
        order = permutation(rng, size, matrix.device)
        return matrix.stored.flatten()[order].view(shape)

    mixed = matrix.shared(_mixed)  # the first pass is the same for every draw
    dealt = _deal_runs(mixed, rng)
    return _mix_blocks(dealt).view(shape)


def _mixed(matrix: Matrix) -> Tensor:
    """A flat copy of the entries, mixed within blocks."""
    in_memory_order = matrix.stored.T if matrix.stored.T.is_contiguous() else matrix.stored
    return _mix_blocks(in_memory_order.flatten().clone())


def _deal_runs(entries: Tensor, rng: np.random.Generator) -> Tensor:
    """A copy with its runs in random order. The few entries after the last whole run stay put."""
    runs = len(entries) // RUN
    end = runs * RUN
    order = permutation(rng, runs, entries.device)
    dealt = torch.empty_like(entries)
    torch.index_select(entries[:end].view(runs, RUN), 0, order, out=dealt[:end].view(runs, RUN))
    dealt[end:] = entries[end:]
    return dealt


def _mix_blocks(entries: Tensor) -> Tensor:
    """In place. The last block overlaps the one before, to take in what is left over."""
    order = _block_order(entries.device)
    last_start = len(entries) - BLOCK
    for start in (*range(0, last_start, BLOCK), last_start):
        block = entries[start : start + BLOCK]
        block.copy_(block.index_select(0, order))
    return entries


@functools.cache
def _block_order(device: torch.device) -> Tensor:
    """One fixed order serves all blocks, since the dealing makes each draw differ."""
    return permutation(seeded_rng("blocks"), BLOCK, device)
