"""Singular values by each route, against a float64 SVD."""

from functools import partial

import numpy as np
import pytest
import torch
from support import gaussian, with_singular_values

import rgcore
from rgcore import Matrix, Pair
from rgcore.analysis import factored


@pytest.fixture
def solved(monkeypatch):
    """The routine and the dtype of each factorisation."""
    calls = []

    def watched(routine, name, x):
        calls.append((name, x.dtype))
        return routine(x)

    for name in ("eigvalsh", "svdvals"):
        monkeypatch.setattr(torch.linalg, name, partial(watched, getattr(torch.linalg, name), name))
    return calls


def exact(weights):
    return torch.from_numpy(np.linalg.svd(weights.double().numpy(), compute_uv=False))


def assert_same_fit_and_rank(weights, tolerance):
    matrix, sigma = Matrix(weights), exact(weights)
    assert matrix.rank == (sigma > matrix.resolution).sum()
    assert matrix.norm == pytest.approx(float(sigma.norm()), rel=1e-12)
    if matrix.rank > 20:
        ours, theirs = (rgcore.fit(x[: matrix.rank] ** 2) for x in (matrix.singular_values, sigma))
        assert ours["n_tail"] == theirs["n_tail"]
        assert ours["alpha"] == pytest.approx(theirs["alpha"], rel=tolerance)


KINDS = {
    "wide": lambda: gaussian(256, 2500),
    "tall": lambda: gaussian(700, 300),
    "square": lambda: gaussian(300, 300),
    "spiked": lambda: gaussian(300, 300) + 0.5,
    "uneven rows": lambda: gaussian(300, 300) * gaussian(300, 1, seed=1).exp(),
    "repeated rows": lambda: gaussian(140, 400).repeat(2, 1),
    "dead rows": lambda: gaussian(300, 400) * (torch.arange(300)[:, None] > 20),
    "rank four": lambda: gaussian(300, 4) @ gaussian(4, 300, seed=1),
    "constant": lambda: torch.full((256, 400), 0.37),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn])
def test_coarse_weights_keep_their_fit_and_rank_without_an_svd(kind, dtype, solved):
    assert_same_fit_and_rank(KINDS[kind]().to(dtype), 1e-4)
    # Only float16 resolves modes that a float64 Gram matrix may blur.
    assert dtype == torch.float16 or ("svdvals", torch.float64) not in solved


@pytest.mark.parametrize("kind", KINDS)
def test_float32_weights_keep_them_more_closely(kind, solved):
    assert_same_fit_and_rank(KINDS[kind](), 1e-9)
    assert ("eigvalsh", torch.float32) not in solved


@pytest.mark.parametrize("kind", ["wide", "tall", "square"])
@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_ordinary_16_bit_weights_need_only_float32(kind, scale, solved):
    assert_same_fit_and_rank((scale * KINDS[kind]()).bfloat16(), 1e-4)
    assert solved == [("eigvalsh", torch.float32)]


def test_a_few_tiny_modes_need_an_svd_only_for_the_condition_number(solved):
    weights = with_singular_values([*np.geomspace(1, 0.01, 258), 3e-6, 1e-6], 260).float()
    assert_same_fit_and_rank(weights, 1e-9)
    assert solved == [("eigvalsh", torch.float64)]
    for stored in (weights, weights.bfloat16()):
        sigma = exact(stored)
        assert Matrix(stored).condition == pytest.approx(float(sigma[0] / sigma[-1]), rel=1e-6)


def test_the_update_of_16_bit_weights_is_exact_in_float32(solved):
    before = gaussian(256, 400).bfloat16()
    after = (before + 0.3 * gaussian(256, 400, seed=1)).bfloat16()
    sigma = exact(after.double() - before.double())
    found = Pair.of(before, after).update.singular_values
    torch.testing.assert_close(found, sigma, rtol=1e-5, atol=0)
    assert solved == [("eigvalsh", torch.float32)]


@pytest.mark.parametrize("scale", [1e-100, 1, 1e100])
@pytest.mark.parametrize("condition", [1, 30, 1e4, 1e9])
def test_condition_numbers(condition, scale):
    matrix = Matrix(with_singular_values(scale * np.geomspace(1, 1 / condition, 40), 60))
    assert matrix.extremes == pytest.approx((scale, scale / condition), rel=1e-6, abs=0)
    assert matrix.condition == pytest.approx(condition, rel=1e-6)
    assert matrix.modes_above(2e-6) == (matrix.singular_values > 2e-6 * scale).sum()


@pytest.mark.parametrize(("out", "inputs"), [(10**5, 2 * 10**5), (2 * 10**5, 10**5)])
def test_16_bit_factors_too_large_to_multiply_out(out, inputs):
    left, scales, right = gaussian(out, 4), torch.arange(1.0, 5), gaussian(inputs, 4, seed=1)
    trained = [part.bfloat16() for part in (left, scales, right)]
    fresh = [torch.zeros_like(trained[0]), *trained[1:]]
    cores = [torch.linalg.qr(trained[side].double()).R for side in (0, 2)]
    sigma = exact(cores[0] * scales @ cores[1].T)
    after, before = factored.supported(trained, fresh)
    torch.testing.assert_close(after.singular_values, sigma)
    assert (after.rank, before.rank, before.norm) == (4, 0, 0)
    pair = Pair(*factored.joint(trained, fresh))
    torch.testing.assert_close(pair.update.singular_values[: pair.update_rank()], sigma)


def test_factors_that_are_not_finite_give_such_a_matrix():
    before = [gaussian(9, 2), torch.ones(2), gaussian(12, 2)]
    after = [before[0] * torch.nan, *before[1:]]
    for view in (factored.supported, factored.joint):
        assert np.isnan(view(after, before)[0].norm)
