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


def with_top_values(values):
    """A 400 x 300 matrix that has these singular values, and no others."""
    left = torch.linalg.qr(noise(400, len(values))).Q
    right = torch.linalg.qr(noise(300, len(values))).Q
    return left * torch.tensor(values) @ right.T


LARGE = {
    "noise": noise(900, 700),
    "crowded": with_top_values([1.002] + [1.0] * 100),
    "clipped": with_top_values([1.003] + [1.0] * 150 + torch.linspace(0.99, 0, 140).tolist()),
    "rank two": with_top_values([3.0, 1.0]),
    "identity": torch.eye(300) * 0.1,
    "constant": torch.full((300, 300), 0.1),
    "one entry": torch.nn.functional.pad(torch.full((1, 1), 0.3), (0, 299, 0, 299)),
    "zeros": torch.zeros(300, 300),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("name", LARGE)
def test_a_search_from_a_cold_start_finds_the_spectral_norm(name, dtype):
    matrix = LARGE[name].to(dtype)
    largest = torch.linalg.eigvalsh(matrix.double().T @ matrix.double())[-1].sqrt().item()
    assert matrix_norms(matrix).spectral_norm == pytest.approx(largest, rel=5e-4)


def test_a_large_matrix_may_be_huge_tiny_or_not_finite():
    matrix = noise(300, 300)
    expected = matrix_norms(matrix).stable_rank
    for scale in (1e-30, 1e-13, 1e9, 1e30):
        assert matrix_norms(matrix * scale).stable_rank == pytest.approx(expected, rel=1e-3)
    matrix[7, 7] = math.inf
    assert math.isnan(matrix_norms(matrix).spectral_norm)
