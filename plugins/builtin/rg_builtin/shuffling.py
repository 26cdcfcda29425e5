"""A matrix's entries in random order.

A full random permutation misses the cache at every entry, and would cost more than the spectrum. So
a large matrix is mixed within blocks that fit the cache, dealt out at random in short runs, and
mixed within blocks again.
"""

import functools

import numpy as np
import torch
from torch import Tensor

from rgcore.kernels.matrices import Matrix, seeded_rng

BLOCK, RUN = 2**16, 16


def permutation(rng: np.random.Generator, count: int, device: torch.device) -> Tensor:
    """Drawn by numpy, so that it is the same on every device."""
    return torch.from_numpy(rng.permutation(count)).to(device)


def shuffle(matrix: Matrix, rng: np.random.Generator) -> Tensor:
    shape, size = matrix.stored.shape, matrix.stored.numel()
    if size < 2 * BLOCK:
        return matrix.stored.flatten()[permutation(rng, size, matrix.device)].view(shape)
    mixed, runs = matrix.shared(_mixed), size // RUN
    dealt, order = torch.empty_like(mixed), permutation(rng, runs, matrix.device)
    source, target = (x[: runs * RUN].view(runs, RUN) for x in (mixed, dealt))
    torch.index_select(source, 0, order, out=target)
    dealt[runs * RUN :] = mixed[runs * RUN :]
    return _mix_blocks(dealt).view(shape)


def _mixed(matrix: Matrix) -> Tensor:
    stored = matrix.stored.T if matrix.stored.T.is_contiguous() else matrix.stored
    return _mix_blocks(stored.flatten().clone())


def _mix_blocks(entries: Tensor) -> Tensor:
    """In place. The last block overlaps the one before, to take in what is left over."""
    for start in (*range(0, len(entries) - BLOCK, BLOCK), len(entries) - BLOCK):
        block = entries[start : start + BLOCK]
        block.copy_(block.index_select(0, _block_order(entries.device)))
    return entries


@functools.cache
def _block_order(device: torch.device) -> Tensor:
    return permutation(seeded_rng("blocks"), BLOCK, device)
