"""Randomised counterparts of weights, updates and gradients.

Random numbers are drawn on the CPU and then moved, so that every device gets the same draws.
"""

import functools

import numpy as np
import torch
from torch import Tensor

from rgcore import Null
from rgcore.analysis.factored import FactoredPair
from rgcore.kernels.matrices import Matrix, Pair, seeded_rng
from rgcore.kernels.products import times_transpose

from .shuffling import permutation, shuffle


def _gaussian(rng: np.random.Generator, *shape: int) -> Tensor:
    return torch.from_numpy(rng.standard_normal(shape, dtype=np.float32))


@functools.lru_cache(maxsize=8)
def _haar_frames(seed: int, rows: int, columns: int) -> list[Tensor]:
    """[rows, rows] and [columns, rows], each with uniformly random orthonormal columns."""
    rng = seeded_rng(seed, rows, columns)
    factored = (torch.linalg.qr(_gaussian(rng, n, rows)) for n in (rows, columns))
    return [(q * r.diagonal().sign()).contiguous() for q, r in factored]


def _scramble(frame: Tensor, rng: np.random.Generator) -> Tensor:
    """Rows in random order with random signs: still Haar, and uncorrelated with the original."""
    order, signs = permutation(rng, len(frame), frame.device), _gaussian(rng, len(frame), 1)
    return frame.index_select(0, order).mul_(torch.ones(1).copysign(signs).to(frame.device))


class RandomSigns(Null):
    """Keeps the scales of rows and columns, heavy entries and zeros, which are no correlation.

    It is no null for a gradient, which is a product of a layer's inputs and its errors, and so has
    correlated entries even if both are noise.
    """

    subjects = ("weights", "update")

    def draw(self, pair: Pair, index: int) -> Pair:
        rng = pair.rng("random-signs", index)
        if isinstance(pair, FactoredPair):
            return pair.redrawn(rng)
        matrix = pair.after
        count = matrix.rows * matrix.columns
        bits = np.unpackbits(rng.integers(256, size=-(-count // 8), dtype=np.uint8), count=count)
        signs = torch.from_numpy(bits).to(matrix.device).view(torch.int8).mul_(-2).add_(1)
        # As the layer is stored, so that the product runs along memory.
        flipped = matrix.transposed
        signs = signs.view(matrix.columns, -1).T if flipped else signs.view(matrix.rows, -1)
        return pair.with_entries(lambda entries: entries * signs)


def _across_the_weights(pair: Pair) -> tuple[float, Tensor]:
    """c, and the singular values of R, where the update is c W0 + R and R is orthogonal to W0."""
    update, weights = pair.update.values, pair.before.values
    along = float((update * weights).sum()) / (pair.before.norm**2 or 1)
    return along, Matrix(update - along * weights, pair.update.dtype).singular_values


class RotatedUpdate(Null):
    """Gives the update random singular vectors, apart from its part along the weights."""

    subjects = ("flow",)

    def draw(self, pair: Pair, index: int) -> Pair:
        # Two QRs would cost more than the spectra, so draws scramble one pair of frames.
        rng = pair.rng("rotated-update", index)
        frames = _haar_frames(pair.seed, pair.after.rows, pair.after.columns)
        left, right = (_scramble(frame.to(pair.after.device), rng) for frame in frames)
        # Weight decay lies along the weights. Rotated, it would look like a change of shape.
        along, sigma = pair.shared(_across_the_weights)
        shares = _scramble((sigma / sigma[0]).nan_to_num().float()[:, None], rng)
        update = times_transpose(left * shares.T, right).double().mul_(sigma[0])
        return pair.with_update(update.add_(pair.before.values, alpha=along), rotated=True)


class GaussianUpdate(Null):
    """Replaces the update by noise of the same norm."""

    subjects = ("flow", "update")

    def draw(self, pair: Pair, index: int) -> Pair:
        noise = _gaussian(pair.rng("gaussian-update", index), *pair.after.stored.shape)
        noise = noise.to(pair.after.device).double()
        return pair.with_update(noise * (pair.update.norm / noise.norm()))


class ShuffledUpdate(Null):
    """Puts the update's entries in random order."""

    subjects = ("update",)

    def draw(self, pair: Pair, index: int) -> Pair:
        return pair.with_update(shuffle(pair.update, pair.rng("shuffled-update", index)))


def shuffled_weights(pair: Pair, index: int) -> Pair:
    return pair.with_weights(shuffle(pair.after, pair.rng("shuffled-weights", index)))


class ShuffledWeights(Null):
    """Puts the matrix's entries in random order."""

    subjects = ("weights",)

    def draw(self, pair: Pair, index: int) -> Pair:
        # The count of traps reads the first draw too. Keeping the others would only cost memory.
        return pair.shared(shuffled_weights, 0) if index == 0 else shuffled_weights(pair, index)


class ShuffledGradient(Null):
    """Puts the gradient's entries in random order."""

    subjects = ("gradient",)

    def draw(self, pair: Pair, index: int) -> Pair:
        return pair.with_gradient(shuffle(pair.gradient, pair.rng("shuffled-gradient", index)))
