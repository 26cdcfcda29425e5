"""Randomised counterparts of weights, updates and gradients.

Random numbers are drawn on the CPU and then moved, so that every device gets the same draws.
"""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from rgcore import Matrix, Null, Pair
from rgcore.kernels import seeded_rng, times_transpose

from .shuffling import permutation, shuffle


def _gaussian(rng: np.random.Generator, *shape: int) -> Tensor:
    return torch.from_numpy(rng.standard_normal(shape, dtype=np.float32))


@functools.lru_cache(maxsize=8)
def _haar_frames(seed: int, rows: int, columns: int) -> list[Tensor]:
    """[rows, rows] and [columns, rows], each with uniformly random orthonormal columns."""
    rng = seeded_rng(seed, rows, columns)
    frames = []
    for side in (rows, columns):
        q, r = torch.linalg.qr(_gaussian(rng, side, rows))
        # Q is uniform only once the signs that the QR routine chose are taken out.
        frames.append((q * r.diagonal().sign()).contiguous())
    return frames


def _scramble(frame: Tensor, rng: np.random.Generator) -> Tensor:
    """Rows in random order with random signs: still Haar, and uncorrelated with the original."""
    order = permutation(rng, len(frame), frame.device)
    signs = torch.ones(1).copysign(_gaussian(rng, len(frame), 1))
    return frame.index_select(0, order).mul_(signs.to(frame.device))


def _random_signs(matrix: Matrix, rng: np.random.Generator) -> Tensor:
    """1 or -1 for each of the wide entries, from one random bit each."""
    count = matrix.rows * matrix.columns
    octets = rng.integers(256, size=math.ceil(count / 8), dtype=np.uint8)
    bits = torch.from_numpy(np.unpackbits(octets, count=count)).to(matrix.device)
    signs = bits.view(torch.int8).mul_(-2).add_(1)
    # They are laid out as the layer is stored, so that the product runs along memory.
    if matrix.transposed:
        return signs.view(matrix.columns, matrix.rows).T
    return signs.view(matrix.rows, matrix.columns)


class RandomSigns(Null):
    """For weights and updates: each entry keeps its size and place, not its sign."""

    # It is no null for a gradient, which is a product of a layer's inputs and its errors, and so
    # has correlated entries even if both are noise.
    subjects = ("weights", "update")
    redraws_factors = True

    def draw(self, pair: Pair, index: int) -> Pair:
        """Uneven rows and columns, heavy entries and zeros are no correlation, so they stay."""
        rng = pair.rng("random-signs", index)
        of_factors = pair.redrawn(rng)
        if of_factors is not None:
            return of_factors
        signs = _random_signs(pair.after, rng)
        return pair.with_entries(lambda entries: entries * signs)


def _across_the_weights(pair: Pair) -> tuple[float, Tensor]:
    """c, and the singular values of R, where the update is c W0 + R and R is orthogonal to W0."""
    update = pair.update.values
    weights = pair.before.values
    along = float((update * weights).sum()) / (pair.before.norm**2 or 1)
    rest = Matrix(update - along * weights, pair.update.dtype)
    return along, rest.singular_values


class RotatedUpdate(Null):
    """For flows: the update's part along the weights, and the rest with random singular vectors."""

    subjects = ("flow",)

    def draw(self, pair: Pair, index: int) -> Pair:
        # Two QRs would cost more than the spectra, so draws scramble one pair of frames.
        rng = pair.rng("rotated-update", index)
        frames = _haar_frames(pair.seed, pair.after.rows, pair.after.columns)
        left, right = (_scramble(frame.to(pair.after.device), rng) for frame in frames)

        # Weight decay lies along the weights. Rotated, it would look like a change of shape.
        along, sigma = pair.shared(_across_the_weights)
        # The product is made in float32, at unit scale so that a tiny update does not underflow.
        unit_sigma = (sigma / sigma[0]).nan_to_num().float()
        shares = _scramble(unit_sigma[:, None], rng)  # [rows, 1]
        update = times_transpose(left * shares.T, right).double().mul_(sigma[0])
        update.add_(pair.before.values, alpha=along)
        return pair.with_update(update, rotated=True)


class GaussianUpdate(Null):
    """For flows and update-esd: a Gaussian update of the same norm."""

    subjects = ("flow", "update")

    def draw(self, pair: Pair, index: int) -> Pair:
        noise = _gaussian(pair.rng("gaussian-update", index), *pair.after.stored.shape)
        noise = noise.to(pair.after.device).double()
        return pair.with_update(noise * (pair.update.norm / noise.norm()))


class ShuffledUpdate(Null):
    """For update-esd: the update's entries in random order."""

    subjects = ("update",)

    def draw(self, pair: Pair, index: int) -> Pair:
        return pair.with_update(shuffle(pair.update, pair.rng("shuffled-update", index)))


def _shuffled_weights(pair: Pair, index: int) -> Pair:
    return pair.with_weights(shuffle(pair.after, pair.rng("shuffled-weights", index)))


class ShuffledWeights(Null):
    """For weight spectra: the matrix's entries in random order."""

    subjects = ("weights",)

    def draw(self, pair: Pair, index: int) -> Pair:
        # The count of traps reads the first draw too. Keeping the others would only cost memory.
        if index == 0:
            return pair.shared(_shuffled_weights, 0)
        return _shuffled_weights(pair, index)


class ShuffledGradient(Null):
    """For gradient spectra: the gradient's entries in random order."""

    subjects = ("gradient",)

    def draw(self, pair: Pair, index: int) -> Pair:
        return pair.with_gradient(shuffle(pair.gradient, pair.rng("shuffled-gradient", index)))
