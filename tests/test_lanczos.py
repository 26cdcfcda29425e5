"""The Lanczos kernel, against a full decomposition."""

import math

import pytest
import torch

from rgcore.kernels import matrix_norms, starting_vectors, top_singular


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


MATRICES = {
    "noise": noise(300, 500),
    "transposed": noise(500, 300).T,
    "convolution": noise(16, 3, 3, 3),
    "rank one": noise(40, 1) @ noise(1, 30),
    "identity": torch.eye(50),
    "two columns": noise(100, 2),
    "huge": noise(30, 30) * 1e15,
    "bfloat16": noise(64, 64).bfloat16(),
}


@pytest.mark.parametrize("name", MATRICES)
def test_norms_match_the_singular_values(name):
    values = torch.linalg.svdvals(MATRICES[name].double().flatten(1))
    norms = matrix_norms(MATRICES[name])
    assert norms.norm == pytest.approx(values.norm().item(), rel=1e-6)
    assert norms.spectral_norm == pytest.approx(values[0].item(), rel=1e-4)
    assert norms.stable_rank == pytest.approx((values.norm() / values[0]).item() ** 2, rel=2e-4)


def test_a_matrix_of_zeros_or_nans_spoils_neither_its_vector_nor_the_others():
    stack = torch.stack([torch.zeros(8, 8), torch.full((8, 8), math.nan), 3 * torch.eye(8)])
    start = starting_vectors(stack)
    values, vectors = top_singular(stack, start, 3)
    assert values.tolist() == pytest.approx([0, math.nan, 3], nan_ok=True)
    assert vectors[:2].equal(start[:2])
